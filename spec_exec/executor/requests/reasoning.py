"""Where a reply's thought begins and ends in tokens: so where a grammar starts, and where a budget cuts in."""

import bisect
from collections.abc import Sequence

from spec_exec.chat.thought_formats import ThoughtFormat
from spec_exec.checkpoints.tokenizer import Tokenizer, token_bytes
from spec_exec.samplers.grammar import Preamble
from spec_exec.samplers.logits_processing import ThoughtBudget

_PROMPT_END_TOKENS = 48  # enough for any marker, even at one byte to a token


def prompt_end(tokenizer: Tokenizer, prompt: Sequence[int]) -> str:
    """Returns the text at the end of a prompt, where a template may have opened or closed a thought."""
    size = len(tokenizer)
    known = [token for token in prompt[-_PROMPT_END_TOKENS:] if 0 <= token < size]  # the ids may be unchecked yet
    return _decode(tokenizer, known)


def thought_length(tokenizer: Tokenizer, thought_format: ThoughtFormat, output: Sequence[int]) -> int:
    """Returns the number of tokens up to and including the closing marker, or that of all if there is none."""

    def has_closed(num_tokens: int) -> bool:
        return thought_format.closing in _decode(tokenizer, output[:num_tokens])

    return bisect.bisect_left(range(len(output)), True, key=has_closed)


def thought_preamble(tokenizer: Tokenizer, thought_format: ThoughtFormat, prompt: Sequence[int]) -> Preamble | None:
    """Returns the reasoning that may come before a grammar starts, or `None` if there can be none.

    That is the thought which the prompt has opened. Otherwise the model may open one, unless the prompt has closed one.
    Where messages are framed, it is all that comes before the answer's label.
    """
    ending = prompt_end(tokenizer, prompt)
    if thought_format.is_skipped_by(ending):
        return None
    if thought_format.frames is not None:
        return text_preamble(tokenizer, thought_format.frames.answer_label.strip())
    if thought_format.is_opened_by(ending):
        return text_preamble(tokenizer, thought_format.closing)
    opener = _encode(tokenizer, thought_format.opening)[0]
    if opener not in tokenizer.added_tokens_decoder:
        return None  # an ordinary token, such as "<", may as well begin the answer
    return text_preamble(tokenizer, thought_format.closing, opener)


def text_preamble(tokenizer: Tokenizer, marker: str, opener: int | None = None) -> Preamble:
    """Returns a preamble that ends with the text `marker`. With an `opener`, only that token begins it."""
    max_tokens = len(marker.encode(errors="replace"))  # a token has at least one byte
    return Preamble(lambda output: marker in _decode(tokenizer, output[-max_tokens - 1 :]), opener)


def thought_budget(
    tokenizer: Tokenizer, thought_format: ThoughtFormat, prompt: Sequence[int], max_tokens: int
) -> ThoughtBudget:
    """Returns the budget that closes a thought once `max_tokens` have followed its opening marker."""
    is_opened = thought_format.is_opened_by(prompt_end(tokenizer, prompt))
    opening_in_prompt = thought_format.opening if is_opened else ""
    opening_length = 0 if is_opened else len(_encode(tokenizer, thought_format.opening))
    return ThoughtBudget(
        limit=opening_length + max_tokens,
        closing=_encode(tokenizer, thought_format.closing),
        is_open_after=lambda output: thought_format.is_open_after(opening_in_prompt + _decode(tokenizer, output)),
    )


def _encode(tokenizer: Tokenizer, marker: str) -> list[int]:
    """Returns a marker's tokens, less the lone space that SentencePiece may put before a text."""
    tokens: list[int] = tokenizer.encode(marker, add_special_tokens=False)
    has_added_space = token_bytes(tokenizer, tokens[0]) == b" " and not marker.startswith(" ")
    return tokens[1:] if has_added_space else tokens


def _decode(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    return str(tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False))
