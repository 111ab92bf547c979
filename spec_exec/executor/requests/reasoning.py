"""Where a reply's reasoning begins and ends, and so where a grammar starts to constrain the reply."""

import bisect
from collections.abc import Sequence

from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.samplers.grammar import Preamble

THINK_START = "<think>"
THINK_END = "</think>"


def opens_a_thought(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Returns whether the prompt ends with the opening marker, which some chat templates write for the model."""
    return _decode(tokenizer, prompt[-2 * len(THINK_START) :]).rstrip().endswith(THINK_START)


def thought_length(tokenizer: Tokenizer, output: Sequence[int]) -> int:
    """Returns the number of tokens up to and including the closing marker, or that of all if there is none."""

    def has_closed(num_tokens: int) -> bool:
        return THINK_END in _decode(tokenizer, output[:num_tokens])

    return bisect.bisect_left(range(len(output)), True, key=has_closed)


def thought_preamble(tokenizer: Tokenizer, prompt: Sequence[int]) -> Preamble | None:
    """Returns the reasoning that may come before a grammar starts, or `None` if there can be none.

    That is the thought which the prompt has opened. Otherwise the model may open one, unless the prompt has closed one.
    """
    if opens_a_thought(tokenizer, prompt):
        return text_preamble(tokenizer, THINK_END)
    opener = tokenizer.get_added_vocab().get(THINK_START)
    if opener is None or THINK_END in _decode(tokenizer, prompt[-len(THINK_END) :]):
        return None
    return text_preamble(tokenizer, THINK_END, opener)


def text_preamble(tokenizer: Tokenizer, marker: str, opener: int | None = None) -> Preamble:
    """Returns a preamble that ends with the text `marker`. With an `opener`, only that token begins it."""
    max_tokens = len(marker.encode(errors="replace"))  # a token has at least one byte
    return Preamble(lambda output: marker in _decode(tokenizer, output[-max_tokens - 1 :]), opener)


def _decode(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    return str(tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False))
