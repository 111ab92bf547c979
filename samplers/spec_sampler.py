"""`SpecSampler`: draws the target's tokens and the drafter's, and decides which drafts stand."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, final

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError, SpecExecError
from spec_exec.kernels import Filters, Kernels, Ragged
from spec_exec.models.tree import Tree
from spec_exec.samplers import noise
from spec_exec.samplers.rejection import draw_by_rejection
from spec_exec.samplers.relaxed import RelaxedAcceptance

_MIN_CANDIDATES = 64  # tokens whose noise is looked at when drafts are ranked


class AcceptanceBoundError(SpecExecError, RuntimeError):
    """A step accepted more tokens than the sampler was sized for, or none."""


class SamplingRequest(Protocol):
    """What the sampler reads of a request, to check it and to set up its slot."""

    id: int
    tokens: list[int]
    prompt_len: int
    seed: int
    params: SamplingParams


class SampledRequest(SamplingRequest, Protocol):
    """A request that `SpecSampler.update_requests` can hand its tokens to."""

    @property
    def num_predicted(self) -> int:
        """The number of drafts in this step that came from its `prediction`, which the mode's length does not cap."""

    def commit(self, tokens: list[int]) -> None:
        """Takes one step's accepted drafts and the token after them. A token of -1 means non-finite logits."""


class SlotSettings(NamedTuple):
    """What the device keeps of a request. Temperature 0 is greedy."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    is_thinking: bool


@dataclass(frozen=True, slots=True)
class Verification:
    """What a step's logits are for. A request's row j yields the token after its draft j; row 0 is the anchor's."""

    slots: Tensor  # [requests]
    anchors: Tensor  # [requests] position of the newest committed token
    rows: Ragged  # one more row than drafts per request; none in the middle of a prompt
    drafts: Tensor  # [requests, max_total_draft_tokens]; wider only for a long prediction
    tree: Tree | None = None  # else the drafts are a chain
    max_predicted: int = 0  # the most drafts that a request has from its prediction


@dataclass(frozen=True, slots=True)
class SampleState:
    tokens: Tensor  # [requests, max_draft_len + 1, or a prediction's] the accepted drafts, then the target's own token
    counts: Tensor  # [requests] how many of those there are; 0 for a request without rows
    path: Tensor | None = None  # in a tree, the node that yielded each of `tokens`


class DraftDraw(NamedTuple):
    tokens: Tensor  # [rows]
    probs: Tensor | None  # [rows, vocab], under rejection sampling only
    confidences: Tensor | None  # [rows], for the planner only


@final
class SpecSampler:
    """Serves every mode; plain decoding is a draft length of 0. No method but `update_requests` reads the device."""

    @dataclass(frozen=True, kw_only=True)
    class Args:
        max_num_sequences: int
        max_seq_len: int
        max_draft_len: int
        max_total_draft_tokens: int

        @property
        def wire_width(self) -> int:
            """Rows that one request may have verified."""
            return self.max_total_draft_tokens + 1

        @property
        def accepted_width(self) -> int:
            """Tokens that one request may gain."""
            return self.max_draft_len + 1

    def __init__(
        self,
        args: Args,
        kernels: Kernels,
        vocab_size: int,
        *,
        use_rejection_sampling: bool = False,
        relaxed: RelaxedAcceptance | None = None,
        with_confidences: bool = False,
    ) -> None:
        if not 0 <= args.max_draft_len <= args.max_total_draft_tokens or args.max_seq_len >= noise.DRAFT_STREAM:
            raise ConfigError(f"{args} needs 0 <= max_draft_len <= max_total_draft_tokens and max_seq_len < 2**30.")
        self.args = args
        self.wire_width = args.wire_width
        self.accepted_width = args.accepted_width
        self._kernels = kernels
        self._vocab_size = vocab_size
        self._relaxed = relaxed
        self._with_confidences = with_confidences

        self.padding_slot = args.max_num_sequences
        num_slots = args.max_num_sequences + 1
        self._temperature, self._top_p, self._min_p = (kernels.zeros((num_slots,), torch.float32) for _ in range(3))
        self._top_k, self._seeds = (kernels.zeros((num_slots,), torch.int64) for _ in range(2))
        self._has_draft_probs, self._is_thinking = (kernels.zeros((num_slots,), torch.bool) for _ in range(2))
        self._draft_probs = None
        if use_rejection_sampling and args.max_draft_len > 0:
            self._draft_probs = kernels.zeros((num_slots, args.max_draft_len, vocab_size), torch.float32)

    def validate_request(self, request: SamplingRequest) -> None:
        """Raises `ConfigError` for a request that this sampler cannot serve."""
        if request.prompt_len >= self.args.max_seq_len:
            raise ConfigError(
                f"The prompt has {request.prompt_len} tokens, which leaves no room under max_seq_len "
                f"({self.args.max_seq_len}). Shorten it, set truncate_prompt_tokens, or raise max_seq_len."
            )
        self.validate_params(request.params)

    def validate_params(self, params: SamplingParams) -> None:
        named: dict[str, Iterable[int] | None] = {
            "stop_token_ids": params.stop_token_ids,
            "end_id": [max(params.end_id or 0, 0)],
            "bad_token_ids": params.bad_token_ids,
            "logit_bias": params.logit_bias,
            "prediction": None if isinstance(params.prediction, str) else params.prediction,
        }
        for option, tokens in named.items():
            if wrong := [token for token in tokens or () if not 0 <= token < self._vocab_size]:
                raise ConfigError(f"{option}: {wrong[0]} is not a token id; ids run from 0 to {self._vocab_size - 1}.")
        if params.embedding_bias is not None and len(params.embedding_bias) != self._vocab_size:
            raise ConfigError(
                f"embedding_bias: has {len(params.embedding_bias)} entries, not one per token ({self._vocab_size})."
            )

    def drafts_shape_output(self, params: SamplingParams) -> bool:
        """Whether a request's tokens depend on which drafts are verified. Under exact matching they never do."""
        return (self._relaxed if params.is_greedy else self._draft_probs) is not None

    def settings_of(self, request: SamplingRequest) -> SlotSettings:
        params = request.params
        return SlotSettings(
            temperature=0.0 if params.is_greedy else params.temperature or 1.0,
            top_k=min(params.top_k or 0, self._vocab_size),
            top_p=params.top_p or 1.0,
            min_p=params.min_p or 0.0,
            seed=request.seed,
            is_thinking=self._relaxed is not None and self._relaxed.is_thinking_after(request.tokens),
        )

    def setup_slot(self, slot: int, settings: SlotSettings) -> None:
        tables = self._temperature, self._top_k, self._top_p, self._min_p, self._seeds, self._is_thinking
        for table, value in zip(tables, settings, strict=True):
            table[slot].fill_(value)  # assigning would copy it from the host, and so wait for the step in flight

    def sample_async(self, logits: Tensor, verification: Verification) -> SampleState:
        """Judges the drafts against `logits`, which is `[rows, vocab]`."""
        rows = verification.rows
        drafts = verification.drafts
        tree = verification.tree
        tokens = rows.by_sequence(self._draw(logits, verification), drafts.shape[1] + 1)
        width = max(self.accepted_width, verification.max_predicted + 1)
        if tree is None:
            path = None
            matches = self._kernels.count_matches(drafts, tokens, rows.lengths - 1)
        else:
            path, matches = self._kernels.walk_tree(tree.parents, drafts, tokens, rows.lengths - 1)
            tokens = tokens.gather(1, path)
            path = path[:, :width]
        counts = (matches + 1) * (rows.lengths > 0)
        if self._relaxed is not None:
            slots = verification.slots
            self._is_thinking[slots] = self._relaxed.follow(self._is_thinking[slots], tokens, counts)
        return SampleState(tokens[:, :width], counts, path)

    def check_accepted(self, request_id: int, count: int, num_predicted: int = 0) -> None:
        """Raises `AcceptanceBoundError` unless a request may gain `count` tokens in one step."""
        if not 1 <= count <= max(self.accepted_width, num_predicted + 1):
            raise AcceptanceBoundError(
                f"Request {request_id} accepted {count} tokens in one step, but the bound is 1 to "
                f"max_draft_len + 1 = {self.accepted_width}. The mode drafts deeper than it declared."
            )

    def update_requests(self, state: SampleState, requests: Sequence[SampledRequest | None]) -> None:
        """Hands each request its tokens. `None` stands for one that had no rows, or has since left."""
        results = list(zip(requests, state.tokens.tolist(), state.counts.tolist(), strict=False))
        for request, _, count in results:
            if request is not None:
                self.check_accepted(request.id, count, request.num_predicted)
        for request, tokens, count in results:
            if request is not None:
                request.commit(tokens[:count])

    def draw_drafts(self, logits: Tensor, slots: Tensor, positions: Tensor) -> DraftDraw:
        """Drafts the token at each of `positions`. Every mode draws through this, and so from the right stream."""
        logits = self._as_wide_as_target(logits)
        filters = self._filters(slots)
        rejection = self._draft_probs is not None
        scores = self._kernels.filter_logits(logits, filters)
        seeds = self._seeds[slots]
        offsets = noise.draft_offsets(positions, rejection)
        confidences = None
        tokens = self._kernels.gumbel_argmax(scores, seeds, offsets)
        if self._with_confidences:  # under rejection sampling, they may not depend on the draw
            scales = torch.zeros_like(filters.temperature) if rejection else filters.temperature
            confidences = self._kernels.top_share(logits, scales, seeds, offsets)
        # A drafter that yields NaN only wastes a row: its draft counts as absent, or simply fails to match.
        return DraftDraw(tokens.clamp(min=0), scores.softmax(-1) if rejection else None, confidences)

    def rank_drafts(self, logits: Tensor, slots: Tensor, positions: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The best `count` guesses at each of `positions`, for a tree, and their log-probabilities of being right.

        A sampled request's token is the argmax under noise that is known beforehand, so guesses are ranked under it.
        """
        candidates = min(self._vocab_size, max(_MIN_CANDIDATES, count))
        plain, tokens = self._as_wide_as_target(logits).log_softmax(-1).topk(candidates)
        gumbel = self._kernels.gumbel_at(self._seeds[slots], noise.target_offsets(positions), tokens)
        gumbel = gumbel.where(self._filter(plain, slots).isfinite(), gumbel.clamp(max=0))  # it lifts no filtered token
        noisy = plain + self._temperature[slots, None] * gumbel
        scores, best = (noisy + (plain.logsumexp(-1) - noisy.logsumexp(-1))[:, None]).topk(count)
        return tokens.gather(1, best), scores.nan_to_num(-torch.inf).clamp(max=0)

    def record_draft_probs(self, slots: Tensor, probs: Tensor | None) -> None:
        """Keeps `[requests, drafts, vocab]` for the next step. `None` means that nothing was left to chance."""
        if self._draft_probs is not None:
            self._has_draft_probs[slots] = torch.full_like(slots, probs is not None, dtype=torch.bool)
            if probs is not None:
                self._draft_probs[slots, : probs.shape[1]] = probs

    def forget_draft_probs(self, slot: int) -> None:
        """The slot's drafts have been replaced by some from the host."""
        if self._draft_probs is not None:
            self._has_draft_probs[slot].fill_(False)

    def _draw(self, logits: Tensor, verification: Verification) -> Tensor:
        """Each row's token. A tree's drafts were picked by rank, not drawn, so only exact matching applies to them."""
        rows = verification.rows
        tree = verification.tree
        slots = verification.slots[rows.sequence]
        scores = self._filter(logits, slots)
        seeds = self._seeds[slots]
        depths = rows.offset if tree is None else tree.depths[rows.sequence, rows.offset]
        offsets = noise.target_offsets(verification.anchors[rows.sequence] + depths + 1)
        if tree is not None or (self._draft_probs is None and self._relaxed is None):
            return self._kernels.gumbel_argmax(scores, seeds, offsets)

        has_draft = rows.live & (rows.offset < rows.lengths[rows.sequence] - 1)
        drafts = verification.drafts[rows.sequence, rows.offset.clamp(max=verification.drafts.shape[1] - 1)] * has_draft
        if self._draft_probs is None:
            drawn = self._kernels.gumbel_argmax(scores, seeds, offsets)
        else:
            one_hot = torch.zeros_like(scores).scatter(1, drafts[:, None], 1.0)
            index = rows.offset.clamp(max=self.args.max_draft_len - 1)
            probs = self._draft_probs[slots, index].where(self._has_draft_probs[slots, None], one_hot)
            probs = probs.where(has_draft[:, None], 0)
            drawn = draw_by_rejection(self._kernels, scores, drafts, probs, seeds, offsets)
        if self._relaxed is None:
            return drawn
        is_relaxed = has_draft & self._is_thinking[slots] & (self._temperature[slots] == 0)
        return drafts.where(is_relaxed & self._relaxed.passes(logits, drafts), drawn)

    def _as_wide_as_target(self, logits: Tensor) -> Tensor:
        """Vocabularies may be padded differently."""
        missing = self._vocab_size - logits.shape[1]
        return F.pad(logits, (0, missing), value=-torch.inf) if missing else logits

    def _filter(self, logits: Tensor, slots: Tensor) -> Tensor:
        return self._kernels.filter_logits(logits, self._filters(slots))

    def _filters(self, slots: Tensor) -> Filters:
        return Filters(self._temperature[slots], self._top_k[slots], self._top_p[slots], self._min_p[slots])
