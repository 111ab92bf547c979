"""Mixtures of experts: a router picks a few MLPs for each row, and a grouped GEMM runs them."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.checkpoints.layer_spec import ClampedMoeSpec, MlpSpec, MoeSpec
from spec_exec.checkpoints.weights import Weights
from spec_exec.kernels import Norm
from spec_exec.models.layers.activations import clamped_swiglu, scale_by_sigmoid
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.mlp import Mlp
from spec_exec.models.layers.parallel import AllReduce, mlp_shard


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

        shard = mlp_shard(load.group, spec.moe_intermediate_size)
        stored = _StoredExperts(load.weights, f"{name}.experts", spec, hidden_size, shard)
        self.gate_up_proj = load.grouped_linear(stored.name, spec.num_experts, stored.gate_up, gated=True)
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

    def __init__(self, weights: Weights, name: str, spec: MoeSpec, hidden_size: int, shard: slice) -> None:
        self.name = name
        self._weights = weights
        self._count = spec.num_experts
        self._size = spec.moe_intermediate_size
        self._hidden_size = hidden_size
        self._shard = shard
        self._is_stacked = f"{name}.gate_up_proj" in weights  # all experts in one tensor, as Qwen3.5 may have them

    def gate_up(self, index: int) -> Tensor:
        if self._is_stacked:
            stacked = self._weights.read(f"{self.name}.gate_up_proj", self._count, 2 * self._size, self._hidden_size)
            return torch.cat([half[self._shard] for half in stacked[index].chunk(2)])
        names = [f"{self.name}.{index}.{half}.weight" for half in ("gate_proj", "up_proj")]
        return torch.cat([self._weights.read(name, self._size, self._hidden_size, rows=self._shard) for name in names])

    def down(self, index: int) -> Tensor:
        if self._is_stacked:
            stacked = self._weights.read(f"{self.name}.down_proj", self._count, self._hidden_size, self._size)
            return stacked[index, :, self._shard]
        name = f"{self.name}.{index}.down_proj.weight"
        return self._weights.read(name, self._hidden_size, self._size, columns=self._shard)


class ClampedMixtureOfExperts:
    """Experts whose SwiGLU has clamped inputs, on one rank. The routing and the activation run in torch.

    The shared expert is as large as the others, and is held after them. Every row takes it at full weight.
    """

    def __init__(self, load: WeightLoader, name: str, spec: ClampedMoeSpec, hidden_size: int) -> None:
        self.kernels = load.kernels
        self.spec = spec
        self.router_proj = load.unquantised.linear(f"{name}.gate", hidden_size, spec.num_experts)
        self.router_bias = load.tensor(f"{name}.gate.bias", spec.num_experts)

        size = spec.moe_intermediate_size
        experts = [f"{name}.experts.{index}" for index in range(spec.num_experts)]
        experts.append(f"{name}.{spec.shared_expert_name}")

        def gate_up(index: int) -> Tensor:
            gate = load.weights.read(f"{experts[index]}.w1.weight", size, hidden_size)
            up = load.weights.read(f"{experts[index]}.w3.weight", size, hidden_size)
            return torch.cat([gate, up])

        def down(index: int) -> Tensor:
            return load.weights.read(f"{experts[index]}.w2.weight", hidden_size, size)

        self.gate_up_proj = load.grouped_linear(name, len(experts), gate_up)
        self.down_proj = load.grouped_linear(name, len(experts), down)
        self._swiglu = partial(clamped_swiglu, size=size, limit=spec.swiglu_limit)

    def __call__(self, x: Tensor, *, norm: Norm) -> Tensor:
        """Returns `experts(norm(x))`, without a residual."""
        normed = self.kernels.rms_norm(x, norm)
        choices, weights = self._route(normed)
        projected = self.gate_up_proj(normed, choices)
        rows, width = projected.shape
        activated = self.kernels.torch_call(self._swiglu, projected, shape=(rows, width // 2))
        return self.kernels.mix(self.down_proj(activated, choices), weights, residual=None)

    def _route(self, normed: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's experts and their weights, both `[rows, top_k + 1]`. The last is the shared expert."""
        shape = (len(normed), self.spec.router.top_k + 1)
        scores = self.kernels.torch_call(self._score, self.router_proj(normed))
        choices = self.kernels.torch_call(self._choose, scores, shape=shape, dtype=torch.int64)
        weights = self.kernels.torch_call(self._weigh, scores, choices, shape=shape)
        return choices, weights

    @staticmethod
    def _score(logits: Tensor) -> Tensor:
        return F.softplus(logits).sqrt()

    def _choose(self, scores: Tensor) -> Tensor:
        routed = (scores + self.router_bias).topk(self.spec.router.top_k).indices
        return F.pad(routed, (0, 1), value=self.spec.num_experts)

    def _weigh(self, scores: Tensor, choices: Tensor) -> Tensor:
        routed_scores = scores.gather(1, choices[:, :-1])
        routed = F.normalize(routed_scores, p=1, eps=1e-20) * self.spec.router.scale
        return F.pad(routed, (0, 1), value=1.0)
