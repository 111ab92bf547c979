"""Whether drafting pays, judged before the drafts exist, and whether one more pass does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spec_exec.executor.batch import DraftingSpec
from spec_exec.executor.planner.calibration import LaterDrafts
from spec_exec.executor.planner.costs import Prices

Chances = Sequence[tuple[float, float]]
"""How likely a request's next draft is to be right, as (chance, share of drafts)."""


@dataclass(frozen=True)
class CostContext:
    """The terms on which rows and drafts are bought. A choice gains its tokens, less `rate` times its seconds."""

    prices: Prices
    rate: float  # tokens per second that the batch makes in the long run
    num_requests: int
    num_keys: int
    chances: Chances

    def row_price(self, num_before: int, context: float) -> float:
        """In tokens."""
        return self.rate * (self.prices.row(num_before) + self.prices.verify.scores * context)


class Forecast(NamedTuple):
    depth: int  # 0 if drafting does not pay
    seconds_saved: float  # for each request and step


def forecast(market: CostContext, drafting: DraftingSpec, later_drafts: LaterDrafts) -> Forecast:
    """Tries every depth, and at each every number of rows, on drafts like the recent ones."""
    prices = market.prices
    count = market.num_requests
    keys = market.num_keys
    first, shares = np.array(market.chances).T
    max_depth = drafting.max_draft_len
    later = later_drafts.chance(first @ shares)
    depths = np.arange(1, max_depth + 1)
    survival = (first * later ** (depths[:, None] - 1)).ravel()  # [depths * chances]
    order = np.argsort(-survival)
    is_drafted = order // len(first) < depths[:, None]
    rows = is_drafted * np.tile(shares * count, max_depth)[order]  # [depths, candidates], best first
    tokens = (rows * survival[order]).cumsum(1)
    rows = rows.cumsum(1)
    verifying = prices.rows(count + rows) - prices.rows(np.array([count])) + rows * prices.verify.scores * keys / count

    passes = prices.draft.proposes + prices.draft.requests * count + depths * prices.deeper(count, keys)
    if drafting.may_lag:  # else it ingests anyway
        passes += prices.draft.ingests + prices.ingest(count, keys / count)
    gains = (tokens - market.rate * verifying).max(1) - market.rate * passes
    if (best := float(gains.max())) <= 0:
        return Forecast(0, 0.0)
    return Forecast(int(depths[gains.argmax()]), best / market.rate / count)


@dataclass(slots=True)
class Chain:
    """A request's drafts, while they are being made."""

    depth: int  # at most
    survival: float  # the chance that the newest is verified and accepted
    chance: Callable[[float], float]  # from a confidence


class EarlyStop:
    """Is told the confidences of each drafting pass, and says whether another is worth its time."""

    def __init__(self, market: CostContext, chains: Sequence[Chain]) -> None:
        self._market = market
        self._chains = chains
        self._depth = 0
        self._rows = market.num_requests

    def __call__(self, confidences: Sequence[float]) -> bool:
        market = self._market
        context = self._market.num_keys / self._market.num_requests
        self._depth += 1
        for chain, confidence in zip(self._chains, confidences, strict=True):
            if chain.depth >= self._depth:
                chain.survival *= chain.chance(confidence)
                self._rows += chain.survival > market.row_price(self._rows, context)
        price = market.row_price(self._rows, context)
        gain = sum(
            share * (chain.survival * chance - price)
            for chain in self._chains
            if chain.depth > self._depth and chain.survival > price
            for chance, share in market.chances
            if chain.survival * chance > price
        )
        return gain > market.rate * market.prices.deeper(len(self._chains), market.num_keys)
