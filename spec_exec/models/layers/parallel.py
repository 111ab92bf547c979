"""What layers need for tensor parallelism. On one rank, none of it costs anything."""

from dataclasses import replace

from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.distributed.group import Group
from spec_exec.kernels import INT8, Kernels
from spec_exec.kernels.quantised import NO_INPUT, Matrix, QuantisedMatrix
from spec_exec.models.layers.matrices import take_inputs


def head_features(heads: slice, width: int) -> slice:
    """Returns the features of a range of heads, each of which is `width` wide."""
    return slice(heads.start * width, heads.stop * width)


def mlp_shard(group: Group, down: Matrix) -> slice:
    """Returns this rank's features of an MLP, given its whole down projection.

    Where it can, it cuts between the groups of inputs that share a scale: the stored ones, or else those of int8.
    """
    size = down.shape[1]
    if isinstance(down, QuantisedMatrix) and size >= down.group_size * group.size:
        own_groups = group.shard(ceil_div(size, down.group_size))
        return slice(own_groups.start * down.group_size, min(size, own_groups.stop * down.group_size))
    assert INT8.group_size is not None
    return group.shard(size, INT8.group_size)


def take_mlp_shard(down: Matrix, shard: slice) -> tuple[Matrix, Tensor | None]:
    """Returns this rank's columns of a down projection, and which features they take if not those of `shard`.

    An act-order matrix has its columns sorted by group. The order of an MLP's features is free, so they are put in that
    order too. Then no input has to be gathered, and a shard is whole groups.
    """
    if not isinstance(down, QuantisedMatrix) or down.input_order is None or NO_INPUT in down.input_order:
        return take_inputs(down, shard), None
    return replace(down, input_order=None).take_inputs(shard), down.input_order[shard]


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
