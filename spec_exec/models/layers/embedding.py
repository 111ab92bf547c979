"""The embedding and the head: tables with a row for each token, sharded over the vocabulary."""

from typing import Self

import torch
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.distributed.group import ALONE, Group
from spec_exec.kernels import Kernels, LinearWeight, Norm, WeightFormat
from spec_exec.kernels.quantised import Matrix, QuantisedMatrix
from spec_exec.models.layers.linear import Linear
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.matrices import pad_rows, widen

_ROWS_COMPARED_AT_ONCE = 2048


class VocabParallelEmbedding:
    """An embedding, a head, or both. All ranks hold the same number of rows, so the last's are padded with zeros.

    A sharded table cannot be used in a fused pass.
    """

    def __init__(
        self,
        kernels: Kernels,
        name: str,
        rows: Matrix,
        vocab_size: int,
        weight_format: WeightFormat,
        group: Group = ALONE,
    ) -> None:
        """Packs `rows`, which are this rank's shard of a table of `vocab_size` rows."""
        self.is_stored_quantised = isinstance(rows, QuantisedMatrix)  # if so, it can be had in no other format
        self._group = group
        self._vocab_size = vocab_size
        self._hidden_size = rows.shape[1]
        self._shard = _vocab_shard(vocab_size, group)
        num_padding = self._shard.stop - self._shard.start - len(rows)
        if num_padding > 0:
            rows = pad_rows(rows, num_padding)
        self._linear = Linear(kernels, [name], rows, weight_format)

    @classmethod
    def read(cls, load: WeightLoader, name: str, size: int, width: int) -> Self:
        """Loads this rank's shard of a stored table, which has `size` rows of `width` features."""
        rows = load.weights.read_matrix(f"{name}.weight", size, width, rows=_vocab_shard(size, load.group))
        return cls(load.kernels, name, rows, size, load.weight_format, group=load.group)

    @property
    def weight(self) -> LinearWeight:
        """This rank's rows, as the back end packed them."""
        return self._linear.weight

    def look_up(self, tokens: Tensor) -> Tensor:
        """Returns the tokens' embeddings."""
        if self._group.size == 1:
            return self._linear.look_up(tokens)
        # Each rank yields zeros for the tokens that another holds.
        clamped = tokens.clamp(self._shard.start, self._shard.stop - 1)
        is_own = clamped == tokens
        embedded = self._linear.look_up(clamped - self._shard.start).where(is_own[:, None], 0)
        self._group.all_reduce(embedded)
        return embedded

    def logits(self, hidden: Tensor, norm: Norm | None = None) -> Tensor:
        """Returns `[rows, vocab_size]` logits, on every rank."""
        own = self._linear(hidden, norm=norm)
        if self._group.size == 1:
            return own
        by_rank = self._group.all_gather(own)  # [ranks, rows, shard]
        padded = by_rank.transpose(0, 1).flatten(1)
        return padded[:, : self._vocab_size].contiguous()

    def equals(self, load: WeightLoader, name: str) -> bool:
        """Returns whether this rank's rows are those of a stored table.

        Ranks need not agree on the answer.
        """
        stored = load.weights.read_matrix(f"{name}.weight", self._vocab_size, self._hidden_size, rows=self._shard)
        indices = torch.arange(len(stored), device=self._linear.kernels.device)
        for chunk in indices.split(_ROWS_COMPARED_AT_ONCE):
            if not torch.equal(self._linear.look_up(chunk).cpu(), widen(stored[chunk.cpu()]).float()):
                return False
        return True


def _vocab_shard(vocab_size: int, group: Group) -> slice:
    """Returns this rank's tokens. The last rank's may run past the vocabulary."""
    rows_per_rank = ceil_div(vocab_size, group.size)
    return slice(rows_per_rank * group.rank, rows_per_rank * (group.rank + 1))
