"""A drafter's embedding and head: its own or the target's, over the whole vocabulary or a part of it."""

from dataclasses import replace

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.errors import CheckpointError
from spec_exec.kernels import UNQUANTISED, Norm
from spec_exec.models.layers.embedding import VocabParallelEmbedding
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.target import Target


class DraftVocabulary:
    """A drafter's embedding and head. Neither may be used in a fused pass, since they may be sharded.

    Every token that goes in or comes out is a target id. Only the head's logits are in the drafter's own order.

    A table that the checkpoint leaves out is borrowed from the target. So is a stored one that equals the target's.
    """

    def __init__(
        self,
        load: WeightLoader,
        target: Target,
        spec: DecoderSpec,
        size: int,
        embedding: str = "embed_tokens",
        head: str = "lm_head",
    ) -> None:
        """Loads or borrows the tables that are stored as `embedding` and `head`. The head scores `size` tokens."""
        self._logit_scale = spec.logit_scale
        self._logit_cap = spec.logit_cap
        self._embedding_scale = spec.embedding_scale
        self._target_vocab_size = target.vocab_size

        # Tables are sharded as the target's are, whatever the layers do, so each rank may decide alone what it borrows.
        load = replace(load, group=target.group)
        self._embedding = _load_embedding(load, embedding, target, spec.hidden_size)
        self.head = _load_head(load, head, target, size, spec.hidden_size)

        self._target_ids = None  # of the head's tokens, if those are only a part of the vocabulary
        if size != target.vocab_size:
            self._target_ids = _read_target_ids(load, size, target.vocab_size)
        load.weights.skip("d2t", "t2d")

    def embed(self, tokens: Tensor) -> Tensor:
        return self.scale_embeddings(self._embedding.look_up(tokens))

    def scale_embeddings(self, rows: Tensor) -> Tensor:
        """Returns rows of the embedding at the size at which the drafter's layers take them."""
        return rows * self._embedding_scale if self._embedding_scale else rows

    def logits(self, hidden: Tensor, norm: Norm | None = None) -> Tensor:
        """Returns `[rows, size]` logits for `norm(hidden)`, in the drafter's own order."""
        logits = self.head.logits(hidden, norm)
        if self._logit_scale:
            logits = logits * self._logit_scale
        if self._logit_cap:
            logits = (logits / self._logit_cap).tanh() * self._logit_cap
        return logits

    def widen(self, logits: Tensor) -> Tensor:
        """Returns the head's logits by target id, with -inf for the tokens that the drafter cannot draft."""
        if self._target_ids is None:
            return logits
        widened = logits.new_full((len(logits), self._target_vocab_size), -torch.inf)
        return widened.index_copy_(1, self._target_ids, logits)


def _load_embedding(load: WeightLoader, name: str, target: Target, hidden_size: int) -> VocabParallelEmbedding:
    """Returns the target's embedding, unless the checkpoint has a different one."""
    if hidden_size == target.hidden_size:
        lent = target.lend_embedding()
        if f"{name}.weight" not in load.weights or lent.equals(load, name):
            return lent
    return VocabParallelEmbedding.read(load.unquantised, name, target.vocab_size, hidden_size)


def _load_head(load: WeightLoader, name: str, target: Target, size: int, hidden_size: int) -> VocabParallelEmbedding:
    """Returns the target's head in the drafter's format or its stored one, unless the checkpoint has another."""
    if size == target.vocab_size and hidden_size == target.hidden_size:
        if f"{name}.weight" not in load.weights:
            return target.lend_head_as(load.weight_format)
        exact = target.lend_head_as(UNQUANTISED)  # held, so that a target which lends copies need not make it again
        if exact.equals(load, name):
            return target.lend_head_as(load.weight_format)
    return VocabParallelEmbedding.read(load, name, size, hidden_size)


def _read_target_ids(load: WeightLoader, size: int, target_size: int) -> Tensor:
    """Returns the target id of each of the head's tokens. The checkpoint's `d2t` holds them as offsets."""
    ids = load.weights.read_integers("d2t", size) + torch.arange(size)
    if ids.min() < 0 or ids.max() >= target_size or len(ids.unique()) < size:
        raise CheckpointError(
            f"The d2t of {load.weights.name} leads to ids from {int(ids.min())} to {int(ids.max())}, which should be "
            f"distinct and below the target's vocab_size ({target_size}). It must hold offsets; export it again."
        )
    return ids.to(load.kernels.device)
