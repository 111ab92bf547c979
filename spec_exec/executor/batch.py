"""What the scheduler hands to a step, and what it needs to know of the mode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from spec_exec.executor.messages import DraftlessReason, UncapturedReason
from spec_exec.executor.requests.draft_record import DraftRecord
from spec_exec.executor.requests.request import Allocation, Request, Unsettled


@dataclass(slots=True)
class ScheduledRequest:
    """One request's part in a step."""

    request: Request
    residence: Allocation
    start: int  # the first row's position
    num_rows: int  # a prompt chunk, or the anchor and its drafts
    num_logits: int  # the last rows, which yield tokens; 0 in the middle of a prompt
    is_context: bool
    proposal: DraftRecord | None = None  # all drafts that were at hand
    draftless: DraftlessReason | None = None  # why it decodes without any
    num_ingest_rows: int = 0  # an upper bound on the rows for the drafter's cache
    draft_len: int = 0  # drafts to make for the next step
    max_draft_len: int = 0  # and the most that would be allowed
    # Behind an unsettled step the device chooses from these. Until it has, `num_rows` is this request's part of the
    # total, `start` a lower bound, and `proposal` that of the step before.
    row_range: range | None = None
    tokens: Sequence[int] = ()  # once it has settled: those that it yielded, before any stop

    @property
    def is_current(self) -> bool:
        """The request has neither ended nor been preempted since."""
        return self.request.residence is self.residence

    @property
    def most_rows(self) -> int:
        return self.row_range[-1] if self.row_range else self.num_rows

    @property
    def backlog(self) -> int:
        """Rows that the drafter ingests beyond the step's own."""
        return max(0, self.num_ingest_rows - self.num_rows)

    @property
    def num_drafts(self) -> int:
        return max(0, self.num_logits - 1)

    @property
    def num_judged(self) -> int:
        """Drafts that can be held against `tokens`. Under exact matching, one needs no row of its own for that."""
        if self.proposal is None or self.request.drafts_shape_output:
            return self.num_drafts
        return len(self.proposal.tokens)

    def foresee(self) -> Unsettled:
        """What is sure of its outcome while it is in flight."""
        held = self.residence
        yields = self.num_logits > 0
        lag = max(0, held.num_cached + self.most_rows - held.num_draft_cached) - self.num_ingest_rows
        return Unsettled(
            least_cached=self.num_rows if self.is_context else 1,
            most_tokens=int(yields) if self.is_context else self.most_rows,
            draft_lag=-1 if self.draft_len else max(lag, -yields),
            draft_len=self.draft_len,
        )

    def take_rows(self, num_rows: int) -> None:
        """Takes the number of rows that the device ran, just before the request gets its tokens."""
        held = self.residence
        request = self.request
        if self.row_range:
            self.num_ingest_rows = self.num_ingest_rows and num_rows + self.backlog
            self.start = held.num_cached
            self.proposal = held.proposal
            self.num_rows = num_rows
            self.num_logits = num_rows
            if num_rows > 1:
                self.draftless = None
            elif self.most_rows > 1:
                self.draftless = "unlikely_drafts" if request.useful_drafts(len(request.tokens)) else "last_token"
        held.num_drafts = self.num_drafts


class DeviceTimes(NamedTuple):
    """Seconds on the device's own clock."""

    busy: float = 0.0
    drafting: float = 0.0  # a part of `busy`
    idle: float = 0.0  # since the step before


@dataclass(slots=True)
class ScheduledBatch:
    work: list[ScheduledRequest] = field(default_factory=list)
    num_admitted: int = 0
    num_preempted: int = 0
    go_on: Callable[[Sequence[float]], bool] | None = None  # asked after each drafting pass, with its confidences
    uncaptured: UncapturedReason | None = None  # once it is launched: why it is not a graph
    depth: int = 0  # once it has settled: how deep the drafter went
    times: DeviceTimes = field(default_factory=DeviceTimes)  # likewise

    @property
    def is_steady(self) -> bool:
        """It only decodes: there is no prompt, and no backlog for the drafter."""
        return all(not work.is_context and work.num_ingest_rows <= work.num_rows + 1 for work in self.work)


@dataclass(frozen=True)
class DraftingSpec:
    """The defaults are plain decoding."""

    max_draft_len: int = 0
    draft_len_at: Callable[[int], int] = lambda batch_size: 0
    on_device: bool = False
    may_lag: bool = True  # false for a drafter that reads target states, which are gone after their step
    width: int = 0  # cache positions that drafting writes, counted from the anchor
    overhang: int = 0  # positions that drafts may take up past a request's last token
    tree_nodes: int = 0  # the most drafts of a tree; 0 for chains
    stops_early: bool = False  # the drafter heeds `ScheduledBatch.go_on`
