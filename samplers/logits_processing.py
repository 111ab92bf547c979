"""The request options that edit logits. Each is a function of a row's history, which makes drafts invisible to it."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from spec_exec.config.sampling_params import SamplingParams
from spec_exec.errors import ConfigError
from spec_exec.samplers.grammar import Grammar


@dataclass(frozen=True)
class EditTables:
    """The part of a request's edits that does not depend on its text."""

    biased: Tensor
    bias: Tensor
    dense_bias: Tensor | None
    banned_after: dict[tuple[int, ...], Tensor]  # the last tokens of bad words, by all their others
    start_lengths: frozenset[int]

    @classmethod
    def of(cls, params: SamplingParams, bad_words: Collection[Sequence[int]]) -> Self:
        endings = defaultdict[tuple[int, ...], list[int]](list)
        bias = params.logit_bias or {}
        for *start, last in bad_words:
            endings[tuple(start)].append(last)
        return cls(
            biased=_ids(bias),
            bias=torch.tensor([*bias.values()]),
            dense_bias=torch.tensor(params.embedding_bias) if params.embedding_bias else None,
            banned_after={start: _ids(tokens) for start, tokens in endings.items()},
            start_lengths=frozenset(map(len, endings)),
        )


class LogitEditor:
    """One request's. In order: penalties, bias, bans, processors, the grammar, `min_tokens`."""

    @staticmethod
    def is_needed(params: SamplingParams) -> bool:
        options = (
            *(params.repetition_penalty not in (None, 1), params.presence_penalty, params.frequency_penalty),
            *(params.logit_bias, params.embedding_bias, params.bad, params.bad_token_ids, params.no_repeat_ngram_size),
            *(params.logits_processors, params.guided_decoding, params.min_tokens),
        )
        return any(options)

    def __init__(
        self,
        request_id: int,
        prompt: Sequence[int],
        params: SamplingParams,
        tables: EditTables,
        stop_ids: Collection[int],
        grammar: Grammar | None,
    ) -> None:
        self._request_id = request_id
        self._params = params
        self._grammar = grammar
        self._text = torch.tensor(prompt)
        self._prompt_len = len(prompt)
        self._tables = tables
        self._stop_ids = _ids(stop_ids)

    def catch_up(self, tokens: Sequence[int]) -> None:
        """`tokens` is the prompt and the output so far."""
        if new := tokens[len(self._text) :]:
            self._text = torch.cat([self._text, _ids(new)])
            if self._grammar is not None:
                self._grammar.commit(new)

    def edit(self, logits: Tensor, drafts: Sequence[int]) -> None:
        """Edits, in place, the `[vocab]` logits that follow the committed text and then `drafts`."""
        history = torch.cat([self._text, _ids(drafts)])
        self._penalise(logits, history)
        logits[self._tables.biased] += self._tables.bias
        if self._tables.dense_bias is not None:
            logits += self._tables.dense_bias
        self._ban(logits, history)
        for processor in self._params.logits_processors:
            result = processor(self._request_id, logits.view(1, 1, -1), [history.tolist()], None, None)
            if isinstance(result, Tensor):
                logits.copy_(result.reshape(-1))
            if not logits.max() < torch.inf:
                raise ValueError(f"{processor!r} left NaN or +inf in the logits; force a token with a finite value")
        if self._grammar is not None:
            logits.masked_fill_(self._grammar.forbidden(drafts), -torch.inf)
        if len(history) - self._prompt_len < (self._params.min_tokens or 0):
            going_on = logits.index_fill(0, self._stop_ids, -torch.inf)
            if going_on.max() > -torch.inf:  # else a grammar has ended, which outranks the minimum
                logits.copy_(going_on)
        if logits.max() == -torch.inf:
            raise ConfigError("The request's bans, bias and grammar leave no token to choose. Loosen one of them.")

    def _penalise(self, logits: Tensor, history: Tensor) -> None:
        params = self._params
        if (factor := params.repetition_penalty or 1) != 1:
            seen = logits[history]
            logits[history] = (seen * factor).where(seen < 0, seen / factor)
        if params.presence_penalty or params.frequency_penalty:
            tokens, counts = history[min(params.prompt_ignore_length, self._prompt_len) :].unique(return_counts=True)
            logits[tokens] -= counts * (params.frequency_penalty or 0.0) + (params.presence_penalty or 0.0)

    def _ban(self, logits: Tensor, history: Tensor) -> None:
        for length in self._tables.start_lengths:
            if (banned := self._tables.banned_after.get(tuple(history[len(history) - length :].tolist()))) is not None:
                logits[banned] = -torch.inf
        if 0 < (size := self._params.no_repeat_ngram_size or 0) <= len(history):
            ngrams = history.unfold(0, size, 1)
            logits[ngrams[:, -1][(ngrams[:, :-1] == ngrams[-1, 1:]).all(1)]] = -torch.inf


def _ids(tokens: Collection[int]) -> Tensor:
    return torch.tensor([*tokens], dtype=torch.int64)
