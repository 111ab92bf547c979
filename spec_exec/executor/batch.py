"""The three records that carry a step through the loop. Each has one maker, and nobody changes it afterwards.

    Scheduler.schedule -> ScheduledBatch -> BatchIO -> StepResult -> Scheduler.update -> StepReport
                          what to run                  what came back                    what happened

Each holds one entry for each request of the step, in the same order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from spec_exec.executor.messages import DraftlessReason
from spec_exec.executor.requests.allocation import Allocation
from spec_exec.executor.requests.draft_record import DraftRecord, DraftSource
from spec_exec.executor.requests.output_processor import Delivery
from spec_exec.executor.requests.request import Request
from spec_exec.executor.runner.inputs import Snapshot
from spec_exec.samplers.logprobs import TokenLogprobs


@dataclass(frozen=True, slots=True, kw_only=True)
class ScheduledRequest:
    """One request's part in a step: a chunk of its prompt, or its anchor and the drafts to verify."""

    allocation: Allocation
    is_context: bool  # the rows are a chunk of the prompt, which is prefill
    num_rows: int  # what it adds to the step's rows
    num_logits: int  # how many of the last rows yield tokens; 0 in the middle of a prompt
    drafts: DraftRecord | None = None  # the newest that the host had seen, including any that get no row
    num_leaves: int = 0  # how many of the last drafts are leaves; if any are, all of `drafts` get a row
    why_no_drafts: DraftlessReason | None = None  # set if it decodes without a row for any draft

    # Set if the request's previous step is still in flight, so that the host has not seen the drafts to be verified.
    # The host then fixes only the batch's total of rows, and the device gives this request a number from this range.
    row_range: range | None = None

    # For a recurrent target: the snapshot that a new request starts from, and the next one that the device is to take.
    resumed_from: Snapshot | None = None
    next_snapshot: Snapshot | None = None

    # The drafter's work, which follows the verification in the same step.
    num_ingest_rows: int = 0  # the most rows that it adds to its cache
    draft_len: int = 0  # how deep it drafts for the next step
    why_no_next_drafts: DraftlessReason = "no_match"  # what to report if the next step then has no drafts

    @property
    def request(self) -> Request:
        return self.allocation.request

    @property
    def is_current(self) -> bool:
        """Whether the request has neither ended nor been preempted since it was scheduled."""
        return not self.allocation.is_released

    @property
    def max_rows(self) -> int:
        """The most rows that the device may give the request."""
        return self.row_range[-1] if self.row_range else self.num_rows

    @property
    def num_drafts(self) -> int:
        """The number of drafts that have a row."""
        return max(0, self.num_logits - 1)

    @property
    def num_predicted(self) -> int:
        """The number of drafts that have a row and come from the request's `prediction`."""
        is_predicted = self.drafts is not None and self.drafts.source is DraftSource.PREDICTION
        return self.num_drafts if is_predicted else 0

    @property
    def may_branch(self) -> bool:
        """Whether the drafts that have a row may be other than a chain."""
        if self.row_range is not None:  # the host has not seen them
            return True
        return self.drafts is not None and not self.drafts.is_chain_up_to(self.num_drafts)

    @property
    def backlog(self) -> int:
        """The number of rows that the drafter ingests beyond the step's own."""
        return max(0, self.num_ingest_rows - self.num_rows)


@dataclass(frozen=True, slots=True, kw_only=True)
class ScheduledBatch:
    """The input of a step. Prompt chunks come first, and then the decoding requests."""

    entries: tuple[ScheduledRequest, ...]
    released_slots: tuple[int, ...] = ()  # given back since the last batch; an entry may have taken one again
    window_pages: dict[int, int] = field(default_factory=dict)  # the window layers' page, for each that now has one
    num_admitted: int = 0
    num_preempted: int = 0
    # The planner's rule, which a drafter sees as `DraftBatch.go_on`. It takes the confidences of each drafting
    # pass, and returns whether to make another.
    keep_drafting: Callable[[Sequence[float]], bool] | None = None

    @property
    def has_options(self) -> bool:
        """Whether any request has its logits edited or scored, on the device or on the host."""
        requests = [entry.request for entry in self.entries]
        return any(
            request.has_edits or request.output.wants_logprobs or request.lacks_prompt_logprobs for request in requests
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestResult:
    """What a step computed for one request."""

    num_rows: int  # the rows that the device ran for it
    tokens: Sequence[int] = ()  # the accepted drafts, then the target's own token; -1 stands for non-finite logits
    num_draft_cached: int | None = None  # positions with valid drafter KV, if the drafter ran for this request
    next_drafts: DraftRecord | None = None  # for the next step to verify
    logprobs: Sequence[TokenLogprobs] = ()  # of `tokens`, if they were asked for
    prompt_logprobs: Sequence[TokenLogprobs] = ()  # of the prompt tokens that this step scored
    logits_error: Exception | None = None  # the cause of a token of -1, if that was an edit of the logits


class DeviceTimes(NamedTuple):
    """A step's durations, in seconds on the device's own clock."""

    busy: float = 0.0
    drafting: float = 0.0  # a part of `busy`
    idle: float = 0.0  # since the step before
    is_borrowed: bool = False  # they are those of a wider shape, whose graph the step ran as until it has its own


@dataclass(frozen=True, slots=True, kw_only=True)
class StepResult:
    """The output of a step, read back from the device into integers and lists."""

    entries: tuple[RequestResult, ...]
    draft_depth: int = 0  # how deep the drafter went
    times: DeviceTimes


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestReport:
    """What a step did for one request. Where `ScheduledRequest` has bounds, this has the exact values."""

    request: Request
    is_context: bool
    is_dropped: bool  # the request had left by the time the result came, so it got nothing from it
    start: int  # the position of its first row
    num_rows: int
    num_logits: int
    drafts: DraftRecord | None  # those that were at hand, of which the first `num_drafts` were verified
    why_no_drafts: DraftlessReason | None
    num_ingest_rows: int
    draft_len: int
    tokens: Sequence[int]  # all that the step yielded, including any after a stop
    delivery: Delivery  # the part of that which the caller gets

    @property
    def num_drafts(self) -> int:
        """The number of drafts that were verified."""
        return max(0, self.num_logits - 1)

    @property
    def num_judged(self) -> int:
        """The number of drafts that can be compared with `tokens`.

        Under exact matching a draft needs no row of its own for that, so the unverified ones count too.
        """
        if self.drafts is None or self.request.drafts_shape_output:
            return self.num_drafts
        return len(self.drafts.tokens)


@dataclass(frozen=True, slots=True, kw_only=True)
class StepReport:
    """The account of a finished step, which the planner learns from and the statistics are made of."""

    entries: tuple[RequestReport, ...]
    draft_depth: int
    times: DeviceTimes

    @property
    def applied(self) -> list[RequestReport]:
        """The entries of the requests that were still there to take their result."""
        return [entry for entry in self.entries if not entry.is_dropped]

    @property
    def is_steady(self) -> bool:
        """Whether the step only decoded: it had no prompt, and no backlog for the drafter."""
        return all(not entry.is_context and entry.num_ingest_rows <= entry.num_rows + 1 for entry in self.entries)
