"""Drafts from the text that a caller expects, as with OpenAI's predicted outputs."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

_CONTEXT = 16  # tokens that are compared to find the place again
_NEARBY = 128  # occurrences of a token that are considered on each side of the last known place
_MIN_DRAFTS = 5
_TRUSTED_RUN = 3


class Prediction:
    """Follows the output through the expected tokens. After an edit, the longest match wins, and then the nearest."""

    def __init__(self, tokens: Sequence[int], max_drafts: int) -> None:
        self._tokens = tokens
        self._max_drafts = max_drafts
        self._ends = defaultdict[int, list[int]](list)  # the places just after each token
        for place, token in enumerate(tokens, 1):
            self._ends[token].append(place)
        self._place = self._run = 0  # the output's last `_run` tokens are those before `_place`
        self._trusted_place = self._num_seen = 0

    @property
    def match_length(self) -> int:
        return self._run

    def propose(self, output: Sequence[int], limit: int, has_rival: bool) -> list[int]:
        """Drafts grow with the agreement so far, as rejected rows cost time. A short run yields to a rival drafter."""
        for length in range(self._num_seen + 1, len(output) + 1):
            self._follow(output, length)
        self._num_seen = len(output)
        if self._run < (min(_TRUSTED_RUN, len(output)) if has_rival else 1):
            return []
        count = min(max(_MIN_DRAFTS, 2 * self._run), self._max_drafts, limit)
        return list(self._tokens[self._place : self._place + count])

    def _follow(self, output: Sequence[int], length: int) -> None:
        token = output[length - 1]
        if self._run >= _TRUSTED_RUN and self._place < len(self._tokens) and self._tokens[self._place] == token:
            self._place, self._run = self._place + 1, self._run + 1
        else:
            ends = self._ends.get(token, [])
            middle = bisect.bisect(ends, self._trusted_place)
            ahead_first = [*ends[middle : middle + _NEARBY], *reversed(ends[max(0, middle - _NEARBY) : middle])]
            runs = ((self._agreement(output, length, end), end) for end in ahead_first)
            self._run, self._place = max(runs, key=lambda run: run[0], default=(0, self._place))
        if self._run >= _TRUSTED_RUN:
            self._trusted_place = self._place

    def _agreement(self, output: Sequence[int], length: int, end: int) -> int:
        most = min(_CONTEXT, length, end)
        return next((back for back in range(most) if output[length - 1 - back] != self._tokens[end - 1 - back]), most)
