"""An online suffix automaton (Blumer et al., 1985) over token ids."""

from collections.abc import Sequence

ROOT = 0


class SuffixAutomaton:
    """Recognises every substring of a growing text, at amortised constant work per token.

    A state stands for the substrings that end at the same set of places: suffixes of one string, with lengths
    above its link's `length` and up to its own.
    """

    def __init__(self, max_match: int | None = None) -> None:
        self.text: list[int] = []
        self.match_len = 0  # of the longest suffix, up to `max_match`, that also ends earlier
        self._max_match = max_match
        self._match = ROOT
        self._whole = ROOT
        self._edges: list[dict[int, int]] = [{}]
        self._link = [-1]
        self._length = [0]
        self._first_end = [0]  # one past the first occurrence

    def append(self, token: int) -> None:
        self._advance_match(token)  # before the token is indexed, so that the suffix cannot match itself
        self._index(token)
        # A split may have moved the matched string to the clone, and the limit may have shortened it.
        while self._match != ROOT and self._length[self._link[self._match]] >= self.match_len:
            self._match = self._link[self._match]

    def continuation(self, count: int) -> list[int]:
        """What followed the first occurrence of the matched suffix."""
        start = self._first_end[self._match]
        return self.text[start : start + count] if self.match_len else []

    def following(self, pattern: Sequence[int], count: int) -> list[int]:
        """What followed the first occurrence of `pattern`; nothing if there is none."""
        state = ROOT
        for token in pattern:
            if (state := self._edges[state].get(token, ROOT)) == ROOT:
                return []
        start = self._first_end[state]
        return self.text[start : start + count]

    def _advance_match(self, token: int) -> None:
        state = self._match
        length = self.match_len
        while state != ROOT and token not in self._edges[state]:
            state = self._link[state]
            length = self._length[state]
        self._match = self._edges[state].get(token, ROOT)
        self.match_len = 0 if self._match == ROOT else min(length + 1, self._max_match or length + 1)

    def _index(self, token: int) -> None:
        edges = self._edges
        link = self._link
        length = self._length
        self.text.append(token)
        state = self._whole
        whole = self._whole = self._add_state({}, ROOT, len(self.text), len(self.text))
        while state >= 0 and token not in edges[state]:
            edges[state][token] = whole
            state = link[state]
        if state < 0:
            return
        seen = edges[state][token]
        if length[seen] == length[state] + 1:
            link[whole] = seen
            return
        # Only the shorter strings of `seen` end here too, so they become a state of their own.
        clone = self._add_state(dict(edges[seen]), link[seen], length[state] + 1, self._first_end[seen])
        link[seen] = link[whole] = clone
        while state >= 0 and edges[state][token] == seen:
            edges[state][token] = clone
            state = link[state]

    def _add_state(self, edges: dict[int, int], link: int, length: int, first_end: int) -> int:
        self._edges.append(edges)
        self._link.append(link)
        self._length.append(length)
        self._first_end.append(first_end)
        return len(self._edges) - 1
