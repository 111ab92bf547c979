"""What all HTTP requests share: the executor, the server's options, the metrics and admission control."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from typing import TypeVar
from weakref import WeakSet

from spec_exec.config.server import ServerArgs
from spec_exec.errors import RequestError
from spec_exec.executor import ExecutorResponse, PyExecutor
from spec_exec.serve.errors import HttpError, LimitError, ShuttingDownError
from spec_exec.serve.exchange import Exchange
from spec_exec.serve.logprobs import LogprobFormatter
from spec_exec.serve.metrics import Metrics
from spec_exec.serve.response_queue import ResponseQueue
from spec_exec.serve.templates import Templates

T = TypeVar("T")


class Service:
    """The state of one server. Its methods run on the event loop, so its counts need no lock."""

    def __init__(self, executor: PyExecutor, args: ServerArgs) -> None:
        self.executor = executor
        self.args = args
        self.started_at = time.monotonic()
        self.model_name = args.served_model_name or _default_model_name(executor.args.model)
        self.templates = Templates(executor.tokenizer, args, executor.args)
        self.metrics = Metrics(executor, self.model_name)
        self.logprob_formatter = LogprobFormatter(executor.tokenizer)

        self.num_admitted = 0  # sequences that are being tokenised, are waiting or are running
        self._max_admitted = executor.args.num_slots + args.max_queue_size
        self._response_queues = WeakSet[ResponseQueue]()
        self._body_timeouts: set[asyncio.Timeout] = set()  # of the bodies that are still arriving
        self._worker_timeouts: set[asyncio.Timeout] = set()  # of the requests that wait for a worker thread
        self._large_body_pool = ThreadPoolExecutor(max_workers=1)

    @contextmanager
    def admit(
        self, exchange: Exchange, num_sequences: int, *, is_health_probe: bool = False
    ) -> Iterator[ResponseQueue]:
        """Reserves room for an HTTP request's sequences, or raises `HttpError`. Yields the queue for their responses.

        The block must enqueue the sequences in the executor. If it raises instead, their room is given back at once.
        Otherwise each sequence holds its room until its final response.
        """
        self.check_alive()
        if num_sequences > self.args.max_choices:
            raise LimitError(f"Prompts times n is above {self.args.max_choices}. Ask for fewer", "max_choices")
        if not is_health_probe and not self._has_room_for(num_sequences):
            message = f"The queue is full, at {self.num_admitted} sequences. Retry later"
            raise LimitError(message, "max_queue_size", status=429, headers={"Retry-After": "1"})

        responses = ResponseQueue(self.executor, exchange, num_sequences, on_final=self._finish_sequence)
        self._response_queues.add(responses)
        self.num_admitted += num_sequences
        try:
            yield responses
        except Exception as error:
            self.num_admitted -= num_sequences
            if isinstance(error, RequestError):
                self.check_alive()  # an executor that has stopped meanwhile is a 503, not a 500
            raise

    async def run_on_worker(self, exchange: Exchange, work: Callable[[], T]) -> T:
        """Returns the result of slow work on a request's body, unless its client leaves before the work begins.

        Large bodies take turns on a single thread, and so leave the event loop's own pool free for the others.
        """

        def work_if_wanted() -> T:
            exchange.check_client()
            return work()

        pool = self._large_body_pool if exchange.has_large_body else None
        async with self._until_shutdown(self._worker_timeouts):
            return await asyncio.get_running_loop().run_in_executor(pool, work_if_wanted)

    def receiving_body(self) -> AbstractAsyncContextManager[None]:
        """Marks the reading of a body, which `stop_receiving` ends with a 503."""
        return self._until_shutdown(self._body_timeouts)

    def stop_receiving(self) -> None:
        """Refuses the requests whose bodies are still arriving."""
        _expire(self._body_timeouts)

    def check_alive(self) -> None:
        """Raises a 503 if the executor has stopped."""
        reason = self.executor.status().stopped_because
        if reason is not None:
            message = f"The executor takes no more requests: {reason}. Restart the server."
            raise HttpError(503, message, reason="executor_stopped")

    def refuse_all(self) -> None:
        """Ends every unfinished reply with a 503, even one that waits for a worker thread."""
        _expire(self._worker_timeouts)
        for responses in self._response_queues:
            responses.fail(ShuttingDownError())

    @staticmethod
    @asynccontextmanager
    async def _until_shutdown(timeouts: set[asyncio.Timeout]) -> AsyncIterator[None]:
        """Runs a block that raises `ShuttingDownError` if `timeouts`, which it joins, are made to expire."""
        timeout = asyncio.timeout(None)
        try:
            async with timeout:
                timeouts.add(timeout)
                yield
        except TimeoutError:
            raise ShuttingDownError from None
        finally:
            timeouts.discard(timeout)

    def _has_room_for(self, num_sequences: int) -> bool:
        is_idle = self.num_admitted == 0  # then even a request above the limit gets in, or it never would
        return is_idle or self.num_admitted + num_sequences <= self._max_admitted

    def _finish_sequence(self, final: ExecutorResponse) -> None:
        self.num_admitted -= 1
        self.metrics.observe(final)


def _expire(timeouts: set[asyncio.Timeout]) -> None:
    while timeouts:
        timeouts.pop().reschedule(asyncio.get_running_loop().time())


def _default_model_name(model: str) -> str:
    """Returns the name of the model's folder, or else its hub id."""
    folder = Path(model).expanduser()
    return folder.absolute().name if folder.is_dir() else model
