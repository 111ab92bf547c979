"""Relaxed acceptance, which is lossy: while the model thinks, a draft may pass without being the best token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class RelaxedAcceptance:
    """The rule by which a greedy request accepts nearly-best drafts during a thinking phase."""

    top_k: int  # a draft must be among this many best tokens
    delta: float  # and its probability at most this far below the best one's
    begin_token: int  # the marker that begins a thinking phase
    end_token: int  # the marker that ends it

    def passes(self, logits: Tensor, drafts: Tensor) -> Tensor:
        """Returns a `[rows]` mask of the drafts that are among the best `top_k`, and within `delta` of the best."""
        probs = logits.softmax(-1)
        num_better = (logits > logits.gather(1, drafts[:, None])).sum(-1)
        draft_probs = probs.gather(1, drafts[:, None])[:, 0]
        is_in_top_k = num_better < self.top_k
        is_near_best = draft_probs >= probs.amax(-1) - self.delta
        is_allowed = draft_probs > 0  # a banned token never passes
        return is_in_top_k & is_near_best & is_allowed

    def is_thinking_after(self, text: Sequence[int]) -> bool:
        """Returns whether the text's last marker is one that begins a thinking phase."""
        for token in reversed(text):
            if token in (self.begin_token, self.end_token):
                return token == self.begin_token
        return False

    def follow(self, is_thinking: Tensor, tokens: Tensor, counts: Tensor) -> Tensor:
        """Returns whether each request is thinking after the first `counts` of its `[requests, width]` new tokens.

        This is `is_thinking_after` on the device. A request whose new tokens hold no marker keeps its `is_thinking`.
        """
        # Number the new tokens from 1, so that 0 can stand for "none".
        numbers = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
        numbers = numbers * (numbers <= counts[:, None])
        last_begin = (numbers * (tokens == self.begin_token)).amax(1)
        last_end = (numbers * (tokens == self.end_token)).amax(1)
        has_no_marker = last_begin == last_end
        return is_thinking.where(has_no_marker, last_begin > last_end)
