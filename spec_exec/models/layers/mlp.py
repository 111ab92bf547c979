"""The dense MLP. Ranks divide its intermediate features."""

from torch import Tensor

from spec_exec.checkpoints.layer_spec import MlpSpec
from spec_exec.checkpoints.weights import ALL
from spec_exec.kernels import Norm
from spec_exec.models.layers.activations import geglu
from spec_exec.models.layers.loader import Projection, WeightLoader
from spec_exec.models.layers.parallel import mlp_shard, take_mlp_shard


class Mlp:
    """`down(activation(gate(x)) * up(x))`. SiLU is part of the matmul's kernel, while GELU runs in torch."""

    def __init__(self, load: WeightLoader, name: str, spec: MlpSpec, hidden_size: int) -> None:
        self.kernels = load.kernels
        size = spec.intermediate_size
        whole_down = load.weights.read_matrix(f"{name}.down_proj.weight", hidden_size, size)
        shard = mlp_shard(load.group, whole_down)
        down, features = take_mlp_shard(whole_down, shard)

        rows = shard if features is None else ALL
        halves = [Projection(f"{name}.{half}", size, rows, features) for half in ("gate_proj", "up_proj")]
        self._is_swiglu = spec.activation == "silu"
        self.gate_up_proj = load.column_parallel_linear(halves, hidden_size, bias=spec.bias, gated=self._is_swiglu)
        self.down_proj = load.pack_row_parallel(f"{name}.down_proj", down, bias=spec.bias)

    def __call__(self, x: Tensor, *, norm: Norm, residual: Tensor | None) -> Tensor:
        """Returns `residual + mlp(norm(x))`."""
        return self.down_proj(self._activate(x, norm), residual=residual)

    def partial_sum(self, x: Tensor, *, norm: Norm, residual: Tensor | None) -> Tensor:
        """Returns `residual` plus this rank's part of the output, for a caller that does the all-reduce itself."""
        return self.down_proj.shard(self._activate(x, norm), residual=residual)

    def _activate(self, x: Tensor, norm: Norm) -> Tensor:
        projected = self.gate_up_proj(x, norm=norm)
        if self._is_swiglu:
            return projected
        rows, width = projected.shape
        return self.kernels.torch_call(geglu, projected, shape=(rows, width // 2))
