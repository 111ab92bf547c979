"""Turns tokens into text as they arrive, and finds stop strings in it."""

from collections.abc import Sequence

from spec_exec.checkpoints.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Decodes a short window, since a token's text depends on its neighbours: on spacing, and on split characters."""

    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._window: list[int] = []
        self._num_context = 0  # leading tokens of the window whose text was complete before the rest came
        self._num_given = 0  # characters of the window's text that were returned already

    def add(self, token: int) -> str:
        """The text that this token completes."""
        self._window.append(token)
        text = self._decode()
        new = text.rstrip(_INCOMPLETE)[self._num_given :]
        self._num_given += len(new)
        if new and self._num_given == len(text):
            del self._window[: self._num_context]
            self._num_context, self._num_given = len(self._window), len(self._decode())
        return new

    def flush(self) -> str:
        """What is left once no token can complete it."""
        return self._decode()[self._num_given :]

    def _decode(self) -> str:
        skip = self._skip_special_tokens
        return str(self._tokenizer.decode(self._window, skip_special_tokens=skip, clean_up_tokenization_spaces=False))


def find_stop(text: str, num_checked: int, stops: Sequence[str]) -> tuple[int, str] | None:
    """The earliest stop string, and its start, among those that end after the first `num_checked` characters."""
    found = ((text.find(stop, max(0, num_checked - len(stop) + 1)), stop) for stop in stops)
    return min(((start, stop) for start, stop in found if start >= 0), default=None)


def safe_length(text: str, stops: Sequence[str]) -> int:
    """How much of the text may be streamed: all but an ending that could grow into a stop string."""
    for start in range(max(0, len(text) - max(map(len, stops), default=0) + 1), len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return start
    return len(text)
