"""Relaxed acceptance, which is lossy: while the model thinks, a draft may pass without being the best token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class RelaxedAcceptance:
    top_k: int
    delta: float  # in probability
    begin_token: int
    end_token: int

    def passes(self, logits: Tensor, drafts: Tensor) -> Tensor:
        """`[rows]` bool: the draft is among the best `top_k`, and within `delta` of the best."""
        probs = logits.softmax(-1)
        rank = (logits > logits.gather(1, drafts[:, None])).sum(-1)
        own = probs.gather(1, drafts[:, None])[:, 0]
        return (rank < self.top_k) & (own >= probs.amax(-1) - self.delta) & (own > 0)  # never a banned token

    def is_thinking_after(self, text: Sequence[int]) -> bool:
        """Whether the text's last marker is one that begins a thought."""
        markers = (token for token in reversed(text) if token in (self.begin_token, self.end_token))
        return next(markers, None) == self.begin_token

    def follow(self, is_thinking: Tensor, tokens: Tensor, counts: Tensor) -> Tensor:
        """The same on the device, after the first `counts` of `[requests, width]` further tokens."""
        order = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
        order = order * (order <= counts[:, None])
        begun, ended = ((order * (tokens == marker)).amax(1) for marker in (self.begin_token, self.end_token))
        return is_thinking.where(begun == ended, begun > ended)
