"""Finds where each token starts in the text of a completion, for the `text_offset` of its logprobs.

Offsets count characters. A token that has no text, such as a skipped special one, starts where the next one does, and
the tokens that share a character all start at it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from spec_exec.checkpoints.tokenizer import Tokenizer, decode, token_bytes
from spec_exec.executor.requests.detokenizer import INCOMPLETE, Detokenizer, ends_inside_character


class Echo(NamedTuple):
    """The text that `echo` repeats, and the offset in it of each of the prompt's tokens, if those were asked for."""

    text: str
    offsets: list[int]


class TextOffsets:
    """The offsets in one text, which it finds by decoding the tokens as the executor does.

    The text continues `prompt`, and has `num_chars` characters before its first token.
    """

    def __init__(
        self, tokenizer: Tokenizer, skip_special_tokens: bool, prompt: Sequence[int] = (), num_chars: int = 0
    ) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens, prompt=prompt)
        self._num_chars = num_chars
        self._texts: list[str] = []

    def add(self, token: int) -> int:
        """Takes the next token, and returns its offset."""
        text = self._detokenizer.add(token)
        offset = self._num_chars
        if text.startswith(INCOMPLETE):  # it may stand for earlier tokens' bytes, which never became a character
            own_text = token_bytes(self._tokenizer, token).decode(errors="replace")
            offset += max(0, text.rfind(own_text))
        self._num_chars += len(text)
        self._texts.append(text)
        return offset

    def text(self, *, with_held_text: bool) -> str:
        """Returns the text of the tokens so far, with or without an ending that a further token could change."""
        return "".join(self._texts) + (self._detokenizer.held_text() if with_held_text else "")


def echo_tokens(
    tokenizer: Tokenizer, prompt: list[int], *, skip_special_tokens: bool, with_offsets: bool, is_continued: bool
) -> Echo:
    """Returns the echo of a prompt's token ids. A character that they only begin is left to the output, if any."""
    leaves_character = is_continued and ends_inside_character(tokenizer, prompt)
    if not with_offsets and not leaves_character:
        return Echo(decode(tokenizer, prompt, skip_special_tokens=skip_special_tokens), [])
    finder = TextOffsets(tokenizer, skip_special_tokens)
    offsets = [finder.add(token) for token in prompt]
    return Echo(finder.text(with_held_text=not leaves_character), offsets)


def offsets_in_prompt(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    """Returns the offset of each token in a prompt as it was sent, which decoding its tokens need not give back.

    The text lacks a BOS that the tokenizer adds, has the special tokens that the caller wrote, and is not normalised.
    """
    if not getattr(tokenizer, "is_fast", False):  # only the tokenizers library reports where its tokens came from
        finder = TextOffsets(tokenizer, skip_special_tokens=True)
        tokens = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return [min(finder.add(token), len(text)) for token in tokens]

    encoding = tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
    offsets = []
    previous_end = 0
    for start, end in encoding["offset_mapping"]:
        # A span may leave out the token's leading space, and that of an added BOS or EOS is (0, 0).
        offsets.append(min(start, previous_end) if end > 0 else previous_end)
        previous_end = max(previous_end, end)
    return offsets
