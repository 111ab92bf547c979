"""DSpark's two light heads: the Markov head, and the confidence head.

For each draft, both read the backbone's state at its block position, and the *Markov embedding* of the token before
it: a row of `markov_rank` features, from a table of the Markov head's own.
"""

from typing import Self

import torch
from torch import Tensor

from spec_exec.checkpoints.drafters.block import BlockSpec
from spec_exec.models.layers.loader import WeightLoader


class MarkovHead:
    """A low-rank bias on each draft's logits, which is all that ties a block's drafts to one another.

    With h the backbone's state and m the Markov embedding, the bias is `markov_w2` times these features:

        vanilla    m
        gated      sigmoid(gate_proj [h; m]) * m
        rnn        tanh(output), where `joint_proj [state; m; h]` is `[keep; candidate; output]`
    """

    def __init__(self, load: WeightLoader, block: BlockSpec) -> None:
        name = block.names.markov_head
        rank = block.markov_rank
        hidden_size = block.decoder.hidden_size
        unquantised = load.unquantised
        self.markov_w1 = unquantised.linear(f"{name}.markov_w1", rank, block.decoder.vocab_size)
        self.markov_w2 = load.linear(f"{name}.markov_w2", rank, block.draft_vocab_size)

        self.gate_proj = None
        self.joint_proj = None
        if block.markov_type == "gated":
            self.gate_proj = unquantised.linear(f"{name}.gate_proj", hidden_size + rank, rank, bias=True)
        elif block.markov_type == "rnn":
            self.joint_proj = unquantised.linear(f"{name}.joint_proj", 2 * rank + hidden_size, 3 * rank, bias=True)

    def embed(self, tokens: Tensor) -> Tensor:
        """Returns the `[requests, rank]` Markov embeddings of tokens in the target's vocabulary."""
        return self.markov_w1.look_up(tokens)

    def step(self, hidden: Tensor, previous: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns the features for `add_bias`, and the next recurrent state.

        `previous` is the Markov embedding of the token before the draft. Only an `rnn` head has a `state`, and each
        block starts without one.
        """
        if self.gate_proj is not None:
            gate = self.gate_proj(torch.cat([hidden, previous], dim=1)).sigmoid()
            return gate * previous, None

        if self.joint_proj is not None:
            if state is None:
                state = torch.zeros_like(previous)
            keep, candidate, output = self.joint_proj(torch.cat([state, previous, hidden], dim=1)).chunk(3, dim=1)
            features = output.tanh()
            return features, torch.lerp(candidate.tanh(), state, keep.sigmoid())

        return previous, None

    def add_bias(self, logits: Tensor, features: Tensor) -> Tensor:
        return self.markov_w2(features, residual=logits)


class ConfidenceHead:
    """An estimate of the probability that a draft is accepted, if all before it are. It does not see that draft."""

    def __init__(self, load: WeightLoader, block: BlockSpec) -> None:
        name = f"{block.names.confidence_head}.proj"
        self.reads_markov = block.confidence_reads_markov
        in_features = block.decoder.hidden_size
        if self.reads_markov:
            in_features += block.markov_rank
        self.weight = load.tensor(f"{name}.weight", 1, in_features)[0]

        self.bias = 0.0
        if f"{name}.bias" in load.weights:
            self.bias = float(load.weights.read_vector(f"{name}.bias", 1))

    @classmethod
    def load_if_present(cls, load: WeightLoader, block: BlockSpec) -> Self | None:
        """Loads the head, or returns None unless the config enables it and the checkpoint holds it."""
        is_stored = f"{block.names.confidence_head}.proj.weight" in load.weights
        return cls(load, block) if block.has_confidence and is_stored else None

    def __call__(self, hidden: Tensor, markov_embeddings: list[Tensor]) -> Tensor:
        """Returns `[requests, drafts]` confidences, for `[drafts, requests, hidden]` states.

        For each draft, `markov_embeddings` has that of the token before it, as `[requests, rank]`.
        """
        features = hidden
        if self.reads_markov:
            features = torch.cat([hidden, torch.stack(markov_embeddings)], dim=-1)
        return (features @ self.weight + self.bias).sigmoid().T
