"""A position in a text that is still arriving, for parsers whose result must not depend on how the text is cut.

A parser is a generator. It calls the cursor's methods with `yield from`, and is thereby suspended whenever the answer
could still change with more text. So it reads like a parser of a whole text, and decides exactly as that would.
"""

from collections.abc import Callable, Generator
from functools import cache
from typing import TypeAlias, TypeVar

import regex

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]  # a step of a parser, which yields to wait for text and returns a `T`
Emit: TypeAlias = Callable[[str], None]

# Optional whitespace. Every repetition in a pattern has a bound, so that only a short ending is ever held back.
SPACE = r"\s{0,64}"

_SLOT_PATTERNS = {
    "name": r"(?P<name>[\w.-]{1,128})",
    "key": r"(?P<key>[^<>\n]{1,256}?)",
    "type": r"(?P<type>\w{1,16})",
    "id": r"[\w-]{1,64}",
    "index": r"\d{1,9}",
}
_MARKER_PIECE = regex.compile(r"\$[a-z]+|\w+|\S")


class Cursor:
    """The text so far, and how much of it has been read. Patterns are regular expressions of the `regex` package."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.is_complete = False  # whether the whole text has arrived

    def match(self, pattern: str) -> Reading[regex.Match[str] | None]:
        """Reads `pattern` if it stands at the position, and returns the match."""
        while not self.is_complete and _undecided(pattern).match(self.text, self.position, partial=True):
            yield
        found = _compiled(pattern).match(self.text, self.position)
        if found:
            self.position = found.end()
        return found

    def is_at(self, pattern: str) -> Reading[bool]:
        """Returns whether `pattern` stands at the position, and reads nothing."""
        start = self.position
        found = yield from self.match(pattern)
        self.position = start
        return found is not None

    def is_at_end(self) -> Reading[bool]:
        """Returns whether only whitespace is left, and reads nothing."""
        start = self.position
        yield from self.match(SPACE)
        has_more = yield from self.is_at(r"(?s:.)")
        self.position = start
        return not has_more

    def read_until(self, pattern: str | None, emit: Emit) -> Reading[regex.Match[str] | None]:
        """Passes the text before the next `pattern` to `emit`, as it arrives, and then reads and returns the match.

        If there is none, that is all of the text.
        """
        while True:
            found = None
            certain_end = len(self.text)
            if pattern is not None:
                found = _compiled(pattern).search(self.text, self.position)
                undecided = None
                if not self.is_complete:
                    undecided = _undecided(pattern).search(self.text, self.position, partial=True)
                if undecided and (not found or undecided.start() <= found.start()):
                    certain_end = undecided.start()
                    found = None
                elif found:
                    certain_end = found.start()

            if certain_end > self.position:
                emit(self.text[self.position : certain_end])
            self.position = found.end() if found else certain_end
            if found or self.is_complete:
                return found
            yield


@cache
def marker_pattern(marker: str) -> str:
    """Returns the pattern of a format's marker. It takes any whitespace before each of its words and signs."""
    pieces = _MARKER_PIECE.findall(marker)
    return "".join(SPACE + (with_slots(piece) if piece[0] == "$" else regex.escape(piece)) for piece in pieces)


def with_slots(pattern: str) -> str:
    """Returns a pattern in which each slot, such as `$name`, is replaced by a pattern of its own."""
    return regex.sub(r"\$([a-z]+)", lambda slot: _SLOT_PATTERNS[slot[1]], pattern)


@cache
def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern)


@cache
def _undecided(pattern: str) -> regex.Pattern[str]:
    """Returns a pattern that matches, partially, just where an attempt at `pattern` runs into the end of the text.

    It asks for one more character and then fails, so it never matches in full.
    """
    return regex.compile(f"(?:{pattern})(?s:.)(*FAIL)")
