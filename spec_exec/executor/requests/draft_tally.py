"""The counts behind a request's `SpeculativeDecodingStats`."""

import itertools
from collections import Counter

from spec_exec.executor.messages import DraftlessReason, SpeculativeDecodingStats


class DraftTally:
    """What speculation has done for one request so far."""

    def __init__(self) -> None:
        self._num_drafted = 0
        self._steps_by_accepted: list[int] = []  # entry j counts the steps that accepted exactly j drafts
        self._steps_by_depth = Counter[int]()
        self._draftless_steps = Counter[DraftlessReason]()
        self._num_predicted = 0
        self._num_predicted_accepted = 0

    def add_draftless_step(self, reason: DraftlessReason) -> None:
        """Counts a decoding step that verified no draft."""
        self._draftless_steps[reason] += 1

    def add_step(self, *, num_drafts: int, depth: int, num_accepted: int, was_cut: bool, are_predicted: bool) -> int:
        """Counts a step that verified drafts, and returns how many of them count as drafted.

        `was_cut` says that a stop ended the request within the step's tokens. The drafts after it count as never made.
        """
        num_entries = max(depth, num_accepted) + 1
        self._steps_by_accepted += [0] * (num_entries - len(self._steps_by_accepted))
        self._steps_by_accepted[num_accepted] += 1
        self._steps_by_depth[num_accepted if was_cut else depth] += 1

        num_drafted = num_accepted if was_cut else num_drafts
        self._num_drafted += num_drafted
        if are_predicted:
            self._num_predicted += num_drafted
            self._num_predicted_accepted += num_accepted
        return num_drafted

    def snapshot(self) -> SpeculativeDecodingStats:
        """Returns the totals, in the form that a response carries."""
        max_depth = len(self._steps_by_accepted) - 1
        deepest_first = [self._steps_by_depth[depth] for depth in range(max_depth, 0, -1)]
        at_least_as_deep = list(itertools.accumulate(deepest_first))
        return SpeculativeDecodingStats(
            total_draft_tokens=self._num_drafted,
            acceptance_histogram=tuple(self._steps_by_accepted),
            drafted_by_position=tuple(reversed(at_least_as_deep)),
            accepted_prediction_tokens=self._num_predicted_accepted,
            rejected_prediction_tokens=self._num_predicted - self._num_predicted_accepted,
            draftless_steps=dict(self._draftless_steps),
        )
