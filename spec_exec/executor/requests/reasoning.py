"""Where a reply's thought begins and ends, and so where a grammar begins."""

import bisect
from collections.abc import Sequence

from spec_exec.checkpoints.tokenizer import Tokenizer
from spec_exec.samplers.grammar import Preamble

THINK_START = "<think>"
THINK_END = "</think>"


def opens_a_thought(tokenizer: Tokenizer, prompt: Sequence[int]) -> bool:
    """Some chat templates write the opening marker for the model."""
    return _decode(tokenizer, prompt[-2 * len(THINK_START) :]).rstrip().endswith(THINK_START)


def thought_length(tokenizer: Tokenizer, output: Sequence[int]) -> int:
    """Tokens up to and including the closing marker; all of them if there is none."""
    return bisect.bisect_left(range(len(output)), True, key=lambda end: THINK_END in _decode(tokenizer, output[:end]))


def thought_preamble(tokenizer: Tokenizer, prompt: Sequence[int]) -> Preamble | None:
    """The thought that the prompt has opened, or else one that the model may open, unless the prompt has closed one."""
    if opens_a_thought(tokenizer, prompt):
        return text_preamble(tokenizer, THINK_END)
    opener = tokenizer.get_added_vocab().get(THINK_START)
    if opener is None or THINK_END in _decode(tokenizer, prompt[-len(THINK_END) :]):
        return None
    return text_preamble(tokenizer, THINK_END, opener)


def text_preamble(tokenizer: Tokenizer, marker: str, opener: int | None = None) -> Preamble:
    most_tokens = len(marker.encode(errors="replace"))
    return Preamble(lambda output: marker in _decode(tokenizer, output[-most_tokens - 1 :]), opener)


def _decode(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    return str(tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False))
