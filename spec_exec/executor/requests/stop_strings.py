"""`StopStrings`: the search for a request's stop strings in its text, as that grows."""

import copy
from collections.abc import Sequence
from typing import NamedTuple


class StopMatch(NamedTuple):
    """A stop string that was found, and the number of the text's characters that come before it."""

    start: int
    stop_string: str


class StopStrings:
    """The search for stop strings in one output.

    A special token that is skipped has no text. It still matches the stop strings that spell all of it, and no others.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._num_chars = 0
        self._in_text = _Ending(stops)
        # The same text with the skipped tokens that stop strings spell, and those stop strings, once there are any.
        self._with_skipped: _Ending | None = None
        self._spelling_stops: set[str] = set()

    def add_text(self, text: str) -> StopMatch | None:
        """Takes the next piece of the text, and returns the earliest stop string that ends in it."""
        positions = range(self._num_chars, self._num_chars + len(text))
        self._num_chars += len(text)
        matches = self._in_text.add(text, positions) + self._search_with_skipped(text, positions)
        return min(matches, default=None)

    def add_skipped(self, spelling: str) -> StopMatch | None:
        """Takes the spelling of a skipped token, and returns the earliest stop string that ends in it."""
        stops = [stop for stop in self._stops if spelling in stop]
        if not spelling or not stops:
            return None
        self._spelling_stops.update(stops)
        if self._with_skipped is None:
            self._with_skipped = copy.copy(self._in_text)
        return min(self._search_with_skipped(spelling, [self._num_chars] * len(spelling)), default=None)

    def streamable_length(self) -> int:
        """Returns how much of the text may be streamed: all but an ending that could grow into a stop string."""
        starts = [ending.positions[0] for ending in (self._in_text, self._with_skipped) if ending and ending.positions]
        return min(starts, default=self._num_chars)

    def _search_with_skipped(self, text: str, positions: Sequence[int]) -> list[StopMatch]:
        if self._with_skipped is None:
            return []
        matches = self._with_skipped.add(text, positions)
        return [match for match in matches if match.stop_string in self._spelling_stops]


class _Ending:
    """The longest ending of a growing text that could still become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.positions: list[int] = []  # of each of its characters, in the output's text
        self._text = ""
        self._stops = stops

    def add(self, new_text: str, new_positions: Sequence[int]) -> list[StopMatch]:
        """Extends the text, and returns the first match of each stop string that ends in the new part."""
        text = self._text + new_text
        positions = [*self.positions, *new_positions]
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self._text) - len(stop) + 1))
            if start >= 0:
                matches.append(StopMatch(positions[start], stop))

        cut = safe_length(text, self._stops)
        self._text = text[cut:]
        self.positions = positions[cut:]
        return matches


def safe_length(text: str, stops: Sequence[str]) -> int:
    """Returns the length of the text without an ending that could grow into one of the stop strings."""
    return min((_start_of_partial_match(text, stop) for stop in stops), default=len(text))


def _start_of_partial_match(text: str, stop: str) -> int:
    """Returns where the longest ending of the text starts that is a beginning of `stop`, short of all of it."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
