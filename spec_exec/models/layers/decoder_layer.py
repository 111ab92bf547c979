"""The pre-norm decoder layer that targets and drafters share, with a dense MLP or a mixture of experts."""

from dataclasses import replace

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec, ExpertSpec
from spec_exec.kernels import AttentionLayout, KvCache, Norm
from spec_exec.models.layers.attention import Attention, LatentAttention
from spec_exec.models.layers.gemma import GemmaAttention, GemmaMlp
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.parallel import AllReduce

_FEATURE_UNIT = 64  # that share an int8 scale; ranks cut between such units


class Mlp:
    """Its result includes the residual."""

    def __init__(self, load: WeightLoader, name: str, spec: DecoderSpec, size: int | None = None) -> None:
        size = size or spec.intermediate_size
        halves = {f"{name}.gate_proj": size, f"{name}.up_proj": size}
        share = load.group.shard(size, _FEATURE_UNIT)
        self.kernels = load.kernels
        self.sum = AllReduce(load.kernels, load.group)
        self.gate_up = load.linear(halves, spec.hidden_size, bias=spec.mlp_bias, gated=True, shares=[share] * 2)
        self.down = load.row_parallel_linear(f"{name}.down_proj", spec.hidden_size, size, share, bias=spec.mlp_bias)

    def __call__(self, x: Tensor, norm: Norm) -> Tensor:
        return self.sum(self.partial(x, norm, self.sum.once(x)))

    def partial(self, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
        return self.kernels.linear(self.kernels.linear(x, self.gate_up, norm), self.down, residual=residual)


class MixtureOfExperts:
    """Each rank holds a share of every expert, so all have equal work whichever are chosen."""

    def __init__(self, load: WeightLoader, name: str, spec: DecoderSpec, experts: ExpertSpec) -> None:
        hidden = spec.hidden_size
        size = experts.size
        count = experts.count
        share = load.group.shard(size, _FEATURE_UNIT)
        read = load.weights.read

        is_fused = f"{name}.experts.gate_up_proj" in load.weights  # all experts in one tensor, as Qwen3.5 may have them

        def gate_up(index: int) -> Tensor:
            if is_fused:
                halves = read(f"{name}.experts.gate_up_proj", count, 2 * size, hidden)[index].chunk(2)
                return torch.cat([half[share] for half in halves])
            names = (f"{name}.experts.{index}.{part}_proj.weight" for part in ("gate", "up"))
            return torch.cat([read(each, size, hidden, rows=share) for each in names])

        def down(index: int) -> Tensor:
            if is_fused:
                return read(f"{name}.experts.down_proj", count, hidden, size)[index, :, share]
            return read(f"{name}.experts.{index}.down_proj.weight", hidden, size, columns=share)

        self.kernels = load.kernels
        self.sum = AllReduce(load.kernels, load.group)
        self.gate = load.unquantised.linear({f"{name}.gate": count}, hidden)
        self.router = experts.router
        if self.router.sigmoid:
            self.router = replace(self.router, bias=load.tensor(f"{name}.gate.e_score_correction_bias", count))
        self.gate_up = load.kernels.pack_grouped(count, gate_up, gated=True, int8=load.int8)
        self.down = load.kernels.pack_grouped(count, down, int8=load.int8)
        shared = f"{name}.shared_expert" if spec.is_gated else f"{name}.shared_experts"
        self.shared = Mlp(load, shared, spec, experts.shared_size) if experts.shared_size else None
        self.shared_gate = load.unquantised.linear({f"{shared}_gate": 1}, hidden) if spec.is_gated else None

    def __call__(self, x: Tensor, norm: Norm) -> Tensor:
        kernels = self.kernels
        normed = self.kernels.rms_norm(x, norm)
        choices, weights = kernels.route(kernels.linear(normed, self.gate), self.router)
        outputs = kernels.grouped_linear(kernels.grouped_linear(normed, self.gate_up, choices), self.down, choices)
        rest = self.sum.once(x)
        if self.shared and self.shared_gate:
            gated = self.shared.partial(x, norm, None) * kernels.linear(normed, self.shared_gate).sigmoid()
            rest = gated if rest is None else rest + gated
        elif self.shared:
            rest = self.shared.partial(x, norm, rest)
        return self.sum(kernels.mix(outputs, weights, rest))


class DecoderLayer:
    """Stored as `layers.{index}`, unless it is named. An MTP layer's index is past the model's last."""

    attention: Attention | LatentAttention | GemmaAttention
    mlp: Mlp | MixtureOfExperts | GemmaMlp

    def __init__(
        self, load: WeightLoader, spec: DecoderSpec, index: int, name: str | None = None, inputs: int | None = None
    ) -> None:
        name = name or f"layers.{index}"
        experts = spec.experts_of(index)
        self.attention_norm = load.norm(f"{name}.input_layernorm", spec.hidden_size)
        if spec.gemma:
            self.attention = GemmaAttention(load, name, spec, inputs)
            self.mlp = GemmaMlp(load, name, spec)
            self.mlp_norm = load.norm(f"{name}.pre_feedforward_layernorm", spec.hidden_size)
            return
        self.attention = (
            LatentAttention(load, f"{name}.self_attn", spec, spec.latent)
            if spec.latent
            else Attention(load, f"{name}.self_attn", spec, spec.window(index), inputs)
        )
        self.mlp_norm = load.norm(f"{name}.post_attention_layernorm", spec.hidden_size)
        self.mlp = MixtureOfExperts(load, f"{name}.mlp", spec, experts) if experts else Mlp(load, f"{name}.mlp", spec)

    def __call__(self, x: Tensor, rotary: Tensor, cache: KvCache, layout: AttentionLayout) -> Tensor:
        return self.mlp(self.attention(x, self.attention_norm, x, rotary, cache, layout), self.mlp_norm)
