"""Log-probabilities of the model's own distribution: before penalties, masks, temperature and filters."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spec_exec.kernels.options import TokenScores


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
    token_ids = torch.tensor(tokens, dtype=torch.int64, device=logits.device)[:, None]
    chosen = logprobs.gather(1, token_ids)
    ranks = (logprobs > chosen).sum(-1) + 1

    top = logprobs.topk(min(top_k, logits.shape[1]))
    scored = torch.cat([token_ids, top.indices], dim=1)
    values = torch.cat([chosen, top.values], dim=1)
    return as_logprobs(TokenScores(scored, values, ranks), num_scores=scored.shape[1])


def as_logprobs(scores: TokenScores, num_scores: int) -> list[TokenLogprobs]:
    """Returns the first `num_scores` columns of each token's scores."""
    by_token = zip(
        scores.tokens[:, :num_scores].tolist(),
        scores.logprobs[:, :num_scores].tolist(),
        scores.ranks.tolist(),
        strict=True,
    )
    scored = []
    for tokens, logprobs, own_rank in by_token:
        entries = {tokens[0]: Logprob(logprobs[0], own_rank)}
        for rank in range(1, num_scores):
            entries[tokens[rank]] = Logprob(logprobs[rank], rank)
        scored.append(entries)
    return scored
