"""Guided decoding: follows a request's output, and its drafts, through a grammar."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from spec_exec.errors import ConfigError
from spec_exec.samplers.grammar_limits import MAX_OPTIONAL_PROPERTIES
from spec_exec.samplers.token_set import TokenSet

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_QUOTED_GRAMMAR_LINE = re.compile(r"(?m)^ *\d* \|.*$")  # as in "  3 | start: ..."
_MAX_REASON_LENGTH = 300
# The most work for one mask. At llguidance's default, a tenth of this, `(\w+\s?){1,500}` fails within 40 words.
_LEXER_FUEL = 2_000_000
# The parser's items, at one place and for one mask. Its defaults do not reach the limit on optional properties.
_MAX_ROW_ITEMS = 5 * MAX_OPTIONAL_PROPERTIES
_MAX_MASK_ITEMS = 200_000
_TOKENS_PER_REFUEL = 16  # while a new matcher catches up with an output


@dataclass(frozen=True)
class Preamble:
    """Free output, such as reasoning, that comes before the grammar applies."""

    ends_at: Callable[[Sequence[int]], bool]  # whether the last token of the given output ends the preamble
    opener: int | None = None  # if given, there is a preamble only if the output starts with this token


class CompiledGrammar:
    """A grammar that many requests may follow.

    Copies of a matcher share its lexer, which keeps every state that any of them has explored, up to a limit. Once that
    is reached all of them fail, and only compiling the grammar again gives an empty lexer.
    """

    def __init__(self, source: str, vocabulary: "LLTokenizer") -> None:
        self.generation = 0  # how often it has been compiled, which tells its lexers apart
        self._source = source
        self._vocabulary = vocabulary
        self.renew()

    def matcher_after(self, tokens: list[int]) -> "LLMatcher":
        """Returns a new matcher that has consumed these tokens.

        Consuming burns the lexer's fuel, and only a mask refills that. A long output would run dry where decoding it
        token by token did not, so the cheap mask of the grammar's beginning is taken now and then.
        """
        matcher = self._initial_matcher.deep_copy()
        for start in range(0, len(tokens), _TOKENS_PER_REFUEL):
            self._initial_matcher.deep_copy().compute_bitmask()
            matcher.consume_tokens(tokens[start : start + _TOKENS_PER_REFUEL])
        return matcher

    def renew(self) -> None:
        """Compiles the grammar, so that the matchers from now on share nothing with the earlier ones."""
        from llguidance import LLMatcher, LLParserLimits  # a request without a grammar never loads llguidance

        limits = LLParserLimits(
            step_lexer_fuel=_LEXER_FUEL,
            max_items_in_row=_MAX_ROW_ITEMS,
            step_max_items=_MAX_MASK_ITEMS,
            verbose_errors=False,
        )
        matcher = LLMatcher(self._vocabulary, self._source, log_level=0, limits=limits)
        if matcher.is_error():
            raise ConfigError(f"guided_decoding: cannot be compiled: {failure_reason(matcher)}")
        self._initial_matcher = matcher
        self.generation += 1


class Grammar:
    """One request's place in a grammar. Committed tokens advance it; drafts are tried out, and then taken back."""

    def __init__(
        self,
        compiled: CompiledGrammar,
        vocab_size: int,
        eos_ids: Collection[int],
        end_ids: Collection[int],
        preamble: Preamble | None,
    ) -> None:
        """Starts at the grammar's beginning. `eos_ids` are the model's; `end_ids` are those that end this request."""
        self._compiled = compiled
        self.vocab_size = vocab_size
        self._eos_ids = set(eos_ids)
        self._end_ids = list(end_ids)
        self._preamble = preamble

        self._output: list[int] = []  # the committed tokens after the prompt
        self._matcher: LLMatcher | None = None  # made on first use, so that a waiting request holds none
        self._generation = 0  # of the lexer that `_matcher` uses
        # The index in the output from which the grammar applies; `None` until the preamble's end is committed.
        self._guided_start = 0 if preamble is None else None

    def commit(self, tokens: Sequence[int]) -> None:
        """Advances past newly committed tokens."""
        if self._guided_start is None:
            self._guided_start = self._find_guided_start(tokens)
        if self._matcher is not None and self._guided_start is not None:
            self._matcher.consume_tokens(self._guided_part(tokens, self._guided_start))
        self._output.extend(tokens)

    def catch_up(self, tokens: Sequence[int], prompt_len: int) -> None:
        """Commits what is new in `tokens`, which are the prompt and the whole output so far."""
        self.commit(tokens[prompt_len + len(self._output) :])

    def forbidden(self, drafts: Sequence[int]) -> Tensor:
        """Returns the tokens that `allowed` leaves out, as a `[vocab]` mask."""
        return ~self.allowed(drafts).as_bools()

    def allowed(self, drafts: Sequence[int]) -> TokenSet:
        """Returns the tokens that may follow the output and then `drafts`, each of which must have been allowed."""
        guided_start = self._guided_start
        if guided_start is None:
            guided_start = self._find_guided_start(drafts)

        # If the preamble is optional, the first token either opens it or begins the grammar.
        is_first_token = not self._output and not drafts
        if is_first_token and self._preamble is not None and self._preamble.opener is not None:
            allowed = self._allowed_by_grammar(drafts, guided_start=0)
            allowed.add([self._preamble.opener])
            return allowed

        # Within the preamble anything goes, but the output may not end before the grammar begins.
        if guided_start is None:
            allowed = TokenSet.of_all(self.vocab_size)
            allowed.discard(self._end_ids)
            return allowed

        return self._allowed_by_grammar(drafts, guided_start)

    def _allowed_by_grammar(self, drafts: Sequence[int], guided_start: int) -> TokenSet:
        """Advances the matcher past `drafts`, takes its mask there, and rolls it back."""
        tried = self._guided_part(drafts, guided_start)
        # A matcher never recovers from an error. The cause may be a lexer that drafts, other requests or earlier masks
        # have filled, so only an error with a new lexer counts.
        has_new_lexer = False
        while True:
            if self._matcher is None:
                self._matcher = self._compiled.matcher_after(self._without_ends(self._output[guided_start:]))
                self._generation = self._compiled.generation
            matcher = self._matcher
            matcher.consume_tokens(tried)
            bitmask = matcher.compute_bitmask()
            may_end = matcher.is_accepting()
            if not matcher.is_error():
                break
            self._matcher = None
            if self._generation != self._compiled.generation:
                continue  # another request has compiled the grammar again already
            self._compiled.renew()
            if has_new_lexer:
                raise ConfigError(
                    f"guided_decoding: the grammar could not be followed: {failure_reason(matcher)} Simplify it."
                )
            has_new_lexer = True
        matcher.rollback(len(tried))

        allowed = TokenSet(bitmask, self.vocab_size)
        allowed.discard(self._eos_ids)
        if may_end:
            allowed.add(self._end_ids)
        return allowed

    def _find_guided_start(self, further: Sequence[int]) -> int | None:
        """Returns where the grammar would begin if `further` followed the output, or `None` if the preamble goes on."""
        assert self._preamble is not None
        output = [*self._output, *further]
        opener = self._preamble.opener
        if opener is not None and output and output[0] != opener:
            return 0
        for end in range(len(self._output) + 1, len(output) + 1):
            if self._preamble.ends_at(output[:end]):
                return end
        return None

    def _guided_part(self, further: Sequence[int], guided_start: int) -> list[int]:
        """Returns the tokens that the matcher must consume, of some that follow the output."""
        num_in_preamble = max(0, guided_start - len(self._output))
        return self._without_ends(further[num_in_preamble:])

    def _without_ends(self, tokens: Sequence[int]) -> list[int]:
        """Drops the EOS and end tokens, so that the grammar stays where it was.

        Under `ignore_eos`, or in a draft, more tokens may follow one of those.
        """
        return [token for token in tokens if token not in self._eos_ids and token not in self._end_ids]


def failure_reason(matcher: "LLMatcher") -> str:
    """Returns a matcher's error as one short line.

    It leaves out the quoted lines of the grammar, because for tools and tags the caller never wrote those.
    """
    message = _QUOTED_GRAMMAR_LINE.sub("", matcher.get_error())
    return " ".join(message.split())[:_MAX_REASON_LENGTH]
