"""The dense MLP. Ranks divide its intermediate features."""

from torch import Tensor

from spec_exec.checkpoints.layer_spec import MlpSpec
from spec_exec.kernels import Norm
from spec_exec.kernels.combinations import GEGLU, Combination, Formula
from spec_exec.models.layers.loader import Projection, WeightLoader
from spec_exec.models.layers.parallel import mlp_shard, take_mlp_shard


class Mlp:
    """`down(activation(gate(x)) * up(x))`. Plain SiLU is part of the matmul's kernel, and others have their own."""

    def __init__(self, load: WeightLoader, name: str, spec: MlpSpec, hidden_size: int) -> None:
        self.kernels = load.kernels
        size = spec.intermediate_size
        gate_name, up_name, down_name = (f"{name}.{projection}" for projection in spec.projections)
        whole_down = load.weights.read_matrix(f"{down_name}.weight", hidden_size, size)
        shard = mlp_shard(load.group, whole_down)
        down, features = take_mlp_shard(whole_down, shard)

        rows = shard if features is None else slice(0, size)
        if spec.is_fused:
            gate = Projection(f"{name}.gate_up_proj", 2 * size, rows, features)
            up = gate.shifted(size)
        else:
            gate = Projection(gate_name, size, rows, features)
            up = Projection(up_name, size, rows, features)

        self.up_proj = None  # unless it is apart from the gate
        self._activation = GEGLU if spec.swiglu_limit is None else Combination(Formula.SWIGLU, spec.swiglu_limit)
        if spec.activation == "silu" and spec.swiglu_limit is None:
            self.gate_up_proj = load.column_parallel_linear([gate, up], hidden_size, bias=spec.bias, gated=True)
        else:
            self.gate_up_proj = load.column_parallel_linear([gate], hidden_size, bias=spec.bias)
            self.up_proj = load.column_parallel_linear([up], hidden_size, bias=spec.bias)
        self.down_proj = load.pack_row_parallel(down_name, down, bias=spec.bias)

    def __call__(self, x: Tensor, *, norm: Norm | None, residual: Tensor | None) -> Tensor:
        """Returns `residual + mlp(norm(x))`."""
        return self.down_proj(self._activate(x, norm), residual=residual)

    def partial_sum(self, x: Tensor, *, norm: Norm | None, residual: Tensor | None) -> Tensor:
        """Returns `residual` plus this rank's part of the output, for a caller that does the all-reduce itself."""
        return self.down_proj.shard(self._activate(x, norm), residual=residual)

    def _activate(self, x: Tensor, norm: Norm | None) -> Tensor:
        projected = self.gate_up_proj(x, norm=norm)
        if self.up_proj is None:
            return projected
        return self.kernels.combine(self._activation, projected, self.up_proj(x, norm=norm))
