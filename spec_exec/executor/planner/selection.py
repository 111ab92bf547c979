"""Which of the drafts at hand get a row."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from spec_exec.executor.planner.forecast import CostContext


class Candidate(NamedTuple):
    """A request's drafts, of which only a prefix can be verified."""

    request: int
    context: int
    survival: Sequence[float]  # of each: the chance that it is accepted


def select(market: CostContext, candidates: Sequence[Candidate], num_rows: int, is_blind: bool) -> list[int]:
    """Rows go to the likeliest drafts first, up to where the total gain is highest. Returns each row's request.

    A blind choice stops at the first row that loses. Looking past it would let a draft's successors, which depend on
    it, decide whether it is verified, and under rejection sampling that changes the output's distribution.
    """
    per_key = market.rate * market.prices.verify.scores
    queue = []
    for request, context, survival in candidates:
        values = [chance - per_key * context for chance in survival]
        queue += [(rank, value, request) for rank, value in zip(accumulate(values, min), values, strict=True)]
    queue.sort(key=lambda entry: -entry[0])  # stable, so a draft never comes before its parent

    gain = 0.0
    best_gain = 0.0
    best_count = 0
    for count, (rank, value, _) in enumerate(queue, 1):
        gain += value - market.row_price(num_rows + count - 1, 0)
        if gain > best_gain:
            best_gain = gain
            best_count = count
        elif is_blind or rank <= 0:
            break
    return [request for _, _, request in queue[:best_count]]
