"""The target as the executor sees it: the model whose tokens it must reproduce, and the plan to load that model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from spec_exec.checkpoints.target_spec import TargetSpec
from spec_exec.distributed.group import ALONE, Group
from spec_exec.kernels import INT8, UNQUANTISED, Cache, Kernels, KvCache, KvShape, StateShape, WeightFormat
from spec_exec.models.batch import Batch
from spec_exec.models.layers.embedding import VocabParallelEmbedding


@dataclass(frozen=True, slots=True)
class Forward:
    """The hidden states from one pass of a target."""

    hidden: Tensor  # [rows, features]: what `logits` takes
    taps: tuple[Tensor, ...]  # each [rows, streams * hidden], in the order asked for


class Target(ABC):
    """A loaded language model, on native code or on transformers."""

    vocab_size: int
    hidden_size: int
    kv_layers: tuple[KvShape, ...]  # the paged caches that `forward` takes
    kv_windows: tuple[int | None, ...] = ()  # the sliding window of each of those
    state_layers: tuple[StateShape, ...] = ()  # the recurrent layers, whose caches follow the paged ones
    group: Group = ALONE  # the ranks over which its embedding and head are sharded
    supports_prefix_reuse: bool = True  # false if some state lives outside the pages
    keeps_rows_outside_pages: bool = False  # if so, `commit` tells it after each pass which of them stay
    why_no_rollback: str | None = None  # set if it cannot forget rows, and so cannot be given drafts

    @abstractmethod
    def forward(self, batch: Batch, caches: Sequence[Cache], taps: Sequence[int] = ()) -> Forward:
        """Runs the layers over a batch's rows, and caches those rows.

        Tap t is the residual stream that enters layer t. The tap after those is the last layer's output.
        """

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Returns `[rows, vocab_size]` logits. It is apart from `forward`, because most prompt rows need none."""

    @abstractmethod
    def final_norm(self, hidden: Tensor) -> Tensor:
        """Applies the norm that comes between the last layer and the head."""

    @abstractmethod
    def lend_embedding(self) -> VocabParallelEmbedding:
        """Returns the embedding for a drafter to use. It is as stored, without any scale that the target applies."""

    @abstractmethod
    def lend_head_as(self, weight_format: WeightFormat) -> VocabParallelEmbedding:
        """Returns the head for a drafter to use. It is a copy if the target's own is in another format.

        A native target's head that is stored quantised is lent as it is, whatever the format asked for.
        """

    def lend_head(self, int8: bool) -> VocabParallelEmbedding:
        """The released spelling of `lend_head_as`, which plug-ins call."""
        return self.lend_head_as(INT8 if int8 else UNQUANTISED)

    @abstractmethod
    def move_kv(self, caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
        """Compacts the KV of a tree's accepted path. The arguments are those of `Kernels.copy_kv`."""

    def commit(self, batch: Batch, kept: Tensor) -> None:  # noqa: B027
        """Forgets the rows that are not `kept`. Paged chains need nothing: later rows overwrite the rejected ones."""

    def release(self, slot: int) -> None:  # noqa: B027
        """Drops whatever a slot holds outside the pages."""


class TargetPlan(ABC):
    """What is known of a target from its config alone. Making one refuses the options that it cannot serve."""

    runs_on: str  # for messages: what code runs it
    spec: TargetSpec
    is_native: bool = True  # native code can round weights as they load, and can be a drafter too
    supports_trees: bool = True
    supports_graphs: bool = True
    supports_fp8_cache: bool = False
    why_no_rollback: str | None = None  # as in `Target`, but only as far as the config shows
    notice: str | None = None  # a warning to log at start-up

    @abstractmethod
    def weight_bytes(self, kernels: Kernels, group: Group) -> int:
        """Returns the size of the loaded weights on each rank."""

    @abstractmethod
    def streamed_bytes(self, kernels: Kernels) -> int:
        """Returns how many bytes of weights one token's pass reads, or 0 if that is not known."""

    @abstractmethod
    def page_bytes(self, kernels: Kernels, group: Group, page_size: int) -> int:
        """Returns the size of one page of KV in all layers, on each rank."""

    def window_page_bytes(self, kernels: Kernels, group: Group, page_size: int) -> int:
        """Returns the part of `page_bytes` that is in window layers, which can give their pages back."""
        return 0

    @property
    def window(self) -> int:
        """The most positions that a window layer looks back over, or 0 if there is none."""
        return 0

    def state_layers(self, group: Group) -> tuple[StateShape, ...]:
        """Returns the `Target.state_layers` of each rank."""
        return ()

    def loading_bytes(self, kernels: Kernels) -> int:
        """Returns the most host memory that loading takes beside the weights, or 0 if that is not known."""
        return 0

    def reachable_bytes(self, on_device: int) -> int:
        """Returns the free memory that the target may use, given what is free on the executor's own device."""
        return on_device

    def checks_tensors_first(self, kernels: Kernels) -> bool:
        """Returns whether loading takes so long that the tensors, the drafter's too, are checked before it starts."""
        return False

    @abstractmethod
    def load(self, kernels: Kernels, group: Group, drafter_bytes: int) -> Target:
        """Loads the weights. `drafter_bytes` must stay free on the kernels' device."""
