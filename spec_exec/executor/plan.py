"""What the scheduler hands to a step, and what it needs to know of the mode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from spec_exec.executor.messages import DraftlessReason
from spec_exec.executor.proposal import Proposal
from spec_exec.executor.request import Request, Residence


@dataclass(slots=True)
class Work:
    """One request's part in a step."""

    request: Request
    residence: Residence
    start: int  # the first row's position
    num_rows: int  # a prompt chunk, or the anchor and its drafts
    num_logits: int  # the last rows, which yield tokens; 0 in the middle of a prompt
    is_context: bool
    proposal: Proposal | None = None  # all drafts that were at hand
    draftless: DraftlessReason | None = None  # why it decodes without any
    num_ingest_rows: int = 0  # an upper bound on the rows for the drafter's cache
    draft_len: int = 0  # drafts to make for the next step
    max_draft_len: int = 0  # and the most that would be allowed
    tokens: Sequence[int] = ()  # once it has settled: those that it yielded, before any stop

    @property
    def num_drafts(self) -> int:
        return max(0, self.num_logits - 1)

    @property
    def num_judged(self) -> int:
        """Drafts that can be held against `tokens`. Under exact matching, one needs no row of its own for that."""
        if self.proposal is None or self.request.drafts_shape_output:
            return self.num_drafts
        return len(self.proposal.tokens)


@dataclass(slots=True)
class Plan:
    work: list[Work] = field(default_factory=list)
    num_admitted: int = 0
    num_preempted: int = 0
    go_on: Callable[[Sequence[float]], bool] | None = None  # asked after each drafting pass, with its confidences
    depth: int = 0  # once it has settled: how deep the drafter went

    @property
    def is_steady(self) -> bool:
        """It only decodes: there is no prompt, and no backlog for the drafter."""
        return all(not work.is_context and work.num_ingest_rows <= work.num_rows + 1 for work in self.work)


@dataclass(frozen=True)
class Drafting:
    """The defaults are plain decoding."""

    max_draft_len: int = 0
    draft_len_at: Callable[[int], int] = lambda batch_size: 0
    on_device: bool = False
    may_lag: bool = True  # false for a drafter that reads target states, which are gone after their step
    width: int = 0  # cache positions that drafting writes, counted from the anchor
    overhang: int = 0  # positions that drafts may take up past a request's last token
    is_tree: bool = False
    stops_early: bool = False  # the drafter heeds `Plan.go_on`
