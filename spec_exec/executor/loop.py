"""The executor's loop, which takes every request one step further on each turn.

    schedule -> forward step -> update requests -> respond

The phases have TensorRT-LLM's names. Only the executor's thread calls anything here.
"""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import RankError, request_error
from spec_exec.executor import stats
from spec_exec.executor.batch import ScheduledBatch, StepReport, StepResult
from spec_exec.executor.batch_io import BatchIO, LaunchedStep
from spec_exec.executor.messages import ExecutorStatus, SpeedUp, UncapturedReason
from spec_exec.executor.requests.request import Request
from spec_exec.executor.scheduler import Scheduler
from spec_exec.executor.totals import Totals
from spec_exec.executor.watchdog import Watchdog

logger = logging.getLogger(__name__)


class _PendingStep(NamedTuple):
    """A step that has been launched, and whose result has not been read."""

    number: int
    batch: ScheduledBatch
    started_at: float
    launched: LaunchedStep | Exception  # a failed launch is kept, to be reported after the step before it
    uncaptured: UncapturedReason | None  # why the step is not one graph


class Loop:
    """The sequence of a step's phases. The scheduler holds the policy, and `BatchIO` the way to the device."""

    def __init__(
        self,
        args: LlmArgs,
        scheduler: Scheduler,
        batch_io: BatchIO,
        watchdog: Watchdog,
        on_stats: Callable[[dict[str, Any]], None],
    ) -> None:
        self.requests: dict[int, Request] = {}  # by id: all that are still owed their final response
        self._args = args
        self._scheduler = scheduler
        self._batch_io = batch_io
        self._watchdog = watchdog
        self._on_stats = on_stats

        self._in_flight: _PendingStep | None = None  # only with the overlap scheduler
        self._num_steps = 0
        self._last_finished_at = 0.0
        self._draft_overhead = 0.0
        self._num_launches = Counter[UncapturedReason | None]()  # `None` counts the graphs
        self._totals = Totals()

    def add(self, request: Request) -> None:
        """Queues a new request."""
        if not self.requests:
            self._batch_io.reset_idle_clock()
        self.requests[request.id] = request
        self._scheduler.add(request)

    def cancel(self, request_id: int) -> None:
        """Ends a request at once, unless it has ended already."""
        request = self.requests.get(request_id)
        if request is not None:
            request.output.finish("cancelled")
            self._scheduler.remove(request)
            self._send_response(request)

    def step(self) -> None:
        """Runs one turn of the loop.

        With the overlap scheduler, a step stays in flight until the next one has been launched, so that the device
        never waits for the host. Without it, `previous` is always `None`.
        """
        started_at = time.perf_counter()
        previous = self._in_flight
        self._in_flight = None

        batch = self._schedule(previous)
        awaited = [*batch.entries, *(previous.batch.entries if previous else ())]
        if any(entry.is_context or entry.backlog > 1 for entry in awaited):  # a drafter's backlog is a prompt to it
            self._watchdog.allow_prefill()
        current = self._forward_step(batch, started_at) if batch.entries else None

        if previous is not None:
            self._finish_step(previous)
        if current is not None and self._may_stay_in_flight(current):
            self._in_flight = current
        elif current is not None:
            self._finish_step(current)

    def status(self) -> ExecutorStatus:
        """Returns the load and the use of the KV cache after the latest step."""
        pool = self._scheduler.pool
        planner = self._scheduler.planner
        return ExecutorStatus(
            num_running=len(self._scheduler.running),
            num_waiting=self._scheduler.num_waiting,
            kv_cache_utilization=1 - pool.num_free / pool.num_pages,
            kv_cache_hit_rate=pool.hit_rate,
            draft_overhead=self._draft_overhead,
            captured_steps=self._num_launches[None],
            uncaptured_steps={reason: count for reason, count in self._num_launches.items() if reason},
            kv_pages_used=pool.num_pages - pool.num_free,
            kv_pages_total=pool.num_pages,
            totals=self._totals.snapshot(),
            speed_up=planner.speedometer.read() if planner else SpeedUp(),
        )

    def _schedule(self, previous: _PendingStep | None) -> ScheduledBatch:
        """Returns the next batch. It is empty only if every request has to wait for the `previous` step."""
        batch = self._scheduler.schedule(previous.batch if previous else None)
        if not batch.entries and previous is None:
            raise RuntimeError("requests are waiting, but none could be scheduled")
        self._totals.add_preemptions(batch.num_preempted)
        return batch

    def _forward_step(self, batch: ScheduledBatch, started_at: float) -> _PendingStep:
        """Launches the target, the sampler and the drafter on the batch. On a GPU, it does not wait for them."""
        self._num_steps += 1
        stats.note_scheduled(batch, self._num_steps, self._scheduler.pool)
        try:
            launched = self._batch_io.launch(batch)
        except Exception as error:
            return _PendingStep(self._num_steps, batch, started_at, error, self._batch_io.why_uncaptured(batch))
        self._num_launches[launched.uncaptured] += 1
        return _PendingStep(self._num_steps, batch, started_at, launched, launched.uncaptured)

    def _may_stay_in_flight(self, step: _PendingStep) -> bool:
        """Returns whether the next step can be launched before the host has seen this one's tokens."""
        if self._args.disable_overlap_scheduler or isinstance(step.launched, Exception):
            return False
        return not any(self._scheduler.needs_tokens_on_host(entry.request) for entry in step.batch.entries)

    def _finish_step(self, step: _PendingStep) -> None:
        """Runs the phases that need the step's result."""
        if not any(entry.is_current for entry in step.batch.entries):
            self._batch_io.reset_idle_clock()
            return
        report = self._update_requests(step)
        # Statistics go out first, so that whoever sees a request finish finds its last step among them.
        self._process_iter_stats(step, report)
        self._handle_responses(report)

    def _update_requests(self, step: _PendingStep) -> StepReport:
        """Waits for the step's result, and has the scheduler apply it. A fault fails this step's requests alone."""
        try:
            if isinstance(step.launched, Exception):
                raise step.launched
            result = self._batch_io.collect(step.launched)
            return self._scheduler.update(step.batch, result, cost=lambda: self._cost_of(step, result))
        except (RankError, torch.AcceleratorError):
            raise  # no later step could succeed
        except Exception as error:
            # Slots and pages are rewritten when they are next used, so the other requests can go on.
            report = self._scheduler.abandon(step.batch)
            logger.debug("A step failed", exc_info=True)
            logger.error("A step failed, and with it %d request(s): %r", len(report.applied), error)
            for entry in report.applied:
                entry.request.output.fail(request_error(f"Request {entry.request.id} failed in a step", error))
            return report

    def _cost_of(self, step: _PendingStep, result: StepResult) -> float:
        """Returns the seconds that the planner should charge for the step.

        The host's time is left out with the overlap scheduler, which hides it, and for a graph, where it may include
        a capture.
        """
        if self._args.disable_overlap_scheduler and step.uncaptured:
            return time.perf_counter() - step.started_at
        return result.times.busy

    def _process_iter_stats(self, step: _PendingStep, report: StepReport) -> None:
        """Times the step, and prints or queues its record if the options ask for that."""
        started_at = max(step.started_at, self._last_finished_at)  # overlapping steps do not share any time
        self._last_finished_at = time.perf_counter()
        seconds = max(self._last_finished_at - started_at, report.times.busy)
        self._draft_overhead = report.times.drafting / seconds
        stats.note_finished(report, step.number)
        self._totals.add(step.batch, report)

        args = self._args
        if not (args.enable_iter_perf_stats or args.print_iter_log):
            return
        record = stats.step_record(
            step.batch, report, self._scheduler, number=step.number, seconds=seconds, uncaptured=step.uncaptured
        )
        if args.enable_iter_req_stats:
            record["requestStats"] = [stats.request_record(entry) for entry in report.applied]
        if args.print_iter_log:
            print(stats.log_line(record), file=sys.stderr)
        if args.enable_iter_perf_stats:
            self._on_stats(record)

    def _handle_responses(self, report: StepReport) -> None:
        """Responds to the requests that have finished, and to streaming ones every `stream_interval` steps."""
        for entry in report.applied:
            request = entry.request
            is_due = entry.num_logits > 0 and (request.output.num_steps - 1) % self._args.stream_interval == 0
            if request.output.is_finished or (request.streaming and is_due):
                self._send_response(request)

    def _send_response(self, request: Request) -> None:
        request.respond()
        if request.output.is_finished:
            del self.requests[request.id]
