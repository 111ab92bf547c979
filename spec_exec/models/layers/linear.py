"""The layers that multiply by a weight matrix. Each knows its name in the checkpoint and its weight format."""

from collections.abc import Callable, Sequence

from torch import Tensor

from spec_exec.kernels import Kernels, Norm, WeightFormat
from spec_exec.kernels.combinations import SWIGLU
from spec_exec.kernels.quantised import Matrix
from spec_exec.models.layers.parallel import AllReduce


class Linear:
    """A matrix, packed for one back end. `WeightLoader` reads one from a checkpoint.

    `names` are the checkpoint's modules that its rows came from, in order. A `gated` layer has the gate's rows and
    then the up projection's, and yields their SwiGLU. Floats are rounded to `weight_format`, while a quantised matrix
    stays in its own.
    """

    def __init__(
        self,
        kernels: Kernels,
        names: Sequence[str],
        weight: Matrix,
        weight_format: WeightFormat,
        *,
        bias: Tensor | None = None,
        gated: bool = False,
    ) -> None:
        self.kernels = kernels
        self.names = tuple(names)
        self.weight = kernels.pack(weight, bias, gated=gated, weight_format=weight_format)
        self.weight_format = self.weight.format

    def __call__(self, x: Tensor, *, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        """Returns `residual + norm(x) @ weight.T + bias`, from one kernel."""
        return self.kernels.linear(x, self.weight, norm, residual)

    def look_up(self, indices: Tensor) -> Tensor:
        """Returns rows of the matrix, in float32."""
        return self.kernels.embed(indices, self.weight)

    def __repr__(self) -> str:
        return f"Linear({' + '.join(self.names)}, {self.weight_format.name})"


class SplitLinear:
    """Projections of one input that cannot share a matrix, because they are stored in different formats.

    It yields what one `Linear` of all their rows would, at the cost of a kernel for each part.
    """

    def __init__(self, kernels: Kernels, parts: Sequence[Linear], *, gated: bool = False) -> None:
        self.kernels = kernels
        self.parts = tuple(parts)
        self._gated = gated  # the parts are a gate and an up projection

    def __call__(self, x: Tensor, *, norm: Norm | None = None) -> Tensor:
        outputs = [part(x, norm=norm) for part in self.parts]
        if self._gated:
            return self.kernels.combine(SWIGLU, *outputs)
        return self.kernels.concat(outputs)

    def __repr__(self) -> str:
        return f"SplitLinear{self.parts}"


class RowParallelLinear:
    """A matrix whose inputs are sharded: each rank multiplies its own, and an all-reduce adds up the results."""

    def __init__(self, shard: Linear, all_reduce: AllReduce) -> None:
        self.shard = shard  # yields this rank's partial sum
        self._all_reduce = all_reduce

    def __call__(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return self._all_reduce(self.shard(x, residual=self._all_reduce.once(residual)))


class GroupedLinear:
    """Matrices of one shape for a grouped GEMM: one for each expert, or for each head.

    `name` is the checkpoint's module that holds them. `read(index)` gives them one at a time, so that only one is
    ever held unpacked.
    """

    def __init__(
        self,
        kernels: Kernels,
        name: str,
        count: int,
        read: Callable[[int], Matrix],
        weight_format: WeightFormat,
        *,
        gated: bool = False,
    ) -> None:
        self.kernels = kernels
        self.name = name
        self.weight = kernels.pack_grouped(count, read, gated=gated, weight_format=weight_format)
        self.weight_format = self.weight.format

    def __call__(self, x: Tensor, choices: Tensor | None = None, may_skip: bool = False) -> Tensor:
        """Multiplies each row by the matrices that it chooses, or by all, as `Kernels.grouped_linear` describes."""
        return self.kernels.grouped_linear(x, self.weight, choices, may_skip)

    def __repr__(self) -> str:
        return f"GroupedLinear({self.name}, {self.weight_format.name})"


class SplitGroupedLinear:
    """Experts' gates and up projections that cannot share matrices. It yields what a gated `GroupedLinear` would."""

    def __init__(self, gate: GroupedLinear, up: GroupedLinear) -> None:
        self.gate = gate
        self.up = up

    def __call__(self, x: Tensor, choices: Tensor | None = None, may_skip: bool = False) -> Tensor:
        return self.gate.kernels.combine(SWIGLU, self.gate(x, choices, may_skip), self.up(x, choices, may_skip))
