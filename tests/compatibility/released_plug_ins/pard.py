"""PARD (An et al., 2025): a small language model reads the new tokens and then masks, and drafts all in one pass."""

from typing import Any

import torch
from torch import Tensor

from spec_exec.checkpoints.routing import DrafterKind
from spec_exec.config.drafters import PARDDecodingConfig
from spec_exec.kernels import Ragged
from spec_exec.models.causal_lm import CausalLM
from spec_exec.models.target import Target
from spec_exec.modes.draft_target import LanguageModelMode, read_rows
from spec_exec.modes.interface import DraftBatch, Drafter, Drafts, ModeSetup, chain_length
from spec_exec.samplers import SpecSampler

DEFAULT_DRAFT_LEN = 8  # what the published drafters were trained with


class PARDMode(LanguageModelMode):
    config_class = PARDDecodingConfig
    checkpoint_kind = DrafterKind.PARD

    def __init__(self, config: PARDDecodingConfig, setup: ModeSetup) -> None:
        super().__init__(config, setup)
        stored = self.route.config
        own = stored.agreed({key: stored.get(key, int) for key in ("pard_token", "ptd_token_id", "mask_token_id")})
        self._mask_token = stored.mask_token("pard_token", config.mask_token_id, own, self.spec)
        # TensorRT-LLM's wire is as wide as the drafter's widest input, 2K. The target is never given the padding.
        wire_drafts = 2 * config.resolve_draft_len(DEFAULT_DRAFT_LEN) - 1
        self.needs = self.chain_needs(chain_length(config, DEFAULT_DRAFT_LEN, wire_drafts), wire_drafts)

    def load_drafter(self, target: Target, sampler: SpecSampler) -> "ParallelDrafter":
        return ParallelDrafter(self.load_model(), self._mask_token, sampler)

    def describe(self) -> dict[str, Any]:
        return {"mask_token_id": self._mask_token}


class ParallelDrafter(Drafter[Tensor]):
    """The masks' KV is dropped, so accepted drafts are read again in the next step."""

    def __init__(self, model: CausalLM, mask_token: int, sampler: SpecSampler) -> None:
        self.model, self.mask_token, self.sampler = model, mask_token, sampler

    def ingest(self, batch: DraftBatch) -> Tensor:
        """Runs the masks too. Returns `[depths * requests, hidden]`: the states at the anchor and at each mask."""
        sequences, unseen = batch.sequences, batch.end - batch.start
        num_rows = len(batch.rows.tokens) + len(unseen) * max(0, batch.draft_len - 1)
        rows = Ragged.of(unseen + (batch.draft_lens - 1).clamp(min=0), num_rows)
        positions = batch.start[rows.sequence] + rows.offset
        tokens = sequences.state.read_tokens(sequences.slots[rows.sequence], positions)
        tokens = tokens.where(positions < batch.end[rows.sequence], self.mask_token)
        hidden = read_rows(self.model, batch, sequences.causal_rows(tokens, rows.sequence, positions, rows.live))
        return hidden[rows.last_rows(unseen + torch.arange(batch.draft_len, device=unseen.device)[:, None]).flatten()]

    def propose(self, batch: DraftBatch, ingested: Tensor) -> Drafts:
        slots, by_depth = batch.sequences.slots, self.model.logits(ingested).chunk(batch.draft_len)
        draws = [
            self.sampler.draw_drafts(logits, slots, batch.anchors + depth) for depth, logits in enumerate(by_depth, 1)
        ]
        return Drafts.chain(batch, draws)
