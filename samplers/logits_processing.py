"""The host's editor of logits, for penalties, bias, bans, processors, grammars and length limits.

It serves the requests that `step_options.py` cannot leave to the device, and it is what the device is tested against.
Each edit is a function of a row's history, which is the committed text and the drafts before the row. So an edit cannot
tell a draft from a committed token, and nothing has to be undone when a draft is rejected.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError
from spec_exec.samplers.grammar import Grammar

NO_TOKEN_LEFT = "The request's bans, bias and grammar leave no token to choose. Loosen one of them."


@dataclass(frozen=True)
class EditTables:
    """The part of a request's edits that does not depend on its text."""

    biased_tokens: Tensor  # the keys of `logit_bias`
    biases: Tensor  # the values of `logit_bias`
    embedding_bias: Tensor | None  # [vocab]
    # A bad word's prefix is all of its tokens but the last. That last token is banned wherever the prefix ends a text.
    banned_after: dict[tuple[int, ...], Tensor]
    prefix_lengths: frozenset[int]

    @classmethod
    def of(cls, params: SamplingParams, bad_words: Collection[Sequence[int]]) -> Self:
        """Builds the tables from a request's options, and the tokens of each word that it bans."""
        last_tokens = defaultdict[tuple[int, ...], list[int]](list)
        for *prefix, last in bad_words:
            last_tokens[tuple(prefix)].append(last)
        logit_bias = params.logit_bias or {}
        return cls(
            biased_tokens=_as_tensor(logit_bias.keys()),
            biases=torch.tensor(list(logit_bias.values())),
            embedding_bias=torch.tensor(params.embedding_bias) if params.embedding_bias else None,
            banned_after={prefix: _as_tensor(tokens) for prefix, tokens in last_tokens.items()},
            prefix_lengths=frozenset(len(prefix) for prefix in last_tokens),
        )


@dataclass(frozen=True)
class ThoughtBudget:
    """A limit on a thought. If the output is still inside one at the length `limit`, the closing marker is forced."""

    limit: int
    closing: Sequence[int]  # the marker's tokens
    is_open_after: Callable[[Sequence[int]], bool]  # whether the given output ends inside a thought

    def forced_token(self, output: Tensor) -> int | None:
        """Returns the token that must follow `output`, if there is one."""
        num_forced = len(output) - self.limit
        if 0 <= num_forced < len(self.closing) and self.is_open_after(output[: self.limit].tolist()):
            return self.closing[num_forced]
        return None


class LogitEditor:
    """Applies one request's edits to its rows of logits, and follows the request's text for that."""

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        """Returns whether a request sets any option that edits logits."""
        options = (
            params.repetition_penalty not in (None, 1),
            params.presence_penalty,
            params.frequency_penalty,
            params.logit_bias,
            params.embedding_bias,
            params.bad,
            params.bad_token_ids,
            params.no_repeat_ngram_size,
            params.logits_processors,
            params.guided_decoding,
            params.min_tokens,
            params.thinking_token_budget is not None,
        )
        return any(options)

    def __init__(
        self,
        request_id: int,
        prompt_len: int,
        params: SamplingParams,
        tables: EditTables,
        stop_ids: Collection[int],
        grammar: Grammar | None,
        budget: ThoughtBudget | None = None,
    ) -> None:
        self._request_id = request_id
        self._prompt_len = prompt_len
        self._params = params
        self._tables = tables
        self._stop_ids = _as_tensor(stop_ids)
        self._grammar = grammar
        self._budget = budget
        self._committed = _as_tensor(())  # the prompt and the output as of the last `catch_up`

    def catch_up(self, tokens: Sequence[int]) -> None:
        """Takes in what was committed since the last call. `tokens` is the prompt and the whole output so far."""
        num_known = len(self._committed)
        if num_known == len(tokens):
            return
        self._committed = torch.cat([self._committed, _as_tensor(tokens[num_known:])])
        if self._grammar is not None:
            self._grammar.catch_up(tokens, self._prompt_len)

    def edit(self, logits: Tensor, drafts: Sequence[int]) -> None:
        """Edits, in place, the `[vocab]` logits that follow the committed text and then `drafts`."""
        history = torch.cat([self._committed, _as_tensor(drafts)])
        self._apply_penalties(logits, history)
        self._apply_biases(logits)
        self._ban_bad_words(logits, history)
        self._ban_repeated_ngrams(logits, history)
        self._run_processors(logits, history)
        if self._grammar is not None:
            logits.masked_fill_(self._grammar.forbidden(drafts), -torch.inf)
        self._ban_early_stops(logits, history)
        self._close_long_thought(logits, history)
        if logits.max() == -torch.inf:
            raise ConfigError(NO_TOKEN_LEFT)

    def _apply_penalties(self, logits: Tensor, history: Tensor) -> None:
        params = self._params
        repetition_penalty = params.repetition_penalty or 1
        if repetition_penalty != 1:
            seen = logits[history]
            logits[history] = torch.where(seen < 0, seen * repetition_penalty, seen / repetition_penalty)

        presence_penalty = params.presence_penalty or 0.0
        frequency_penalty = params.frequency_penalty or 0.0
        if presence_penalty or frequency_penalty:
            num_ignored = min(params.prompt_ignore_length, self._prompt_len)
            tokens, counts = history[num_ignored:].unique(return_counts=True)
            logits[tokens] -= counts * frequency_penalty + presence_penalty

    def _apply_biases(self, logits: Tensor) -> None:
        tables = self._tables
        logits[tables.biased_tokens] += tables.biases
        if tables.embedding_bias is not None:
            logits += tables.embedding_bias

    def _ban_bad_words(self, logits: Tensor, history: Tensor) -> None:
        """Bans each token that would complete a bad word."""
        for length in self._tables.prefix_lengths:
            tail = history[len(history) - length :]  # `[-length:]` would be wrong for 0, the prefix of a single token
            banned = self._tables.banned_after.get(tuple(tail.tolist()))
            if banned is not None:
                logits[banned] = -torch.inf

    def _ban_repeated_ngrams(self, logits: Tensor, history: Tensor) -> None:
        """Bans each token that would complete an n-gram that the history already holds."""
        size = self._params.no_repeat_ngram_size or 0
        if not 0 < size <= len(history):
            return
        ngrams = history.unfold(0, size, 1)  # [n-grams, size]
        tail = ngrams[-1, 1:]  # the history's last `size - 1` tokens
        begins_with_tail = (ngrams[:, :-1] == tail).all(1)
        logits[ngrams[:, -1][begins_with_tail]] = -torch.inf

    def _run_processors(self, logits: Tensor, history: Tensor) -> None:
        """Calls the user's logits processors. Each may edit the logits in place, or return a tensor or an array."""
        for processor in self._params.logits_processors:
            # TensorRT-LLM's signature: (req_id, logits, token_ids, stream_ptr, client_id).
            result = processor(self._request_id, logits.view(1, 1, -1), [history.tolist()], None, None)
            if isinstance(result, np.ndarray):
                result = torch.from_numpy(result.astype(np.float32, order="C"))  # a copy, as torch refuses some views
            if isinstance(result, Tensor):
                logits.copy_(result.reshape(-1))
            if not logits.max() < torch.inf:  # NaN fails this comparison too
                raise ValueError(f"{processor!r} left NaN or +inf in the logits; force a token with a finite value")

    def _ban_early_stops(self, logits: Tensor, history: Tensor) -> None:
        """Bans the stop tokens until the output has `min_tokens`."""
        output_len = len(history) - self._prompt_len
        if output_len >= (self._params.min_tokens or 0):
            return
        without_stops = logits.index_fill(0, self._stop_ids, -torch.inf)
        # If only stop tokens are left, a grammar has ended, and that outranks the minimum.
        if without_stops.max() > -torch.inf:
            logits.copy_(without_stops)

    def _close_long_thought(self, logits: Tensor, history: Tensor) -> None:
        forced = None if self._budget is None else self._budget.forced_token(history[self._prompt_len :])
        if forced is not None:
            logits.fill_(-torch.inf)
            logits[forced] = 0


def _as_tensor(tokens: Collection[int]) -> Tensor:
    return torch.tensor(list(tokens), dtype=torch.int64)
