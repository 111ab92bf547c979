"""How replies are written to the wire: as compact ASCII JSON, whole or in server-sent events.

What all samples of a prompt repeat, such as its echo or its logprobs, can be megabytes long. Such a value is *encoded*
once, ahead of the reply. The reply is then a list of pieces, in which the same strings stand once for each sample.
"""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from starlette.responses import JSONResponse, Response, StreamingResponse

Json = dict[str, Any]

_ITEMS_PER_RUN = 256  # `json.dumps` holds the GIL, so it gets a long array a little at a time
_PACKET_CHARS = 256 << 10


def to_json(content: object) -> str:
    """Returns compact JSON in pure ASCII.

    An echoed field may hold a lone surrogate, which UTF-8 cannot encode. And no client then splits a line at U+2028.
    """
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


@dataclass(frozen=True)
class EncodedText:
    """A JSON string that is encoded already. Adding two copies neither."""

    runs: tuple[str, ...] = ()  # without quotes

    @classmethod
    def of(cls, text: str) -> Self:
        return cls((to_json(text)[1:-1],))

    def __add__(self, other: "EncodedText") -> "EncodedText":
        return EncodedText(self.runs + other.runs)


@dataclass(frozen=True)
class EncodedArray:
    """A JSON array that is encoded already. Adding two copies neither."""

    runs: tuple[str, ...] = ()  # each has one item or more, without brackets

    @classmethod
    def of(cls, items: Iterable[object]) -> Self:
        remaining = iter(items)
        runs = []
        while run := list(itertools.islice(remaining, _ITEMS_PER_RUN)):
            runs.append(to_json(run)[1:-1])
        return cls(tuple(runs))

    def __add__(self, other: "EncodedArray") -> "EncodedArray":
        return EncodedArray(self.runs + other.runs)


def json_pieces(content: object) -> list[str]:
    """Returns the JSON of a value that may hold encoded ones, in pieces."""
    if isinstance(content, EncodedText):
        return ['"', *content.runs, '"']
    if isinstance(content, EncodedArray):
        return _enclosed("[", ([run] for run in content.runs), "]")
    try:
        return [to_json(content)]
    except TypeError:  # there is an encoded value inside
        if isinstance(content, dict):
            return _enclosed("{", ([f"{to_json(key)}:", *json_pieces(item)] for key, item in content.items()), "}")
        if isinstance(content, list):
            return _enclosed("[", map(json_pieces, content), "]")
        raise


def _enclosed(opening: str, members: Iterable[list[str]], closing: str) -> list[str]:
    """Returns the pieces of all members, with commas between the members, in brackets."""
    pieces = [opening]
    for index, member in enumerate(members):
        if index > 0:
            pieces.append(",")
        pieces += member
    return [*pieces, closing]


async def packets(pieces: Iterable[str]) -> AsyncIterator[str]:
    """Yields the pieces, joined into texts of a size that suits one write. Other clients get a turn after each."""
    for packet in _join_small(pieces):
        yield packet
        await asyncio.sleep(0)


def _join_small(pieces: Iterable[str]) -> Iterator[str]:
    held = []
    num_held_chars = 0
    for piece in pieces:
        held.append(piece)
        num_held_chars += len(piece)
        if num_held_chars >= _PACKET_CHARS:
            yield "".join(held)
            held = []
            num_held_chars = 0
    if held:
        yield "".join(held)


def response_of_pieces(pieces: list[str]) -> Response:
    """Returns a JSON reply. A long one is sent as fast as the client reads, and is never whole in memory."""
    length = sum(map(len, pieces))  # in bytes too, as all is ASCII
    if length <= _PACKET_CHARS:
        return Response("".join(pieces), media_type="application/json")
    return StreamingResponse(packets(pieces), media_type="application/json", headers={"Content-Length": str(length)})


def event_pieces(content: Json) -> list[str]:
    """Returns a server-sent event, in pieces."""
    return ["data: ", *json_pieces(content), "\n\n"]


def server_sent_event(content: Json) -> str:
    return "".join(event_pieces(content))


def named_event(content: Json) -> str:
    """Returns a server-sent event that is named after its content's `type`."""
    return f"event: {content['type']}\n{server_sent_event(content)}"


class AsciiJsonResponse(JSONResponse):
    """A JSON reply that is written by `to_json`."""

    def render(self, content: Any) -> bytes:
        return to_json(content).encode()
