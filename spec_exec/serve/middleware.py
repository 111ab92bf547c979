"""What is checked before a body is parsed: the key, the size and the nesting."""

import itertools
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spec_exec.config.server import ServerArgs
from spec_exec.serve.errors import HttpError

_STEP_BY_BRACKET = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1)}
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in _STEP_BY_BRACKET)


class GuardMiddleware:
    def __init__(self, app: ASGIApp, args: ServerArgs) -> None:
        self._app = app
        self._args = args

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            if scope["path"] != "/health":
                self._check_key(headers.get("authorization", ""))
            body = await self._read_body(headers.get("content-length", ""), receive)
        except HttpError as error:
            return await error.reply()(scope, receive, send)
        scope.setdefault("state", {})["body_bytes"] = len(body)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    def _check_key(self, authorization: str) -> None:
        if (key := self._args.api_key) is None:
            return
        scheme, _, given = authorization.partition(" ")
        if not (secrets.compare_digest(given.strip().encode("latin-1"), key.encode()) and scheme.lower() == "bearer"):
            message = "The API key is missing or wrong. Send the header Authorization: Bearer KEY."
            raise HttpError(401, message, {"WWW-Authenticate": "Bearer"})

    async def _read_body(self, declared_length: str, receive: Receive) -> bytes:
        body = bytearray()
        limit = self._args.max_body_bytes
        too_large = HttpError(413, f"The body is above {limit} bytes. Send less, or raise --max_body_bytes.")
        if declared_length.isdigit() and int(declared_length) > limit:
            raise too_large
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise HttpError(400, "The connection closed before the body was complete.")
            body += message.get("body", b"")
            if len(body) > limit:
                raise too_large
            if not message.get("more_body"):
                break
        if _nests_deeper(bytes(body), depth := self._args.max_json_depth):
            raise HttpError(400, f"The JSON nests more than {depth} deep. Flatten it, or raise --max_json_depth.")
        return bytes(body)


def _nests_deeper(text: bytes, limit: int) -> bool:
    outside_strings = b"".join(text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    steps = map(_STEP_BY_BRACKET.__getitem__, outside_strings.translate(None, _NOT_BRACKETS))
    return limit + 1 in itertools.accumulate(steps)
