"""Mixtures of experts: a router picks a few MLPs for each row, and a grouped GEMM runs them."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.checkpoints.layer_spec import ClampedMoeSpec, MlpSpec, MoeSpec
from spec_exec.checkpoints.weights import Weights
from spec_exec.distributed.group import Group
from spec_exec.kernels import Norm
from spec_exec.kernels.quantised import Matrix
from spec_exec.models.layers.activations import clamped_swiglu, scale_by_sigmoid
from spec_exec.models.layers.linear import GroupedLinear
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.matrices import take_inputs
from spec_exec.models.layers.mlp import Mlp
from spec_exec.models.layers.parallel import AllReduce, mlp_shard, take_mlp_shard


class MixtureOfExperts:
    """Routed experts, and perhaps a shared one that every row takes.

    Each rank holds a shard of every expert, so all ranks have equal work whichever experts are chosen.
    """

    def __init__(self, load: WeightLoader, name: str, spec: MoeSpec, hidden_size: int) -> None:
        self.kernels = load.kernels
        self.all_reduce = AllReduce(load.kernels, load.group)

        self.router_proj = load.unquantised.linear(f"{name}.gate", hidden_size, spec.num_experts)
        self.router = spec.router
        if spec.router.sigmoid:
            bias = load.tensor(f"{name}.gate.e_score_correction_bias", spec.num_experts)
            self.router = replace(spec.router, bias=bias)

        stored = _StoredExperts(load.weights, f"{name}.experts", spec, hidden_size, load.group)
        self.gate_up_proj = load.gated_grouped_linear(stored.name, spec.num_experts, stored.gate, stored.up)
        self.down_proj = load.grouped_linear(stored.name, spec.num_experts, stored.down)

        shared_name = f"{name}.{spec.shared_expert_name}"
        self.shared_expert = None
        if spec.shared_expert_intermediate_size > 0:
            self.shared_expert = Mlp(load, shared_name, MlpSpec(spec.shared_expert_intermediate_size), hidden_size)
        self.shared_expert_gate = None
        if spec.shared_expert_gate:
            self.shared_expert_gate = load.unquantised.linear(f"{shared_name}_gate", hidden_size, out_features=1)

    def __call__(self, x: Tensor, *, norm: Norm, residual: Tensor | None) -> Tensor:
        """Returns `residual + experts(norm(x))`."""
        normed = self.kernels.rms_norm(x, norm)
        choices, weights = self.kernels.route(self.router_proj(normed), self.router)
        outputs = self.down_proj(self.gate_up_proj(normed, choices), choices)
        unrouted = self._add_shared_expert(x, norm, normed, self.all_reduce.once(residual))
        return self.all_reduce(self.kernels.mix(outputs, weights, unrouted))

    def _add_shared_expert(self, x: Tensor, norm: Norm, normed: Tensor, residual: Tensor | None) -> Tensor | None:
        """Returns `residual` plus this rank's part of the shared expert's output."""
        if self.shared_expert is None:
            return residual
        if self.shared_expert_gate is None:
            return self.shared_expert.partial_sum(x, norm=norm, residual=residual)
        output = self.shared_expert.partial_sum(x, norm=norm, residual=None)
        scaled = self.kernels.torch_call(scale_by_sigmoid, output, self.shared_expert_gate(normed))
        if residual is None:
            return scaled
        return self.kernels.torch_call(torch.add, residual, scaled)


class _StoredExperts:
    """A checkpoint's routed experts, of which it reads this rank's shard, one expert at a time."""

    def __init__(self, weights: Weights, name: str, spec: MoeSpec, hidden_size: int, group: Group) -> None:
        self.name = name
        self._weights = weights
        self._count = spec.num_experts
        self._size = spec.moe_intermediate_size
        self._hidden_size = hidden_size
        self._is_stacked = f"{name}.gate_up_proj" in weights  # all experts in one tensor, as Qwen3.5 may have them

        # The shards of all experts must have one shape, so the first decides where they are cut.
        first_down = self._whole_down(0)
        self._shard = mlp_shard(group, first_down)
        _, features = take_mlp_shard(first_down, self._shard)
        self._sorts_features = features is not None

    def gate(self, index: int) -> Matrix:
        return self._half(index, "gate_proj", stacked_position=0)

    def up(self, index: int) -> Matrix:
        return self._half(index, "up_proj", stacked_position=1)

    def down(self, index: int) -> Matrix:
        down, _ = self._down_and_features(index)
        return down

    def _half(self, index: int, half: str, *, stacked_position: int) -> Matrix:
        """Returns the rows of an expert's gate or up projection that make this rank's features."""
        if self._is_stacked:
            stacked = self._weights.read(f"{self.name}.gate_up_proj", self._count, 2 * self._size, self._hidden_size)
            return stacked[index].chunk(2)[stacked_position][self._shard]

        name = f"{self.name}.{index}.{half}.weight"
        if self._sorts_features:
            _, features = self._down_and_features(index)
            if features is not None:
                return self._weights.read_matrix(name, self._size, self._hidden_size)[features]
        return self._weights.read_matrix(name, self._size, self._hidden_size, rows=self._shard)

    def _down_and_features(self, index: int) -> tuple[Matrix, Tensor | None]:
        whole = self._whole_down(index)
        if self._sorts_features:
            return take_mlp_shard(whole, self._shard)
        return take_inputs(whole, self._shard), None

    def _whole_down(self, index: int) -> Matrix:
        if self._is_stacked:
            return self._weights.read(f"{self.name}.down_proj", self._count, self._hidden_size, self._size)[index]
        return self._weights.read_matrix(f"{self.name}.{index}.down_proj.weight", self._hidden_size, self._size)


class ClampedMixtureOfExperts:
    """Experts whose SwiGLU has clamped inputs, on one rank. The routing and the activation run in torch.

    The shared expert is as large as the others, but may be stored in another format. Every row takes it at full weight.
    """

    def __init__(self, load: WeightLoader, name: str, spec: ClampedMoeSpec, hidden_size: int) -> None:
        self.kernels = load.kernels
        self.spec = spec
        self.router_proj = load.unquantised.linear(f"{name}.gate", hidden_size, spec.num_experts)
        self.router_bias = load.tensor(f"{name}.gate.bias", spec.num_experts)

        size = spec.moe_intermediate_size

        def routed(projection: str, in_features: int, out_features: int) -> GroupedLinear:
            def read(index: int) -> Matrix:
                key = f"{name}.experts.{index}.{projection}.weight"
                return load.weights.read_matrix(key, out_features, in_features)

            return load.grouped_linear(f"{name}.experts", spec.num_experts, read)

        self.gate_proj = routed("w1", hidden_size, size)
        self.up_proj = routed("w3", hidden_size, size)
        self.down_proj = routed("w2", size, hidden_size)

        shared_name = f"{name}.{spec.shared_expert_name}"
        self.shared_gate_proj = load.linear(f"{shared_name}.w1", hidden_size, size)
        self.shared_up_proj = load.linear(f"{shared_name}.w3", hidden_size, size)
        self.shared_down_proj = load.linear(f"{shared_name}.w2", size, hidden_size)
        self._swiglu = partial(clamped_swiglu, limit=spec.swiglu_limit)

    def __call__(self, x: Tensor, *, norm: Norm) -> Tensor:
        """Returns `experts(norm(x))`, without a residual."""
        normed = self.kernels.rms_norm(x, norm)
        choices, weights = self._route(normed)
        routed = self._activate(self.gate_proj(normed, choices), self.up_proj(normed, choices))
        shared = self._activate(self.shared_gate_proj(normed), self.shared_up_proj(normed))
        return self.kernels.mix(self.down_proj(routed, choices), weights, residual=self.shared_down_proj(shared))

    def _activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.kernels.torch_call(self._swiglu, gate, up)

    def _route(self, normed: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's routed experts and their weights, both `[rows, top_k]`."""
        shape = (len(normed), self.spec.router.top_k)
        scores = self.kernels.torch_call(self._score, self.router_proj(normed))
        choices = self.kernels.torch_call(self._choose, scores, shape=shape, dtype=torch.int64)
        weights = self.kernels.torch_call(self._weigh, scores, choices, shape=shape)
        return choices, weights

    @staticmethod
    def _score(logits: Tensor) -> Tensor:
        return F.softplus(logits).sqrt()

    def _choose(self, scores: Tensor) -> Tensor:
        return (scores + self.router_bias).topk(self.spec.router.top_k).indices

    def _weigh(self, scores: Tensor, choices: Tensor) -> Tensor:
        return F.normalize(scores.gather(1, choices), p=1, eps=1e-20) * self.spec.router.scale
