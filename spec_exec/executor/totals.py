"""What all steps so far add up to. Unlike a request's own statistics, it grows while the request still runs."""

import itertools
from collections import Counter

from spec_exec.executor.batch import ScheduledBatch, StepReport
from spec_exec.executor.messages import ExecutorTotals


class Totals:
    """The running counts behind `ExecutorTotals`. Only the executor's thread uses them."""

    def __init__(self) -> None:
        self._num_tokens = 0
        self._num_preemptions = 0
        self._rounds_by_depth = Counter[int]()
        self._rounds_by_accepted = Counter[int]()

    def add(self, batch: ScheduledBatch, report: StepReport) -> None:
        """Counts a finished step."""
        for scheduled, entry in zip(batch.entries, report.entries, strict=True):
            delivery = entry.delivery
            self._num_tokens += delivery.num_tokens
            if delivery.num_tokens and not entry.is_context:
                depth = min(delivery.num_drafted, entry.num_drafts - scheduled.num_leaves)
                if not scheduled.num_predicted:
                    depth = min(depth, entry.request.max_draft_len)  # a tree has more nodes than it is deep
                self._rounds_by_depth[depth] += 1
                self._rounds_by_accepted[delivery.num_accepted] += 1

    def add_preemptions(self, count: int) -> None:
        self._num_preemptions += count

    def snapshot(self) -> ExecutorTotals:
        max_depth = max([0, *self._rounds_by_depth, *self._rounds_by_accepted])
        return ExecutorTotals(
            generated_tokens=self._num_tokens,
            preemptions=self._num_preemptions,
            decoding_rounds=self._rounds_by_depth.total(),
            drafted_by_position=_reaching_each_position(self._rounds_by_depth, max_depth),
            accepted_by_position=_reaching_each_position(self._rounds_by_accepted, max_depth),
        )


def _reaching_each_position(rounds_by_length: Counter[int], max_length: int) -> tuple[int, ...]:
    """Returns counts of which entry j is the number of rounds that were longer than j."""
    longest_first = [rounds_by_length[length] for length in range(max_length, 0, -1)]
    return tuple(itertools.accumulate(longest_first))[::-1]
