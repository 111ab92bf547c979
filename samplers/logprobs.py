"""Log-probabilities of the model's own distribution: before penalties, masks, temperature and filters."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token


TokenLogprobs = dict[int, Logprob]
"""One position: the token that stands there, and then the likeliest ones, best first."""


def score_tokens(logits: Tensor, tokens: Sequence[int], top_k: int) -> list[TokenLogprobs]:
    """`logits` has a row for each token."""
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, torch.tensor(tokens, dtype=torch.int64, device=logits.device)[:, None])
    own = map(Logprob, chosen[:, 0].tolist(), ((logprobs > chosen).sum(-1) + 1).tolist())
    values, ids = (part.tolist() for part in logprobs.topk(min(top_k, logits.shape[1])))
    return [
        {token: entry} | {other: Logprob(value, rank) for rank, (other, value) in enumerate(zip(*best, strict=True), 1)}
        for token, entry, *best in zip(tokens, own, ids, values, strict=True)
    ]
