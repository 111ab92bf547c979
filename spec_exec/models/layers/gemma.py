"""The two halves of a Gemma 4 drafter's layer. Each normalises its output before the residual is added."""

import torch.nn.functional as F
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.kernels import AttentionLayout, KvCache, Norm
from spec_exec.models.layers.attention import Attention
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.parallel import AllReduce


class GemmaAttention:
    def __init__(self, load: WeightLoader, layer: str, spec: DecoderSpec, inputs: int | None) -> None:
        self.kernels = load.kernels
        self.inner = Attention(load, f"{layer}.self_attn", spec, None, inputs)
        self.output_norm = load.norm(f"{layer}.post_attention_layernorm", spec.hidden_size)

    def __call__(
        self, x: Tensor, norm: Norm | None, residual: Tensor, rotary: Tensor, cache: KvCache, layout: AttentionLayout
    ) -> Tensor:
        return residual + self.kernels.rms_norm(self.inner(x, norm, None, rotary, cache, layout), self.output_norm)


class GemmaMlp:
    def __init__(self, load: WeightLoader, layer: str, spec: DecoderSpec) -> None:
        hidden = spec.hidden_size
        size = spec.intermediate_size
        share = load.group.shard(spec.intermediate_size)
        halves = dict.fromkeys((f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"), size)
        self.kernels = load.kernels
        self.sum = AllReduce(load.kernels, load.group)
        self.gate_up = load.linear(halves, hidden, shares=[share] * 2)
        self.down = load.row_parallel_linear(f"{layer}.mlp.down_proj", hidden, size, share)
        self.output_norm = load.norm(f"{layer}.post_feedforward_layernorm", hidden)
        self.scalar = load.tensor(f"{layer}.layer_scalar", 1)

    def __call__(self, x: Tensor, norm: Norm) -> Tensor:
        gate, up = self.kernels.linear(x, self.gate_up, norm).chunk(2, dim=1)
        output = self.sum(self.kernels.linear(F.gelu(gate, approximate="tanh") * up, self.down))
        return (x + self.kernels.rms_norm(output, self.output_norm)) * self.scalar
