"""Incremental detokenisation, and the search for stop strings in its text."""

from collections.abc import Sequence

from spec_exec.checkpoints.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a split character decode to


class Detokenizer:
    """A decoder that takes one token at a time.

    It decodes a short window, since a token's text depends on its neighbours: on spacing, and on split characters.
    """

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._window: list[int] = []
        self._num_context = 0  # leading tokens of the window whose text was complete before the rest came
        self._num_returned = 0  # characters of the window's text that were returned already

    def add(self, token: int) -> str:
        """Returns the text that this token completes, which may be empty."""
        self._window.append(token)
        text = self._decode()
        new_text = text.rstrip(_INCOMPLETE)[self._num_returned :]
        self._num_returned += len(new_text)
        if new_text and self._num_returned == len(text):
            # The window's text is complete, so its newer tokens become the context of those to come.
            del self._window[: self._num_context]
            self._num_context = len(self._window)
            self._num_returned = len(self._decode())
        return new_text

    def flush(self) -> str:
        """Returns the text that was held back, once no token can complete it."""
        return self._decode()[self._num_returned :]

    def _decode(self) -> str:
        text = self._tokenizer.decode(
            self._window, skip_special_tokens=self._skip_special_tokens, clean_up_tokenization_spaces=False
        )
        return str(text)


def find_stop(text: str, num_checked: int, stops: Sequence[str]) -> tuple[int, str] | None:
    """Returns the start and the text of the earliest stop string that ends after the first `num_checked` characters."""
    found = []
    for stop in stops:
        start = text.find(stop, max(0, num_checked - len(stop) + 1))
        if start >= 0:
            found.append((start, stop))
    return min(found, default=None)


def safe_length(text: str, stops: Sequence[str]) -> int:
    """Returns how much of the text may be streamed: all but an ending that could grow into a stop string."""
    longest = max(map(len, stops), default=0)
    for start in range(max(0, len(text) - longest + 1), len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return start
    return len(text)
