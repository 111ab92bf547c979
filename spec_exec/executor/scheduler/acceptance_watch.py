"""Warns when so few drafts are right that the drafter may have been misread, which the output would not show."""

import logging
import math

from spec_exec.executor.batch import RequestReport
from spec_exec.executor.planner import TRIAL_STEPS
from spec_exec.executor.requests.draft_record import DraftSource

logger = logging.getLogger(__name__)

# The share of steps that accept their first draft says more than the accept length, which grows with the draft's.
# The test drafters reach 0.7 or more, and nearly always 0.55 or less when read one position or one layer off.
_POOR_SHARE = 0.62
_MIN_STEPS = 64
# A hopeless drafter is reported after `TRIAL_STEPS`, since the planner will give it few more than those.
_HOPELESS_SHARE = 0.2


class AcceptanceWatch:
    """A count of how often the drafter's first draft is right. It warns once if that is too seldom."""

    def __init__(self) -> None:
        self._num_steps = 0
        self._num_first_hits = 0
        self._num_tokens = 0
        self._has_warned = False

    def observe(self, entry: RequestReport) -> None:
        """Counts a request's step, if it tested the drafter fairly: on its own drafts, with no option against it."""
        drafts = entry.drafts
        if self._has_warned or drafts is None or drafts.source is not DraftSource.DEVICE or not entry.num_judged:
            return
        if entry.request.has_edits or (entry.request.params.temperature or 0) > 1:
            return
        self._num_steps += 1
        self._num_tokens += len(entry.tokens)
        if drafts.tokens[0] == entry.tokens[0]:
            self._num_first_hits += 1
        self._warn_if_poor()

    def _warn_if_poor(self) -> None:
        share = self._num_first_hits / self._num_steps
        margin = 1 / math.sqrt(self._num_steps)  # two standard errors
        is_poor = self._num_steps >= _MIN_STEPS and share + margin < _POOR_SHARE
        is_hopeless = self._num_steps >= TRIAL_STEPS and share < _HOPELESS_SHARE
        if is_poor or is_hopeless:
            self._has_warned = True
            logger.warning(
                "The drafter's accept length is only %.2f, and its best first guess was wrong in %.0f%% of %d steps. "
                "This text may be hard for it, or it may be misread. `spec-exec inspect MODEL --probe`, with the same "
                "--draft or --config, tells which.",
                self._num_tokens / self._num_steps,
                100 * (1 - share),
                self._num_steps,
            )
