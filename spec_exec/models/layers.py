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

    def norm(self, name: str, size: int, order: Tensor | None = None) -> Norm:
        gain = self.weights.read_vector(f"{name}.weight", size)
        return Norm(gain if order is None else gain[order], self.norm_eps)

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        order: Tensor | None = None,
    ) -> LinearWeight:
        """One matrix from all the named ones, which share an input. `order` permutes its outputs."""
        parts = [self.weights.read(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [self.weights.read_vector(f"{name}.bias", size) for name, size in outputs.items() if bias]
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        rows = slice(None) if order is None else order
        return self.kernels.pack(weight[rows], torch.cat(biases)[rows] if bias else None, gated=gated, int8=self.int8)


class QkvProjection:
    """Caches each row's key and value, and returns its queries. Without `queries`, it only fills the cache."""

    def __init__(self, load: WeightLoader, name: str, spec: DecoderSpec, inputs: int, *, queries: bool = True) -> None:
        dim, kv_size = spec.head_dim, spec.num_kv_heads * spec.head_dim
        sizes = {f"{name}.q_proj": spec.num_heads * dim} if queries else {}
        sizes |= {f"{name}.k_proj": kv_size, f"{name}.v_proj": kv_size}
        head_order = order = None
        if spec.rope_interleaved:  # the kernels turn halves; permuting queries and keys alike changes no score
            head_order, order = torch.arange(dim).view(-1, 2).T.flatten(), torch.arange(sum(sizes.values()))
            order[:-kv_size] = order[:-kv_size].view(-1, dim)[:, head_order].flatten()
        self.kernels = load.kernels
        self.weight = load.linear(sizes, inputs, bias=spec.qkv_bias, order=order)
        self.qk_norms = None
        if spec.qk_norm:
            self.qk_norms = load.norm(f"{name}.q_norm", dim, head_order), load.norm(f"{name}.k_norm", dim, head_order)

    def __call__(self, x: Tensor, norm: Norm | None, rotary: Tensor, cache: KvCache, layout: AttentionLayout) -> Tensor:
        qkv = self.kernels.linear(x, self.weight, norm)
        return self.kernels.rope_and_cache(qkv, rotary, cache, layout, self.qk_norms)


class Attention:
    def __init__(
        self, load: WeightLoader, name: str, spec: DecoderSpec, window: int | None, inputs: int | None = None
    ) -> None:
        query_size = spec.num_heads * spec.head_dim
        self.kernels = load.kernels
        self.qkv = QkvProjection(load, name, spec, inputs or spec.hidden_size)
        self.output = load.linear({f"{name}.o_proj": spec.hidden_size}, query_size, bias=spec.output_bias)
        self.scale = spec.head_dim**-0.5
        self.window = window

    def __call__(
        self, x: Tensor, norm: Norm | None, residual: Tensor, rotary: Tensor, cache: KvCache, layout: AttentionLayout
    ) -> Tensor:
        queries = self.qkv(x, norm, rotary, cache, layout)
        mixed = self.kernels.attention(queries, cache, layout, self.scale, self.window)
        return self.kernels.linear(mixed, self.output, residual=residual)


class Mlp:
    def __init__(self, load: WeightLoader, name: str, spec: DecoderSpec) -> None:
        sizes = {f"{name}.gate_proj": spec.intermediate_size, f"{name}.up_proj": spec.intermediate_size}
        self.kernels = load.kernels
        self.gate_up = load.linear(sizes, spec.hidden_size, bias=spec.mlp_bias, gated=True)
        self.down = load.linear({f"{name}.down_proj": spec.hidden_size}, spec.intermediate_size, bias=spec.mlp_bias)

    def __call__(self, x: Tensor, norm: Norm) -> Tensor:
        return self.kernels.linear(self.kernels.linear(x, self.gate_up, norm), self.down, residual=x)


class DecoderLayer:
    """The layer stored as `layers.{index}`. An MTP layer's index is past the model's last."""

    def __init__(self, load: WeightLoader, spec: DecoderSpec, index: int) -> None:
        name = f"layers.{index}"
        self.attention_norm = load.norm(f"{name}.input_layernorm", spec.hidden_size)
        self.attention = Attention(load, f"{name}.self_attn", spec, spec.window(index))
        self.mlp_norm = load.norm(f"{name}.post_attention_layernorm", spec.hidden_size)
        self.mlp = Mlp(load, f"{name}.mlp", spec)

    def __call__(self, x: Tensor, rotary: Tensor, cache: KvCache, layout: AttentionLayout) -> Tensor:
        return self.mlp(self.attention(x, self.attention_norm, x, rotary, cache, layout), self.mlp_norm)
