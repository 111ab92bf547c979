"""Between the event loop and the executor's thread: admission, delivery, and cancellation on disconnect."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakSet

from jinja2 import TemplateSyntaxError
from starlette.requests import Request
from starlette.types import Receive

from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.config.server import ServerArgs
from spec_exec.errors import ConfigError, RequestError
from spec_exec.executor import ExecutorRequest, ExecutorResponse, PyExecutor
from spec_exec.serve.errors import HttpError
from spec_exec.serve.logprobs import LogprobFormatter
from spec_exec.serve.metrics import Metrics

_SMALL_BODY_BYTES = 64 << 10


class Generation:
    """The sequences of one HTTP request. Responses queue up without a limit, so a slow reader holds nobody up."""

    def __init__(self, executor: PyExecutor, count: int) -> None:
        self._executor = executor
        self._count = count
        self._queue: asyncio.Queue[tuple[int, ExecutorResponse] | Exception] = asyncio.Queue()
        self._ids: list[int] = []
        self._watcher: asyncio.Task[None] | None = None

    def deliver(self, index: int, response: ExecutorResponse) -> None:
        self._queue.put_nowait((index, response))

    def fail(self, error: Exception) -> None:
        self._queue.put_nowait(error)

    def begin(self, ids: list[int], receive: Receive) -> None:
        self._ids, self._watcher = ids, asyncio.create_task(self._cancel_on_disconnect(receive))

    async def __aiter__(self) -> AsyncIterator[tuple[int, ExecutorResponse]]:
        """(index of the sequence, response), until all have ended or one has failed."""
        unfinished = self._count
        try:
            while unfinished:
                if isinstance(item := await self._queue.get(), Exception):
                    raise item
                index, response = item
                if response.error is not None:
                    raise response.error
                unfinished -= response.is_final
                yield index, response
        finally:
            if self._watcher is not None:
                self._watcher.cancel()
            if unfinished:
                self._cancel()

    async def finals(self) -> list[ExecutorResponse]:
        """Without streaming, each sequence has just one response."""
        by_index = {index: response async for index, response in self}
        return [by_index[index] for index in range(self._count)]

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._cancel()

    def _cancel(self) -> None:
        for request_id in self._ids:
            self._executor.cancel_request(request_id)


class Service:
    def __init__(self, executor: PyExecutor, args: ServerArgs) -> None:
        self.executor = executor
        self.args = args
        model = executor.args.model
        folder = Path(model).expanduser()
        self.model_name = args.served_model_name or (folder.absolute().name if folder.is_dir() else model)
        self.metrics = Metrics(executor, self.model_name)
        self.logprobs = LogprobFormatter(executor.tokenizer)
        self.capacity = min(executor.args.max_batch_size, executor.args.token_budget) + args.max_queue_size
        self.num_admitted = 0  # sequences that are being prepared, wait or run
        self._generations = WeakSet[Generation]()
        self._slow_lane = ThreadPoolExecutor(1)  # large bodies take turns here, and leave the other threads free
        _check_template(args.chat_template, executor.tokenizer)

    async def start(
        self, count: int, prepare: Callable[[], Sequence[ExecutorRequest]], request: Request, *, is_probe: bool = False
    ) -> Generation:
        """Returns once all `count` sequences are validated and queued. `prepare` may be slow, so it gets a thread."""
        self.check_alive()
        if count > self.args.max_choices:
            raise HttpError(
                400,
                f"Prompts times n is above {self.args.max_choices}. Ask for fewer, or raise --max_choices.",
            )
        if self.num_admitted and self.num_admitted + count > self.capacity and not is_probe:
            message = f"The queue is full, at {self.num_admitted} sequences. Retry later, or raise --max_queue_size."
            raise HttpError(429, message, {"Retry-After": "1"})

        generation = Generation(self.executor, count)
        loop = asyncio.get_running_loop()

        def listen(index: int, response: ExecutorResponse) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._deliver, generation, index, response)

        lane = self._slow_lane if request.state.body_bytes > _SMALL_BODY_BYTES else None
        self._generations.add(generation)
        self.num_admitted += count
        try:
            listeners = [partial(listen, index) for index in range(count)]
            ids = await loop.run_in_executor(lane, lambda: self.executor.enqueue_requests(prepare(), listeners))
        except Exception as error:
            self.num_admitted -= count
            if isinstance(error, RequestError):
                self.check_alive()
            raise
        generation.begin(ids, request.receive)
        return generation

    def fail_all(self, error: Exception) -> None:
        for generation in self._generations:
            generation.fail(error)

    def check_alive(self) -> None:
        if (reason := self.executor.status().stopped_because) is not None:
            raise HttpError(503, f"The executor takes no more requests: {reason}. Restart the server.")

    def _deliver(self, generation: Generation, index: int, response: ExecutorResponse) -> None:
        generation.deliver(index, response)
        if response.is_final:
            self.num_admitted -= 1
            self.metrics.observe(response)


def _check_template(template: str | None, tokenizer: "Tokenizer | None") -> None:
    if template is None or tokenizer is None:
        return
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], chat_template=template, tokenize=False)
    except TemplateSyntaxError as error:
        raise ConfigError(f"--chat_template, line {error.lineno}, is not valid Jinja: {error.message}") from None
    except Exception:  # it may rightly want another conversation
        return
