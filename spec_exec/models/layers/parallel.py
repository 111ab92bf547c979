"""What layers need for tensor parallelism. On one rank, none of it costs anything."""

from torch import Tensor

from spec_exec.distributed.group import Group
from spec_exec.kernels import INT8, Kernels


def head_features(heads: slice, width: int) -> slice:
    """Returns the features of a range of heads, each of which is `width` wide."""
    return slice(heads.start * width, heads.stop * width)


def mlp_shard(group: Group, intermediate_size: int) -> slice:
    """Returns this rank's features of an MLP. Where it can, it cuts between the groups that share an int8 scale."""
    assert INT8.group_size is not None
    return group.shard(intermediate_size, INT8.group_size)


class AllReduce:
    """The end of a sharded attention or MLP: each rank has a partial sum, and all get the total."""

    def __init__(self, kernels: Kernels, group: Group) -> None:
        self._kernels = kernels
        self._group = group

    def once(self, term: Tensor | None) -> Tensor | None:
        """Returns `term` on rank 0 and None elsewhere, so that the total holds a term that all ranks have only once."""
        return term if self._group.rank == 0 else None

    def __call__(self, partial: Tensor) -> Tensor:
        if self._group.size == 1:
            return partial
        return self._kernels.host_call(self._group.all_reduce, partial)
