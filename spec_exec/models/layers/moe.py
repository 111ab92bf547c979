"""Mixtures of experts: a router picks a few MLPs for each row, and a grouped GEMM runs them."""

from dataclasses import replace

from torch import Tensor

from spec_exec.checkpoints.layer_spec import MoeSpec
from spec_exec.kernels import Norm
from spec_exec.kernels.combinations import ADD, MULTIPLY, SIGMOID_GATE
from spec_exec.models.layers.experts import Experts
from spec_exec.models.layers.hash_router import HashRouter
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.mlp import Mlp
from spec_exec.models.layers.parallel import AllReduce


class MixtureOfExperts:
    """Routed experts, and perhaps a shared one that every row takes."""

    def __init__(self, load: WeightLoader, name: str, spec: MoeSpec, hidden_size: int) -> None:
        self.kernels = load.kernels
        self.all_reduce = AllReduce(load.kernels, load.group)

        router_name = f"{name}.{spec.router_name}"
        self.router_proj = load.unquantised.linear(router_name, hidden_size, spec.num_experts, bias=spec.bias)
        self.router = spec.router
        if spec.has_score_bias:
            bias = load.tensor(f"{name}.{spec.score_bias_name}", spec.num_experts)
            self.router = replace(spec.router, bias=bias)
        self.hash_router = HashRouter(load, f"{router_name}.tid2eid", spec) if spec.is_hashed else None

        self.experts = Experts(load, f"{name}.experts", spec, hidden_size)

        shared_name = f"{name}.{spec.shared_expert_name}"
        self.shared_expert = None
        if spec.shared_expert_intermediate_size > 0:
            self.shared_expert = Mlp(load, shared_name, spec.shared_expert, hidden_size)
        self.shared_expert_gate = None
        if spec.shared_expert_gate:
            self.shared_expert_gate = load.unquantised.linear(f"{shared_name}_gate", hidden_size, out_features=1)

    def __call__(
        self, x: Tensor, *, norm: Norm | None, residual: Tensor | None, tokens: Tensor | None = None
    ) -> Tensor:
        """Returns `residual + experts(norm(x))`. A layer that routes by token needs the rows' `tokens`."""
        normed = x if norm is None else self.kernels.rms_norm(x, norm)
        if self.hash_router is None:
            choices, weights = self.kernels.route(self.router_proj(normed), self.router)
        else:
            assert tokens is not None
            choices, weights = self.hash_router(self.router_proj(normed), tokens)
        outputs = self.experts(normed, choices)
        unrouted = self._add_shared_expert(normed, self.all_reduce.once(residual))
        return self.all_reduce(self.kernels.mix(outputs, weights, unrouted))

    def _add_shared_expert(self, normed: Tensor, residual: Tensor | None) -> Tensor | None:
        """Returns `residual` plus this rank's part of the shared expert's output."""
        if self.shared_expert is None:
            return residual
        if self.shared_expert_gate is None:
            return self.shared_expert.partial_sum(normed, norm=None, residual=residual)
        output = self.shared_expert.partial_sum(normed, norm=None, residual=None)
        scaled = self.kernels.combine(SIGMOID_GATE, output, self.shared_expert_gate(normed))
        if residual is None:
            return scaled
        return self.kernels.combine(ADD, residual, scaled)


class ParallelExperts:
    """Experts that run beside a layer's dense MLP, with norms of their own. Their tensors lie directly in the layer."""

    def __init__(self, load: WeightLoader, name: str, spec: MoeSpec, hidden_size: int) -> None:
        self.kernels = load.kernels
        self.all_reduce = AllReduce(load.kernels, load.group)
        self.router = spec.router
        self.router_norm = Norm(load.tensor(f"{name}.router.scale", hidden_size) * hidden_size**-0.5, load.norm_eps)
        self.router_proj = load.unquantised.linear(f"{name}.{spec.router_name}", hidden_size, spec.num_experts)
        self.expert_scales = load.tensor(f"{name}.router.per_expert_scale", spec.num_experts)[:, None]
        self.experts = Experts(load, f"{name}.experts", spec, hidden_size)
        self.input_norm = load.norm(f"{name}.pre_feedforward_layernorm_2", hidden_size)
        self.dense_output_norm = load.norm(f"{name}.post_feedforward_layernorm_1", hidden_size)
        self.output_norm = load.norm(f"{name}.post_feedforward_layernorm_2", hidden_size)

    def __call__(self, x: Tensor, dense_output: Tensor) -> Tensor:
        """Returns the sum of the dense MLP's output and the experts' for `x`, each after its norm."""
        kernels = self.kernels
        choices, weights = kernels.route(self.router_proj(x, norm=self.router_norm), self.router)
        weights = kernels.combine(MULTIPLY, weights, kernels.take_rows(self.expert_scales, choices))
        outputs = self.experts(kernels.rms_norm(x, self.input_norm), choices)
        routed = self.all_reduce(kernels.mix(outputs, weights, None))
        return kernels.rms_norm(routed, self.output_norm, kernels.rms_norm(dense_output, self.dense_output_norm))
