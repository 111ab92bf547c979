"""The pre-norm decoder layer that targets and drafters share, and the reading of its weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.weights import Weights
from spec_exec.kernels import AttentionLayout, Kernels, KvCache, LinearWeight, Norm


@dataclass(frozen=True)
class WeightLoader:
    """Turns a checkpoint's tensors into a back end's."""

    weights: Weights
    kernels: Kernels
    norm_eps: float
    int8: bool = False

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.weights.read_vector(f"{name}.weight", size), self.norm_eps)

    def linear(
        self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False, gated: bool = False
    ) -> LinearWeight:
        """One matrix from all the named ones, which share an input: a single pass then computes them all."""
        parts = [self.weights.read(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [self.weights.read_vector(f"{name}.bias", size) for name, size in outputs.items() if bias]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        return self.kernels.pack(weight, torch.cat(biases) if bias else None, gated=gated, int8=self.int8)


class Attention:
    def __init__(self, load: WeightLoader, name: str, spec: DecoderSpec, window: int | None) -> None:
        query_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        sizes = {f"{name}.q_proj": query_size, f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        self.kernels = load.kernels
        self.qkv = load.linear(sizes, spec.hidden_size, bias=spec.qkv_bias)
        self.output = load.linear({f"{name}.o_proj": spec.hidden_size}, query_size, bias=spec.output_bias)
        self.qk_norms = None
        if spec.qk_norm:
            self.qk_norms = load.norm(f"{name}.q_norm", spec.head_dim), load.norm(f"{name}.k_norm", spec.head_dim)
        self.scale = spec.head_dim**-0.5
        self.window = window

    def __call__(
        self, x: Tensor, norm: Norm | None, residual: Tensor, rotary: Tensor, cache: KvCache, layout: AttentionLayout
    ) -> Tensor:
        kernels = self.kernels
        queries = kernels.rope_and_cache(kernels.linear(x, self.qkv, norm), rotary, cache, layout, self.qk_norms)
        mixed = kernels.attention(queries, cache, layout, self.scale, self.window)
        return kernels.linear(mixed, self.output, residual=residual)


class Mlp:
    def __init__(self, load: WeightLoader, name: str, spec: DecoderSpec) -> None:
        sizes = {f"{name}.gate_proj": spec.intermediate_size, f"{name}.up_proj": spec.intermediate_size}
        self.kernels = load.kernels
        self.gate_up = load.linear(sizes, spec.hidden_size, bias=spec.mlp_bias, gated=True)
        self.down = load.linear({f"{name}.down_proj": spec.hidden_size}, spec.intermediate_size, bias=spec.mlp_bias)

    def __call__(self, x: Tensor, norm: Norm) -> Tensor:
        return self.kernels.linear(self.kernels.linear(x, self.gate_up, norm), self.down, residual=x)


class DecoderLayer:
    def __init__(self, load: WeightLoader, name: str, spec: DecoderSpec, window: int | None) -> None:
        self.attention_norm = load.norm(f"{name}.input_layernorm", spec.hidden_size)
        self.attention = Attention(load, f"{name}.self_attn", spec, window)
        self.mlp_norm = load.norm(f"{name}.post_attention_layernorm", spec.hidden_size)
        self.mlp = Mlp(load, f"{name}.mlp", spec)

    def __call__(self, x: Tensor, rotary: Tensor, cache: KvCache, layout: AttentionLayout) -> Tensor:
        return self.mlp(self.attention(x, self.attention_norm, x, rotary, cache, layout), self.mlp_norm)
