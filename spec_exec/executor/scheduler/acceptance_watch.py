"""Notices a drafter that is being misread. The output stays right, so nothing else would show it."""

import logging
import math

from spec_exec.executor.batch import ScheduledRequest
from spec_exec.executor.planner import TRIAL_STEPS
from spec_exec.executor.requests.draft_record import DraftSource

logger = logging.getLogger(__name__)

# The share of steps that accept their first draft says more than the accept length, which grows with the draft's.
# The test drafters reach 0.7 or more, and nearly always 0.55 or less when read one slot or one layer off.
_POOR_SHARE = 0.62
_MIN_STEPS = 64
_HOPELESS_SHARE = 0.2  # needs fewer steps, which is as well: the planner will give such a drafter few more


class AcceptanceWatch:
    """Warns once."""

    def __init__(self) -> None:
        self._steps = self._hits = self._tokens = 0
        self._has_warned = False

    def observe(self, work: ScheduledRequest) -> None:
        """Counts only steps that test the drafter fairly: its own drafts, and no request option that thwarts them."""
        request = work.request
        proposal = work.proposal
        if self._has_warned or proposal is None or proposal.source is not DraftSource.DEVICE or not work.num_judged:
            return
        if request.editor or (request.params.temperature or 0) > 1:
            return
        self._steps += 1
        self._hits += proposal.tokens[0] == work.tokens[0]
        self._tokens += len(work.tokens)
        share = self._hits / self._steps
        is_poor = self._steps >= _MIN_STEPS and share + 1 / math.sqrt(self._steps) < _POOR_SHARE  # two standard errors
        if is_poor or (self._steps >= TRIAL_STEPS and share < _HOPELESS_SHARE):
            self._has_warned = True
            logger.warning(
                "The drafter's accept length is only %.2f, and its best first guess was wrong in %.0f%% of %d steps. "
                "This text may be hard for it, or it may be misread. `spec-exec inspect MODEL --probe`, with the same "
                "--draft or --config, tells which.",
                *(self._tokens / self._steps, 100 * (1 - share), self._steps),
            )
