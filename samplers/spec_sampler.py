"""`SpecSampler`: draws the target's tokens and the drafter's, and decides which drafts stand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, final

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError, SpecExecError
from spec_exec.kernels import Filters, Kernels, Ragged
from spec_exec.samplers import acceptance, noise


class AcceptanceBoundError(SpecExecError, RuntimeError):
    """A step accepted more tokens than the sampler was sized for, or none."""


class SampledRequest(Protocol):
    """A request, as the sampler sees it."""

    id: int
    prompt_len: int
    seed: int
    params: SamplingParams

    def commit(self, tokens: list[int]) -> None:
        """Takes one step's accepted drafts and the token after them. A token of -1 means non-finite logits."""


@dataclass(frozen=True, slots=True)
class Verification:
    """What a step's logits are for. A request's row j yields the token after its first j drafts."""

    slots: Tensor  # [requests]
    anchors: Tensor  # [requests] position of the newest committed token
    rows: Ragged  # one more row than drafts per request; none in the middle of a prompt
    drafts: Tensor  # [requests, max_total_draft_tokens]


@dataclass(frozen=True, slots=True)
class SampleState:
    tokens: Tensor  # [requests, max_draft_len + 1] the accepted drafts, then the target's own token
    counts: Tensor  # [requests] how many of those there are; 0 for a request without rows


@dataclass(frozen=True, slots=True)
class DraftDraw:
    tokens: Tensor  # [rows]
    probs: Tensor | None  # [rows, vocab], under rejection sampling only


@final
class SpecSampler:
    """Serves every mode; plain decoding is a draft length of 0. No method but `update_requests` reads the device."""

    @dataclass(frozen=True, kw_only=True)
    class Args:
        max_num_sequences: int
        max_seq_len: int
        max_draft_len: int
        max_total_draft_tokens: int

    def __init__(self, args: Args, kernels: Kernels, vocab_size: int, *, use_rejection_sampling: bool = False) -> None:
        if not 0 <= args.max_draft_len <= args.max_total_draft_tokens or args.max_seq_len >= noise.DRAFT_STREAM:
            raise ConfigError(f"{args} needs 0 <= max_draft_len <= max_total_draft_tokens and max_seq_len < 2**30.")
        self.args = args
        self.wire_width = args.max_total_draft_tokens + 1  # rows that one request may have verified
        self.accepted_width = args.max_draft_len + 1  # tokens that one request may gain
        self._kernels, self._vocab_size = kernels, vocab_size

        num_slots = args.max_num_sequences + 1  # the last is padding's
        self._temperature, self._top_p, self._min_p = (kernels.zeros((num_slots,), torch.float32) for _ in range(3))
        self._top_k, self._seeds = (kernels.zeros((num_slots,), torch.int64) for _ in range(2))
        self._has_draft_probs = kernels.zeros((num_slots,), torch.bool)
        self._draft_probs = None
        if use_rejection_sampling and args.max_draft_len > 0:
            self._draft_probs = kernels.zeros((num_slots, args.max_draft_len, vocab_size), torch.float32)

    def validate_request(self, request: SampledRequest) -> None:
        """Raises `ConfigError` for a request that this sampler cannot serve."""
        if request.prompt_len >= self.args.max_seq_len:
            raise ConfigError(
                f"The prompt has {request.prompt_len} tokens, which leaves no room under max_seq_len "
                f"({self.args.max_seq_len}). Shorten it, set truncate_prompt_tokens, or raise max_seq_len."
            )
        params = request.params
        named = {"stop_token_ids": params.stop_token_ids or [], "end_id": [max(params.end_id or 0, 0)]}
        for option, tokens in named.items():
            if wrong := [token for token in tokens if not 0 <= token < self._vocab_size]:
                raise ConfigError(f"{option}: {wrong[0]} is not a token id; ids run from 0 to {self._vocab_size - 1}.")

    def setup_slot(self, slot: int, request: SampledRequest) -> None:
        params = request.params
        self._temperature[slot] = 0.0 if params.is_greedy else params.temperature or 1.0
        self._top_k[slot] = min(params.top_k or 0, self._vocab_size)
        self._top_p[slot] = params.top_p or 1.0
        self._min_p[slot] = params.min_p or 0.0
        self._seeds[slot] = request.seed

    def sample_async(self, logits: Tensor, verification: Verification) -> SampleState:
        """Judges the drafts against `logits`, which is `[rows, vocab]`."""
        rows, drafts = verification.rows, verification.drafts
        slots = verification.slots[rows.sequence]
        scores, seeds = self._filter(logits, slots), self._seeds[slots]
        offsets = noise.target_offsets(verification.anchors[rows.sequence] + rows.offset + 1)
        if self._draft_probs is None:
            drawn = self._kernels.gumbel_argmax(scores, seeds, offsets)
        else:
            has_draft = rows.live & (rows.offset < rows.lengths[rows.sequence] - 1)
            index = rows.offset.clamp(max=self.args.max_draft_len - 1)
            row_drafts = drafts[rows.sequence, index] * has_draft
            one_hot = torch.zeros_like(scores).scatter(1, row_drafts[:, None], 1.0)
            probs = self._draft_probs[slots, index].where(self._has_draft_probs[slots, None], one_hot)
            probs = probs.where(has_draft[:, None], 0)
            drawn = acceptance.draw_by_rejection(self._kernels, scores, row_drafts, probs, seeds, offsets)

        tokens = rows.by_sequence(drawn, self.wire_width)
        matches = acceptance.count_matches(drafts, tokens[:, :-1], rows.lengths - 1)
        return SampleState(tokens[:, : self.accepted_width], (matches + 1) * (rows.lengths > 0))

    def update_requests(self, state: SampleState, requests: Sequence[SampledRequest | None]) -> None:
        """Hands each request its tokens. `None` stands for one that had no rows, or has since left."""
        results = list(zip(requests, state.tokens.tolist(), state.counts.tolist(), strict=False))
        for request, _, count in results:
            if request is not None and not 1 <= count <= self.accepted_width:
                raise AcceptanceBoundError(
                    f"Request {request.id} accepted {count} tokens in one step, but the bound is 1 to "
                    f"max_draft_len + 1 = {self.accepted_width}. The mode drafts deeper than it declared."
                )
        for request, tokens, count in results:
            if request is not None:
                request.commit(tokens[:count])

    def draw_drafts(self, logits: Tensor, slots: Tensor, positions: Tensor) -> DraftDraw:
        """Drafts the token at each of `positions`. Every mode draws through this, and so from the right stream."""
        if logits.shape[1] != self._vocab_size:  # vocabularies that are padded differently
            logits = F.pad(logits, (0, self._vocab_size - logits.shape[1]), value=-torch.inf)
        scores, rejection = self._filter(logits, slots), self._draft_probs is not None
        tokens = self._kernels.gumbel_argmax(scores, self._seeds[slots], noise.draft_offsets(positions, rejection))
        # A drafter that yields NaN only wastes a row: its draft counts as absent, or simply fails to match.
        return DraftDraw(tokens.clamp(min=0), scores.softmax(-1) if rejection else None)

    def record_draft_probs(self, slots: Tensor, probs: Tensor | None) -> None:
        """Keeps `[requests, drafts, vocab]` for the next step. `None` means that nothing was left to chance."""
        if self._draft_probs is not None:
            self._has_draft_probs[slots] = torch.full_like(slots, probs is not None, dtype=torch.bool)
            if probs is not None:
                self._draft_probs[slots, : probs.shape[1]] = probs

    def _filter(self, logits: Tensor, slots: Tensor) -> Tensor:
        filters = Filters(self._temperature[slots], self._top_k[slots], self._top_p[slots], self._min_p[slots])
        return self._kernels.filter_logits(logits, filters)
