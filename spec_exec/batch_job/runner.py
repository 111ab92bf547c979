"""Runs a batch's lines through the server's application, so that every route and field behaves as over HTTP.

The requests are calls inside this process. No socket is opened.
"""

import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus
from typing import Any

import httpx

from spec_exec.batch_job.bodies import BodyBuilder
from spec_exec.batch_job.result_file import Result
from spec_exec.batch_job.settings import BatchSettings
from spec_exec.config.server import ServerArgs
from spec_exec.errors import SpecExecError
from spec_exec.executor import PyExecutor
from spec_exec.request_file import BadLine, Line, PlainLine, RequestLine
from spec_exec.serve.routes import create_app
from spec_exec.serve.service import Service

_NUM_WAITING = 16  # the requests beyond a full batch, which are tokenised and ready when a slot comes free
_RETRY_SECONDS = 0.2


def run_lines(
    executor: PyExecutor, lines: Sequence[Line], settings: BatchSettings, on_result: Callable[[Line, Result], None]
) -> None:
    """Runs many lines at a time, and calls `on_result` for each as it ends.

    If the executor stops, this raises `SpecExecError`. The lines in flight then get no result, and so run again later.
    """
    asyncio.run(_Runner(executor, settings, on_result).run(lines))


class _Runner:
    """A fixed number of workers on one event loop, each of which takes the next line when its last has ended."""

    def __init__(
        self, executor: PyExecutor, settings: BatchSettings, on_result: Callable[[Line, Result], None]
    ) -> None:
        service = Service(executor, ServerArgs())
        self._executor = executor
        self._on_result = on_result
        self._bodies = BodyBuilder(service, settings)
        transport = httpx.ASGITransport(create_app(service), raise_app_exceptions=False)
        self._client = httpx.AsyncClient(transport=transport, base_url="http://localhost")

    async def run(self, lines: Sequence[Line]) -> None:
        unstarted = iter(lines)
        try:
            async with self._client, asyncio.TaskGroup() as workers:
                for _ in range(self._executor.args.num_slots + _NUM_WAITING):
                    workers.create_task(self._work(unstarted))
        except* SpecExecError as errors:
            raise errors.exceptions[0] from None

    async def _work(self, unstarted: Iterator[Line]) -> None:
        for line in unstarted:
            self._on_result(line, await self._result(line))
            await asyncio.sleep(0)  # a run of bad lines awaits nothing else, and must not hold up Ctrl-C

    async def _result(self, line: Line) -> Result:
        if isinstance(line, BadLine):
            return _bad_line(line, line.problem)
        assert isinstance(line, RequestLine | PlainLine)
        url, body = self._bodies.build(line)
        if body.pop("stream", False):
            return _bad_line(line, "stream: a batch has only whole replies; remove it")
        try:
            content = json.dumps(body)
        except RecursionError:
            return _bad_line(line, "nests too deep; flatten it")

        response = await self._post(url, content)
        if response.is_server_error:
            self._check_executor()
        return _from_response(line, response)

    async def _post(self, url: str, content: str) -> httpx.Response:
        """Sends a request. While lines with many samples fill the server's queue, it waits and tries again."""
        while True:
            response = await self._client.post(url, content=content, headers={"Content-Type": "application/json"})
            if response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                return response
            await asyncio.sleep(_RETRY_SECONDS)

    def _check_executor(self) -> None:
        reason = self._executor.status().stopped_because
        if reason is not None:
            raise SpecExecError(f"The executor has stopped: {reason}. Run the same command to resume.")


def _bad_line(line: Line, problem: str) -> Result:
    return Result(error={"code": "invalid_line", "message": f"Line {line.number}: {problem}."})


def _from_response(line: Line, response: httpx.Response) -> Result:
    body = response.json()
    request_id = response.headers.get("x-request-id") or body.get("id")
    reply = {"status_code": response.status_code, "request_id": request_id, "body": body}
    if response.is_success:
        return Result(response=reply)

    details: dict[str, Any] = body["error"]  # every API of the server has the message here
    code = details.get("code")
    if not isinstance(code, str):
        code = "server_error" if response.is_server_error else "invalid_request"
    return Result(response=reply, error={"code": code, "message": f"Line {line.number}: {details['message']}"})
