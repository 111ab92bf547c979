"""PARD (An et al., 2025): a small language model, trained to fill in masks, drafts a whole chain in one pass.

To draft three tokens, it reads the committed tokens that it has not yet seen, and then two masks:

    input     ...  unseen   anchor    mask      mask
    output                  draft 1   draft 2   draft 3
"""

from typing import Any

import torch
from torch import Tensor

from spec_exec.checkpoints.drafters.routing import DrafterKind
from spec_exec.config.drafters import PARDDecodingConfig
from spec_exec.models.causal_lm import CausalLM
from spec_exec.modes import DraftBatch, Drafter, Drafts, ModeSetup, Ragged, SpecSampler, Target, chain_length
from spec_exec.modes.draft_target import LanguageModelMode, read_rows

DEFAULT_DRAFT_LEN = 8  # what the published drafters were trained with
_MASK_TOKEN_KEYS = ("pard_token", "ptd_token_id", "mask_token_id")  # spellings of one setting in config.json


class PARDMode(LanguageModelMode):
    """The PARD plug-in. Its base class checks the drafter's vocabulary, sizes its memory and loads its model."""

    config_class = PARDDecodingConfig
    checkpoint_kind = DrafterKind.PARD

    def __init__(self, config: PARDDecodingConfig, setup: ModeSetup) -> None:
        super().__init__(config, setup)

        stored = self.route.config
        trained_mask = stored.agreed({key: stored.get(key, int) for key in _MASK_TOKEN_KEYS})
        self._mask_token = stored.mask_token("pard_token", config.mask_token_id, trained_mask, self.spec)

        # For K drafts, TensorRT-LLM sizes the sampler by the drafter's widest input, 2K tokens: the anchor and 2K - 1
        # more. That is only padding, which the target is never given.
        padded_drafts = 2 * config.resolve_draft_len(DEFAULT_DRAFT_LEN) - 1
        draft_len = chain_length(config, DEFAULT_DRAFT_LEN, wire_drafts=padded_drafts)
        self.needs = self.chain_needs(draft_len, max_total_draft_tokens=padded_drafts)

    def load_drafter(self, target: Target, sampler: SpecSampler) -> "ParallelDrafter":
        return ParallelDrafter(self.load_model(target), self._mask_token, sampler)

    def describe(self) -> dict[str, Any]:
        return {"mask_token_id": self._mask_token}


class ParallelDrafter(Drafter[Tensor]):
    """PARD's drafter. Its one forward pass is in `ingest`, and `propose` only draws from the result.

    The masks' KV is dropped, and the drafts have none, so the next step reads accepted drafts like any new token.
    """

    def __init__(self, model: CausalLM, mask_token: int, sampler: SpecSampler) -> None:
        self.model = model
        self.mask_token = mask_token
        self.sampler = sampler

    def ingest(self, batch: DraftBatch) -> Tensor:
        """Runs the unseen tokens and the masks together.

        Returns the states at the anchor and at each mask, depth by depth, as `[draft_len * requests, hidden]`.
        """
        sequences = batch.sequences
        num_requests = len(sequences.slots)

        # Each request gets a row for each unseen token, then a mask for every draft but the first, which the anchor
        # yields. The total is a shape, so it comes from the host's numbers; rows that are left over are padding.
        num_unseen = batch.end - batch.start  # [requests]
        num_masks = (batch.draft_lens - 1).clamp(min=0)  # [requests]
        max_masks = max(0, batch.draft_len - 1)
        num_rows = len(batch.rows.tokens) + num_requests * max_masks
        rows = Ragged.of(num_unseen + num_masks, num_rows)

        positions = batch.start[rows.sequence] + rows.offset  # [rows]
        is_committed = positions < batch.end[rows.sequence]
        stored_tokens = sequences.state.read_tokens(sequences.slots[rows.sequence], positions)
        tokens = stored_tokens.where(is_committed, self.mask_token)

        inputs = sequences.causal_rows(tokens, rows.sequence, positions, rows.live)
        hidden = read_rows(self.model, batch, inputs)  # [rows, hidden]

        # The anchor is a request's last unseen row, and each deeper draft comes from one row further on.
        rows_past_anchor = torch.arange(batch.draft_len, device=hidden.device)
        draft_rows = rows.last_rows(num_unseen + rows_past_anchor[:, None])  # [draft_len, requests]
        return hidden[draft_rows.flatten()]

    def propose(self, batch: DraftBatch, ingested: Tensor) -> Drafts:
        """Draws a draft from each state that `ingest` returned."""
        logits_by_depth = self.model.logits(ingested).chunk(batch.draft_len)  # each [requests, vocab]
        settings = self.sampler.draw_settings(batch.sequences.slots, batch.anchors + 1).along_chain(batch.draft_len)
        draws = list(map(self.sampler.drawer.draw, logits_by_depth, settings))
        return Drafts.chain(batch, draws)
