"""Guided decoding: follows a request's output, and its drafts, through a grammar."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from spec_exec.errors import ConfigError

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(frozen=True)
class Preamble:
    """Free output, such as reasoning, that comes before the grammar applies."""

    ends_at: Callable[[Sequence[int]], bool]  # whether the last token of this output ends it
    opener: int | None = None  # if given, there is a preamble only if the output starts with this token


class Grammar:
    """One request's place in a grammar. Drafts are tried out, and then taken back."""

    def __init__(
        self,
        matcher: "LLMatcher",
        vocab_size: int,
        eos_ids: Collection[int],
        end_ids: Collection[int],
        preamble: Preamble | None,
    ) -> None:
        """`eos_ids` are the model's, and `end_ids` those that may end this request."""
        self._initial = matcher
        self._vocab_size = vocab_size
        self._preamble = preamble
        self._eos_ids = {*eos_ids}
        self._end_ids = [*end_ids]
        self._matcher: LLMatcher | None = None  # made on first use, so that a waiting request holds none
        self._output: list[int] = []
        self._start = 0 if preamble is None else None  # of the guided part of the output, once it is committed

    def commit(self, tokens: Sequence[int]) -> None:
        if self._start is None:
            self._start = self._find_start(tokens)
        known = len(self._output)
        self._output = [*self._output, *tokens]
        if self._matcher is not None and self._start is not None:
            self._matcher.consume_tokens(self._text_of(self._output[max(known, self._start) :]))

    def forbidden(self, drafts: Sequence[int]) -> Tensor:
        """`[vocab]` bool after the output and then `drafts`, which it must have allowed."""
        opener = self._preamble.opener if self._preamble and not self._output and not drafts else None
        start = self._find_start(drafts) if self._start is None else self._start
        if start is None and opener is None:  # anything goes, but the output may not end before the grammar begins
            forbidden = torch.zeros(self._vocab_size, dtype=torch.bool)
            forbidden[self._end_ids] = True
            return forbidden
        if (matcher := self._matcher) is None:
            matcher = self._matcher = self._initial.deep_copy()
            matcher.consume_tokens(self._text_of(self._output[start:]))
        tried = self._text_of(drafts[max(0, (start or 0) - len(self._output)) :])
        matcher.consume_tokens(tried)
        allowed = matcher.compute_logit_bias()
        may_end = matcher.is_accepting()
        if matcher.is_error():  # for good, though perhaps only on account of a draft
            self._matcher = None
            raise ConfigError(
                f"guided_decoding: the grammar could not be followed: {failure_reason(matcher)} Simplify it."
            )
        matcher.rollback(len(tried))

        forbidden = torch.frombuffer(bytearray(allowed), dtype=torch.uint8)[: self._vocab_size] == 0
        forbidden[[*self._eos_ids]] = True
        forbidden[self._end_ids * may_end + ([] if opener is None else [opener])] = False
        return forbidden

    def _find_start(self, further: Sequence[int]) -> int | None:
        assert self._preamble is not None
        text = [*self._output, *further]
        if text and self._preamble.opener not in (None, text[0]):
            return 0
        ends = range(len(self._output) + 1, len(text) + 1)
        return next((end for end in ends if self._preamble.ends_at(text[:end])), None)

    def _text_of(self, tokens: Sequence[int]) -> list[int]:
        """Under `ignore_eos`, or in a draft, something may follow an EOS. The grammar then stays where it was."""
        return [token for token in tokens if token not in self._eos_ids and token not in self._end_ids]


def failure_reason(matcher: "LLMatcher") -> str:
    """Without the grammar's own lines, which for tools and tags the caller never wrote."""
    return " ".join(re.sub(r"(?m)^ *\d* \|.*$", "", matcher.get_error()).split())[:300]
