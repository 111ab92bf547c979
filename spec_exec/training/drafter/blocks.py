"""`Blocks`: the input of one pass of training, which drafts from many anchors of several answers at once.

A block at the anchor `a` sees the context before `a`, as it would in service. The true tokens stand in for its drafts,
so all block positions, and all anchors of an answer, are computed together:

    position       ...  a-1  |  a       a+1     a+2
    input           context  |  anchor  mask    mask
    previous token           |  x[a]    x[a+1]  x[a+2]     for the Markov and confidence heads
    label                    |  x[a+1]  x[a+2]  x[a+3]
    target's state           |  h[a]    h[a+1]  h[a+2]     from which the head gives the target's own distribution

That is the anchor-first layout. In the fill-in layout, the last three rows start one block position later.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

NO_LABEL = -1  # past the end of an answer


class Example(NamedTuple):
    """One text, and the anchors in it from which to draft."""

    tokens: Tensor  # [length]
    states: Tensor  # [length - 1, taps + 1, target hidden] the taps, and then the state that the target's head reads
    anchors: Tensor  # [anchors] positions


@dataclass(frozen=True, kw_only=True)
class Blocks:
    """Several examples, one after another and without padding."""

    taps: Tensor  # [context rows, taps * target hidden]
    context_lengths: list[int]  # for each example
    anchors: Tensor  # [blocks] the position of each in its own text
    block_counts: list[int]  # for each example
    previous_tokens: Tensor  # [blocks, drafts] the first is the anchor's own token
    labels: Tensor  # [blocks, drafts]
    target_states: Tensor  # [blocks, drafts, target hidden]

    @classmethod
    def of(cls, examples: Sequence[Example], num_drafts: int, device: torch.device, dtype: torch.dtype) -> Self:
        contexts = []
        previous_tokens = []
        labels = []
        target_states = []
        for tokens, states, anchors in examples:
            positions = anchors[:, None] + torch.arange(num_drafts)  # of the token before each draft
            has_label = positions < len(states)
            positions = positions.clamp(max=len(states) - 1)
            contexts.append(states[: int(anchors.max()), :-1].flatten(1))
            previous_tokens.append(tokens[positions])
            labels.append(tokens[positions + 1].where(has_label, NO_LABEL))
            target_states.append(states[positions, -1])
        return cls(
            taps=torch.cat(contexts).to(device, dtype),
            context_lengths=[len(context) for context in contexts],
            anchors=torch.cat([example.anchors for example in examples]).to(device),
            block_counts=[len(example.anchors) for example in examples],
            previous_tokens=torch.cat(previous_tokens).to(device),
            labels=torch.cat(labels).to(device),
            target_states=torch.cat(target_states).to(device, dtype),
        )

    def context_positions(self) -> Tensor:
        """Returns the position of each row of `taps` in its own text."""
        return torch.cat([torch.arange(length) for length in self.context_lengths]).to(self.taps.device)
