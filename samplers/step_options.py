"""The options that a step serves from tables on the device, and the rule for which requests those suffice.

Any other request has all of its edits made on the host, by a `LogitEditor`.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from spec_exec.config.sampling_params import SamplingParams
from spec_exec.samplers.logits_processing import EditTables

MAX_TOP_LOGPROBS = 20  # OpenAI's limit. A request that asks for more is scored on the host.


class StepEdits(NamedTuple):
    """A request's edits, as the values that `OptionTables` holds for its slot. The tensors are on the host."""

    repetition: float
    presence: float
    frequency: float
    num_uncounted: int  # the leading tokens that only the repetition penalty looks at
    min_len: int
    stop_ids: Tensor
    biased_tokens: Tensor
    biases: Tensor
    embedding_bias: Tensor | None
    banned_tokens: Tensor
    is_masked: bool  # it has a grammar, whose masks the host uploads in each step


class StepOptions(NamedTuple):
    """All that a step does for a request beside drawing its tokens."""

    edits: StepEdits | None = None
    num_scores: int = 0  # as in `OptionTables`


NO_OPTIONS = StepOptions()


def step_edits(
    params: SamplingParams, tables: EditTables, *, prompt_len: int, stop_ids: Collection[int], vocab_size: int
) -> StepEdits | None:
    """Returns a request's edits for the device, or `None` if they need the host."""
    has_long_bans = any(tables.prefix_lengths) or params.no_repeat_ngram_size
    if params.logits_processors or has_long_bans or params.thinking_token_budget is not None:
        return None

    # Where no token might be left, `min_tokens` has to give way or the request has to be told why it fails. Either
    # takes a look at the whole row.
    banned_tokens = tables.banned_after.get((), torch.empty(0, dtype=torch.int64))
    num_banned = len(banned_tokens)
    if tables.embedding_bias is not None:
        num_banned += int(tables.embedding_bias.isinf().sum())
    if params.min_tokens:
        num_banned += len(stop_ids)
    if num_banned >= vocab_size or (num_banned and params.guided_decoding):
        return None

    return StepEdits(
        repetition=params.repetition_penalty or 1.0,
        presence=params.presence_penalty or 0.0,
        frequency=params.frequency_penalty or 0.0,
        num_uncounted=min(params.prompt_ignore_length, prompt_len),
        min_len=min(prompt_len + (params.min_tokens or 0), torch.iinfo(torch.int64).max),
        stop_ids=torch.tensor(list(stop_ids), dtype=torch.int64),
        biased_tokens=tables.biased_tokens,
        biases=tables.biases,
        embedding_bias=tables.embedding_bias,
        banned_tokens=banned_tokens,
        is_masked=params.guided_decoding is not None,
    )


def num_step_scores(params: SamplingParams, vocab_size: int) -> int:
    """Returns `StepOptions.num_scores` for a request that wants logprobs. It is 0 if a step cannot give so many."""
    num_top = min(params.logprobs or 0, vocab_size)
    return 1 + num_top if num_top <= MAX_TOP_LOGPROBS else 0
