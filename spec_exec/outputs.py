"""What `LLM` returns: a request's outputs, which are also a future and a stream."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError
from spec_exec.executor import ExecutorResponse, RequestPerfMetrics, SpeculativeDecodingStats
from spec_exec.executor.messages import FinishReason
from spec_exec.samplers.logprobs import TokenLogprobs

Sample = TypeVar("Sample", "CompletionOutput", ExecutorResponse)


@dataclass
class CompletionOutput:
    """One sample. A token that stopped it is the last of `token_ids`, but is not part of `text`."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    speculative_decoding: SpeculativeDecodingStats = field(default_factory=SpeculativeDecodingStats)
    draft_spans: list[tuple[int, int]] = field(default_factory=list, repr=False)  # of `text`, from accepted drafts
    cumulative_logprob: float | None = None
    logprobs: list[TokenLogprobs] | None = field(default=None, repr=False)
    prompt_logprobs: list[TokenLogprobs] | None = field(default=None, repr=False)
    request_perf_metrics: RequestPerfMetrics | None = field(default=None, repr=False, compare=False)
    logprobs_diff: list[TokenLogprobs] = field(default_factory=list, repr=False, compare=False)
    text_diff: str = field(default="", repr=False, compare=False)
    token_ids_diff: list[int] = field(default_factory=list, repr=False, compare=False)

    @property
    def length(self) -> int:
        return len(self.token_ids)


def keep_best(samples: list[Sample], count: int) -> list[Sample]:
    """For `best_of`: the likeliest samples, best first."""
    if len(samples) <= count:
        return samples
    return sorted(samples, key=lambda sample: -(sample.cumulative_logprob or 0))[:count]


def check_streamable(params: SamplingParams, streaming: bool) -> None:
    if streaming and params.num_samples > params.n:
        raise ConfigError("best_of: the best samples are known only at the end, so they cannot be streamed; use n.")


class RequestOutput:
    """Wait with `result()` or `await`; when streaming, iterate with `for` or `async for`.

    A streaming output changes only when its reader asks for more, so `text_diff` never skips or repeats.
    """

    def __init__(
        self, prompt: str | None, prompt_token_ids: list[int], params: SamplingParams, streaming: bool
    ) -> None:
        num_samples = params.num_samples
        self._num_kept = params.n
        self._keeps_metrics = params.return_perf_metrics
        self.request_id = 0
        self.prompt = prompt
        self.prompt_token_ids = prompt_token_ids
        self.outputs = [CompletionOutput(index) for index in range(num_samples)]
        self.finished = False
        self.cached_tokens = 0

        self._streaming = streaming
        self._steps = [0] * num_samples
        self._num_tokens = 0
        self._error: Exception | None = None
        self._aborted = False
        self._cancel: Callable[[], None] | None = None  # also keeps the `LLM` alive while the request runs
        self._changed = threading.Condition()
        self._unread: deque[tuple[int, ExecutorResponse]] = deque()
        self._num_running = num_samples
        self._async_waiters: set[asyncio.Future[None]] = set()

    @property
    def decoding_iter(self) -> int:
        """Steps that yielded tokens, the prompt's last included; with several samples, the most of any."""
        return max(self._steps)

    @property
    def avg_decoded_tokens_per_iter(self) -> float:
        return self._num_tokens / (sum(self._steps) or 1)

    def result(self, timeout: float | None = None) -> Self:
        """Raises `TimeoutError` after `timeout` seconds, and the request goes on; or `RequestError` if it failed."""
        with self._changed:
            if not self._changed.wait_for(self._has_ended, timeout):
                raise TimeoutError(f"Request {self.request_id} is still running after {timeout} seconds.")
            self._read(len(self._unread))
        return self._checked()

    async def aresult(self) -> Self:
        await self._until(self._has_ended)
        return self.result()

    def abort(self) -> None:
        """Ends the request after the current step, with what it has so far and the reason `cancelled`."""
        if (cancel := self._cancel) is not None:
            self._aborted = True
            cancel()

    def aborted(self) -> bool:
        return self._aborted

    def __await__(self) -> Generator[Any, None, Self]:
        return self.aresult().__await__()

    def __iter__(self) -> Generator[Self, None, None]:
        while True:
            with self._changed:
                self._changed.wait_for(self._has_news)
            has_read = self._read(1)
            if has_read or not self._streaming:
                yield self._checked()
            if self._checked().finished:
                return

    async def __aiter__(self) -> AsyncIterator[Self]:
        updates = iter(self)
        while True:
            await self._until(self._has_news)
            if next(updates, None) is None:
                return
            yield self

    def __repr__(self) -> str:
        fields = ("request_id", "prompt", "prompt_token_ids", "outputs", "finished")
        return f"RequestOutput({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"

    def _start(self, request_id: int, cancel: Callable[[], None]) -> None:
        with self._changed:
            self.request_id = request_id
            self._cancel = cancel if self._num_running else None
        if self._error is not None:
            cancel()

    def _receive(self, index: int, response: ExecutorResponse) -> None:
        """Runs on the executor's thread."""
        with self._changed:
            self._unread.append((index, response))
            self._num_running -= response.is_final
            if not self._streaming:
                self._read(1)
            if response.error is not None and self._cancel is not None:
                self._cancel()  # the other samples are of no use without this one
            if not self._num_running:
                self._cancel = None
            self._changed.notify_all()
            for waiter in self._async_waiters:
                with suppress(RuntimeError):  # its event loop has closed
                    waiter.get_loop().call_soon_threadsafe(_wake, waiter)

    def _has_ended(self) -> bool:
        return self._num_running == 0

    def _has_news(self) -> bool:
        return bool(self._unread) or self._has_ended()

    def _read(self, count: int) -> bool:
        """Applies up to `count` responses, which become the new diffs. False if there was none."""
        with self._changed:
            responses = [self._unread.popleft() for _ in range(min(count, len(self._unread)))]
            if responses and self._streaming:
                for output in self.outputs:
                    output.text_diff = ""
                    output.token_ids_diff = []
                    output.logprobs_diff = []
            for index, response in responses:
                self._apply(self.outputs[index], response)
            if self._has_ended() and not self._unread:
                self.outputs = keep_best(self.outputs, self._num_kept)
                for index, output in enumerate(self.outputs):
                    output.index = index
                self.finished = True
            return bool(responses)

    def _apply(self, output: CompletionOutput, response: ExecutorResponse) -> None:
        output.text += response.text
        output.text_diff += response.text
        output.token_ids += response.token_ids
        output.token_ids_diff += response.token_ids
        output.draft_spans += response.draft_spans
        output.finish_reason = response.finish_reason
        output.stop_reason = response.stop_reason
        output.speculative_decoding = response.speculative_decoding
        if response.logprobs is not None:
            output.logprobs = output.logprobs or []
            output.logprobs += response.logprobs
            output.logprobs_diff += response.logprobs
        output.prompt_logprobs = output.prompt_logprobs or response.prompt_logprobs
        output.cumulative_logprob = response.cumulative_logprob
        output.request_perf_metrics = response.perf_metrics if self._keeps_metrics else None
        self._steps[output.index] = response.decoding_iter
        self._num_tokens += len(response.token_ids)
        self._error = self._error or response.error
        if output.index == 0:
            self.cached_tokens = response.cached_tokens

    def _checked(self) -> Self:
        if self._error is not None:
            raise self._error
        return self

    async def _until(self, is_ready: Callable[[], bool]) -> None:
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
