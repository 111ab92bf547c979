"""One turn of the executor: schedule, launch, settle, respond. Only the executor's thread calls this."""

import logging
import sys
import time
from collections.abc import Callable
from typing import Any

from spec_exec.errors import request_error
from spec_exec.executor import stats
from spec_exec.executor.acceptance_watch import AcceptanceWatch
from spec_exec.executor.loader import Parts
from spec_exec.executor.messages import ExecutorStatus
from spec_exec.executor.request import Request
from spec_exec.executor.scheduler import Work

logger = logging.getLogger(__name__)


class Loop:
    def __init__(self, parts: Parts, on_stats: Callable[[dict[str, Any]], None]) -> None:
        self.requests: dict[int, Request] = {}  # waiting or running
        self._args, self._on_stats = parts.args, on_stats
        self._scheduler, self._engine, self._host_drafter = parts.scheduler, parts.engine, parts.host_drafter
        self._watch = AcceptanceWatch()
        self._num_steps, self._draft_overhead = 0, 0.0

    def add(self, request: Request) -> None:
        self.requests[request.id] = request
        self._scheduler.add(request)

    def cancel(self, request_id: int) -> None:
        if (request := self.requests.get(request_id)) is not None:
            request.completion.finish("cancelled")
            self._retire(request)
            self._respond(request)

    def step(self) -> None:
        started = time.perf_counter()
        plan = self._scheduler.schedule()
        if not plan.work:
            raise RuntimeError("requests are waiting, but none could be scheduled")
        self._num_steps += 1
        for work in plan.work:
            self._note_scheduled(work)
        before = stats.Totals.of(plan)
        try:
            for work in self._engine.settle(self._engine.launch(plan)):
                if work.request.completion.error is None:
                    self._scheduler.pool.publish(work.request)
                    self._draft_on_host(work.request)
                    self._watch.observe(work)
        except Exception as error:
            # Slots and pages are rewritten when they are next used, so the other requests can go on.
            logger.debug("A step failed", exc_info=True)
            logger.error("A step failed, and with it %d request(s): %r", len(plan.work), error)
            for work in plan.work:
                work.request.completion.error = request_error(f"Request {work.request.id} failed in a step", error)

        for work in plan.work:
            if work.request.completion.is_finished:
                self._retire(work.request)
        seconds, draft_seconds = time.perf_counter() - started, self._engine.step.drafting.seconds
        self._draft_overhead = draft_seconds / seconds
        # Statistics go out first, so that whoever sees a request finish finds its last step among them.
        if self._args.enable_iter_perf_stats or self._args.print_iter_log:
            record = stats.step_record(self._num_steps, seconds, draft_seconds, plan, before, self._scheduler)
            self._report(record | (stats.request_records(plan) if self._args.enable_iter_req_stats else {}))
        for work in plan.work:
            completion = work.request.completion
            is_due = work.num_logits and (completion.num_steps - 1) % self._args.stream_interval == 0
            if completion.is_finished or (work.request.streaming and is_due):
                self._respond(work.request)

    def status(self) -> ExecutorStatus:
        scheduler, pool = self._scheduler, self._scheduler.pool
        usage = 1 - pool.num_free / pool.num_pages
        return ExecutorStatus(len(scheduler.running), scheduler.num_waiting, usage, pool.hit_rate, self._draft_overhead)

    def _draft_on_host(self, request: Request) -> None:
        """The request's prediction comes first, then the mode's host drafter. Either replaces the device's drafts."""
        held, completion = request.running, request.completion
        if held.is_prefilling:
            return
        drafts, allowed = [], self._scheduler.drafting.draft_len_at(len(self._scheduler.running))
        if self._host_drafter is not None and request.max_draft_len:
            self._host_drafter.observe(request.id, request.tokens, request.cache_salt)
            if not completion.is_finished and (draft_len := min(allowed, request.useful_drafts(len(request.tokens)))):
                drafts = self._host_drafter.propose(request.id, draft_len)[:draft_len]
        if request.prediction is not None and not completion.is_finished:
            room, has_rival = request.max_len - len(request.tokens) - 1, bool(drafts or held.num_drafts)
            if predicted := request.prediction.propose(completion.token_ids, room, has_rival):
                drafts, held.are_predicted = predicted, True
        if drafts:
            held.host_drafts, held.num_drafts = drafts, len(drafts)
            held.num_draft_cached = min(held.num_draft_cached, len(request.tokens))  # its own drafts are replaced

    def _note_scheduled(self, work: Work) -> None:
        request, metrics, pool = work.request, work.request.completion.metrics, self._scheduler.pool
        if metrics.first_iter is None:
            metrics.first_iter, metrics.first_scheduled_time = self._num_steps, time.monotonic()
            metrics.num_reused_blocks = work.residence.num_cached // pool.page_size
            metrics.num_missed_blocks = pool.pages_for(request.prompt_len) - metrics.num_reused_blocks
        metrics.last_iter = self._num_steps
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
