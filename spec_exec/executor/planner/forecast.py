"""Chooses the depth of drafting: before the drafts exist (`forecast`), and between drafting passes (`KeepDrafting`)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spec_exec.executor.planner.calibration import LaterDrafts, WeightedProbability
from spec_exec.executor.planner.costs import CostEstimate
from spec_exec.executor.planner.drafting_spec import DraftingSpec


@dataclass(frozen=True, kw_only=True)
class CostContext:
    """What the planner needs to weigh tokens against time for the present batch.

    A choice gains the tokens that it is expected to add, less `tokens_per_second` times the seconds that it takes.
    """

    costs: CostEstimate
    tokens_per_second: float = 0.0  # that the batch makes in the long run
    num_requests: int = 0
    num_keys: int = 0  # of context, over all requests
    first_drafts: Sequence[WeightedProbability] = ()  # how a next draft is likely to fare; the weights sum to 1

    def row_cost(self, num_rows: int, context_len: float) -> float:
        """Returns the cost, in tokens, of adding one verified row to a step of `num_rows`."""
        return self.tokens_per_second * (self.costs.next_row(num_rows) + self.costs.verify.scores * context_len)


class Forecast(NamedTuple):
    """The best depth of drafting for the present batch, and what it is expected to save."""

    depth: int  # 0 if drafting does not pay
    seconds_saved: float  # for each request and step


def forecast(context: CostContext, drafting: DraftingSpec, later_drafts: LaterDrafts) -> Forecast:
    """Tries every depth, and at each depth every number of rows, on drafts like the recent ones."""
    costs = context.costs
    num_requests = context.num_requests
    num_keys = context.num_keys
    rate = context.tokens_per_second
    depths = np.arange(1, drafting.max_draft_len + 1)

    # A candidate is one class of first drafts, continued to one depth. Rows go to the likeliest candidates first.
    first_probabilities, weights = np.array(context.first_drafts).T
    later_probability = later_drafts.probability(first_probabilities @ weights)
    survival = (first_probabilities * later_probability ** (depths[:, None] - 1)).ravel()  # [candidates]
    best_first = np.argsort(-survival)
    is_drafted = best_first // len(weights) < depths[:, None]  # [depths, candidates]
    candidate_rows = np.where(is_drafted, np.tile(weights * num_requests, len(depths))[best_first], 0)

    # What verifying the first so many candidates yields and takes. All three are [depths, candidates].
    tokens = (candidate_rows * survival[best_first]).cumsum(1)
    rows = candidate_rows.cumsum(1)
    verify_seconds = (
        costs.rows(num_requests + rows)
        - costs.rows(np.array([num_requests]))
        + rows * costs.verify.scores * num_keys / num_requests
    )

    pass_seconds = costs.drafting_pass(num_requests, num_keys)
    draft_seconds = costs.draft.proposes + costs.draft.requests * num_requests + depths * pass_seconds  # [depths]
    if drafting.may_lag:  # a drafter that may not lag ingests anyway
        draft_seconds += costs.draft.ingests + costs.ingest(num_requests, num_keys / num_requests)

    gains = (tokens - rate * verify_seconds).max(1) - rate * draft_seconds  # [depths], in tokens
    best_gain = float(gains.max())
    if best_gain <= 0:
        return Forecast(depth=0, seconds_saved=0.0)
    return Forecast(depth=int(depths[gains.argmax()]), seconds_saved=best_gain / rate / num_requests)


@dataclass(slots=True, kw_only=True)
class GrowingChain:
    """One request's drafts, while they are being made."""

    max_depth: int
    survival: float  # the probability that the newest draft is verified and accepted
    calibrate: Callable[[float], float]  # turns a confidence into a probability


class KeepDrafting:
    """The rule that ends one step's drafting passes, once another is no longer worth its time."""

    def __init__(self, context: CostContext, chains: Sequence[GrowingChain]) -> None:
        self._context = context
        self._chains = chains
        self._depth = 0
        self._num_rows = context.num_requests  # that the next step is expected to verify

    def __call__(self, confidences: Sequence[float]) -> bool:
        """Takes each request's confidence in its newest draft, and returns whether to draft one deeper."""
        context = self._context
        context_len = context.num_keys / context.num_requests
        self._depth += 1
        for chain, confidence in zip(self._chains, confidences, strict=True):
            if chain.max_depth >= self._depth:
                chain.survival *= chain.calibrate(confidence)
                if chain.survival > context.row_cost(self._num_rows, context_len):
                    self._num_rows += 1

        row_cost = context.row_cost(self._num_rows, context_len)
        gain = sum(self._gain_of_next_draft(chain, row_cost) for chain in self._chains)
        pass_seconds = context.costs.drafting_pass(len(self._chains), context.num_keys)
        return gain > context.tokens_per_second * pass_seconds

    def _gain_of_next_draft(self, chain: GrowingChain, row_cost: float) -> float:
        """Returns the tokens that one more draft is expected to gain, if it gets a row only where that pays."""
        if chain.max_depth <= self._depth or chain.survival <= row_cost:
            return 0.0
        return sum(
            weight * max(0.0, chain.survival * probability - row_cost)
            for probability, weight in self._context.first_drafts
        )
