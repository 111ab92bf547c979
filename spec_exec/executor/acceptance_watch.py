"""Notices a drafter that is being misread. The output stays right, so nothing else would show it."""

import logging
import math

from spec_exec.executor.scheduler import Work

logger = logging.getLogger(__name__)

# The share of steps that accept their first draft says more than the accept length, which grows with the draft's.
# The test drafters reach 0.7 or more, and nearly always 0.55 or less when read one slot or one layer off.
_POOR_SHARE = 0.62
_MIN_STEPS = 64


class AcceptanceWatch:
    """Warns once. It counts the device's drafts only, so that drafts from the host cannot hide them."""

    def __init__(self) -> None:
        self._steps = self._hits = self._accepted = 0
        self._has_warned = False
        self._pending: list[tuple[Work, int]] = []

    def before_step(self, batch: list[Work]) -> None:
        own = (work for work in batch if work.num_drafts and not work.residence.host_drafts)
        self._pending = [] if self._has_warned else [(work, work.request.completion.num_accepted) for work in own]

    def after_step(self) -> None:
        for work, before in self._pending:
            if not (completion := work.request.completion).is_finished:  # a stop may have cut the step short
                self._steps += 1
                self._hits += completion.num_accepted > before
                self._accepted += completion.num_accepted - before
        self._pending = []
        if self._has_warned or self._steps < _MIN_STEPS:
            return
        if (share := self._hits / self._steps) + 1 / math.sqrt(self._steps) < _POOR_SHARE:  # two standard errors
            self._has_warned = True
            logger.warning(
                "The drafter's accept length is only %.2f, and %.0f%% of its first drafts were wrong in %d steps. It "
                "may be misread, or not suit this target or text. Check it with `spec-exec inspect MODEL --probe`, "
                "and the same --draft or --config.",
                *(1 + self._accepted / self._steps, 100 * (1 - share), self._steps),
            )
