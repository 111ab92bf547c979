"""`Group`: the ranks over which a model is sharded, as its layers see them."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

Value = TypeVar("Value")


@dataclass(frozen=True)
class Group:
    """One rank's place among the tensor-parallel ranks, and the collectives between them.

    This class's collectives are those of a single rank. With a larger `size` it serves only for planning shards and
    memory; the subclasses in `collectives.py` serve for running.

    All ranks must make the same collective calls in the same order, on contiguous tensors of one shape.
    """

    rank: int = 0
    size: int = 1
    local_size: int = 1  # the number of ranks that share this node's memory

    def shard(self, count: int, unit: int = 1) -> slice:
        """Returns this rank's part of `count` items.

        The parts are cut at multiples of `unit`, if the items make whole units and there is one for every rank.
        """
        if count % unit != 0 or count < unit * self.size:
            unit = 1
        num_units = count // unit
        first_unit = num_units * self.rank // self.size
        end_unit = num_units * (self.rank + 1) // self.size
        return slice(first_unit * unit, end_unit * unit)

    share = shard  # its released name, which plug-ins may use

    def all_reduce(self, x: Tensor) -> None:
        """Replaces `x` with its sum over the ranks."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Returns every rank's `x`, stacked in rank order as `[size, *x.shape]`."""
        return x[None]

    def broadcast(self, x: Tensor) -> None:
        """Replaces `x` with rank 0's."""

    def exchange(self, value: Value) -> list[Value]:
        """Returns every rank's `value`, in rank order. It goes through the host, and so is not for steps."""
        return [value]


ALONE = Group()
"""The group of a model that is not sharded."""
