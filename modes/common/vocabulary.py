"""A drafter's embedding and head: its own or the target's, over the whole vocabulary or a part of it."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.errors import CheckpointError
from spec_exec.kernels import UNQUANTISED, Norm, WeightFormat
from spec_exec.models.layers.embedding import VocabParallelEmbedding
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.target import Target


class DraftVocabulary:
    """Every token that goes in or comes out is a target id. Only the head's logits are in the drafter's own order."""

    def __init__(
        self,
        load: WeightLoader,
        target: Target,
        spec: DecoderSpec,
        size: int,
        embedding: str = "embed_tokens",
        head: str = "lm_head",
    ) -> None:
        hidden_size = spec.hidden_size
        self._cap = spec.logit_cap
        self._scale = spec.embedding_scale
        # Tables are spread as the target's are, whatever the layers do, so each rank may decide alone what it borrows.
        load, weights, may_borrow = replace(load, group=target.group), load.weights, hidden_size == target.hidden_size
        self._target_size = target.vocab_size
        is_whole = size == target.vocab_size

        def borrow(
            name: str, lend: Callable[[WeightFormat], VocabParallelEmbedding], weight_format: WeightFormat
        ) -> VocabParallelEmbedding | None:
            """A table that is left out is the target's. So are most that are stored, and they are not held twice."""
            if not may_borrow or f"{name}.weight" not in weights:
                return lend(weight_format) if may_borrow else None
            exact = lend(UNQUANTISED)  # held, so that a target which lends copies need not make this one again
            return lend(weight_format) if exact.equals(load, name) else None

        lent = borrow(embedding, lambda _: target.lend_embedding(), UNQUANTISED)
        self._embedding = lent or VocabParallelEmbedding.read(
            load.unquantised, embedding, target.vocab_size, hidden_size
        )
        lent = borrow(head, target.lend_head_as, load.weight_format) if is_whole else None
        self.head = lent or VocabParallelEmbedding.read(load, head, size, hidden_size)
        self._target_ids = None if is_whole else _read_target_ids(load, size, target.vocab_size)
        weights.skip("d2t", "t2d")

    def embed(self, tokens: Tensor) -> Tensor:
        rows = self._embedding.look_up(tokens)
        return rows * self._scale if self._scale else rows

    def logits(self, hidden: Tensor, norm: Norm | None = None) -> Tensor:
        logits = self.head.logits(hidden, norm)
        return (logits / self._cap).tanh() * self._cap if self._cap else logits

    def widen(self, logits: Tensor) -> Tensor:
        """The head's logits by target id, with -inf for the tokens that the drafter cannot draft."""
        if self._target_ids is None:
            return logits
        return logits.new_full((len(logits), self._target_size), -torch.inf).index_copy_(1, self._target_ids, logits)


def _read_target_ids(load: WeightLoader, size: int, target_size: int) -> Tensor:
    ids = load.weights.read_integers("d2t", size) + torch.arange(size)  # d2t holds offsets
    if ids.min() < 0 or ids.max() >= target_size or len(ids.unique()) < size:
        raise CheckpointError(
            f"The d2t of {load.weights.name} leads to ids from {int(ids.min())} to {int(ids.max())}, which should be "
            f"distinct and below the target's vocab_size ({target_size}). It must hold offsets; export it again."
        )
    return ids.to(load.kernels.device)
