"""How replies are written to the wire: as compact ASCII JSON, whole or in server-sent events."""

import json
from typing import Any

from starlette.responses import JSONResponse

Json = dict[str, Any]


def to_json(content: object) -> str:
    """Returns compact JSON in pure ASCII.

    An echoed field may hold a lone surrogate, which UTF-8 cannot encode. And no client then splits a line at U+2028.
    """
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


def server_sent_event(content: Json) -> str:
    return f"data: {to_json(content)}\n\n"


def named_event(content: Json) -> str:
    """Returns a server-sent event that is named after its content's `type`."""
    return f"event: {content['type']}\n{server_sent_event(content)}"


class AsciiJsonResponse(JSONResponse):
    """A JSON reply that is written by `to_json`."""

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()
