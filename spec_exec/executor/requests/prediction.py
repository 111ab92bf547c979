"""Drafts from the text that a caller expects, as with OpenAI's predicted outputs."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

_MAX_COMPARED = 16  # tokens that are compared to find the place again after an edit
_MAX_NEARBY = 128  # occurrences of a token that are considered on each side of the last trusted place
_MIN_DRAFTS = 5
_TRUSTED_MATCH = 3  # a match of so many tokens is followed without looking elsewhere


class Prediction:
    """A cursor that follows the output through the expected tokens.

    After an edit it looks for its place again. The longest match wins, and then the nearest one ahead.
    """

    def __init__(self, tokens: Sequence[int], max_drafts: int) -> None:
        self._tokens = tokens
        self._max_drafts = max_drafts
        self._places_after = defaultdict[int, list[int]](list)  # by token, in rising order
        for place, token in enumerate(tokens, 1):
            self._places_after[token].append(place)

        self.match_length = 0  # the output's last so many tokens are those before `_place`
        self._place = 0
        self._trusted_place = 0  # where the last trusted match ended
        self._num_followed = 0  # tokens of the output

    def propose(self, output: Sequence[int], limit: int, has_rival: bool) -> list[int]:
        """Returns the tokens that are expected after `output`, at most `limit` of them.

        Rejected rows cost time, so the drafts grow with the match. A short match gives way to a rival's drafts.
        """
        for length in range(self._num_followed + 1, len(output) + 1):
            self._follow(output, length)
        self._num_followed = len(output)

        min_match = min(_TRUSTED_MATCH, len(output)) if has_rival else 1
        if self.match_length < min_match:
            return []
        count = min(max(_MIN_DRAFTS, 2 * self.match_length), self._max_drafts, limit)
        return list(self._tokens[self._place : self._place + count])

    def _follow(self, output: Sequence[int], length: int) -> None:
        """Moves the cursor past the last of the output's first `length` tokens."""
        token = output[length - 1]
        is_expected = self._place < len(self._tokens) and self._tokens[self._place] == token
        if is_expected and self.match_length >= _TRUSTED_MATCH:
            self._place += 1
            self.match_length += 1
        else:
            self.match_length = 0
            for place in self._nearby_places(token):
                match_length = self._match_at(place, output, length)
                if match_length > self.match_length:
                    self.match_length = match_length
                    self._place = place
        if self.match_length >= _TRUSTED_MATCH:
            self._trusted_place = self._place

    def _nearby_places(self, token: int) -> list[int]:
        """Returns the places just after `token`, nearest first: those ahead of the trusted place, then those behind."""
        places = self._places_after.get(token, [])
        middle = bisect.bisect(places, self._trusted_place)
        ahead = places[middle : middle + _MAX_NEARBY]
        behind = places[max(0, middle - _MAX_NEARBY) : middle]
        return [*ahead, *reversed(behind)]

    def _match_at(self, place: int, output: Sequence[int], length: int) -> int:
        """Returns how many tokens before `place` equal those that end the output's first `length`."""
        longest = min(_MAX_COMPARED, length, place)
        for back in range(longest):
            if output[length - 1 - back] != self._tokens[place - 1 - back]:
                return back
        return longest
