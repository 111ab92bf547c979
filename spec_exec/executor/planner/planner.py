"""The planner: DSpark's confidence-scheduled verification, for every source of drafts.

The paper maximises each step's own tokens per second. Here a choice is charged for its seconds at the batch's long-run
rate instead. That maximises the long-run rate itself, and also prices drafting, and drafts that ride with a prompt.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from spec_exec.executor.batch import DraftingSpec, ScheduledBatch, ScheduledRequest
from spec_exec.executor.planner.calibration import Calibration, LaterDrafts
from spec_exec.executor.planner.costs import Costs
from spec_exec.executor.planner.forecast import Chain, CostContext, EarlyStop, Forecast, forecast
from spec_exec.executor.planner.selection import Candidate, select
from spec_exec.executor.requests.draft_record import DraftRecord, DraftSource
from spec_exec.executor.requests.request import Request

TRIAL_STEPS = 16  # that verify the drafter's first draft whatever it costs, so that a broken drafter is noticed
_FIRST_DEPTH = 2  # until drafting has been timed
_REFRESH_STEPS = 4
_RATE_MEMORY = 32  # steps
_HOPE = ((0.95, 0.25), (0.5, 0.25))  # (chance, weight): what is left to believe once evidence has faded
_TRUST_PRIOR = 8.0  # hits
_HORIZON = 256  # tokens that a request is expected to go on for, if it may and is not longer already
_PAYBACK = 1.5  # times over that catching up must pay for itself


class Planner:
    def __init__(self, drafting: DraftingSpec) -> None:
        self._drafting = drafting
        self._costs = Costs()
        self._rng = np.random.default_rng(0)
        self._calibrations = defaultdict[tuple[DraftSource, bool], Calibration](
            Calibration
        )  # by whether it is greedy, too
        self._prices = self._expected = self._costs.expected()
        self._market = CostContext(self._prices, 0.0, 0, 0, ())
        self._is_market_stale = True
        self._outlook: Forecast | None = None
        self._trials_left = TRIAL_STEPS * drafting.on_device
        self._num_steps = 0
        self._tokens = self._plain_steps = 2.0  # of recent steps: what they yielded, and what they cost
        self._later_drafts = LaterDrafts()  # of the device

    def survey(self, running: Sequence[Request], num_arriving: int) -> None:
        """Comes first in a step. Requests that are about to start count, as they will share the steps to come."""
        count = max(1, len(running) + num_arriving)
        if count == self._market.num_requests and not self._is_market_stale:
            return
        keys = count * sum(len(request.tokens) for request in running) // max(1, len(running))
        chances = [*_HOPE]
        for (source, _), calibration in self._calibrations.items():
            chances += calibration.recent_chances() if source is DraftSource.DEVICE else ()
        total = sum(weight for _, weight in chances)
        rate = self._speed_up * count / self._prices.plain_step(count, keys)
        self._market = CostContext(
            self._prices, rate, count, keys, [(chance, weight / total) for chance, weight in chances]
        )
        self._outlook = None
        self._is_market_stale = False

    def choose_rows(self, decoding: Sequence[Request], prompt_rows: int) -> list[int]:
        """How many of its drafts each request verifies. Drafts that are still in flight are judged by the last ones."""
        counts = []
        candidates = []
        for index, request in enumerate(decoding):
            counts.append(least := self.least_drafts(request))
            if (proposal := request.running.proposal) is not None and least < request.running.num_drafts:
                survival = proposal.survival(partial(self._chance, request, proposal.source))
                context = len(request.tokens)
                candidates.append(Candidate(index, context, survival[least : request.running.num_drafts]))
        is_blind = any(decoding[each.request].drafts_shape_output for each in candidates)
        for index in select(self._market, candidates, prompt_rows + len(counts) + sum(counts), is_blind):
            counts[index] += 1
        return counts

    def least_drafts(self, request: Request) -> int:
        """That it verifies whatever they cost."""
        held = request.running
        if request.needs_full_drafts or held.are_predicted or held.proposal is None:  # nothing to judge them by
            return held.num_drafts
        return min(held.num_drafts, bool(self._trials_left))

    def choose_depth(self, request: Request, most: int) -> int:
        """How far the drafter may go for a request; 0 also excuses it from ingesting, if it can lag."""
        if not most or request.needs_full_drafts:
            return most
        if not self._costs.knows_drafting:
            return min(most, _FIRST_DEPTH)
        if self._outlook is None:
            self._outlook = forecast(self._market, self._drafting, self._later_drafts)
        if self._trials_left:
            return max(1, min(most, self._outlook.depth))
        pays = self._outlook.depth and self._catching_up_pays(request, self._outlook)
        return min(most, self._outlook.depth) if pays else 0

    def watch_drafting(self, plan: ScheduledBatch) -> None:
        """Lets a drafter that can stop early go as far as its confidences warrant, instead of a depth fixed now.

        Not under rejection sampling: how far all go would depend on one request's drafts, and bias its output.
        """
        batch = [work for work in plan.work if work.num_ingest_rows]
        if not (self._drafting.stops_early and self._costs.knows_drafting and any(work.draft_len for work in batch)):
            return
        if any(work.draft_len and work.request.drafts_shape_output for work in batch):
            return
        chains = []
        for work in batch:
            work.draft_len = work.max_draft_len if work.draft_len else 0
            chains.append(
                Chain(work.draft_len, self._need(work), partial(self._chance, work.request, DraftSource.DEVICE))
            )
        plan.go_on = EarlyStop(self._market, chains)

    def observe(self, plan: ScheduledBatch, seconds: float, draft_seconds: float) -> None:
        self._costs.observe(plan, seconds - draft_seconds, draft_seconds)
        if not any(work.request.max_draft_len for work in plan.work):
            return  # it says nothing about speculation, and so must not wear down what is known of that
        if not plan.depth:
            self._costs.doubt_drafting()
        for work in plan.work:
            if work.proposal is not None and work.tokens:
                self._learn(work, work.proposal)
        self._num_steps += 1
        if self._num_steps % _REFRESH_STEPS == 0 or self._num_steps < TRIAL_STEPS:
            self._prices, self._expected = self._costs.sample(self._rng), self._costs.expected()
            self._is_market_stale = True
            for calibration in self._calibrations.values():
                calibration.age(_REFRESH_STEPS)
            self._later_drafts.age(_REFRESH_STEPS)
        if self._num_steps > _REFRESH_STEPS and self._costs.knows_verifying and plan.is_steady:
            plain = self._expected.plain_step(len(plan.work), sum(work.start for work in plan.work))
            kept = 1 - 1 / _RATE_MEMORY
            self._tokens = kept * self._tokens + sum(len(work.tokens) for work in plan.work) / len(plan.work)
            self._plain_steps = kept * self._plain_steps + min(seconds / plain, self._drafting.max_draft_len + 1)

    @property
    def _speed_up(self) -> float:
        """Plain decoding is always on offer, so time is never worth less than that."""
        return max(1.0, self._tokens / self._plain_steps)

    def _chance(self, request: Request, source: DraftSource, claim: float) -> float:
        """Some requests are harder than their drafter thinks, such as those under a grammar."""
        trust = (request.draft_hits + _TRUST_PRIOR) / (request.expected_draft_hits + _TRUST_PRIOR)
        return min(0.99, trust * self._calibrations[source, request.params.is_greedy].chance(_as_chance(claim)))

    def _need(self, work: ScheduledRequest) -> float:
        """The chance that the device's next drafts are used, as a run of the host's may well go on."""
        if work.proposal is None or work.proposal.source is DraftSource.DEVICE or not work.num_drafts:
            return 1.0
        return (
            1 - work.proposal.survival(partial(self._chance, work.request, work.proposal.source))[work.num_drafts - 1]
        )

    def _catching_up_pays(self, request: Request, outlook: Forecast) -> bool:
        length = request.least_tokens
        held = request.running
        backlog = length - 2 - held.next_start + held.draft_lag
        if backlog <= 0 or not self._drafting.may_lag:
            return True
        horizon = min(request.max_len - length, max(_HORIZON, length - request.prompt_len))
        saved = outlook.seconds_saved * horizon / self._speed_up
        return saved > _PAYBACK * self._expected.ingest(backlog, length - backlog / 2)

    def _learn(self, work: ScheduledRequest, proposal: DraftRecord) -> None:
        request = work.request
        calibration = self._calibrations[proposal.source, request.params.is_greedy]
        calibration.note_first(_as_chance(proposal.confidences[0]))
        outcomes = list(proposal.outcomes(work.tokens, work.num_judged))
        if proposal.source is DraftSource.DEVICE:
            self._later_drafts.observe(outcomes)
        for _, claim, was_right in outcomes:
            request.draft_hits += was_right - request.draft_hits / _RATE_MEMORY
            request.expected_draft_hits += (
                calibration.chance(_as_chance(claim)) - request.expected_draft_hits / _RATE_MEMORY
            )
            calibration.observe(_as_chance(claim), was_right)
        self._trials_left = max(0, self._trials_left - (proposal.source is DraftSource.DEVICE and work.num_judged > 0))


def _as_chance(claim: float) -> float:
    """A broken drafter may claim anything."""
    return 0.0 if math.isnan(claim) else max(0.0, min(1.0, claim))
