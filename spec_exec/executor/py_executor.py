"""`PyExecutor`: the loop on a thread of its own, behind calls that any thread may make."""

import atexit
import itertools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import torch

from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import RequestError, SpecExecError, check_same_process, request_error
from spec_exec.executor.loop import Loop
from spec_exec.executor.messages import ExecutorRequest, ExecutorResponse, ExecutorStatus
from spec_exec.executor.requests.request import Listener, Request
from spec_exec.executor.startup.args import parse_args
from spec_exec.executor.startup.build_executor import Components, build_components
from spec_exec.executor.watchdog import Watchdog

logger = logging.getLogger(__name__)

_IDLE_CHECK_SECONDS = 1  # how often an idle executor checks that its ranks are alive
_SHUTDOWN_SECONDS = 10  # for the present step to end, after which `shutdown` leaves it behind
_SHUTDOWN_POLL_SECONDS = 0.05
_LAST_RESPONSES_SECONDS = 3  # for the listeners to take their final responses after that


class PyExecutor:
    """The executor, which takes token ids and gives responses.

    It loads the models, and then serves requests until `shutdown`. Every request gets exactly one final response.
    """

    def __init__(self, args: LlmArgs | Mapping[str, Any]) -> None:
        components = build_components(parse_args(args))
        self.args = components.args
        self.tokenizer = components.input_processor.tokenizer
        self.vocab_size = components.input_processor.vocab_size
        self.kernels_name = components.kernels.name
        self.summary = components.summary

        # These three are for the server and the benchmark.
        self.sampling_defaults = components.input_processor.defaults
        self.streamed_bytes = components.streamed_bytes
        self.drafter_always_runs = not components.scheduler.drafting.may_lag  # even for a request that wants no drafts

        self._components: Components | None = components  # dropped when the loop ends, which frees weights and caches
        self._request_ids = itertools.count(1)
        self._owner_pid = os.getpid()
        self._watchdog = Watchdog(self.args.step_timeout, on_hang=self._stop_after_hang)

        # What the callers' threads share with the executor's. `_changed` guards all of it.
        self._changed = threading.Condition()
        self._arrivals: list[Request] = []
        self._in_loop: Mapping[int, Request] = {}  # the loop's own `requests`, which other threads may only copy
        self._cancellations: list[int] = []
        self._responses: dict[int, list[ExecutorResponse]] = {}  # by request, until its final one is collected
        self._stats = deque[dict[str, Any]](maxlen=None if self.args.max_stats_len < 0 else self.args.max_stats_len)
        self._status = ExecutorStatus(kv_pages_total=components.scheduler.pool.num_pages)
        self._is_busy = False
        self._closed_because: str | None = None
        self._is_abandoned = False  # nothing waits for the executor's thread any more

        self._thread = threading.Thread(target=self._executor_loop, name="spec-exec-executor", daemon=True)
        self._thread.start()
        atexit.register(self.shutdown)

    def enqueue_request(self, request: ExecutorRequest, listener: Listener | None = None) -> int:
        """Queues a request and returns its id, or raises `ConfigError`.

        Its responses go to `await_responses`, or else to `listener`, which runs on the executor's thread.
        """
        return self.enqueue_requests([request], [listener])[0]

    def enqueue_requests(
        self, requests: Sequence[ExecutorRequest], listeners: Sequence[Listener | None] | None = None
    ) -> list[int]:
        """Queues several requests and returns their ids. If one is invalid, none is queued."""
        checked = self._open_components().input_processor.make_requests(requests, self._request_ids)
        for request, listener in zip(checked, listeners or [None] * len(requests), strict=True):
            request.listener = listener
        with self._changed:
            self._open_components()  # it may have closed while the requests were checked
            for request in checked:
                if request.listener is None:
                    request.listener = self._keep_response
                    self._responses[request.id] = []
            self._arrivals += checked
            self._changed.notify_all()
        return [request.id for request in checked]

    def await_responses(self, request_id: int | None = None, timeout: float | None = None) -> list[ExecutorResponse]:
        """Waits for responses to one request, or to any.

        The list is empty after `timeout` seconds, or if no response can come.
        """

        def awaited_ids() -> list[int]:
            if request_id is None:
                return list(self._responses)
            return [request_id] if request_id in self._responses else []

        def is_ready() -> bool:
            awaited = awaited_ids()
            return not awaited or any(self._responses[each] for each in awaited)

        check_same_process(self._owner_pid)
        with self._changed:
            self._changed.wait_for(is_ready, timeout)
            responses = [response for each in awaited_ids() for response in self._responses[each]]
            for response in responses:
                self._responses[response.request_id] = []
                if response.is_final:
                    del self._responses[response.request_id]
            self._changed.notify_all()
            return responses

    def cancel_request(self, request_id: int) -> None:
        """Ends a request as `cancelled` after the current step, unless it has ended already."""
        check_same_process(self._owner_pid)
        with self._changed:
            self._cancellations.append(request_id)
            self._changed.notify_all()

    def get_latest_iteration_stats(self, timeout: float | None = 0) -> list[dict[str, Any]]:
        """Returns and empties the queue of step records.

        While requests run, it waits up to `timeout` seconds for one.
        """
        if not self.args.enable_iter_perf_stats:
            logger.warning("There are no statistics, because enable_iter_perf_stats is not set.")
            return []
        check_same_process(self._owner_pid)
        with self._changed:
            self._changed.wait_for(lambda: self._stats or not (self._is_busy or self._arrivals), timeout)
            records = list(self._stats)
            self._stats.clear()
            return records

    def status(self) -> ExecutorStatus:
        """Returns the load after the latest step. It never waits for a step."""
        check_same_process(self._owner_pid)
        with self._changed:
            num_waiting = self._status.num_waiting + len(self._arrivals)
            return replace(self._status, num_waiting=num_waiting, stopped_because=self._closed_because)

    def prepare_guided_decoding(self) -> None:
        """Indexes the vocabulary for grammars now. Otherwise the first grammar does, and all threads pause for it."""
        self._open_components().input_processor.grammars.index_vocabulary()

    def shutdown(self) -> None:
        """Cancels what is unfinished, and frees the models. It returns even if a step hangs.

        In a forked child it does nothing, as the models are the parent's.
        """
        if os.getpid() != self._owner_pid:
            return
        atexit.unregister(self.shutdown)
        self._close("it was shut down")
        if threading.current_thread() is self._thread:
            return
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        while self._thread.is_alive() and not self._is_abandoned and time.monotonic() < deadline:
            self._thread.join(_SHUTDOWN_POLL_SECONDS)
        if self._thread.is_alive():
            self._leave_step_behind()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _executor_loop(self) -> None:
        """Runs the executor's thread: it takes in new requests and runs a step, in turn, until it is closed."""
        components = self._components
        assert components is not None
        runner = components.batch_io.runner
        loop = Loop(
            components.args, components.scheduler, components.batch_io, self._watchdog, on_stats=self._keep_stats
        )
        self._in_loop = loop.requests
        try:
            _set_torch_threads(components.kernels.torch_threads)
            with torch.inference_mode():
                while self._fetch_new_requests(loop):
                    with self._watchdog.watching():
                        if loop.requests:
                            loop.step()
                        else:
                            runner.check()
        except BaseException as error:
            self._stop_after_fault(error)
        self._watchdog.close()
        runner.close()
        with self._changed:
            self._components = None
            self._arrivals = []
            self._is_busy = False
            self._changed.notify_all()

    def _fetch_new_requests(self, loop: Loop) -> bool:
        """Hands the loop the arrivals and cancellations, and returns whether the executor is still open.

        While there is nothing to do, it sleeps.
        """
        with self._changed:
            if not loop.requests:
                self._status = loop.status()
                self._is_busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._arrivals or self._closed_because, _IDLE_CHECK_SECONDS)
            for request in self._arrivals:
                loop.add(request)
            is_open = self._closed_because is None
            cancelled = self._cancellations if is_open else list(loop.requests)
            self._arrivals = []
            self._cancellations = []
            self._status = loop.status()
            self._is_busy = bool(loop.requests)
        for request_id in cancelled:  # outside the lock, since this calls the listeners
            with self._watchdog.watching():
                loop.cancel(request_id)
        return is_open

    def _stop_after_fault(self, error: BaseException) -> None:
        """Closes the executor after a fault that no later step could get past, and tells every caller."""
        if self._is_abandoned:  # the fault comes from ending the ranks, and another thread tells the callers
            return
        # Our own errors explain themselves, unless they carry a rank's traceback as a note.
        shows_traceback = hasattr(error, "__notes__") or not isinstance(error, SpecExecError)
        logger.error("The executor stopped: %s", error, exc_info=shows_traceback)
        self._close(f"it stopped on {type(error).__name__}: {error}")
        for request in self._unanswered_requests():
            request.end_now(request_error("The executor stopped", error))

    def _stop_after_hang(self, reason: str) -> None:
        """Closes the executor, ends the ranks and tells every caller. It runs on the watchdog's thread."""
        logger.error("The executor stopped: %s.", reason)
        self._close(reason)
        for request in self._abandon(has_timed_out=True):
            request.end_now(RequestError(f"The executor stopped: {reason}."))

    def _leave_step_behind(self) -> None:
        """Does the work of `shutdown` without the executor's thread, which is a daemon and so cannot hold the exit."""
        if not self._is_abandoned:
            logger.warning("The executor was shut down during a step that had not ended.")
        requests = self._abandon(has_timed_out=False)

        def cancel_all() -> None:
            for request in requests:
                request.end_now(error=None)

        # A listener may be what hangs, so they are not called on this thread.
        with suppress(RuntimeError):  # no thread can start once the interpreter is exiting
            responder = threading.Thread(target=cancel_all, daemon=True)
            responder.start()
            responder.join(_LAST_RESPONSES_SECONDS)

    def _abandon(self, *, has_timed_out: bool) -> list[Request]:
        """Gives up on the executor's thread, and ends the ranks. The first call returns the requests to answer."""
        with self._changed:
            components = self._components
            requests = [] if self._is_abandoned else self._unanswered_requests()
            self._is_abandoned = True
            self._is_busy = False
            self._arrivals = []
            self._status = replace(self._status, num_running=0, num_waiting=0)
            self._changed.notify_all()
        if components is not None:
            components.batch_io.runner.abandon(has_timed_out=has_timed_out)
        return requests

    def _unanswered_requests(self) -> list[Request]:
        """Returns the requests that may still be owed their final response. Any thread may call it."""
        with self._changed:
            return [*dict(self._in_loop).values(), *self._arrivals]

    def _open_components(self) -> Components:
        """Returns the components, or raises `RequestError` if the executor has closed."""
        check_same_process(self._owner_pid)
        components = self._components
        if components is None or self._closed_because:
            raise RequestError(f"The executor takes no more requests: {self._closed_because}. Create a new one.")
        return components

    def _close(self, reason: str) -> None:
        with self._changed:
            if self._closed_because is None:
                self._closed_because = reason
            self._changed.notify_all()

    def _keep_response(self, response: ExecutorResponse) -> None:
        """Keeps a response for `await_responses`. It is the listener of every request that has none."""
        with self._changed:
            self._responses[response.request_id].append(response)
            self._changed.notify_all()

    def _keep_stats(self, record: dict[str, Any]) -> None:
        with self._changed:
            self._stats.append(record)
            self._changed.notify_all()


_torch_threads_lock = threading.Lock()


def _set_torch_threads(count: int) -> None:
    """Sets torch's thread count for the calling thread alone.

    torch also makes the count the default of every new thread, so a short-lived thread puts the old default back.
    """
    with _torch_threads_lock:
        default = torch.get_num_threads()
        torch.set_num_threads(count)
        restore = threading.Thread(target=torch.set_num_threads, args=(default,))
        restore.start()
        restore.join()
