"""The choice of which of the drafts at hand get a row in the next step."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from spec_exec.executor.planner.forecast import CostContext


class Candidates(NamedTuple):
    """One request's drafts, of which only a prefix can be verified."""

    request_index: int
    context_len: int
    survival: Sequence[float]  # each draft's probability of being accepted


class _Draft(NamedTuple):
    """One draft in the queue for rows."""

    priority: float  # the lowest value up to it in its request, so that it never ranks above an earlier draft
    value: float  # in tokens: its survival, less the cost of its attention
    request_index: int


def select_drafts(
    context: CostContext, requests: Sequence[Candidates], num_rows: int, *, stop_at_first_loss: bool
) -> list[int]:
    """Returns the request of each draft that gets a row, in a step that has `num_rows` already.

    Rows go to the likeliest drafts first, up to where the total gain is highest.

    With `stop_at_first_loss`, the search stops at the first row that costs more than it gains. Looking past that row
    would let a draft's successors, which depend on it, decide whether it is verified. Under rejection sampling, that
    would change the output's distribution.
    """
    cost_per_key = context.tokens_per_second * context.costs.verify.scores
    queue = []
    for request in requests:
        values = [survival - cost_per_key * request.context_len for survival in request.survival]
        for priority, value in zip(accumulate(values, min), values, strict=True):
            queue.append(_Draft(priority, value, request.request_index))
    queue.sort(key=lambda draft: -draft.priority)  # stable, so a draft never comes before its parent

    gain = 0.0
    best_gain = 0.0
    best_count = 0
    for index, draft in enumerate(queue):
        gain += draft.value - context.row_cost(num_rows + index, context_len=0)
        if gain > best_gain:
            best_gain = gain
            best_count = index + 1
        elif stop_at_first_loss or draft.priority <= 0:
            break
    return [draft.request_index for draft in queue[:best_count]]
