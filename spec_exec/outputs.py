"""What `LLM` returns: a request's outputs, which are also a future and a stream."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError, check_same_process
from spec_exec.executor import ExecutorResponse, SpeculativeDecodingStats
from spec_exec.executor.messages import FinishReason
from spec_exec.perf_metrics import GroupedPerfMetrics
from spec_exec.samplers.logprobs import TokenLogprobs

Sample = TypeVar("Sample", "CompletionOutput", ExecutorResponse)  # the server ranks final responses


@dataclass
class CompletionOutput:
    """One sample of a request, as far as it has been read.

    A token that stopped it is the last of `token_ids`, but is not part of `text`.
    """

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    speculative_decoding: SpeculativeDecodingStats = field(default_factory=SpeculativeDecodingStats)
    # The ranges of `text` that came from accepted drafts.
    draft_spans: list[tuple[int, int]] = field(default_factory=list, repr=False)
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] | None = field(default=None, repr=False)
    prompt_logprobs: list[TokenLogprobs] | None = field(default=None, repr=False)
    request_perf_metrics: GroupedPerfMetrics | None = field(default=None, repr=False, compare=False)
    # The three diffs hold what the latest read of a stream added.
    logprobs_diff: list[TokenLogprobs] = field(default_factory=list, repr=False, compare=False)
    text_diff: str = field(default="", repr=False, compare=False)
    token_ids_diff: list[int] = field(default_factory=list, repr=False, compare=False)

    @property
    def length(self) -> int:
        """The number of generated tokens."""
        return len(self.token_ids)

    @property
    def generation_logits(self) -> None:
        """Always None, as in TensorRT-LLM when a request does not ask for logits."""
        return None


def keep_best(samples: list[Sample], count: int) -> list[Sample]:
    """Returns the `count` likeliest samples, best first, as `best_of` asks.

    If none has to be dropped, they keep their order.
    """
    if len(samples) <= count:
        return samples
    return sorted(samples, key=lambda sample: -(sample.cumulative_logprob or 0))[:count]


def check_streamable(params: SamplingParams, streaming: bool) -> None:
    """Raises `ConfigError` if a request both streams and drops some of its samples."""
    if streaming and params.num_samples > params.n:
        raise ConfigError("best_of: the best samples are known only at the end, so they cannot be streamed; use n.")


class RequestOutput:
    """One prompt's samples, which fill in while the request runs.

    Wait for them with `result()` or `await`; when streaming, iterate with `for` or `async for`.

    The executor's thread queues each response in `_unread`. Without streaming, it also applies the response at once.
    A streaming output changes only when its reader asks for more, so `text_diff` never skips or repeats.
    """

    def __init__(
        self, prompt: str | None, prompt_token_ids: list[int], params: SamplingParams, streaming: bool
    ) -> None:
        self.request_id = 0  # the id of the first sample, once it is enqueued
        self.prompt = prompt
        self.prompt_token_ids = prompt_token_ids
        self.outputs = [CompletionOutput(index) for index in range(params.num_samples)]
        self.finished = False
        self.cached_tokens = 0

        self._streaming = streaming
        self._num_kept_samples = params.n
        self._keeps_metrics = params.return_perf_metrics
        self._aborted = False
        self._owner_pid = os.getpid()

        # What the responses that have been applied add up to.
        self._steps_by_sample = [0] * params.num_samples
        self._num_tokens = 0
        self._error: Exception | None = None

        # What the executor's thread shares with the readers.
        self._changed = threading.Condition()
        self._unread: deque[tuple[int, ExecutorResponse]] = deque()  # (sample index, response)
        self._num_running = params.num_samples
        self._async_waiters: set[asyncio.Future[None]] = set()
        self._cancel: Callable[[], None] | None = None  # also keeps the `LLM` alive while the request runs

    @property
    def context_logits(self) -> None:
        """Always None, as in TensorRT-LLM when a request does not ask for logits."""
        return None

    @property
    def decoding_iter(self) -> int:
        """The number of steps that yielded tokens, the prompt's last included; of several samples, the largest."""
        return max(self._steps_by_sample)

    @property
    def avg_decoded_tokens_per_iter(self) -> float:
        """The mean number of tokens that such a step yielded, over all samples."""
        return self._num_tokens / (sum(self._steps_by_sample) or 1)

    def result(self, timeout: float | None = None) -> Self:
        """Waits for the request to end, and returns this output.

        Raises `RequestError` if it failed. Raises `TimeoutError` after `timeout` seconds, and the request goes on.
        """
        self._check_can_wait()
        with self._changed:
            if not self._changed.wait_for(self._has_ended, timeout):
                raise TimeoutError(f"Request {self.request_id} is still running after {timeout} seconds.")
            self._read(len(self._unread))
        self._raise_if_failed()
        return self

    async def aresult(self) -> Self:
        """Waits as `result` does, without blocking the event loop."""
        await self._wait_until(self._has_ended)
        return self.result()

    def abort(self) -> None:
        """Ends the request after the current step, with what it has so far and the reason `cancelled`."""
        cancel = self._cancel  # read once, since the executor's thread clears it
        if cancel is not None:
            self._aborted = True
            cancel()

    def aborted(self) -> bool:
        """Returns whether `abort` was called while the request ran."""
        return self._aborted

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Generator[Self, None, None]:
        """Yields this output after each response of a stream. Without streaming, it yields once, at the end."""
        while True:
            self._check_can_wait()
            with self._changed:
                self._changed.wait_for(self._can_read)
            has_read = self._read(1)
            if has_read or not self._streaming:
                self._raise_if_failed()
                yield self
            self._raise_if_failed()
            if self.finished:
                return

    async def __aiter__(self) -> AsyncIterator[Self]:
        updates = iter(self)
        while True:
            await self._wait_until(self._can_read)  # so that `next` does not block
            if next(updates, None) is None:
                return
            yield self

    def __repr__(self) -> str:
        names = ("request_id", "prompt", "prompt_token_ids", "outputs", "finished")
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"RequestOutput({fields})"

    def _mark_enqueued(self, request_id: int, cancel: Callable[[], None]) -> None:
        """Takes the id and the means to cancel from `LLM`. By then, samples may have ended or failed already."""
        with self._changed:
            self.request_id = request_id
            if not self._has_ended():
                self._cancel = cancel
        if self._error is not None:
            cancel()

    def _receive(self, sample_index: int, response: ExecutorResponse) -> None:
        """Queues a sample's response and wakes the readers. This is the listener, on the executor's thread."""
        with self._changed:
            self._unread.append((sample_index, response))
            if response.is_final:
                self._num_running -= 1
            if not self._streaming:
                self._read(1)

            if response.error is not None and self._cancel is not None:
                self._cancel()  # the other samples are of no use without this one
            if self._has_ended():
                self._cancel = None

            self._changed.notify_all()
            for waiter in self._async_waiters:
                with suppress(RuntimeError):  # its event loop has closed
                    waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    def _has_ended(self) -> bool:
        """Returns whether every sample's final response has arrived, read or not."""
        return self._num_running == 0

    def _check_can_wait(self) -> None:
        """Raises `RequestError` if the responses that are still to come will go to another process."""
        if not self._has_ended():
            check_same_process(self._owner_pid)

    def _can_read(self) -> bool:
        """Returns whether a reader need not wait: there is an unread response, or no more will come."""
        return len(self._unread) > 0 or self._has_ended()

    def _read(self, max_responses: int) -> bool:
        """Applies unread responses, which become the new diffs. Returns whether there was any."""
        with self._changed:
            count = min(max_responses, len(self._unread))
            if count > 0 and self._streaming:
                self._clear_diffs()
            for _ in range(count):
                sample_index, response = self._unread.popleft()
                self._apply(self.outputs[sample_index], response)
            if self._has_ended() and not self._unread:
                self._finish()
            return count > 0

    def _clear_diffs(self) -> None:
        for output in self.outputs:
            output.text_diff = ""
            output.token_ids_diff = []
            output.logprobs_diff = []

    def _apply(self, output: CompletionOutput, response: ExecutorResponse) -> None:
        """Adds a response to its sample."""
        # These fields of a response hold what is new.
        output.text += response.text
        output.text_diff += response.text
        output.token_ids += response.token_ids
        output.token_ids_diff += response.token_ids
        output.draft_spans += response.draft_spans
        self._num_tokens += len(response.token_ids)
        if response.logprobs is not None:
            if output.logprobs is None:
                output.logprobs = []
            output.logprobs += response.logprobs
            output.logprobs_diff += response.logprobs
        if not output.prompt_logprobs:  # only the first response has them
            output.prompt_logprobs = response.prompt_logprobs

        # The others hold the state so far.
        output.finish_reason = response.finish_reason
        output.stop_reason = response.stop_reason
        output.speculative_decoding = response.speculative_decoding
        output.cumulative_logprob = response.cumulative_logprob
        if self._keeps_metrics:
            output.request_perf_metrics = GroupedPerfMetrics.of(response)
        self._steps_by_sample[output.index] = response.decoding_iter
        if output.index == 0:
            self.cached_tokens = response.cached_tokens
        if self._error is None:
            self._error = response.error

    def _finish(self) -> None:
        """Drops the samples that lose under `best_of`, and renumbers the rest."""
        self.outputs = keep_best(self.outputs, self._num_kept_samples)
        for index, output in enumerate(self.outputs):
            output.index = index
        self.finished = True

    def _raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error

    async def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Waits as `self._changed.wait_for` does, without blocking the event loop."""
        self._check_can_wait()
        while True:
            waiter = asyncio.get_running_loop().create_future()
            with self._changed:
                if is_ready():
                    return
                self._async_waiters.add(waiter)
            try:
                await waiter
            finally:
                with self._changed:
                    self._async_waiters.discard(waiter)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
