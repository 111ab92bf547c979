"""An online suffix automaton (Blumer et al., 1985) over token ids, which finds where a text's end occurred before."""

from collections.abc import Sequence

ROOT = 0  # the state of the empty string; no edge leads to it
_NO_STATE = -1  # the root's suffix link


class SuffixAutomaton:
    """An automaton that recognises every substring of a growing text, at amortised constant work per token.

    A state stands for the substrings that end at the same set of places in the text. They are suffixes of one string,
    with lengths above that of the state's suffix link and up to the state's own.

    It also tracks the *match*: the longest suffix of the text, of at most `max_match` tokens, that also ends earlier.
    """

    def __init__(self, max_match: int | None = None) -> None:
        self.text: list[int] = []
        self.match_len = 0
        self._max_match = max_match
        self._match = ROOT  # the state of the match
        self._whole = ROOT  # the state of the whole text

        # A state is an index into these lists.
        self._edges: list[dict[int, int]] = [{}]  # the state that each next token leads to
        self._link = [_NO_STATE]  # its suffix link: the state of its longest suffix that ends in more places
        self._length = [0]  # the length of its longest string
        self._first_end = [0]  # one past the end of its strings' first occurrence

    def append(self, token: int) -> None:
        """Adds a token to the text, and updates the match."""
        self._advance_match(token)  # before the token is indexed, so that the suffix cannot match itself
        self._index(token)
        # The match may belong to a state further up the links: indexing may have moved it to a clone, and `max_match`
        # may have shortened it.
        while self._match != ROOT and self._length[self._link[self._match]] >= self.match_len:
            self._match = self._link[self._match]

    def continuation(self, count: int) -> list[int]:
        """Returns up to `count` tokens that followed the first occurrence of the match, or none without a match."""
        if not self.match_len:
            return []
        start = self._first_end[self._match]
        return self.text[start : start + count]

    def following(self, pattern: Sequence[int], count: int) -> list[int]:
        """Returns up to `count` tokens that followed the first occurrence of `pattern`, or none if it is absent."""
        state = ROOT
        for token in pattern:
            state = self._edges[state].get(token, ROOT)
            if state == ROOT:
                return []
        start = self._first_end[state]
        return self.text[start : start + count]

    def _advance_match(self, token: int) -> None:
        """Shortens the match until `token` has followed it somewhere in the text, and then extends it by `token`."""
        state = self._match
        length = self.match_len
        while state != ROOT and token not in self._edges[state]:
            state = self._link[state]
            length = self._length[state]

        self._match = self._edges[state].get(token, ROOT)
        if self._match == ROOT:  # the text has never held this token
            self.match_len = 0
        elif self._max_match and length >= self._max_match:
            self.match_len = self._max_match
        else:
            self.match_len = length + 1

    def _index(self, token: int) -> None:
        """Appends `token` to the text, and makes the automaton recognise the new suffixes."""
        edges = self._edges
        link = self._link
        length = self._length

        self.text.append(token)
        text_len = len(self.text)
        state = self._whole
        whole = self._add_state({}, ROOT, text_len, text_len)
        self._whole = whole

        # Each suffix of the old text that `token` has never followed gets an edge to the new state.
        while state != _NO_STATE and token not in edges[state]:
            edges[state][token] = whole
            state = link[state]
        if state == _NO_STATE:
            return

        # `seen` holds the longest suffix of the new text that has occurred before.
        seen = edges[state][token]
        if length[seen] == length[state] + 1:
            link[whole] = seen
            return

        # Only the shorter strings of `seen` end here too, so they become a state of their own.
        clone = self._add_state(dict(edges[seen]), link[seen], length[state] + 1, self._first_end[seen])
        link[seen] = clone
        link[whole] = clone
        while state != _NO_STATE and edges[state][token] == seen:
            edges[state][token] = clone
            state = link[state]

    def _add_state(self, edges: dict[int, int], link: int, length: int, first_end: int) -> int:
        """Creates a state, and returns its index."""
        self._edges.append(edges)
        self._link.append(link)
        self._length.append(length)
        self._first_end.append(first_end)
        return len(self._edges) - 1
