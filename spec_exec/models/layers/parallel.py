"""What layers need in order to be spread over ranks. On one rank, none of it costs anything."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.distributed.group import ALONE, Group
from spec_exec.kernels import Kernels, Norm
from spec_exec.models.layers.loader import WeightLoader

_COMPARED_ROWS = 2048  # at a time


def scaled(share: slice, width: int) -> slice:
    """The features of a share of heads."""
    return slice(share.start * width, share.stop * width)


class AllReduce:
    """Closes a block: each rank yields a partial sum, and all get the total."""

    def __init__(self, kernels: Kernels, group: Group) -> None:
        self._kernels = kernels
        self._group = group

    def once(self, residual: Tensor | None) -> Tensor | None:
        """What this rank adds of a term that all of them have."""
        return None if self._group.rank else residual

    def __call__(self, partial: Tensor) -> Tensor:
        return self._kernels.host_call(self._group.all_reduce, partial) if self._group.size > 1 else partial


class VocabParallelEmbedding:
    """An embedding, a head, or both. Each rank holds as many of its rows, and the last's are padded with zeros."""

    def __init__(self, rows: Tensor, size: int, kernels: Kernels, group: Group = ALONE, *, int8: bool = False) -> None:
        """`rows` are this rank's, of `size` in all."""
        self._kernels = kernels
        self._group = group
        self._shape = (size, rows.shape[1])
        self._share = _share(size, group)
        missing = self._share.stop - self._share.start - len(rows)
        self.weight = kernels.pack(F.pad(rows, (0, 0, 0, missing)) if missing else rows, int8=int8)

    @classmethod
    def read(cls, load: WeightLoader, name: str, size: int, width: int) -> Self:
        rows = load.weights.read(f"{name}.weight", size, width, rows=_share(size, load.group))
        return cls(rows, size, load.kernels, load.group, int8=load.int8)

    def look_up(self, tokens: Tensor) -> Tensor:
        """For a table that is not quantised."""
        if self._group.size == 1:
            return self._kernels.embed(tokens, self.weight)
        own = tokens.clamp(self._share.start, self._share.stop - 1)
        rows = self._kernels.embed(own - self._share.start, self.weight).where((own == tokens)[:, None], 0)
        self._group.all_reduce(rows)
        return rows

    def logits(self, hidden: Tensor, norm: Norm | None = None) -> Tensor:
        own = self._kernels.linear(hidden, self.weight, norm)
        if self._group.size == 1:
            return own
        return self._group.all_gather(own).transpose(0, 1).flatten(1)[:, : self._shape[0]].contiguous()

    def equals(self, load: WeightLoader, name: str) -> bool:
        """Whether this rank's rows, unquantised, are those of a stored table. Ranks need not agree on it."""
        stored = load.weights.read(f"{name}.weight", *self._shape, rows=self._share)
        chunks = torch.arange(len(stored), device=self._kernels.device).split(_COMPARED_ROWS)
        return all(
            torch.equal(self._kernels.embed(rows, self.weight).cpu(), stored[rows.cpu()].float()) for rows in chunks
        )


def _share(size: int, group: Group) -> slice:
    count = -(-size // group.size)
    return slice(count * group.rank, count * (group.rank + 1))
