"""`Planner`: chooses how deep to draft and which drafts to verify, from confidences and measured step times.

It is DSpark's confidence-scheduled verification, for every source of drafts. The paper maximises each step's own tokens
per second. Here a choice scores the tokens that it should gain, less those that the batch would make in the same time
at its long-run rate. That maximises the long-run rate itself. It also puts a price on drafting, and on drafts that
share a step with a prompt.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from spec_exec.executor.batch import RequestReport, ScheduledRequest, StepReport
from spec_exec.executor.planner.calibration import MAX_PROBABILITY, Calibration, LaterDrafts, WeightedProbability
from spec_exec.executor.planner.costs import CostModel
from spec_exec.executor.planner.drafting_spec import DraftingSpec
from spec_exec.executor.planner.forecast import CostContext, Forecast, GrowingChain, KeepDrafting, forecast
from spec_exec.executor.planner.selection import Candidates, select_drafts
from spec_exec.executor.planner.speedometer import Speedometer
from spec_exec.executor.requests.allocation import Allocation, Progress
from spec_exec.executor.requests.draft_record import DraftRecord, DraftSource
from spec_exec.executor.requests.request import Request

# For this many steps at the start, the first draft is verified whatever it costs, so that a broken drafter is noticed.
TRIAL_STEPS = 16

_FIRST_DEPTH = 2  # until drafting has been timed
_REFRESH_STEPS = 4  # between two samples of the costs
_RATE_MEMORY = 32  # steps over which the long-run rate fades, and drafts over which a request's own hits do
_PRIOR_FIRST_DRAFTS = (WeightedProbability(0.95, 0.25), WeightedProbability(0.5, 0.25))  # once evidence has faded
_FAIR_HIT_RATE = 0.5  # of first drafts; the evidence against a drafter that does worse fades more slowly
_SLOWEST_FADING = 1 / 8  # for one that is never right
_PRIOR_REQUEST_HITS = 8.0  # the weight of the belief that a request fares like any other
_EXPECTED_TOKENS_LEFT = 256  # for a request that may go on that long, and whose answer is not longer already
_CATCH_UP_MARGIN = 1.5  # catching up must save so many times what it costs


class _SourceKey(NamedTuple):
    """A kind of drafts whose confidences are calibrated together."""

    source: DraftSource
    is_greedy: bool


class _Node(NamedTuple):
    """A draft or a leaf that may get a row."""

    survival: float  # the probability that it is accepted
    leaf_index: int | None  # which draft of the chain a leaf is beside


class Planner:
    """The policy that weighs the tokens that drafts may gain against the time that they take.

    For each batch the scheduler calls `survey`, `choose_drafts`, `choose_leaves`, `choose_depth` and perhaps
    `early_stop`, in that order. After each step it calls `observe`.
    """

    def __init__(self, drafting: DraftingSpec) -> None:
        self.speedometer = Speedometer()
        self._drafting = drafting
        self._num_steps = 0
        self._trials_left = TRIAL_STEPS if drafting.has_drafter else 0

        # What steps cost. Choices are made on a sample of the costs, so that doubtful shapes get tried.
        self._cost_model = CostModel()
        self._rng = np.random.default_rng(0)
        self._expected_costs = self._cost_model.expected()
        self._sampled_costs = self._expected_costs

        # How often drafts are right.
        self._calibrations = defaultdict[_SourceKey, Calibration](Calibration)
        self._leaf_calibration = Calibration()
        self._later_drafts = LaterDrafts()  # of the device's drafter
        self._hit_rate = 0.0  # of its latest first drafts, however long ago they were made
        self._num_first_drafts = 0

        # Fading sums over recent steps: the tokens that each request gained, and their cost in plain steps.
        self._recent_tokens = 2.0
        self._recent_plain_steps = 2.0

        # Derived from all that, and kept until the costs are sampled again or the batch size changes.
        self._context = CostContext(costs=self._sampled_costs)
        self._is_context_stale = True
        self._forecast: Forecast | None = None

    def survey(self, running: Sequence[Request], num_arriving: int) -> None:
        """Sets the batch size and context length that the next choices assume. Requests about to start count too."""
        num_requests = max(1, len(running) + num_arriving)
        if num_requests == self._context.num_requests and not self._is_context_stale:
            return
        num_keys = num_requests * sum(len(request.tokens) for request in running) // max(1, len(running))
        self._context = CostContext(
            costs=self._sampled_costs,
            tokens_per_second=self._speed_up * num_requests / self._sampled_costs.plain_step(num_requests, num_keys),
            num_requests=num_requests,
            num_keys=num_keys,
            first_drafts=self._likely_first_drafts(),
        )
        self._is_context_stale = False
        self._forecast = None

    def choose_drafts(self, decoding: Sequence[tuple[Allocation, int]], num_prompt_rows: int) -> list[int]:
        """Returns how many drafts each decoding request verifies, given the most that each may.

        Drafts that are still in flight are judged by the confidences of the request's last ones.
        """
        counts = []
        candidates = []
        stop_at_first_loss = False
        for index, (allocation, max_drafts) in enumerate(decoding):
            min_drafts = self.min_drafts(allocation, max_drafts)
            counts.append(min_drafts)
            if allocation.drafts is not None and min_drafts < max_drafts:
                request = allocation.request
                survival = [node.survival for node in self._best_first(request, allocation.drafts)]
                candidates.append(Candidates(index, len(request.tokens), survival[min_drafts:max_drafts]))
                stop_at_first_loss = stop_at_first_loss or request.drafts_shape_output

        num_rows = num_prompt_rows + len(decoding) + sum(counts)
        for index in select_drafts(self._context, candidates, num_rows, stop_at_first_loss=stop_at_first_loss):
            counts[index] += 1
        return counts

    def choose_leaves(self, allocation: Allocation, num_drafts: int) -> list[int]:
        """Returns the indices of the leaves that are among a request's likeliest `num_drafts`."""
        drafts = allocation.drafts
        if drafts is None or not drafts.leaves or num_drafts < 2:
            return []
        chosen = self._best_first(allocation.request, drafts)[:num_drafts]
        return [node.leaf_index for node in chosen if node.leaf_index is not None]

    def prefers_device_drafts(self, allocation: Allocation, host_tokens: Sequence[int]) -> bool:
        """Returns whether a request should keep the drafts of the device, and not take `host_tokens` in their place.

        The host's win if they carry the device's chain further. Where the two part, the device's drafter has seen the
        repeat that the host continues, and has decided against it. So it wins if it is more likely right than wrong.
        """
        drafts = allocation.drafts
        if drafts is None or self._drafting.max_tree_nodes or allocation.request.drafts_shape_output:
            return False
        num_shared = drafts.count_shared(host_tokens)
        if num_shared == len(host_tokens):
            return True
        if num_shared == len(drafts.tokens):
            return False
        return self._calibrator(allocation.request, drafts.source)(drafts.confidences[num_shared]) > 0.5

    def min_drafts(self, allocation: Allocation, max_drafts: int) -> int:
        """Returns how many of a request's `max_drafts` must be verified, whatever they cost."""
        drafts = allocation.drafts
        if drafts is None:  # its first drafts are in flight, and there is nothing to judge them by
            return max_drafts
        if allocation.request.needs_full_drafts or drafts.source is DraftSource.PREDICTION:
            return max_drafts
        return min(max_drafts, 1) if self._trials_left else 0

    def choose_depth(self, progress: Progress, max_depth: int) -> int:
        """Returns how deep the drafter may go for a request. At 0, a drafter that may lag does not even ingest."""
        if not max_depth or progress.request.needs_full_drafts:
            return max_depth
        if not self._cost_model.knows_drafting:
            return min(max_depth, _FIRST_DEPTH)
        if self._forecast is None:
            self._forecast = forecast(self._context, self._drafting, self._later_drafts)
        depth = min(max_depth, self._forecast.depth)
        if self._trials_left:
            return max(1, depth)
        return depth if depth and self._catching_up_pays(progress, self._forecast) else 0

    def may_stop_early(self, entries: Sequence[ScheduledRequest]) -> bool:
        """Returns whether the drafter's confidences may set this step's depth, in place of `choose_depth`.

        They may not under rejection sampling: how deep all go would depend on one request's drafts, which would bias
        its output.
        """
        if not (self._drafting.stops_early and self._cost_model.knows_drafting):
            return False
        drafting = [entry for entry in entries if entry.draft_len]
        return bool(drafting) and not any(entry.request.drafts_shape_output for entry in drafting)

    def early_stop(self, entries: Sequence[ScheduledRequest]) -> KeepDrafting:
        """Returns the rule that the drafter asks between its passes."""
        chains = [
            GrowingChain(
                max_depth=entry.draft_len,
                survival=self._probability_of_use(entry),
                calibrate=self._calibrator(entry.request, DraftSource.DEVICE),
            )
            for entry in entries
            if entry.num_ingest_rows
        ]
        return KeepDrafting(self._context, chains)

    def observe(self, report: StepReport, seconds: float, draft_seconds: float) -> None:
        """Learns from a step that took `seconds`, of which `draft_seconds` were the drafter's."""
        # A borrowed graph's time is not that of the shape that was planned, which will soon have its own.
        is_typical = not report.times.is_borrowed
        if is_typical:
            self._cost_model.observe(report, seconds - draft_seconds, draft_seconds)
        if not any(entry.request.max_draft_len for entry in report.entries):
            return  # it says nothing about speculation, and so must not wear down what is known of that
        if not report.draft_depth:
            self._cost_model.doubt_drafting()
        for entry in report.entries:
            if entry.drafts is not None and entry.tokens:
                self._learn_outcomes(entry, entry.drafts)

        self._num_steps += 1
        if self._num_steps % _REFRESH_STEPS == 0 or self._num_steps < TRIAL_STEPS:
            self._refresh()
        if self._num_steps > _REFRESH_STEPS and self._cost_model.knows_verifying and report.is_steady and is_typical:
            self._learn_rate(report, seconds)
        if self._num_steps > _REFRESH_STEPS and not all(entry.is_context for entry in report.entries):
            # Scaling the step's own time, and not taking the fitted one, cancels the noise of a busy machine.
            plain_seconds = (seconds - draft_seconds) * self._cost_model.plain_share(report)
            self.speedometer.observe(seconds, plain_seconds)

    @property
    def _speed_up(self) -> float:
        """The recent speed-up over plain decoding. It is at least 1, since the planner can always stop drafting."""
        return max(1.0, self._recent_tokens / self._recent_plain_steps)

    def _likely_first_drafts(self) -> list[WeightedProbability]:
        """Returns how the device's next first draft is likely to fare, as classes whose weights sum to 1."""
        classes = list(_PRIOR_FIRST_DRAFTS)
        for key, calibration in self._calibrations.items():
            if key.source is DraftSource.DEVICE:
                classes += calibration.recent_first_drafts()
        total = sum(weight for _, weight in classes)
        return [WeightedProbability(probability, weight / total) for probability, weight in classes]

    def _calibrator(self, request: Request, source: DraftSource) -> Callable[[float], float]:
        """Returns a function from a draft's confidence to the probability that it is right, if its parent is.

        Some requests are harder than their drafter thinks, such as those under a grammar, so each has its own scale.
        """
        scale = (request.draft_hits + _PRIOR_REQUEST_HITS) / (request.expected_draft_hits + _PRIOR_REQUEST_HITS)
        calibration = self._calibrations[_SourceKey(source, request.params.is_greedy)]
        return lambda confidence: min(MAX_PROBABILITY, scale * calibration.probability(_clamp_confidence(confidence)))

    def _survival(self, request: Request, drafts: DraftRecord) -> list[float]:
        return drafts.survival(self._calibrator(request, drafts.source))

    def _best_first(self, request: Request, drafts: DraftRecord) -> list[_Node]:
        """Returns the drafts in their own order, with any leaves sorted in. No leaf precedes the draft beside it."""
        survival = self._survival(request, drafts)
        nodes = [_Node(probability, None) for probability in survival]
        if not drafts.leaves:
            return nodes
        for index, leaf in enumerate(drafts.leaves):
            reaches_parent = survival[index - 1] if index else 1.0
            fails_here = reaches_parent - survival[index]
            probability = fails_here * self._leaf_calibration.probability(_clamp_confidence(leaf.confidence))
            nodes.append(_Node(min(probability, survival[index]), index))
        return sorted(nodes, key=lambda node: -node.survival)  # stable, so ties go to the chain

    def _probability_of_use(self, entry: ScheduledRequest) -> float:
        """Returns the probability that the device's next drafts get used.

        If all of the host's drafts in this step are accepted, its next ones are expected to replace the device's.
        """
        if entry.drafts is None or entry.drafts.source is DraftSource.DEVICE or not entry.num_drafts:
            return 1.0
        return 1 - self._survival(entry.request, entry.drafts)[entry.num_drafts - 1]

    def _catching_up_pays(self, progress: Progress, forecast: Forecast) -> bool:
        """Returns whether the rest of the answer is likely to repay the drafter's reading of what it skipped."""
        request = progress.request
        length = progress.min_tokens
        draft_cached = progress.min_start - progress.max_draft_lag
        backlog = length - draft_cached - 2  # a drafter that keeps up still lacks the anchor and its own last draft
        if backlog <= 0 or not self._drafting.may_lag or self._drafting.shares_target_kv:
            return True
        tokens_left = min(request.max_len - length, max(_EXPECTED_TOKENS_LEFT, length - request.prompt_len))
        seconds_saved = forecast.seconds_saved * tokens_left / self._speed_up
        return seconds_saved > _CATCH_UP_MARGIN * self._expected_costs.ingest(backlog, length - backlog / 2)

    def _learn_outcomes(self, entry: RequestReport, drafts: DraftRecord) -> None:
        """Compares one request's drafts with the tokens that the target yielded, and updates the calibration."""
        request = entry.request
        calibration = self._calibrations[_SourceKey(drafts.source, request.params.is_greedy)]
        calibration.note_first_draft(_clamp_confidence(drafts.confidences[0]))

        outcomes = list(drafts.outcomes(entry.tokens, entry.num_judged))
        kept = 1 - 1 / _RATE_MEMORY
        for outcome in outcomes:
            confidence = _clamp_confidence(outcome.confidence)
            request.draft_hits = kept * request.draft_hits + (1.0 if outcome.was_right else 0.0)
            request.expected_draft_hits = kept * request.expected_draft_hits + calibration.probability(confidence)
            calibration.observe(confidence, outcome.was_right)

        if drafts.leaves and outcomes and not outcomes[-1].was_right:
            depth = outcomes[-1].depth
            leaf = drafts.leaves[depth]
            self._leaf_calibration.observe(_clamp_confidence(leaf.confidence), leaf.token == entry.tokens[depth])

        if drafts.source is DraftSource.DEVICE:
            self._later_drafts.observe(outcomes)
            if outcomes:
                self._num_first_drafts = min(self._num_first_drafts + 1, _RATE_MEMORY)
                self._hit_rate += (outcomes[0].was_right - self._hit_rate) / self._num_first_drafts
            if self._trials_left and entry.num_judged:
                self._trials_left -= 1

    def _refresh(self) -> None:
        """Samples the costs again, and lets the evidence about drafts fade.

        Once it has faded, a drafter that was given up on is tried again, and has to read all the text that it skipped.
        So the worse it did, the longer that takes.
        """
        self._sampled_costs = self._cost_model.sample(self._rng)
        self._expected_costs = self._cost_model.expected()
        self._is_context_stale = True
        drafter_steps = _REFRESH_STEPS * max(_SLOWEST_FADING, min(1.0, self._hit_rate / _FAIR_HIT_RATE))
        for key, calibration in self._calibrations.items():
            calibration.age(drafter_steps if key.source is DraftSource.DEVICE else _REFRESH_STEPS)
        self._leaf_calibration.age(drafter_steps)
        self._later_drafts.age(drafter_steps)

    def _learn_rate(self, report: StepReport, seconds: float) -> None:
        """Adds a step that only decoded to the sums behind `_speed_up`."""
        entries = report.entries
        tokens_per_request = sum(len(entry.tokens) for entry in entries) / len(entries)
        plain_seconds = self._expected_costs.plain_step(len(entries), sum(entry.start for entry in entries))
        plain_steps = min(seconds / plain_seconds, self._drafting.max_draft_len + 1)  # a stall counts no more than this
        kept = 1 - 1 / _RATE_MEMORY
        self._recent_tokens = kept * self._recent_tokens + tokens_per_request
        self._recent_plain_steps = kept * self._recent_plain_steps + plain_steps


def _clamp_confidence(confidence: float) -> float:
    """Returns a confidence between 0 and 1, since a broken drafter may give any number."""
    return 0.0 if math.isnan(confidence) else max(0.0, min(1.0, confidence))
