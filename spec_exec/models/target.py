"""What the executor needs from the model whose tokens it must reproduce."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from spec_exec.distributed.group import ALONE, Group
from spec_exec.kernels import KvCache, KvShape
from spec_exec.models.batch import Batch
from spec_exec.models.sharding import Table


@dataclass(frozen=True, slots=True)
class Forward:
    hidden: Tensor  # [rows, hidden], before the final norm
    taps: tuple[Tensor, ...]  # each [rows, hidden], in the order asked for


class Target(ABC):
    vocab_size: int
    hidden_size: int
    kv_layers: tuple[KvShape, ...]
    embedding: Table  # which a drafter may borrow
    group: Group = ALONE  # over which its tables are spread
    supports_prefix_reuse: bool = True  # false if some state lives outside the pages

    @abstractmethod
    def forward(self, batch: Batch, caches: Sequence[KvCache], taps: Sequence[int] = ()) -> Forward:
        """Tap t is the residual stream entering layer t; the last tap is the last layer's output."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """`[rows, vocab_size]`. Apart from `forward`, because most prompt rows need none."""

    @abstractmethod
    def final_norm(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def lend_head(self, int8: bool) -> Table:
        """The output matrix, for a drafter that borrows it; a copy if the target's own is not as `int8` asks."""

    @abstractmethod
    def move_kv(self, caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
        """Straightens the accepted path of a tree. The arguments are those of `Kernels.copy_kv`."""

    def commit(self, batch: Batch, kept: Tensor) -> None:  # noqa: B027
        """Forgets the rows that are not `kept`. Paged chains need nothing: later rows overwrite the rejected ones."""

    def release(self, slot: int) -> None:  # noqa: B027
        """Drops whatever a slot holds outside the pages."""
