"""One turn of the executor: schedule, launch, settle, respond. Only the executor's thread calls this."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import RankError, request_error
from spec_exec.executor import stats
from spec_exec.executor.batch import ScheduledBatch, ScheduledRequest
from spec_exec.executor.batch_io import Launched
from spec_exec.executor.messages import ExecutorStatus, UncapturedReason
from spec_exec.executor.requests.draft_record import DraftRecord, DraftSource
from spec_exec.executor.requests.request import Request
from spec_exec.executor.scheduler.acceptance_cutoff import Cutoff
from spec_exec.executor.scheduler.acceptance_watch import AcceptanceWatch
from spec_exec.executor.startup.build_executor import Components

logger = logging.getLogger(__name__)


class _Flight(NamedTuple):
    """A step between its launch and its settling."""

    number: int
    plan: ScheduledBatch
    started: float
    launched: Launched | Exception


class Loop:
    def __init__(self, parts: Components, on_stats: Callable[[dict[str, Any]], None]) -> None:
        self.requests: dict[int, Request] = {}  # waiting or running
        self._args = parts.args
        self._on_stats = on_stats
        self._scheduler = parts.scheduler
        self._engine = parts.engine
        self._host_drafter = parts.host_drafter
        self._watch = AcceptanceWatch()
        config = parts.args.speculative_config
        self._cutoff = Cutoff(config) if isinstance(config, DecodingBaseConfig) else None
        self._num_steps = 0
        self._draft_overhead = 0.0
        self._landed_at = 0.0
        self._in_flight: _Flight | None = None
        self._launches = Counter[UncapturedReason | None]()

    def add(self, request: Request) -> None:
        if not self.requests:
            self._engine.rest()
        self.requests[request.id] = request
        self._scheduler.add(request)

    def cancel(self, request_id: int) -> None:
        if (request := self.requests.get(request_id)) is not None:
            request.completion.finish("cancelled")
            self._retire(request)
            self._respond(request)

    def step(self) -> None:
        """With overlap, the device gets its next step before the host reads the last one."""
        started = time.perf_counter()
        earlier = self._in_flight
        self._in_flight = None
        plan = self._scheduler.schedule(earlier.plan if earlier else None)
        if not plan.work and earlier is None:
            raise RuntimeError("requests are waiting, but none could be scheduled")
        flight = self._launch(plan, started) if plan.work else None
        if earlier is not None:
            self._land(earlier)
        if flight is not None and self._may_stay_in_flight(flight):
            self._in_flight = flight
        elif flight is not None:
            self._land(flight)

    def status(self) -> ExecutorStatus:
        scheduler = self._scheduler
        pool = self._scheduler.pool
        return ExecutorStatus(
            num_running=len(scheduler.running),
            num_waiting=scheduler.num_waiting,
            kv_cache_utilization=1 - pool.num_free / pool.num_pages,
            kv_cache_hit_rate=pool.hit_rate,
            draft_overhead=self._draft_overhead,
            captured_steps=self._launches[None],
            uncaptured_steps={reason: count for reason, count in self._launches.items() if reason},
        )

    def _launch(self, plan: ScheduledBatch, started: float) -> _Flight:
        self._num_steps += 1
        for work in plan.work:
            self._note_scheduled(work)
        try:
            launched = self._engine.launch(plan)
        except Exception as error:  # it is raised again in its turn, once the step before has landed
            return _Flight(self._num_steps, plan, started, error)
        self._launches[plan.uncaptured] += 1
        return _Flight(self._num_steps, plan, started, launched)

    def _may_stay_in_flight(self, flight: _Flight) -> bool:
        """Not if the host has a part in some request's next step, for which it must know the tokens."""
        if self._args.disable_overlap_scheduler or isinstance(flight.launched, Exception):
            return False
        return not any(
            request.needs_logits
            or request.lacks_prompt_logprobs
            or request.prediction is not None
            or (self._host_drafter is not None and request.max_draft_len)
            for request in (work.request for work in flight.plan.work)
        )

    def _land(self, flight: _Flight) -> None:
        plan = flight.plan
        started = max(flight.started, self._landed_at)
        if not any(work.is_current for work in plan.work):
            self._engine.rest()
            return
        before = stats.Totals.of(plan)
        try:
            self._settle(flight, started)
        except (RankError, torch.AcceleratorError):
            raise  # no later step could succeed
        except Exception as error:
            # Slots and pages are rewritten when they are next used, so the other requests can go on.
            failed = [work.request for work in plan.work if work.is_current]
            logger.debug("A step failed", exc_info=True)
            logger.error("A step failed, and with it %d request(s): %r", len(failed), error)
            for request in failed:
                request.completion.error = request_error(f"Request {request.id} failed in a step", error)

        delivered = stats.Totals.of(plan) - before
        plan.work = [work for work in plan.work if work.is_current]
        for work in plan.work:
            work.request.completion.metrics.last_iter = flight.number
            if work.request.completion.is_finished:
                self._retire(work.request)
        self._landed_at = time.perf_counter()
        seconds = max(self._landed_at - started, plan.times.busy)
        self._draft_overhead = plan.times.drafting / seconds
        # Statistics go out first, so that whoever sees a request finish finds its last step among them.
        if self._args.enable_iter_perf_stats or self._args.print_iter_log:
            record = stats.step_record(flight.number, seconds, plan, delivered, self._scheduler)
            self._report(record | (stats.request_records(plan) if self._args.enable_iter_req_stats else {}))
        for work in plan.work:
            completion = work.request.completion
            is_due = work.num_logits and (completion.num_steps - 1) % self._args.stream_interval == 0
            if completion.is_finished or (work.request.streaming and is_due):
                self._respond(work.request)

    def _settle(self, flight: _Flight, started: float) -> None:
        if isinstance(flight.launched, Exception):
            raise flight.launched
        self._engine.settle(flight.launched)
        for work in flight.plan.work:
            if work.is_current and work.request.completion.error is None:
                if work.draftless:
                    work.request.completion.draftless_steps[work.draftless] += 1
                self._scheduler.pool.publish(work.request)
                self._draft_on_host(work.request)
                self._watch.observe(work)
        # With overlap, the host's time is hidden behind the device's. For a graph, it may include a capture.
        host_counts = self._args.disable_overlap_scheduler and flight.plan.uncaptured
        self._learn_from(flight.plan, time.perf_counter() - started if host_counts else flight.plan.times.busy)

    def _draft_on_host(self, request: Request) -> None:
        """The request's prediction comes first, then the mode's host drafter. Either replaces the device's drafts."""
        held = request.running
        completion = request.completion
        if held.is_prefilling:
            return
        allowed = self._scheduler.allowed_draft_len
        if self._host_drafter is not None and request.max_draft_len:
            self._host_drafter.observe(request.id, request.tokens, request.cache_salt)
            if not completion.is_finished and (draft_len := min(allowed, request.useful_drafts(len(request.tokens)))):
                drafts = self._host_drafter.propose(request.id, draft_len)[:draft_len]
                _offer(request, DraftSource.HOST, drafts, self._host_drafter.match_length(request.id))
        if request.prediction is not None and not completion.is_finished:
            room = request.max_len - len(request.tokens) - 1
            drafts = request.prediction.propose(completion.token_ids, room, has_rival=bool(held.num_drafts))
            _offer(request, DraftSource.PREDICTION, drafts, request.prediction.match_length)

    def _learn_from(self, plan: ScheduledBatch, seconds: float) -> None:
        scheduler = self._scheduler
        if self._cutoff is not None and not scheduler.is_cut_off:
            scheduler.is_cut_off = self._cutoff.is_reached(plan)
        if scheduler.planner is not None:
            scheduler.planner.observe(plan, seconds, plan.times.drafting)

    def _note_scheduled(self, work: ScheduledRequest) -> None:
        request = work.request
        metrics = work.request.completion.metrics
        pool = self._scheduler.pool
        if metrics.first_iter is None:
            metrics.first_iter = self._num_steps
            metrics.first_scheduled_time = time.monotonic()
            metrics.num_reused_blocks = work.residence.num_cached // pool.page_size
            metrics.num_missed_blocks = pool.pages_for(request.prompt_len) - metrics.num_reused_blocks
        metrics.num_new_allocated_blocks = max(0, len(work.residence.pages) - metrics.num_reused_blocks)

    def _retire(self, request: Request) -> None:
        self._scheduler.remove(request)
        if self._host_drafter is not None:
            self._host_drafter.finish(request.id)

    def _respond(self, request: Request) -> None:
        if request.completion.is_finished:
            del self.requests[request.id]
        request.respond()

    def _report(self, record: dict[str, Any]) -> None:
        if self._args.print_iter_log:
            print(stats.log_line(record), file=sys.stderr)
        if self._args.enable_iter_perf_stats:
            self._on_stats(record)


def _offer(request: Request, source: DraftSource, drafts: list[int], match_length: int) -> None:
    if drafts:
        held = request.running
        held.proposal = DraftRecord.after_match(source, drafts, match_length)
        held.num_drafts = len(drafts)
        held.num_draft_cached = min(held.num_draft_cached, len(request.tokens))  # its own drafts are replaced
