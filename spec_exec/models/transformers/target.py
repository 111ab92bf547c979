"""A transformers model as a target. Each slot has a cache of the model's own, outside the pages."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.errors import CheckpointError
from spec_exec.kernels import UNQUANTISED, Cache, Kernels, KvCache, WeightFormat
from spec_exec.models.batch import Batch
from spec_exec.models.layers.embedding import VocabParallelEmbedding
from spec_exec.models.target import Forward, Target
from spec_exec.models.transformers.decoder import Decoder, History
from spec_exec.models.transformers.trials import Trials

_FINAL_NORMS = ("norm", "final_layernorm", "final_layer_norm", "ln_f", "norm_f")


class TransformersTarget(Target):
    """A target without native code. It runs the sequences of a batch one after another."""

    kv_layers = ()
    keeps_rows_outside_pages = True
    supports_prefix_reuse = False

    def __init__(self, model: Any, name: str, spec: TargetSpec, kernels: Kernels) -> None:
        self.vocab_size = spec.vocab_size
        self.hidden_size = spec.hidden_size
        self._spec = spec
        self._kernels = kernels
        self._histories: dict[int, History] = {}  # by slot
        self._last_pass: list[tuple[History, slice]] = []  # each sequence of the last batch, and its rows
        # The copies that were lent, for as long as a drafter holds them.
        self._lent = WeakValueDictionary[tuple[object, WeightFormat], VocabParallelEmbedding]()
        try:
            with torch.inference_mode():
                self._decoder = Decoder(model, spec.num_layers)
                trials = Trials(self._decoder, spec.vocab_size)
                trials.check_decoding()
                self._output_size = trials.whole.shape[1]
                self.why_no_rollback = trials.why_no_rollback()
                if not trials.takes_several_tokens:
                    self._decoder.piece_len = 1
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise CheckpointError(f"{name} cannot be decoded step by step: {error}. Use another model.") from error

    def forward(self, batch: Batch, caches: Sequence[Cache], taps: Sequence[int] = ()) -> Forward:
        assert batch.slots is not None
        assert batch.anchors is not None
        num_rows = len(batch.tokens)
        tap_size = self._spec.streams * self.hidden_size
        hidden = batch.tokens.new_zeros(num_rows, self._output_size, dtype=torch.float32)
        tapped = [batch.tokens.new_zeros(num_rows, tap_size, dtype=torch.float32) for _ in taps]

        self._last_pass = []
        for sequence, (slot, anchor) in enumerate(zip(batch.slots.tolist(), batch.anchors.tolist(), strict=True)):
            rows = _rows_of(batch, sequence)
            if rows is None:
                continue
            start = int(batch.layout.positions[rows.start])
            history = self._histories.setdefault(slot, History())
            if start != history.length:
                raise RuntimeError(f"slot {slot} has cached {history.length} positions, and cannot go on from {start}")
            tokens = batch.tokens[rows]
            last_position = start + len(tokens) - 1
            if self.why_no_rollback:
                results = self._decoder.run(tokens, history, None, taps)
            elif last_position > anchor:
                results = self._decoder.verify(tokens, history, taps)
            else:
                results = self._decoder.run(tokens, history, 0, taps)
            for output, states in zip([hidden, *tapped], results, strict=True):
                output[rows] = states
            self._last_pass.append((history, rows))
        return Forward(hidden, tuple(tapped))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._decoder.logits(hidden).to(hidden.device).contiguous()

    def commit(self, batch: Batch, kept: Tensor) -> None:
        is_kept = kept.tolist()
        last_pass = self._last_pass
        self._last_pass = []
        for history, rows in last_pass:
            num_rejected = is_kept[rows].count(False)
            self._decoder.forget(history, num_rejected)

    def release(self, slot: int) -> None:
        self._histories.pop(slot, None)

    def final_norm(self, hidden: Tensor) -> Tensor:
        body = self._decoder.body
        name = next(name for name in _FINAL_NORMS if hasattr(body, name))
        normed: Tensor = getattr(body, name)(hidden.to(self._decoder.device, self._kernels.dtype))
        return normed.to(hidden)

    def lend_embedding(self) -> VocabParallelEmbedding:
        return self._lend("embed_tokens", self._decoder.model.get_input_embeddings(), UNQUANTISED)

    def lend_head_as(self, weight_format: WeightFormat) -> VocabParallelEmbedding:
        return self._lend("lm_head", self._decoder.model.get_output_embeddings(), weight_format)

    def move_kv(self, caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
        raise NotImplementedError("its plan refuses trees")

    def _lend(self, name: str, module: Any, weight_format: WeightFormat) -> VocabParallelEmbedding:
        """Returns a copy of a module's matrix in the kernels' layout. A tied embedding and head share one copy."""
        from accelerate.utils import align_module_device

        identity = module if module.weight.is_meta else module.weight.data_ptr()  # an offloaded weight has no address
        table = self._lent.get((identity, weight_format))
        if table is None:
            with align_module_device(module):
                rows = module.weight.to(self._kernels.device)
                table = VocabParallelEmbedding(self._kernels, name, rows, self.vocab_size, weight_format)
            self._lent[identity, weight_format] = table
        return table


def _rows_of(batch: Batch, sequence: int) -> slice | None:
    """Returns a sequence's live rows, which are adjacent, or None if it has none."""
    is_own = batch.live & (batch.layout.sequence == sequence)
    indices = is_own.nonzero()[:, 0].tolist()
    return slice(indices[0], indices[-1] + 1) if indices else None
