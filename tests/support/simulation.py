"""The real scheduler and planner on a made-up machine: no tensors, and a clock that is a formula."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass

from spec_exec import LlmArgs, SamplingParams
from spec_exec.executor.batch import DraftingSpec
from spec_exec.executor.planner import Planner
from spec_exec.executor.requests.draft_record import DraftRecord, DraftSource
from spec_exec.executor.requests.output_processor import OutputProcessor
from spec_exec.executor.requests.request import Request
from spec_exec.executor.scheduler.page_pool import PagePool
from spec_exec.executor.scheduler.scheduler import Scheduler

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


def boastful(rng):
    return rng.uniform(0.9, 1), False


class Simulation:
    """Without `fixed`, the planner chooses. `drafter` and `machine` may be replaced along the way."""

    def __init__(
        self, machine, drafter=honest, *, fixed=None, stops_early=True, num_pages=4000, policy="MAX_UTILIZATION", seed=0
    ):
        depth = 11 if fixed is None else fixed
        drafting = DraftingSpec(depth, lambda _: depth, on_device=depth > 0, width=depth, stops_early=stops_early)
        self.planner = Planner(drafting) if fixed is None else None
        pool = PagePool(num_pages, page_size=32, reuse=False)
        args = LlmArgs(model="m", scheduler_config={"capacity_scheduler_policy": policy})
        self.scheduler = Scheduler(args, pool, drafting, id, self.planner)
        self.machine, self.drafter, self.plans = machine, drafter, []
        self._ids, self._rng, self._seed = itertools.count(), random.Random(seed), seed

    def run(self, clients, requests, max_tokens=96):
        """Returns tokens per plain step's time. `draftless` and `verified` then describe this run."""
        seconds, self.plans, left = 0.0, [], requests
        while left or self.scheduler.running or self.scheduler.num_waiting:
            while left and len(self.scheduler.running) + self.scheduler.num_waiting < clients:
                left -= 1
                self._add(max_tokens)
            seconds += self._step()
        return requests * max_tokens / seconds

    @property
    def decodes(self):
        return [work for plan in self.plans for work in plan.work if not work.is_context]

    @property
    def draftless(self):
        return Counter(work.draftless for work in self.decodes if work.draftless)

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
                completion=OutputProcessor(params, max_tokens, frozenset(), None),
            )
        )

    def _step(self):
        self.plans.append(plan := self.scheduler.schedule())
        for work in plan.work:
            held = work.residence
            held.num_cached += work.num_rows
            if work.num_logits:
                drafts = work.proposal.tokens[: work.num_drafts] if work.proposal else []
                work.tokens = [RIGHT] * ([*drafts, WRONG].index(WRONG) + 1)
                work.request.commit(work.tokens)
            held.num_draft_cached = min(held.num_draft_cached, held.num_cached)
        slowness = self._rng.lognormvariate(0, self.machine.noise)
        drafting = slowness * self._draft(plan)
        seconds = slowness * self.machine.verify(sum(work.num_rows for work in plan.work)) + drafting
        if self.planner is not None:
            self.planner.observe(plan, seconds, drafting)
        for work in plan.work:
            if work.request.completion.is_finished:
                self.scheduler.remove(work.request)
        return seconds

    def _draft(self, plan):
        if not (batch := [work for work in plan.work if work.num_ingest_rows]):
            return 0.0
        by_depth, deepest = [], max(work.draft_len for work in batch)
        while len(by_depth) < deepest:
            by_depth.append([self._guess(work.request, len(by_depth)) for work in batch])
            if len(by_depth) < deepest and plan.go_on and not plan.go_on([claim for claim, _ in by_depth[-1]]):
                break
        plan.depth = len(by_depth)
        for index, work in enumerate(batch):
            request, held = work.request, work.residence
            count = min(work.draft_len, plan.depth, request.useful_drafts(len(request.tokens)))
            ingested = min(held.num_draft_cached + work.num_ingest_rows, len(request.tokens))
            held.num_draft_cached = ingested + max(0, count - 1)
            if count:
                claims, hits = zip(*(guesses[index] for guesses in by_depth[:count]), strict=True)
                tokens = [RIGHT if hit else WRONG for hit in hits]
                held.num_drafts, held.proposal = count, DraftRecord(DraftSource.DEVICE, tokens, claims, range(count))
        rows = sum(work.num_ingest_rows for work in batch) + max(0, plan.depth - 1) * len(batch)
        return self.machine.draft(max(1, plan.depth), rows)

    def _guess(self, request, depth):
        """A function of the position, so that every policy meets the same text."""
        return self.drafter(random.Random(hash((self._seed, request.id, len(request.tokens) + depth))))
