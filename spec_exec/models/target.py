"""What the executor needs from the model whose tokens it must reproduce."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.distributed.group import ALONE, Group
from spec_exec.kernels import Kernels, KvCache, KvShape
from spec_exec.models.batch import Batch
from spec_exec.models.layers.parallel import VocabParallelEmbedding


@dataclass(frozen=True, slots=True)
class Forward:
    hidden: Tensor  # [rows, features]: what `logits` takes
    taps: tuple[Tensor, ...]  # each [rows, hidden], in the order asked for


class Target(ABC):
    vocab_size: int
    hidden_size: int
    kv_layers: tuple[KvShape, ...]
    group: Group = ALONE  # over which its tables are spread
    supports_prefix_reuse: bool = True  # false if some state lives outside the pages
    why_no_rollback: str | None = None  # if it cannot forget rows, and so cannot be given drafts

    @abstractmethod
    def forward(self, batch: Batch, caches: Sequence[KvCache], taps: Sequence[int] = ()) -> Forward:
        """Tap t is the residual stream entering layer t; the last tap is the last layer's output."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """`[rows, vocab_size]`. Apart from `forward`, because most prompt rows need none."""

    @abstractmethod
    def final_norm(self, hidden: Tensor) -> Tensor: ...

    @abstractmethod
    def lend_embedding(self) -> VocabParallelEmbedding:
        """As it is stored, without any scale that the target applies."""

    @abstractmethod
    def lend_head(self, int8: bool) -> VocabParallelEmbedding:
        """The output matrix, for a drafter that borrows it; a copy if the target's own is not as `int8` asks."""

    @abstractmethod
    def move_kv(self, caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
        """Straightens the accepted path of a tree. The arguments are those of `Kernels.copy_kv`."""

    def commit(self, batch: Batch, kept: Tensor) -> None:  # noqa: B027
        """Forgets the rows that are not `kept`. Paged chains need nothing: later rows overwrite the rejected ones."""

    def release(self, slot: int) -> None:  # noqa: B027
        """Drops whatever a slot holds outside the pages."""


class TargetPlan(ABC):
    """What is known of a target from its config alone. Making one refuses the options that it cannot serve."""

    runs_on: str
    spec: TargetSpec
    supports_trees: bool = True
    supports_graphs: bool = True
    why_no_rollback: str | None = None  # as far as the config shows
    notice: str | None = None

    @abstractmethod
    def weight_bytes(self, kernels: Kernels, group: Group) -> int:
        """On each rank, once loaded."""

    @abstractmethod
    def streamed_bytes(self, kernels: Kernels) -> int:
        """Of the weights, for one token; 0 if that is not known."""

    @abstractmethod
    def kv_bytes_per_token(self, kernels: Kernels, group: Group) -> int: ...

    def reachable_bytes(self, on_device: int) -> int:
        """The free memory that it may use, given that of the executor's own device."""
        return on_device

    @abstractmethod
    def load(self, kernels: Kernels, group: Group, drafter_bytes: int) -> Target:
        """`drafter_bytes` must stay free on the kernels' device."""
