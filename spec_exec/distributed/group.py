"""The ranks that share a model, as its layers see them."""

from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

Value = TypeVar("Value")


@dataclass(frozen=True)
class Group:
    """As it stands, one rank. With a larger size it serves for planning, and a subclass for running.

    All ranks must make the same collective calls in the same order, on contiguous tensors of one shape.
    """

    rank: int = 0
    size: int = 1
    local_size: int = 1  # ranks that share this node's memory

    def shard(self, count: int, unit: int = 1) -> slice:
        """This rank's part of `count` items, in whole units if there are enough of those."""
        unit = unit if count % unit == 0 and count >= unit * self.size else 1
        return slice(*(count // unit * rank // self.size * unit for rank in (self.rank, self.rank + 1)))

    def all_reduce(self, x: Tensor) -> None:
        """Replaces `x` with its sum over the ranks."""

    def all_gather(self, x: Tensor) -> Tensor:
        """`[size, *x.shape]`."""
        return x[None]

    def broadcast(self, x: Tensor) -> None:
        """Replaces `x` with rank 0's."""

    def exchange(self, value: Value) -> list[Value]:
        """Every rank's `value`. It goes through the host, and so is not for steps."""
        return [value]


ALONE = Group()
