"""The request log: an id for each request, and one line when its reply has ended.

A line never holds a prompt, a reply or an error's message, which may quote either.
"""

import json
import logging
import re
import time
import uuid
from datetime import UTC, datetime

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spec_exec.executor import ExecutorResponse
from spec_exec.serve.encoding import Json, to_json
from spec_exec.serve.exchange import Exchange
from spec_exec.serve.service import Service

logger = logging.getLogger("spec_exec.requests")

LOG_VERSION = 1  # of the JSON lines

_USABLE_ID = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)
_PLAIN_VALUE = re.compile(r"[\w.:+/,-]+", re.ASCII)  # any other is quoted, so that it cannot forge a field or a line
_MAX_PATH_CHARS = 200


class RequestLogMiddleware:
    """ASGI middleware that opens each request's `Exchange`, and logs and counts it when it has ended."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        exchange = Exchange(_request_id(Headers(scope=scope)))
        scope.setdefault("state", {})["exchange"] = exchange
        status = 500  # an unforeseen error is answered further out

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(exchange.id_headers)
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            exchange.fail(error)
            raise
        finally:
            self._report(scope, status, exchange)

    def _report(self, scope: Scope, status: int, exchange: Exchange) -> None:
        if exchange.error is not None:
            self._service.metrics.observe_refusal(exchange.error.reason)
        is_poll = scope["method"] in ("GET", "HEAD", "OPTIONS") and exchange.error is None
        level = logging.DEBUG if is_poll else logging.INFO
        if logger.isEnabledFor(level):
            record = _record(scope, status, exchange)
            is_json = self._service.args.log_format == "json"
            logger.log(level, "%s", to_json({"version": LOG_VERSION} | record) if is_json else _as_text(record))


def _request_id(headers: Headers) -> str:
    """Returns the id that the client or a proxy has given the request, if it is safe to repeat, or else a new one."""
    given = headers.get("x-request-id", "")
    return given if _USABLE_ID.fullmatch(given) else f"req_{uuid.uuid4().hex}"


def _record(scope: Scope, status: int, exchange: Exchange) -> Json:
    """Returns the fields of a line. Those that do not apply are left out."""
    record: Json = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "id": exchange.id,
        "method": scope["method"],
        "path": scope["path"][:_MAX_PATH_CHARS],
        "status": status,
        "seconds": round(time.monotonic() - exchange.started_at, 3),
    }
    if exchange.num_prompt_tokens:
        record["prompt_tokens"] = exchange.num_prompt_tokens
        record |= _generation_fields(list(exchange.latest_responses.values()), exchange.started_at)
    if exchange.error is not None:
        record["reason"] = exchange.error.reason
        record["field"] = exchange.error.top_field
    return {name: value for name, value in record.items() if value is not None}


def _generation_fields(responses: list[ExecutorResponse], started_at: float) -> Json:
    """Returns what a request's sequences add up to, given the latest response of each."""
    first_token_times = list(filter(None, (response.perf_metrics.first_token_time for response in responses)))
    num_spec_steps = sum(response.speculative_decoding.num_spec_steps for response in responses)
    num_accepted = sum(response.speculative_decoding.total_accepted_draft_tokens for response in responses)
    endings = {_ending(response) for response in responses}
    return {
        "output_tokens": sum(response.num_output_tokens for response in responses),
        "first_token_seconds": round(min(first_token_times) - started_at, 3) if first_token_times else None,
        "accept_length": round(1 + num_accepted / num_spec_steps, 2) if num_spec_steps else None,
        "finish": ",".join(sorted(endings)) or "cancelled",
    }


def _ending(latest: ExecutorResponse) -> str:
    """Returns how a sequence ended. One that outlives its reply is about to be cancelled."""
    if latest.error is not None:
        return "error"
    return latest.finish_reason or "cancelled"


def _as_text(record: Json) -> str:
    """Returns a line that has the time, and then `name=value` for each other field."""
    words = [record["time"]]
    for name, value in record.items():
        if name != "time":
            spelling = value if _PLAIN_VALUE.fullmatch(str(value)) else json.dumps(value)
            words.append(f"{name}={spelling}")
    return " ".join(words)
