"""The host's record of a request: integers and lists, no tensors."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from spec_exec.config.sampling_params import SamplingParams
from spec_exec.executor.messages import DEFAULT_PRIORITY, DraftlessReason, ExecutorResponse
from spec_exec.executor.requests.draft_record import DraftRecord, DraftSource
from spec_exec.executor.requests.output_processor import OutputProcessor
from spec_exec.executor.requests.prediction import Prediction
from spec_exec.samplers.logits_processing import LogitEditor

logger = logging.getLogger(__name__)

Listener = Callable[[ExecutorResponse], None]


class Unsettled(NamedTuple):
    """Bounds on what a step in flight does for a request."""

    least_cached: int  # positions that it adds to the target's cache
    most_tokens: int  # 0 in the middle of a prompt, and else it yields at least one
    draft_lag: int  # at most, afterwards
    draft_len: int


@dataclass(eq=False, slots=True)
class Allocation:
    """A request's hold on the device, from admission until it finishes or is preempted."""

    slot: int
    pages: list[int]
    num_cached: int  # positions with valid target KV
    num_draft_cached: int  # positions with valid drafter KV
    is_prefilling: bool = True
    is_uploaded: bool = False
    num_pages_uploaded: int = 0
    num_pages_published: int = 0
    num_draft_pages_published: int = 0
    num_drafts: int = 0  # ready for the next step; once it is scheduled, those that it verifies
    proposal: DraftRecord | None = None  # those drafts, and any that were cut
    why_no_drafts: DraftlessReason = "no_match"
    unsettled: Unsettled | None = None  # for the scheduler: the fields above do not show that step yet
    num_spare_drafts: int = 0  # past `num_drafts`: the planner pays for no row for them, but the device may find one

    @property
    def next_start(self) -> int:
        """At least."""
        return self.num_cached + (self.unsettled.least_cached if self.unsettled else 0)

    @property
    def most_new_tokens(self) -> int:
        """That the host has yet to hear of."""
        return self.unsettled.most_tokens if self.unsettled else 0

    @property
    def has_prompt_left(self) -> bool:
        return self.is_prefilling and not self.most_new_tokens

    @property
    def draft_lag(self) -> int:
        """By how many positions the drafter's cache is behind the target's; below 0 if it has seen the anchor."""
        return self.unsettled.draft_lag if self.unsettled else self.num_cached - self.num_draft_cached

    @property
    def host_drafts(self) -> list[int] | None:
        return self.proposal.tokens if self.proposal and self.proposal.source is not DraftSource.DEVICE else None

    @property
    def are_predicted(self) -> bool:
        return self.proposal is not None and self.proposal.source is DraftSource.PREDICTION

    def cut_drafts(self, count: int, reason: DraftlessReason) -> None:
        if count < self.num_drafts:
            self.num_drafts = count
            self.why_no_drafts = reason
        self.num_spare_drafts = min(self.num_spare_drafts, count - self.num_drafts)


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    id: int
    tokens: list[int]  # the prompt, then the delivered output
    prompt_len: int
    max_len: int
    max_draft_len: int
    params: SamplingParams
    seed: int
    completion: OutputProcessor
    editor: LogitEditor | None = None
    prediction: Prediction | None = None
    priority: float = DEFAULT_PRIORITY
    cache_salt: str | None = None
    streaming: bool = False
    listener: Listener | None = None
    residence: Allocation | None = None
    page_keys: list[bytes] = field(default_factory=list)  # filled in as far as they were needed
    drafts_shape_output: bool = False  # as under rejection sampling
    draft_hits: float = 0.0  # fading sums, which the planner keeps
    expected_draft_hits: float = 0.0

    @property
    def needs_full_drafts(self) -> bool:
        """Timings must not change the tokens of a seeded or greedy request."""
        return self.drafts_shape_output and (self.params.seed is not None or self.params.is_greedy)

    @property
    def running(self) -> Allocation:
        if self.residence is None:
            raise RuntimeError(f"request {self.id} is not running")
        return self.residence

    @property
    def least_tokens(self) -> int:
        """Its length at the start of the next step, at least."""
        return len(self.tokens) + (self.running.most_new_tokens > 0)

    @property
    def num_predicted(self) -> int:
        return self.running.num_drafts * self.running.are_predicted

    @property
    def needs_logits(self) -> bool:
        return self.editor is not None or self.completion.wants_logprobs

    @property
    def lacks_prompt_logprobs(self) -> bool:
        scored = self.completion.prompt_logprobs
        return scored is not None and len(scored) < self.prompt_len

    def useful_drafts(self, num_tokens: int) -> int:
        """The most drafts worth verifying at that length. The last token is always the target's own."""
        return max(0, min(self.max_draft_len, self.max_len - num_tokens - 1))

    def commit(self, tokens: list[int]) -> None:
        residence = self.running
        self.tokens += self.completion.add_step(
            tokens, residence.num_drafts, self.max_draft_len, residence.are_predicted
        )
        residence.num_cached = len(self.tokens) - 1
        residence.is_prefilling = False
        residence.num_drafts = 0
        residence.proposal = None

    def respond(self) -> None:
        response = self.completion.take_response(self.id, self.prompt_len)
        try:
            if self.listener is not None:
                self.listener(response)
        except Exception:  # one caller's callback must not stop the loop that serves the rest
            logger.exception("The listener of request %d failed", self.id)
