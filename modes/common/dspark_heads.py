"""DSpark's two light heads. Both read a slot's state h, and the row m of a table for the draft before that slot's."""

import torch
from torch import Tensor

from spec_exec.checkpoints.drafters.block import BlockSpec
from spec_exec.models.layers.loader import WeightLoader


class MarkovHead:
    """Adds a low-rank bias to each slot's logits, which is all that ties a block's drafts to one another."""

    def __init__(self, load: WeightLoader, block: BlockSpec) -> None:
        rank = block.markov_rank
        size = block.layers.hidden_size
        exact = load.unquantised
        name = f"{block.names.heads}markov_head"
        self.table = exact.linear(f"{name}.markov_w1", rank, block.layers.vocab_size)
        self.output = load.linear(f"{name}.markov_w2", rank, block.draft_vocab_size)
        self.gate = self.recurrence = None
        if block.markov_type == "gated":
            self.gate = exact.linear(f"{name}.gate_proj", size + rank, rank, bias=True)
        elif block.markov_type == "rnn":
            self.recurrence = exact.linear(f"{name}.joint_proj", 2 * rank + size, 3 * rank, bias=True)

    def look_up(self, tokens: Tensor) -> Tensor:
        return self.table.look_up(tokens)

    def step(self, h: Tensor, m: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """What `add_bias` takes, and the next recurrent state. A block starts without one."""
        if self.gate is not None:
            return self.gate(torch.cat([h, m], dim=1)).sigmoid() * m, None
        if self.recurrence is None:
            return m, None
        state = torch.zeros_like(m) if state is None else state
        keep, candidate, output = self.recurrence(torch.cat([state, m, h], dim=1)).chunk(3, dim=1)
        return output.tanh(), torch.lerp(candidate.tanh(), state, keep.sigmoid())

    def add_bias(self, logits: Tensor, features: Tensor) -> Tensor:
        return self.output(features, residual=logits)


class ConfidenceHead:
    """The chance that a draft is accepted if all before it are. It does not look at the draft itself."""

    def __init__(self, load: WeightLoader, block: BlockSpec) -> None:
        name = f"{block.names.heads}confidence_head.proj"
        self.reads_markov = block.confidence_reads_markov
        size = block.layers.hidden_size + block.markov_rank * self.reads_markov
        self.weight = load.tensor(f"{name}.weight", 1, size)[0]
        self.bias = float(load.weights.read_vector(f"{name}.bias", 1)) if f"{name}.bias" in load.weights else 0.0

    def __call__(self, h: Tensor, m: list[Tensor]) -> Tensor:
        """`[depths, requests, hidden]` and a table row per depth, to `[requests, depths]`."""
        features = torch.cat([h, torch.stack(m)], dim=-1) if self.reads_markov else h
        return (features @ self.weight + self.bias).sigmoid().T
