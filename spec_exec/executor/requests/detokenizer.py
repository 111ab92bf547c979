"""`Detokenizer`: turns tokens into text one at a time, at a cost for each that does not grow with their number."""

import codecs
from collections.abc import Collection, Sequence
from functools import cache
from itertools import islice

from spec_exec.checkpoints.tokenizer import Tokenizer, decode, is_special, token_bytes, token_spelling

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what the first bytes of a split character decode to
_MAX_CHARACTER_TOKENS = 4  # a character has at most so many bytes
_MAX_WINDOW_TOKENS = 64


class Detokenizer:
    """A decoder that takes one token at a time.

    It decodes a short window, since a token's text depends on its neighbours: on spacing, and on split characters.
    Its text continues that of `prompt`, and so keeps a leading space that the start of a text would lose. The tokens
    in `shown_special_ids` are never skipped, and are written as they are spelt.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        skip_special_tokens: bool,
        *,
        prompt: Sequence[int] = (),
        shown_special_ids: Collection[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._shown_special_ids = shown_special_ids
        self._window: list[int] = []
        self._num_context = 0  # leading tokens of the window whose text was complete before the rest came
        self._returned = ""  # the start of the window's text, which was returned already or is the prompt's
        self._continue_prompt(prompt)

    def add(self, token: int) -> str:
        """Returns the text that this token completes, which may be empty."""
        if token in self._shown_special_ids:
            return self._add_shown(token)
        if self._skips(token):
            return ""

        self._window.append(token)
        text = self._decode(self._window)
        complete_text = text.rstrip(INCOMPLETE)
        new_text = self._unreturned(complete_text)
        if new_text and complete_text == text:
            self._start_window(self._window[self._num_context :])
        elif len(self._window) > _MAX_WINDOW_TOKENS:
            # No token has ended a character for long. Only the last character can still change, so the rest is let go.
            new_text = self._unreturned(text.removesuffix(INCOMPLETE))
            self._start_window(self._window[-_MAX_CHARACTER_TOKENS:])
            self._returned = self._returned.removesuffix(INCOMPLETE)
        elif new_text:
            self._returned = complete_text
        return new_text

    def held_text(self) -> str:
        """Returns the text that is held back, which ends the whole text if no further token completes it."""
        return self._unreturned(self._decode(self._window))

    def skipped_text(self, token: int) -> str:
        """Returns the spelling of a special token that is left out of the text, and nothing for any other token."""
        if not self._skips(token):
            return ""
        return token_spelling(self._tokenizer, token) or ""

    def _continue_prompt(self, prompt: Sequence[int]) -> None:
        """Makes the prompt's last character the context. If the prompt ends inside it, the output gets all of it."""
        context = prompt_context(self._tokenizer, prompt, self._skip_special_tokens, self._shown_special_ids)
        if context and context[-1] in self._shown_special_ids:
            self._add_shown(context[-1])
            return
        self._start_window(context)
        if self._returned.endswith(INCOMPLETE) and ends_inside_character(self._tokenizer, context):
            self._num_context = 0
            self._returned = self._returned.rstrip(INCOMPLETE)

    def _add_shown(self, token: int) -> str:
        text = self.held_text() + (token_spelling(self._tokenizer, token) or "")
        # Some decoders put a space between any two tokens. With those, what follows is decoded as a new text.
        adds_space = len(self._decode([token, token])) > 2 * len(self._decode([token]))
        self._start_window([] if adds_space else [token])
        return text

    def _start_window(self, context: list[int]) -> None:
        """Makes these tokens, whose text has been returned, the context of those to come."""
        self._window = context
        self._num_context = len(context)
        self._returned = self._decode(context)

    def _unreturned(self, text: str) -> str:
        """Returns what follows the returned part in a text of the window."""
        if text.startswith(self._returned):
            return text[len(self._returned) :]
        return text[len(self._returned.rstrip(INCOMPLETE)) :]  # later bytes have made a character of its ending

    def _skips(self, token: int) -> bool:
        return token not in self._shown_special_ids and _has_no_text(self._tokenizer, token, self._skip_special_tokens)

    def _decode(self, tokens: list[int]) -> str:
        return decode(self._tokenizer, tokens)


def prompt_context(
    tokenizer: Tokenizer, prompt: Sequence[int], skip_special_tokens: bool, shown_special_ids: Collection[int]
) -> list[int]:
    """Returns the tokens of a prompt's last character, which is all of the prompt that a `Detokenizer` needs."""

    @cache  # a long run of skipped tokens has few distinct ones
    def is_written(token: int) -> bool:
        return token in shown_special_ids or not _has_no_text(tokenizer, token, skip_special_tokens)

    context: list[int] = []
    for token in islice(filter(is_written, reversed(prompt)), _MAX_CHARACTER_TOKENS):
        context.insert(0, token)
        if not _starts_inside_character(tokenizer, token):
            break
    return context


def ends_inside_character(tokenizer: Tokenizer, tokens: Sequence[int]) -> bool:
    """Returns whether the tokens end with the first bytes of a character, which further tokens could complete."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    for token in tokens[-_MAX_CHARACTER_TOKENS:]:
        decoder.decode(token_bytes(tokenizer, token))
    pending_bytes, _ = decoder.getstate()
    return bool(pending_bytes)


def _has_no_text(tokenizer: Tokenizer, token: int, skip_special_tokens: bool) -> bool:
    """Returns whether a token is left out: a special one, or an id that only pads the model's vocabulary."""
    if token_spelling(tokenizer, token) is None:
        return True
    return skip_special_tokens and is_special(tokenizer, token)


def _starts_inside_character(tokenizer: Tokenizer, token: int) -> bool:
    """Returns whether a token's first byte is one of UTF-8's continuation bytes."""
    return b"\x80" <= token_bytes(tokenizer, token)[:1] <= b"\xbf"
