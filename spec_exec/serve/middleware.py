"""What is checked before a body is parsed: the API key, the body's size, and the shape of its JSON."""

import asyncio
import itertools
import secrets
from functools import partial

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spec_exec.serve.errors import HttpError, LimitError
from spec_exec.serve.exchange import Exchange
from spec_exec.serve.service import Service

_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _DEPTH_CHANGE)


class GuardMiddleware:
    """ASGI middleware that reads each request's whole body, and passes the request on only if it meets the checks.

    From then on it watches the connection, and sets the exchange's `client_left` when that closes.
    """

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._args = service.args

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        exchange = Exchange.of(scope)
        headers = Headers(scope=scope)
        watcher = None
        try:
            if not _is_public(scope):
                self._check_api_key(headers)
            async with self._service.receiving_body():
                body = await self._read_body(headers.get("content-length", ""), receive)
            exchange.body_bytes = len(body)
            watcher = asyncio.create_task(_watch_connection(receive, exchange))
            if exchange.has_large_body:
                await self._service.run_on_worker(exchange, partial(self._check_shape, body))
            else:
                self._check_shape(body)
        except HttpError as error:
            response = exchange.fail(error).to_response(scope["path"])
            await response(scope, receive, send)
        else:
            await self._app(scope, _replaying(body, exchange), send)
        finally:
            if watcher is not None:
                watcher.cancel()
            exchange.client_left.set()  # nobody will read what may still be running for this request

    def _check_api_key(self, headers: Headers) -> None:
        api_key = self._args.api_key
        if api_key is None:
            return
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        given_keys = [credentials if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        # Headers are decoded as Latin-1, so this restores the bytes that were sent.
        if not any(secrets.compare_digest(key.strip().encode("latin-1"), api_key.encode()) for key in given_keys):
            message = "The API key is missing or wrong. Send the header Authorization: Bearer KEY, or x-api-key: KEY."
            raise HttpError(401, message, headers={"WWW-Authenticate": "Bearer"})

    async def _read_body(self, declared_length: str, receive: Receive) -> bytes:
        """Returns the whole body, or raises a 413 as soon as it is known to be too large."""
        if declared_length.isdigit():
            self._check_size(int(declared_length))
        body = bytearray()
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise HttpError(400, "The connection closed before the body was complete.", reason="client_left")
            body += message.get("body", b"")
            self._check_size(len(body))
            if not message.get("more_body"):
                return bytes(body)

    def _check_size(self, num_bytes: int) -> None:
        limit = self._args.max_body_bytes
        if num_bytes > limit:
            raise LimitError(f"The body is above {limit} bytes. Send less", "max_body_bytes", status=413)

    def _check_shape(self, body: bytes) -> None:
        """Checks how many objects and arrays JSON text has, and how deep they nest, without parsing it."""
        brackets = _brackets(body)
        max_objects = self._args.max_json_objects
        if len(brackets) > 2 * max_objects:
            message = f"The JSON has more than {max_objects} objects and arrays. Send fewer messages or schemas"
            raise LimitError(message, "max_json_objects")

        max_depth = self._args.max_json_depth
        depths = itertools.accumulate(map(_DEPTH_CHANGE.__getitem__, brackets))
        if max_depth + 1 in depths:  # the depth moves by one, so it cannot skip this value
            raise LimitError(f"The JSON nests more than {max_depth} deep. Flatten it", "max_json_depth")


def _is_public(scope: Scope) -> bool:
    """Returns whether a request needs no API key: a health check, or a fetch of the live page's own files."""
    path = scope["path"]
    is_page = path == "/" or path.startswith("/page/")
    return path == "/health" or (is_page and scope["method"] in ("GET", "HEAD"))


def _brackets(text: bytes) -> bytes:
    """Returns the brackets of JSON text that are outside its strings, without a Python loop over its bytes."""
    # Without escaped backslashes and escaped quotes, every quote opens or closes a string.
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return outside_strings.translate(None, delete=_NOT_BRACKETS)


async def _watch_connection(receive: Receive, exchange: Exchange) -> None:
    while not exchange.client_left.is_set():
        message = await receive()
        if message["type"] == "http.disconnect":
            exchange.client_left.set()


def _replaying(body: bytes, exchange: Exchange) -> Receive:
    """Returns a `receive` that gives the body that has been read already, and then waits for the client to leave."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        if unread:
            return unread.pop()
        await exchange.client_left.wait()
        return {"type": "http.disconnect"}

    return replay
