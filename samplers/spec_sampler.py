"""`SpecSampler`: draws the target's tokens and the drafter's, and decides which drafts are accepted.

One rule serves every mode. Each verified row yields one token, and drafts are accepted for as long as they equal
those tokens. The token of the first row that disagrees, or of the last row, is a bonus:

    row        anchor   draft 1   draft 2   draft 3
    token      The      cat       sat       down
    yields     cat      sat       on        (unused)      the request gains "cat sat on"

The three kinds of acceptance differ only in how a row's token is drawn:

- Exact matching, the default, draws it without a look at the drafts, which therefore cannot change the output.
- Rejection sampling (`rejection.py`) yields the draft as often as the target's distribution allows.
- Relaxed acceptance (`relaxed.py`) yields the draft if it is nearly the best token, which is lossy.

The methods that take logits run inside a step's graph. They read nothing back from the device and take no branch on
data, so they compute every case for every row, and choose with masks.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor

from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError, SpecExecError
from spec_exec.kernels import Filters, Kernels
from spec_exec.samplers import noise
from spec_exec.samplers.draft_drawer import DraftDrawer, DrawSettings
from spec_exec.samplers.interface import (
    DraftDraw,
    SampledRequest,
    SampleState,
    SamplingRequest,
    SlotSettings,
    Verification,
)
from spec_exec.samplers.rejection import draw_by_rejection
from spec_exec.samplers.relaxed import RelaxedAcceptance

_MIN_CANDIDATES = 64  # `rank_drafts` looks at the noise of at least this many of the likeliest tokens


class AcceptanceBoundError(SpecExecError, RuntimeError):
    """The error for a step that accepted more tokens than the sampler was sized for, or none."""


@final
class SpecSampler:
    """The one sampler, for every speculative mode and for plain decoding, which is a draft length of 0.

    A request meets its methods in this order:

        on arrival    `validate_request`
        on admission  `settings_of`, `setup_slot`
        in a step     `sample_async`; then, for the next step, `draw_drafts` or `rank_drafts`, and `record_draft_probs`
        after a step  `check_accepted`

    The executor has two instances. The runner's holds the tables and runs in the step, and the host's only validates
    requests and checks counts. `update_requests`, the only method that reads the device, is for callers that drive a
    sampler themselves: the executor reads a step's tokens in `BatchIO.collect`.
    """

    @dataclass(frozen=True, kw_only=True)
    class Args:
        """The limits that size a sampler. It needs to know nothing else about the mode."""

        max_num_sequences: int
        max_seq_len: int
        max_draft_len: int  # the most drafts that can be accepted in a step: a chain's length, or a tree's depth
        max_total_draft_tokens: int  # the most drafts that are verified in a step: for a tree, all of its drafts

        @property
        def wire_width(self) -> int:
            """The most rows that one request may have verified in a step: its anchor and its drafts."""
            return self.max_total_draft_tokens + 1

        @property
        def accepted_width(self) -> int:
            """The most tokens that one request may gain in a step: its accepted drafts and the bonus token."""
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

        # Each table has one entry for each slot. The last slot belongs to padding.
        self.padding_slot = args.max_num_sequences
        num_slots = args.max_num_sequences + 1
        self._temperature = kernels.zeros((num_slots,), torch.float32)
        self._top_k = kernels.zeros((num_slots,), torch.int64)
        self._top_p = kernels.zeros((num_slots,), torch.float32)
        self._min_p = kernels.zeros((num_slots,), torch.float32)
        self._seeds = kernels.zeros((num_slots,), torch.int64)
        self._is_thinking = kernels.zeros((num_slots,), torch.bool)

        # Only rejection sampling needs the distribution that each of a slot's drafts was drawn from.
        self._has_draft_probs = kernels.zeros((num_slots,), torch.bool)
        self._draft_probs: Tensor | None = None
        if use_rejection_sampling and args.max_draft_len > 0:
            self._draft_probs = kernels.zeros((num_slots, args.max_draft_len, vocab_size), torch.float32)

        self.drawer = DraftDrawer(
            kernels=kernels,
            vocab_size=vocab_size,
            uses_rejection_sampling=self._uses_rejection_sampling,
            with_confidences=with_confidences,
        )

    # Admitting a request

    def validate_request(self, request: SamplingRequest) -> None:
        """Raises `ConfigError` for a request that this sampler cannot serve."""
        if request.prompt_len >= self.args.max_seq_len:
            raise ConfigError(
                f"The prompt has {request.prompt_len} tokens, which leaves no room under max_seq_len "
                f"({self.args.max_seq_len}). Shorten it, set truncate_prompt_tokens, or raise max_seq_len."
            )
        self.validate_params(request.params)

    def validate_params(self, params: SamplingParams) -> None:
        """Raises `ConfigError` for options that do not fit the vocabulary."""
        self._validate_token_ids("stop_token_ids", params.stop_token_ids)
        if params.end_id is not None and params.end_id >= 0:  # a negative one means that no token ends the request
            self._validate_token_ids("end_id", [params.end_id])
        self._validate_token_ids("bad_token_ids", params.bad_token_ids)
        self._validate_token_ids("logit_bias", params.logit_bias)
        if not isinstance(params.prediction, str):
            self._validate_token_ids("prediction", params.prediction)
        if params.embedding_bias is not None and len(params.embedding_bias) != self._vocab_size:
            raise ConfigError(
                f"embedding_bias: has {len(params.embedding_bias)} entries, not one per token ({self._vocab_size})."
            )

    def _validate_token_ids(self, option: str, tokens: Iterable[int] | None) -> None:
        for token in tokens or ():
            if not 0 <= token < self._vocab_size:
                raise ConfigError(f"{option}: {token} is not a token id; ids run from 0 to {self._vocab_size - 1}.")

    def drafts_shape_output(self, params: SamplingParams) -> bool:
        """Returns whether a request's tokens depend on which drafts are verified. Under exact matching they do not."""
        if params.is_greedy:
            return self._relaxed is not None
        return self._uses_rejection_sampling

    def settings_of(self, request: SamplingRequest) -> SlotSettings:
        """Returns a request's settings for `setup_slot`, with each unset option at its neutral value."""
        params = request.params
        temperature = params.temperature or 1.0
        return SlotSettings(
            temperature=0.0 if params.is_greedy else temperature,
            top_k=min(params.top_k or 0, self._vocab_size),
            top_p=params.top_p or 1.0,
            min_p=params.min_p or 0.0,
            seed=request.seed,
            is_thinking=self._relaxed is not None and self._relaxed.is_thinking_after(request.tokens),
        )

    def setup_slot(self, slot: int, settings: SlotSettings) -> None:
        """Stores the settings of a slot's new request on the device."""
        # `table[slot] = value` would copy the value from the host, and so wait for the step in flight.
        self._temperature[slot].fill_(settings.temperature)
        self._top_k[slot].fill_(settings.top_k)
        self._top_p[slot].fill_(settings.top_p)
        self._min_p[slot].fill_(settings.min_p)
        self._seeds[slot].fill_(settings.seed)
        self._is_thinking[slot].fill_(settings.is_thinking)

    # Verifying drafts

    def sample_async(self, logits: Tensor, verification: Verification) -> SampleState:
        """Draws a token from each row of the target's `[rows, vocab]` logits, and accepts the drafts that match."""
        rows = verification.rows
        drafts = verification.drafts
        tree = verification.tree
        width = max(self.accepted_width, verification.max_predicted + 1)

        drawn = self._draw_target_tokens(logits, verification)  # [rows]
        tokens = rows.by_sequence(drawn, drafts.shape[1] + 1)  # [requests, drafts + 1]

        num_drafts = rows.lengths - 1
        if tree is None:
            path = None
            num_accepted = self._kernels.count_matches(drafts, tokens, num_drafts)
        else:
            path, num_accepted = self._kernels.walk_tree(tree.parents, drafts, tokens, num_drafts)
            tokens = tokens.gather(1, path)  # along the accepted path, a tree reads as a chain
            path = path[:, :width]

        has_rows = rows.lengths > 0
        counts = (num_accepted + 1) * has_rows  # the 1 is the bonus token

        if self._relaxed is not None:
            slots = verification.slots
            self._is_thinking[slots] = self._relaxed.follow(self._is_thinking[slots], tokens, counts)
        return SampleState(tokens[:, :width], counts, path)

    def _draw_target_tokens(self, logits: Tensor, verification: Verification) -> Tensor:
        """Returns the `[rows]` tokens that the rows yield, under whichever kind of acceptance applies."""
        slots = verification.slots[verification.rows.sequence]  # [rows]
        filters, seeds = self._filters_and_seeds(slots)
        scores = self._kernels.filter_logits(logits, filters)
        offsets = noise.target_offsets(verification.yielded_positions())

        # A tree's drafts were picked by rank, not drawn, so only exact matching applies to them.
        is_tree = verification.tree is not None
        is_exact = not self._uses_rejection_sampling and self._relaxed is None
        if is_tree or is_exact:
            return self._kernels.gumbel_argmax(scores, seeds, offsets)

        drafts, has_draft = _judged_drafts(verification)
        if self._uses_rejection_sampling:
            draft_probs = self._recorded_draft_probs(scores, slots, verification.rows.offset, drafts)
            draft_probs = draft_probs.where(has_draft[:, None], 0)
            drawn = draw_by_rejection(
                self._kernels, scores, drafts=drafts, draft_probs=draft_probs, seeds=seeds, offsets=offsets
            )
        else:
            drawn = self._kernels.gumbel_argmax(scores, seeds, offsets)

        if self._relaxed is None:
            return drawn
        is_greedy = filters.temperature == 0
        is_relaxed = has_draft & self._is_thinking[slots] & is_greedy
        return drafts.where(is_relaxed & self._relaxed.passes(logits, drafts), drawn)

    def _recorded_draft_probs(self, scores: Tensor, slots: Tensor, draft_indices: Tensor, drafts: Tensor) -> Tensor:
        """Returns the distribution that each row's draft was drawn from, in the `[rows, vocab]` shape of `scores`.

        A draft that was not drawn, such as one from the host, was certain, and so counts as one-hot.
        """
        assert self._draft_probs is not None
        one_hot = torch.zeros_like(scores).scatter(1, drafts[:, None], 1.0)
        recorded = self._draft_probs[slots, draft_indices.clamp(max=self.args.max_draft_len - 1)]
        return recorded.where(self._has_draft_probs[slots, None], one_hot)

    # Drafting for the next step

    def draw_drafts(self, logits: Tensor, slots: Tensor, positions: Tensor) -> DraftDraw:
        """Draws a draft of the token at each of `positions`, from a drafter's `[rows, vocab]` logits.

        It draws with the request's filters and from the right stream of noise. A drafter that draws a whole chain
        saves look-ups by taking `draw_settings` once, and giving them to `drawer` at each depth.
        """
        return self.drawer.draw(logits, self.draw_settings(slots, positions))

    def draw_settings(self, slots: Tensor, positions: Tensor) -> DrawSettings:
        """Returns what `drawer` needs for a draft at each of `positions`."""
        filters, seeds = self._filters_and_seeds(slots)
        return DrawSettings(
            temperature=filters.temperature,
            top_k=filters.top_k,
            top_p=filters.top_p,
            min_p=filters.min_p,
            seeds=seeds,
            offsets=noise.draft_offsets(positions, self._uses_rejection_sampling),
        )

    def rank_drafts(self, logits: Tensor, slots: Tensor, positions: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns the best `count` guesses at each of `positions`, and their log-probabilities of being right.

        Both are `[rows, count]`, best first; a tree is built from them. A sampled request's token is the argmax under
        noise that is known beforehand, so the guesses are ranked under that same noise.
        """
        num_candidates = min(self._vocab_size, max(_MIN_CANDIDATES, count))
        logprobs, candidates = self.drawer.as_wide_as_target(logits).log_softmax(-1).topk(num_candidates)

        # Add the target's noise, but do not let it lift a token that the request's filters exclude.
        filters, seeds = self._filters_and_seeds(slots)
        gumbel = self._kernels.gumbel_at(seeds, noise.target_offsets(positions), candidates)
        is_allowed = self._kernels.filter_logits(logprobs, filters).isfinite()
        gumbel = gumbel.where(is_allowed, gumbel.clamp(max=0))
        noisy = logprobs + filters.temperature[:, None] * gumbel

        # Renormalise, so that the candidates together hold the probability that they held without noise.
        correction = logprobs.logsumexp(-1) - noisy.logsumexp(-1)
        best_logprobs, best = (noisy + correction[:, None]).topk(count)
        return candidates.gather(1, best), best_logprobs.nan_to_num(-torch.inf).clamp(max=0)

    def record_draft_probs(self, slots: Tensor, probs: Tensor | None) -> None:
        """Keeps the `[requests, drafts, vocab]` distributions of new drafts, for the next step's rejection sampling.

        `None` means that the drafts were not drawn: nothing was left to chance.
        """
        if self._draft_probs is None:
            return
        self._has_draft_probs[slots] = torch.full_like(slots, probs is not None, dtype=torch.bool)
        if probs is not None:
            self._draft_probs[slots, : probs.shape[1]] = probs

    def forget_draft_probs(self, slot: int) -> None:
        """Drops a slot's recorded distributions, because drafts from the host have replaced its drafts."""
        if self._uses_rejection_sampling:
            self._has_draft_probs[slot].fill_(False)

    # Handing a step's tokens to the requests

    def update_requests(self, state: SampleState, requests: Sequence[SampledRequest | None]) -> None:
        """Commits each request's new tokens. `None` stands for a request that had no rows, or has since left.

        Every count is checked before any request changes.
        """
        # The state may have more entries than there are requests; those are padding.
        results = list(zip(requests, state.tokens.tolist(), state.counts.tolist(), strict=False))
        for request, _, count in results:
            if request is not None:
                self.check_accepted(request.id, count, request.num_predicted)
        for request, tokens, count in results:
            if request is not None:
                request.commit(tokens[:count])

    def check_accepted(self, request_id: int, count: int, num_predicted: int = 0) -> None:
        """Raises `AcceptanceBoundError` unless a request may gain `count` tokens in one step."""
        if not 1 <= count <= max(self.accepted_width, num_predicted + 1):
            raise AcceptanceBoundError(
                f"Request {request_id} accepted {count} tokens in one step, but the bound is 1 to "
                f"max_draft_len + 1 = {self.accepted_width}. The mode drafts deeper than it declared."
            )

    # Shared by verifying and drafting

    @property
    def _uses_rejection_sampling(self) -> bool:
        return self._draft_probs is not None

    def _filters_and_seeds(self, slots: Tensor) -> tuple[Filters, Tensor]:
        """Returns the filters and the seed of each row's request."""
        tables = (self._temperature, self._top_k, self._top_p, self._min_p, self._seeds)
        *filters, seeds = self._kernels.indexing.gather(tables, slots)
        return Filters(*filters), seeds


def _judged_drafts(verification: Verification) -> tuple[Tensor, Tensor]:
    """Returns the draft that each row of a chain judges, which is the next row's token, and whether there is one.

    Both are `[rows]`. A request's last row has no draft, and nor has padding; they get token 0.
    """
    rows = verification.rows
    num_drafts = rows.lengths[rows.sequence] - 1
    has_draft = rows.live & (rows.offset < num_drafts)
    columns = rows.offset.clamp(max=verification.drafts.shape[1] - 1)
    drafts = verification.drafts[rows.sequence, columns]
    return drafts * has_draft, has_draft
