"""Log-probabilities of the model's own distribution: before penalties, masks, temperature and filters."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability at one position, and its rank among all tokens there."""

    logprob: float
    rank: int  # 1 for the likeliest token


TokenLogprobs = dict[int, Logprob]
"""The log-probabilities at one position, by token id: the token that stands there, then the likeliest, best first."""


def score_tokens(logits: Tensor, tokens: Sequence[int], top_k: int) -> list[TokenLogprobs]:
    """Returns the log-probability of each token, with the `top_k` likeliest in its place. `logits` has a row each."""
    logprobs = logits.log_softmax(-1)
    token_ids = torch.tensor(tokens, dtype=torch.int64, device=logits.device)
    chosen = logprobs.gather(1, token_ids[:, None])
    chosen_logprobs = chosen[:, 0].tolist()
    chosen_ranks = ((logprobs > chosen).sum(-1) + 1).tolist()

    top = logprobs.topk(min(top_k, logits.shape[1]))
    top_tokens = top.indices.tolist()
    top_logprobs = top.values.tolist()

    scored = []
    for row, token in enumerate(tokens):
        entries = {token: Logprob(chosen_logprobs[row], chosen_ranks[row])}
        for index, top_token in enumerate(top_tokens[row]):
            entries[top_token] = Logprob(top_logprobs[row][index], rank=index + 1)
        scored.append(entries)
    return scored
