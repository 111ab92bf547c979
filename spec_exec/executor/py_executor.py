"""`PyExecutor`: continuous batching on a thread of its own, behind calls that any thread may make."""

import atexit
import itertools
import logging
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import RequestError, SpecExecError, naming_item, request_error
from spec_exec.executor.loop import Loop
from spec_exec.executor.messages import ExecutorRequest, ExecutorResponse, ExecutorStatus
from spec_exec.executor.requests.request import Listener, Request
from spec_exec.executor.startup import build_executor as loader
from spec_exec.executor.startup.args import parse_args

logger = logging.getLogger(__name__)

_IDLE_CHECK_SECONDS = 1  # that the ranks are alive


class PyExecutor:
    """Loads the models, then serves requests until `shutdown`. Every request gets exactly one final response."""

    def __init__(self, args: LlmArgs | Mapping[str, Any]) -> None:
        parts = loader.load(parse_args(args))
        self.args = parts.args
        self.tokenizer = parts.intake.tokenizer
        self.kernels_name = parts.kernels.name
        self.vocab_size = parts.intake.vocab_size
        self.streamed_bytes = parts.streamed_bytes
        self.drafter_always_runs = not parts.scheduler.drafting.may_lag  # even for a request that wants no drafts
        self.sampling_defaults = parts.intake.defaults

        self._parts: loader.Components | None = parts  # dropped when the loop ends, which frees weights and caches
        self._ids = itertools.count(1)
        self._changed = threading.Condition()  # guards everything below
        self._arrivals: list[Request] = []
        self._cancellations: list[int] = []
        self._responses: dict[int, list[ExecutorResponse]] = {}  # by request, until its final one is collected
        self._stats: deque[dict[str, Any]] = deque(
            maxlen=None if self.args.max_stats_len < 0 else self.args.max_stats_len
        )
        self._is_busy = False
        self._status = ExecutorStatus()
        self._closed_because: str | None = None
        self._thread = threading.Thread(target=self._serve, name="spec-exec-executor", daemon=True)
        self._thread.start()
        atexit.register(self.shutdown)

    def enqueue_request(self, request: ExecutorRequest, listener: Listener | None = None) -> int:
        """Returns the request's id, or raises `ConfigError`.

        Its responses go to `await_responses`, or else to `listener`, which runs on the executor's thread.
        """
        return self.enqueue_requests([request], [listener])[0]

    def enqueue_requests(
        self, requests: Sequence[ExecutorRequest], listeners: Sequence[Listener | None] | None = None
    ) -> list[int]:
        """All or nothing: if one is invalid, none is queued."""
        parts = self._open_parts()
        accepted = []
        prepared = {}
        num_prompts = sum(given.sample_index == 0 for given in requests)
        index = -1
        for given, listener in zip(requests, listeners or [None] * len(requests), strict=True):
            index += given.sample_index == 0
            with naming_item("Prompt", index, num_prompts):
                if (key := id(given.sampling_params)) not in prepared:
                    prepared[key] = parts.intake.prepare(given.sampling_params)
                request = parts.intake.accept(next(self._ids), given, prepared[key])
            request.listener = listener
            accepted.append(request)
        with self._changed:
            self._open_parts()
            for request in accepted:
                if request.listener is None:
                    request.listener = self._keep_response
                    self._responses[request.id] = []
            self._arrivals += accepted
            self._changed.notify_all()
        return [request.id for request in accepted]

    def await_responses(self, request_id: int | None = None, timeout: float | None = None) -> list[ExecutorResponse]:
        """Waits for responses to one request, or to any. Empty after `timeout` seconds, or if none can come."""

        def pending() -> list[int]:
            return [key for key in (self._responses if request_id is None else [request_id]) if key in self._responses]

        with self._changed:
            self._changed.wait_for(lambda: not pending() or any(map(self._responses.get, pending())), timeout)
            responses = [response for key in pending() for response in self._responses[key]]
            for response in responses:
                self._responses[response.request_id] = []
                if response.is_final:
                    del self._responses[response.request_id]
            self._changed.notify_all()
            return responses

    def cancel_request(self, request_id: int) -> None:
        """The request ends as `cancelled` after the current step, unless it has ended already."""
        with self._changed:
            self._cancellations.append(request_id)
            self._changed.notify_all()

    def get_latest_iteration_stats(self, timeout: float | None = 0) -> list[dict[str, Any]]:
        """Empties the queue of step records. While requests run, waits up to `timeout` seconds for one."""
        if not self.args.enable_iter_perf_stats:
            logger.warning("There are no statistics, because enable_iter_perf_stats is not set.")
            return []
        with self._changed:
            self._changed.wait_for(lambda: self._stats or not (self._is_busy or self._arrivals), timeout)
            records = list(self._stats)
            self._stats.clear()
            return records

    def status(self) -> ExecutorStatus:
        """Never waits for a step."""
        with self._changed:
            waiting = self._status.num_waiting + len(self._arrivals)
            return replace(self._status, num_waiting=waiting, stopped_because=self._closed_because)

    def shutdown(self) -> None:
        """Cancels what is unfinished, and frees the models."""
        atexit.unregister(self.shutdown)
        self._close("it was shut down")
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _serve(self) -> None:
        assert self._parts is not None
        loop = Loop(self._parts, self._keep_stats)
        runner = self._parts.engine.runner
        try:
            _set_torch_threads(self._parts.kernels.torch_threads)
            with torch.inference_mode():
                while self._take_mail(loop):
                    if loop.requests:
                        loop.step()
                    else:
                        runner.check()
        except BaseException as error:
            logger.error(
                "The executor stopped: %s",
                error,
                exc_info=hasattr(error, "__notes__") or not isinstance(error, SpecExecError),
            )
            self._close(f"it stopped on {type(error).__name__}: {error}")
            for request in [*loop.requests.values(), *self._arrivals]:
                request.completion.error = request_error("The executor stopped", error)
                request.respond()
        runner.close()
        with self._changed:
            self._parts = None
            self._arrivals = []
            self._is_busy = False
            self._changed.notify_all()

    def _take_mail(self, loop: Loop) -> bool:
        """Hands the loop what other threads sent, and sleeps while there is nothing to do. False once closed."""
        with self._changed:
            self._status = loop.status()
            if not loop.requests:
                self._is_busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._arrivals or self._closed_because, _IDLE_CHECK_SECONDS)
            for request in self._arrivals:
                loop.add(request)
            self._status, is_open = loop.status(), self._closed_because is None
            cancelled = self._cancellations if is_open else list(loop.requests)
            self._arrivals = []
            self._cancellations = []
            self._is_busy = bool(loop.requests)
        for request_id in cancelled:
            loop.cancel(request_id)
        return is_open

    def _open_parts(self) -> loader.Components:
        parts = self._parts
        if parts is None or self._closed_because:
            raise RequestError(f"The executor takes no more requests: {self._closed_because}. Create a new one.")
        return parts

    def _close(self, reason: str) -> None:
        with self._changed:
            self._closed_because = self._closed_because or reason
            self._changed.notify_all()

    def _keep_response(self, response: ExecutorResponse) -> None:
        with self._changed:
            self._responses[response.request_id].append(response)
            self._changed.notify_all()

    def _keep_stats(self, record: dict[str, Any]) -> None:
        with self._changed:
            self._stats.append(record)
            self._changed.notify_all()


_torch_threads_lock = threading.Lock()


def _set_torch_threads(count: int) -> None:
    """For this thread alone. torch also makes the count the default of new threads, so another puts that back."""
    with _torch_threads_lock:
        default = torch.get_num_threads()
        torch.set_num_threads(count)
        restore = threading.Thread(target=torch.set_num_threads, args=(default,))
        restore.start()
        restore.join()
