"""A running request's place on the device, and how far it has got there."""

from dataclasses import dataclass

from spec_exec.executor.messages import DraftlessReason
from spec_exec.executor.requests.draft_record import DraftRecord
from spec_exec.executor.requests.request import Request


@dataclass(eq=False, slots=True, kw_only=True)
class Allocation:
    """A request's slot and KV pages, from its admission until it ends or is preempted.

    A preempted request gets a new allocation when it resumes. Only the scheduler package writes to one, and each group
    of fields below has a single writer there.
    """

    request: Request

    # Written by `CapacityScheduler`.
    slot: int  # its row in the device's tables
    pages: list[int]
    is_released: bool = False

    # Written by `scheduler/update.py`. They show the steps whose results have been applied, and not one in flight.
    num_cached: int  # positions with valid target KV
    num_draft_cached: int  # positions with valid drafter KV
    is_prefilling: bool = True
    drafts: DraftRecord | None = None  # those that follow the committed tokens
    why_no_drafts: DraftlessReason = "no_match"  # what to report if there are none

    # Written by `PagePool`.
    num_pages_published: int = 0
    num_draft_pages_published: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """Where a running request will stand when the next step starts.

    The values are exact, unless a step of this request is still in flight. Then they are bounds that hold however many
    of that step's drafts are accepted.
    """

    allocation: Allocation
    is_in_flight: bool
    min_start: int  # the position of its first row
    min_tokens: int  # its length
    max_unread_tokens: int  # tokens that the host has yet to read from the step in flight
    max_drafts: int  # drafts that are ready to be verified
    max_draft_lag: int  # positions by which the drafter's cache is behind the target's; -1 if it has seen the anchor
    why_no_drafts: DraftlessReason  # what to report if there are none

    @property
    def request(self) -> Request:
        return self.allocation.request

    @property
    def has_prompt_left(self) -> bool:
        """Whether some of its prompt has yet to be scheduled."""
        return self.allocation.is_prefilling and self.max_unread_tokens == 0

    @property
    def num_prompt_rows_left(self) -> int:
        """The number of tokens that a request with some prompt left has yet to have scheduled."""
        return len(self.request.tokens) - self.min_start
