"""TensorRT-LLM's acceptance cut-off, which ends drafting for good once too few drafts are accepted."""

import logging
from collections import deque
from collections.abc import Sequence

from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.executor.batch import RequestReport, StepReport
from spec_exec.executor.requests.draft_record import DraftSource

logger = logging.getLogger(__name__)


class AcceptanceCutoff:
    """A moving average of the acceptance rate, or of the accept length, held against the configured threshold."""

    def __init__(self, config: DecodingBaseConfig) -> None:
        self.is_reached = False
        self._by_length = config.acceptance_length_threshold is not None
        self._is_planned = config.adaptive
        self._threshold = config.acceptance_rate_threshold or config.acceptance_length_threshold or 0.0
        self._window_size = config.acceptance_rate_window_size if self._threshold else 0
        self._window = deque[float]()  # one value for each recent step that verified the mode's drafts
        self._window_total = 0.0

    def observe(self, report: StepReport) -> None:
        """Adds a step to the window, and sets `is_reached` if the window is full and its mean is too low."""
        if self.is_reached or not self._window_size:
            return
        entries = [entry for entry in report.entries if _verified_the_modes_drafts(entry)]
        if not entries:
            return

        value = self._acceptance(entries)
        oldest = self._window.popleft() if len(self._window) == self._window_size else 0
        self._window.append(value)
        self._window_total += value - oldest

        mean = self._window_total / len(self._window)
        if len(self._window) == self._window_size and mean < self._threshold:
            self.is_reached = True
            logger.warning(
                "Drafting has stopped for good: the acceptance %s of the last %d steps was %.2f, which is under %g.",
                "length" if self._by_length else "rate",
                self._window_size,
                mean,
                self._threshold,
            )

    def _acceptance(self, entries: Sequence[RequestReport]) -> float:
        """Returns one step's mean accept length, or the share of its verified drafts that were accepted."""
        if self._by_length:
            return sum(self._accept_length(entry) for entry in entries) / len(entries)
        num_accepted = sum(len(entry.tokens) - 1 for entry in entries)
        return num_accepted / sum(entry.num_drafts for entry in entries)

    def _accept_length(self, entry: RequestReport) -> int:
        """Returns a request's accept length. With the planner, a step that rejects no draft counts as full length."""
        was_cut_short = self._is_planned and len(entry.tokens) > entry.num_drafts
        return entry.request.max_draft_len + 1 if was_cut_short else len(entry.tokens)


def _verified_the_modes_drafts(entry: RequestReport) -> bool:
    if entry.drafts is None or entry.drafts.source is DraftSource.PREDICTION:
        return False
    return entry.num_drafts > 0 and len(entry.tokens) > 0
