"""The real scheduler and planner on a made-up machine: no tensors, and a clock that is a formula."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, replace

from spec_exec import LlmArgs, SamplingParams
from spec_exec.executor.batch import DeviceTimes, RequestResult, StepResult
from spec_exec.executor.planner import DraftingSpec, Planner
from spec_exec.executor.requests.draft_record import DraftRecord, DraftSource, Leaf
from spec_exec.executor.requests.output_processor import OutputProcessor
from spec_exec.executor.requests.request import Request
from spec_exec.executor.scheduler import PagePool, Scheduler

RIGHT, WRONG = 0, 1  # the target always yields RIGHT


@dataclass
class Machine:
    """In plain steps. Memory hides `free_rows` rows, and each further one costs `row`."""

    free_rows: int = 6
    row: float = 0.12
    draft_pass: float = 0.06
    noise: float = 0.1

    def verify(self, rows):
        return 1 + self.row * (rows / 12 + max(0, rows - self.free_rows))

    def draft(self, passes, rows):
        return self.draft_pass * (passes + self.row * rows)


def honest(rng):
    """(claim, is it right), about 0.75 on average."""
    claim = rng.betavariate(1.2, 0.4)
    return claim, rng.random() < claim


def two_guesses(rng):
    """As `honest`, and then the same for a leaf, which is right only where the draft is wrong."""
    claim, is_right = honest(rng)
    leaf_claim = rng.betavariate(1.5, 2)
    return claim, is_right, leaf_claim, not is_right and rng.random() < leaf_claim


def clueless(rng):
    """As a drafter of random weights is."""
    return 1e-4, False


def boastful(rng):
    return rng.uniform(0.9, 1), False


class Simulation:
    """Without `fixed`, the planner chooses. `drafter` and `machine` may be replaced along the way."""

    def __init__(
        self, machine, drafter=honest, *, fixed=None, stops_early=True, num_pages=4000, policy="MAX_UTILIZATION", seed=0
    ):
        depth = 11 if fixed is None else fixed
        drafting = DraftingSpec(
            max_draft_len=depth,
            draft_len_at=lambda _: depth,
            has_drafter=depth > 0,
            draft_width=depth,
            stops_early=stops_early,
        )
        self.planner = Planner(drafting) if fixed is None else None
        pool = PagePool(num_pages, page_size=32, reuse=False)
        args = LlmArgs(model="m", scheduler_config={"capacity_scheduler_policy": policy})
        self.scheduler = Scheduler(args, pool, drafting, planner=self.planner)
        self.machine, self.drafter, self.reports = machine, drafter, []
        self._ids, self._rng, self._seed = itertools.count(), random.Random(seed), seed

    def run(self, clients, requests, max_tokens=96):
        """Returns tokens per plain step's time. `draftless` and `decodes` then describe this run."""
        seconds, self.reports, left = 0.0, [], requests
        while left or self.scheduler.running or self.scheduler.num_waiting:
            while left and len(self.scheduler.running) + self.scheduler.num_waiting < clients:
                left -= 1
                self._add(max_tokens)
            seconds += self._step()
        return requests * max_tokens / seconds

    @property
    def decodes(self):
        return [entry for report in self.reports for entry in report.entries if not entry.is_context]

    @property
    def draftless(self):
        return Counter(entry.why_no_drafts for entry in self.decodes if entry.why_no_drafts)

    def _add(self, max_tokens, prompt_len=10):
        params = SamplingParams()
        self.scheduler.add(
            Request(
                id=next(self._ids),
                tokens=[RIGHT] * prompt_len,
                prompt_len=prompt_len,
                max_len=prompt_len + max_tokens,
                max_draft_len=self.scheduler.drafting.max_draft_len,
                params=params,
                seed=0,
                output=OutputProcessor(params, max_tokens, frozenset(), None),
            )
        )

    def _step(self):
        """Plays the device's part in one step, and returns its seconds."""
        batch = self.scheduler.schedule()
        verified = [RequestResult(num_rows=entry.num_rows, tokens=self._verify(entry)) for entry in batch.entries]
        results, depth, drafting = self._draft(batch, verified)
        slowness = self._rng.lognormvariate(0, self.machine.noise)
        times = self._times(batch, drafting)
        times = times._replace(busy=slowness * times.busy, drafting=slowness * times.drafting)
        result = StepResult(entries=tuple(results), draft_depth=depth, times=times)
        self.reports.append(self.scheduler.update(batch, result, cost=lambda: times.busy))
        return times.busy

    def _times(self, batch, drafting):
        """Returns a step's times without noise."""
        return DeviceTimes(self.machine.verify(sum(entry.num_rows for entry in batch.entries)) + drafting, drafting)

    def _verify(self, entry):
        depths = {0: 0}  # of the nodes that are accepted
        for index in range(entry.num_drafts):
            if entry.drafts.tokens[index] == RIGHT and entry.drafts.parents[index] in depths:
                depths[index + 1] = depths[entry.drafts.parents[index]] + 1
        return [RIGHT] * (max(depths.values()) + 1) if entry.num_logits else []

    def _draft(self, batch, verified):
        """Returns the results with the drafter's part, the depth that it reached, and its seconds."""
        served = {index: entry for index, entry in enumerate(batch.entries) if entry.num_ingest_rows}
        if not served:
            return verified, 0, 0.0
        lengths = {index: len(entry.request.tokens) + len(verified[index].tokens) for index, entry in served.items()}
        by_depth, deepest = [], max(entry.draft_len for entry in served.values())
        while len(by_depth) < deepest:
            by_depth.append({index: self._guess(served[index], lengths[index] + len(by_depth)) for index in served})
            confidences = [confidence for confidence, *_ in by_depth[-1].values()]
            if len(by_depth) < deepest and batch.keep_drafting and not batch.keep_drafting(confidences):
                break

        results, depth = list(verified), len(by_depth)
        for index, entry in served.items():
            length, drafts = lengths[index], None
            count = min(entry.draft_len, depth, entry.request.max_useful_drafts(length))
            if count:
                confidences, hits, *second = zip(*(guesses[index] for guesses in by_depth[:count]), strict=True)
                leaves = [Leaf(RIGHT if hit else WRONG, claim) for claim, hit in zip(*second, strict=True)]
                tokens = [RIGHT if hit else WRONG for hit in hits]
                drafts = DraftRecord(DraftSource.DEVICE, tokens, confidences, range(count), leaves)
            still_valid = min(entry.allocation.num_draft_cached, length - 1)
            num_cached = min(still_valid + entry.num_ingest_rows, length) + max(0, count - 1)
            results[index] = replace(results[index], num_draft_cached=num_cached, next_drafts=drafts)
        rows = sum(entry.num_ingest_rows for entry in served.values()) + max(0, depth - 1) * len(served)
        return results, depth, self.machine.draft(max(1, depth), rows)

    def _guess(self, entry, position):
        """A function of the position, so that every policy meets the same text."""
        return self.drafter(random.Random(hash((self._seed, entry.request.id, position))))
