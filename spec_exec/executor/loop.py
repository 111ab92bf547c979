"""One turn of the executor: schedule, launch, settle, respond. Only the executor's thread calls this."""

import logging
import sys
import time
from collections.abc import Callable
from typing import Any

from spec_exec.errors import RequestError
from spec_exec.executor import stats
from spec_exec.executor.acceptance_watch import AcceptanceWatch
from spec_exec.executor.loader import Parts
from spec_exec.executor.request import Request

logger = logging.getLogger(__name__)


class Loop:
    def __init__(self, parts: Parts, on_stats: Callable[[dict[str, Any]], None]) -> None:
        self.requests: dict[int, Request] = {}  # waiting or running
        self._args, self._on_stats = parts.args, on_stats
        self._scheduler, self._engine, self._host_drafter = parts.scheduler, parts.engine, parts.host_drafter
        self._watch = AcceptanceWatch()
        self._num_steps = 0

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
        before = stats.Totals.of(plan)
        self._watch.before_step(plan.work)
        try:
            for work in self._engine.settle(self._engine.launch(plan)):
                if work.request.completion.error is None:
                    self._scheduler.pool.publish(work.request)
                    self._draft_on_host(work.request)
        except Exception as error:
            # Slots and pages are rewritten when they are next used, so the other requests can go on.
            logger.debug("A step failed", exc_info=True)
            logger.error("A step failed, and with it %d request(s): %r", len(plan.work), error)
            for work in plan.work:
                work.request.completion.error = request_error(f"Request {work.request.id} failed in a step", error)

        self._watch.after_step()
        for work in plan.work:
            if work.request.completion.is_finished:
                self._retire(work.request)
        self._num_steps += 1
        # Statistics go out first, so that whoever sees a request finish finds its last step among them.
        if self._args.enable_iter_perf_stats or self._args.print_iter_log:
            seconds = time.perf_counter() - started
            self._report(stats.step_record(self._num_steps, seconds, plan, before, self._scheduler))
        for work in plan.work:
            completion = work.request.completion
            is_due = work.num_logits and (completion.num_steps - 1) % self._args.stream_interval == 0
            if completion.is_finished or (work.request.streaming and is_due):
                self._respond(work.request)

    def _draft_on_host(self, request: Request) -> None:
        held = request.running
        if self._host_drafter is None or held.is_prefilling or not request.max_draft_len:
            return
        self._host_drafter.observe(request.id, request.tokens, request.cache_salt)
        allowed = self._scheduler.drafting.draft_len_at(len(self._scheduler.running))
        draft_len = 0 if request.completion.is_finished else min(allowed, request.useful_drafts(len(request.tokens)))
        if draft_len and (drafts := self._host_drafter.propose(request.id, draft_len)[:draft_len]):
            held.host_drafts, held.num_drafts = drafts, len(drafts)
            held.num_draft_cached = min(held.num_draft_cached, len(request.tokens))  # its own drafts are replaced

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


def request_error(what: str, cause: BaseException) -> RequestError:
    error = RequestError(f"{what}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
