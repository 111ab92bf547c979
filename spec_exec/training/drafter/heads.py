"""DSpark's Markov head and confidence head, for all drafts at once. modes/common/dspark_heads.py has their maths."""

import torch
from torch import Tensor, nn

from spec_exec.checkpoints.drafters.block import BlockSpec


class MarkovHead(nn.Module):
    """A low-rank bias on each draft's logits, from the token before it. The bias is `markov_w2` times its features."""

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        rank = spec.markov_rank
        hidden_size = spec.decoder.hidden_size
        self.markov_w1 = nn.Embedding(spec.decoder.vocab_size, rank)
        self.markov_w2 = nn.Linear(rank, spec.draft_vocab_size, bias=False)
        self.gate_proj = nn.Linear(hidden_size + rank, rank) if spec.markov_type == "gated" else None
        self.joint_proj = nn.Linear(2 * rank + hidden_size, 3 * rank) if spec.markov_type == "rnn" else None

    def features(self, hidden: Tensor, previous: Tensor) -> Tensor:
        """Returns `[blocks, positions, rank]` features, from the backbone's states and the Markov embeddings."""
        if self.gate_proj is not None:
            gate: Tensor = self.gate_proj(torch.cat([hidden, previous], dim=-1)).sigmoid()
            return gate * previous
        if self.joint_proj is None:
            return previous

        state = torch.zeros_like(previous[:, 0])
        outputs = []
        for position in range(hidden.shape[1]):
            joint = self.joint_proj(torch.cat([state, previous[:, position], hidden[:, position]], dim=-1))
            keep, candidate, output = joint.float().chunk(3, dim=-1)
            state = torch.lerp(candidate.tanh(), state, keep.sigmoid())
            outputs.append(output.tanh())
        return torch.stack(outputs, dim=1)


class ConfidenceHead(nn.Module):
    """The logit of the probability that a draft is accepted, if all before it are."""

    def __init__(self, spec: BlockSpec) -> None:
        super().__init__()
        self._reads_markov = spec.confidence_reads_markov
        markov_size = spec.markov_rank if self._reads_markov else 0
        self.proj = nn.Linear(spec.decoder.hidden_size + markov_size, 1)

    def forward(self, hidden: Tensor, previous: Tensor | None) -> Tensor:
        features = torch.cat([hidden, previous], dim=-1) if previous is not None and self._reads_markov else hidden
        logits: Tensor = self.proj(features)[..., 0]
        return logits
