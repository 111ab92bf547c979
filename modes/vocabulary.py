"""A drafter's embedding and head: its own or the target's, over the whole vocabulary or a part of it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from spec_exec.errors import CheckpointError
from spec_exec.kernels import LinearWeight
from spec_exec.models.loading import WeightLoader
from spec_exec.models.target import Target

_COMPARED_ROWS = 2048  # at a time


class DraftVocabulary:
    """Every token that goes in or comes out is a target id. Only the head's logits are in the drafter's own order."""

    def __init__(
        self,
        load: WeightLoader,
        target: Target,
        hidden_size: int,
        size: int,
        embedding: str = "embed_tokens",
        head: str = "lm_head",
    ) -> None:
        kernels, weights, may_borrow = load.kernels, load.weights, hidden_size == target.hidden_size
        self._target_size, is_whole = target.vocab_size, size == target.vocab_size

        def is_targets(name: str, rows_of: Callable[[Tensor], Tensor]) -> bool:
            """A table that is left out is the target's. So are most that are stored, and they are not held twice."""
            if not may_borrow or f"{name}.weight" not in weights:
                return may_borrow
            stored = weights.read(f"{name}.weight", target.vocab_size, hidden_size)
            chunks = torch.arange(len(stored), device=kernels.device).split(_COMPARED_ROWS)
            return all(torch.equal(rows_of(rows).cpu(), stored[rows.cpu()].float()) for rows in chunks)

        self.embed: Callable[[Tensor], Tensor] = target.embed
        if not is_targets(embedding, target.embed):
            table = load.unquantised.linear({embedding: target.vocab_size}, hidden_size)
            self.embed = partial(kernels.embed, table=table)
        borrows_head = is_whole and is_targets(head, lambda rows: kernels.embed(rows, target.lend_head(int8=False)))
        self.head: LinearWeight = (
            target.lend_head(load.int8) if borrows_head else load.linear({head: size}, hidden_size)
        )
        self._target_ids = None if is_whole else _read_target_ids(load, size, target.vocab_size)
        weights.skip("d2t", "t2d")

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
