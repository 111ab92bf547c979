"""TensorRT-LLM's acceptance cut-off, which ends drafting for good."""

import logging
from collections import deque

from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.executor.batch import ScheduledBatch, ScheduledRequest
from spec_exec.executor.requests.draft_record import DraftSource

logger = logging.getLogger(__name__)


class Cutoff:
    """Takes the mean over a window of steps: of accepted over verified drafts, or of the accept length."""

    def __init__(self, config: DecodingBaseConfig) -> None:
        self._by_length = config.acceptance_length_threshold is not None
        self._is_planned = config.adaptive
        self._threshold = config.acceptance_rate_threshold or config.acceptance_length_threshold or 0.0
        self._window = deque[float](maxlen=config.acceptance_rate_window_size if self._threshold else 0)
        self._total = 0.0

    def is_reached(self, plan: ScheduledBatch) -> bool:
        window = self._window
        batch = [work for work in plan.work if window.maxlen and _verifies_the_mode(work)]
        if not batch:
            return False
        if self._by_length:
            value = sum(map(self._accept_length, batch)) / len(batch)
        else:
            value = sum(len(work.tokens) - 1 for work in batch) / sum(work.num_drafts for work in batch)
        self._total += value - (window[0] if len(window) == window.maxlen else 0)
        window.append(value)
        if len(window) != window.maxlen or (mean := self._total / len(window)) >= self._threshold:
            return False
        logger.warning(
            "Drafting has stopped for good: the acceptance %s of the last %d steps was %.2f, which is under %g.",
            *("length" if self._by_length else "rate", len(window), mean, self._threshold),
        )
        return True

    def _accept_length(self, work: ScheduledRequest) -> int:
        """A draft that was right as far as the planner let it go gets the benefit of the doubt."""
        was_cut_short = self._is_planned and len(work.tokens) > work.num_drafts
        return work.request.max_draft_len + 1 if was_cut_short else len(work.tokens)


def _verifies_the_mode(work: ScheduledRequest) -> bool:
    return bool(
        work.num_drafts and work.tokens and work.proposal and work.proposal.source is not DraftSource.PREDICTION
    )
