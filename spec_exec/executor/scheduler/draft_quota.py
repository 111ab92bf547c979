"""How many of each decoding request's drafts get a row, while one batch is being put together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from spec_exec.executor.messages import DraftlessReason
from spec_exec.executor.requests.allocation import Progress


@dataclass(slots=True)
class DraftQuota:
    """The number of drafts that one request may verify. It starts at all of them, and each limit can only lower it."""

    progress: Progress
    num_drafts: int
    why_no_drafts: DraftlessReason  # what to report if that ends at 0
    # Further drafts that fit, but that the planner gave no row. With the overlap scheduler, the device sees newer
    # confidences than the planner did, and may give them rows that it takes from other requests.
    num_spare_drafts: int = 0

    @classmethod
    def of(cls, progress: Progress) -> Self:
        """Returns a quota for all the drafts that a request has."""
        return cls(progress, progress.max_drafts, progress.why_no_drafts)

    @property
    def num_rows(self) -> int:
        """The request's rows in the step: one for its anchor, and one for each draft."""
        return 1 + self.num_drafts

    def limit_to(self, count: int) -> None:
        """Applies a hard limit, which holds for the spare drafts too."""
        if count < self.num_drafts:
            self.num_drafts = count
            self.why_no_drafts = "token_budget"
        self.num_spare_drafts = min(self.num_spare_drafts, count - self.num_drafts)

    def keep_likeliest(self, count: int) -> None:
        """Applies the planner's choice. The drafts that it passes over become spare."""
        self.num_spare_drafts = self.num_drafts - count
        if count < self.num_drafts:
            self.num_drafts = count
            self.why_no_drafts = "unlikely_drafts"


def share_rows_evenly(quotas: Sequence[DraftQuota], num_rows: int, cap: int | None) -> None:
    """Limits the quotas to `num_rows` in all, and to `cap` each. What a short draft leaves goes to the longer ones."""
    shortest_first = sorted(quotas, key=lambda quota: quota.num_drafts)
    for index, quota in enumerate(shortest_first):
        fair_share = num_rows // (len(quotas) - index)
        quota.limit_to(fair_share if cap is None else min(fair_share, cap))
        num_rows -= quota.num_drafts
