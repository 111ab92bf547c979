"""Carries one HTTP request's responses from the executor's thread to the event loop, and cancellations back."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial

from spec_exec.executor import ExecutorResponse, PyExecutor
from spec_exec.serve.exchange import Exchange


class ResponseQueue:
    """The responses of one HTTP request's sequences, in the order of their arrival.

    The queue has no limit, so a slow reader holds nobody up. `on_final` is called with each sequence's last response,
    whether or not anybody reads it. Everything but `_post` runs on the event loop.
    """

    def __init__(
        self, executor: PyExecutor, exchange: Exchange, num_sequences: int, on_final: Callable[[ExecutorResponse], None]
    ) -> None:
        self._executor = executor
        self._exchange = exchange
        self._num_sequences = num_sequences
        self._on_final = on_final
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[int, ExecutorResponse] | Exception] = asyncio.Queue()
        self._request_ids: list[int] = []
        self._disconnect_watcher: asyncio.Task[None] | None = None

    def listeners(self) -> list[Callable[[ExecutorResponse], None]]:
        """Returns a listener for each sequence, to give to `PyExecutor.enqueue_requests`."""
        return [partial(self._post, sequence_index) for sequence_index in range(self._num_sequences)]

    def cancel_when_abandoned(self, request_ids: list[int]) -> None:
        """Arranges for the executor's requests to be cancelled if the client disconnects, or reading stops early."""
        self._request_ids = request_ids
        self._disconnect_watcher = asyncio.create_task(self._cancel_on_disconnect())

    def fail(self, error: Exception) -> None:
        """Makes the reader raise `error`, after the responses that are queued already."""
        self._queue.put_nowait(error)

    async def __aiter__(self) -> AsyncIterator[tuple[int, ExecutorResponse]]:
        """Yields (sequence index, response) until all sequences have ended. If one fails, raises its error."""
        num_unfinished = self._num_sequences
        try:
            while num_unfinished > 0:
                item = await self._queue.get()
                if isinstance(item, Exception):
                    raise item
                sequence_index, response = item
                if response.error is not None:
                    raise response.error
                if response.is_final:
                    num_unfinished -= 1
                yield sequence_index, response
        finally:
            if self._disconnect_watcher is not None:
                self._disconnect_watcher.cancel()
            if num_unfinished > 0:
                self._cancel_requests()

    async def final_responses(self) -> list[ExecutorResponse]:
        """Waits for every sequence, and returns its last response. Without streaming, that is its only one."""
        by_sequence = {sequence_index: response async for sequence_index, response in self}
        return [by_sequence[sequence_index] for sequence_index in range(self._num_sequences)]

    def _post(self, sequence_index: int, response: ExecutorResponse) -> None:
        """Passes a response to the event loop. This runs on the executor's thread, between its steps."""
        with suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(self._put, sequence_index, response)

    def _put(self, sequence_index: int, response: ExecutorResponse) -> None:
        self._queue.put_nowait((sequence_index, response))
        self._exchange.latest_responses[sequence_index] = response
        if response.is_final:
            self._on_final(response)

    async def _cancel_on_disconnect(self) -> None:
        await self._exchange.client_left.wait()
        self._cancel_requests()

    def _cancel_requests(self) -> None:
        for request_id in self._request_ids:
            self._executor.cancel_request(request_id)
