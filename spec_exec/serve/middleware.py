"""What is checked before a body is parsed: the API key, the body's size and the nesting of its JSON."""

import itertools
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spec_exec.config.server import ServerArgs
from spec_exec.serve.errors import HttpError

_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _DEPTH_CHANGE)


class GuardMiddleware:
    """ASGI middleware that reads each request's whole body, and passes the request on only if it meets the checks.

    It leaves the body's size in `request.state.body_bytes`.
    """

    def __init__(self, app: ASGIApp, args: ServerArgs) -> None:
        self._app = app
        self._args = args

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        headers = Headers(scope=scope)
        try:
            if not _is_public(scope):
                self._check_api_key(headers)
            body = await self._read_body(headers.get("content-length", ""), receive)
            self._check_nesting(body)
        except HttpError as error:
            response = error.to_response(scope["path"])
            await response(scope, receive, send)
            return

        state = scope.setdefault("state", {})
        state["body_bytes"] = len(body)
        await self._app(scope, _replaying(body, receive), send)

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
                raise HttpError(400, "The connection closed before the body was complete.")
            body += message.get("body", b"")
            self._check_size(len(body))
            if not message.get("more_body"):
                return bytes(body)

    def _check_size(self, num_bytes: int) -> None:
        limit = self._args.max_body_bytes
        if num_bytes > limit:
            raise HttpError(413, f"The body is above {limit} bytes. Send less, or raise --max_body_bytes.")

    def _check_nesting(self, body: bytes) -> None:
        limit = self._args.max_json_depth
        if _nests_deeper_than(body, limit):
            raise HttpError(400, f"The JSON nests more than {limit} deep. Flatten it, or raise --max_json_depth.")


def _is_public(scope: Scope) -> bool:
    """Returns whether a request needs no API key: a health check, or a fetch of the live page's own files."""
    path = scope["path"]
    is_page = path == "/" or path.startswith("/page/")
    return path == "/health" or (is_page and scope["method"] in ("GET", "HEAD"))


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Returns a `receive` that gives the body that has been read already, and then the connection's later messages."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        if unread:
            return unread.pop()
        return await receive()

    return replay


def _nests_deeper_than(text: bytes, limit: int) -> bool:
    """Returns whether JSON text nests too deep, without parsing it and without a Python loop over its bytes."""
    # Without escaped backslashes and escaped quotes, every quote opens or closes a string.
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    brackets = outside_strings.translate(None, delete=_NOT_BRACKETS)
    depths = itertools.accumulate(map(_DEPTH_CHANGE.__getitem__, brackets))
    return limit + 1 in depths  # the depth moves by one, so it cannot skip this value
