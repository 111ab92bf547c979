"""A mode that drafts nothing, and records the hidden states that a drafter would be given in service."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from spec_exec.kernels import UNQUANTISED
from spec_exec.modes import DraftBatch, Drafter, Drafts, Mode, ModeNeeds, ModeSetup, SpecSampler, Target
from spec_exec.modes.registry import UnlistedModeConfig

_TABLE_ROWS_AT_ONCE = 4096


class Recorder(Drafter[None]):
    """A drafter that keeps every slot's tokens and states on the device, until its request has ended."""

    def __init__(self, target: Target, config: "RecorderConfig", setup: ModeSetup) -> None:
        self._target = target
        self._device = setup.kernels.device
        self.dtype = _state_dtype(setup)
        # The last slot belongs to padding.
        self._states = torch.empty(_states_shape(config, setup), dtype=self.dtype, device=self._device)
        self._tokens = torch.zeros(self._states.shape[:2], dtype=torch.int64, device=self._device)
        self._lengths = torch.zeros(len(self._states), dtype=torch.int64, device=self._device)

    def ingest(self, batch: DraftBatch) -> None:
        rows = batch.rows
        padding_slot = len(self._states) - 1
        slots = batch.sequences.slots[rows.layout.sequence].where(rows.live, padding_slot)
        positions = rows.layout.positions.where(rows.live, 0)
        *taps, last_output = batch.taps
        states = torch.stack([*taps, self._target.final_norm(last_output)], dim=1)
        self._states[slots, positions] = states.to(self.dtype)
        self._tokens[slots, positions] = rows.tokens.long()
        self._lengths[batch.sequences.slots] = batch.end.long()

    def propose(self, batch: DraftBatch, ingested: None) -> Drafts:
        raise NotImplementedError("A request that is recorded must have a max_draft_len of 0.")

    def states_of(self, tokens: Sequence[int]) -> Tensor:
        """Returns a copy of the `[tokens, taps + 1, hidden]` states of a text that is in a slot.

        The slot is found by its tokens, so states can never be given to the wrong text.
        """
        length = len(tokens)
        has_tokens = (self._tokens[:-1, :length] == torch.tensor(tokens, device=self._device)).all(dim=1)
        slots = (has_tokens & (self._lengths[:-1] >= length)).nonzero()
        if len(slots) == 0:
            raise LookupError("The engine has not recorded the states of a text that it ran.")
        return self._states[int(slots[0]), :length].to("cpu", copy=True)

    def read_tables(self) -> tuple[Tensor, Tensor]:
        """Returns the target's embedding and its head, with the values that it runs with, even if it is quantised."""
        chunks = torch.arange(self._target.vocab_size, device=self._device).split(_TABLE_ROWS_AT_ONCE)
        embedding, head = (
            torch.cat([table.look_up(chunk).to("cpu", self.dtype) for chunk in chunks])
            for table in (self._target.lend_embedding(), self._target.lend_head_as(UNQUANTISED))
        )
        return embedding, embedding if torch.equal(embedding, head) else head


class RecorderMode(Mode):
    """The mode of a `Recorder`."""

    def __init__(self, config: "RecorderConfig", setup: ModeSetup) -> None:
        self._config = config
        self._setup = setup
        self.needs = ModeNeeds(
            max_draft_len=1,
            max_total_draft_tokens=1,
            taps=(*config.taps, setup.spec.num_layers),
            weight_bytes=_states_shape(config, setup).numel() * _state_dtype(setup).itemsize,
        )

    def load_drafter(self, target: Target, sampler: SpecSampler) -> Recorder:
        recorder = Recorder(target, self._config, self._setup)
        self._config.on_load(recorder)
        return recorder


class RecorderConfig(UnlistedModeConfig):
    """What to record, and whom to hand the `Recorder`."""

    decoding_type: str = "Recorder"
    mode_class: type[Mode] = RecorderMode
    adaptive: bool = False
    taps: tuple[int, ...]
    max_seq_len: int
    on_load: Callable[[Recorder], Any]


def _states_shape(config: RecorderConfig, setup: ModeSetup) -> torch.Size:
    return torch.Size([setup.max_batch_size + 1, config.max_seq_len, len(config.taps) + 1, setup.spec.hidden_size])


def _state_dtype(setup: ModeSetup) -> torch.dtype:
    """Returns the type in which states are kept. float16 would overflow on the largest of them."""
    return torch.float32 if setup.kernels.dtype is torch.float32 else torch.bfloat16
