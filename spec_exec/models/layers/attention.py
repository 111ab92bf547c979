"""Grouped-query attention over the paged KV cache. Ranks divide the heads."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.checkpoints.layer_spec import GqaSpec
from spec_exec.kernels import AttentionLayout, KvCache, Norm
from spec_exec.models.layers.activations import scale_by_sigmoid
from spec_exec.models.layers.loader import Projection, WeightLoader, heads_projection
from spec_exec.models.layers.parallel import head_features
from spec_exec.models.layers.rotary import rope_feature_order


class QkvProjection:
    """The first half of attention: it caches each row's key and value, and returns the row's queries.

    Without `queries`, it only fills the cache.
    """

    def __init__(self, load: WeightLoader, name: str, spec: GqaSpec, in_features: int, *, queries: bool = True) -> None:
        self.kernels = load.kernels
        self.spec = spec
        head_dim = spec.head_dim
        rope_order = rope_feature_order(spec.rope, head_dim)

        # With fewer KV heads than ranks, a rank's shard of them is empty, and it holds the head where that starts.
        first_kv_head = load.group.shard(spec.num_key_value_heads).start
        num_kv_heads = spec.kv_shape(load.group.size).num_heads
        kv_heads = slice(first_kv_head, first_kv_head + num_kv_heads)
        self._kv_size = num_kv_heads * head_dim

        projections = []
        if queries:
            projections.append(_from_q_proj(load, name, spec, rope_order))
        projections.append(heads_projection(f"{name}.k_proj", spec.num_key_value_heads, head_dim, kv_heads, rope_order))
        if not spec.value_is_key:
            projections.append(heads_projection(f"{name}.v_proj", spec.num_key_value_heads, head_dim, kv_heads))
        self.qkv_proj = load.column_parallel_linear(projections, in_features, bias=spec.qkv_bias)

        self.qk_norms = None
        if spec.qk_norm:
            q_norm = load.norm(f"{name}.q_norm", head_dim, rope_order)
            k_norm = load.norm(f"{name}.k_norm", head_dim, rope_order)
            self.qk_norms = (q_norm, k_norm)
        self._value_norm_eps = load.norm_eps

    def __call__(self, x: Tensor, norm: Norm | None, rotary: Tensor, cache: KvCache, layout: AttentionLayout) -> Tensor:
        qkv = self.qkv_proj(x, norm=norm)
        if self.spec.value_norm:
            rows, width = qkv.shape
            if self.spec.value_is_key:
                width += self._kv_size
            qkv = self.kernels.torch_call(self._normalise_values, qkv, shape=(rows, width))
        return self.kernels.rope_and_cache(qkv, rotary, cache, layout, self.qk_norms)

    def _normalise_values(self, projected: Tensor) -> Tensor:
        """Returns queries, keys and normalised values. `projected` ends in the values, or in keys that are those."""
        head_dim = self.spec.head_dim
        by_head = projected[:, -self._kv_size :].unflatten(1, (-1, head_dim))
        values = F.rms_norm(by_head, (head_dim,), eps=self._value_norm_eps).flatten(1)
        queries_and_keys = projected if self.spec.value_is_key else projected[:, : -self._kv_size]
        return torch.cat([queries_and_keys, values], dim=1)


class Attention:
    """Grouped-query attention, from a layer's input to its output projection."""

    def __init__(self, load: WeightLoader, name: str, spec: GqaSpec, in_features: int, hidden_size: int) -> None:
        self.kernels = load.kernels
        self.spec = spec
        self.qkv = QkvProjection(load, name, spec, in_features)

        self.output_gate = None
        if spec.output_gate:
            gates = _from_q_proj(load, name, spec, torch.arange(spec.head_dim, 2 * spec.head_dim))
            self.output_gate = load.column_parallel_linear([gates], in_features, bias=spec.qkv_bias)

        heads = load.group.shard(spec.num_attention_heads)
        self.o_proj = load.row_parallel_linear(
            f"{name}.o_proj",
            in_features=spec.num_attention_heads * spec.head_dim,
            out_features=hidden_size,
            shard=head_features(heads, spec.head_dim),
            bias=spec.output_bias,
        )

    def __call__(
        self,
        x: Tensor,
        rotary: Tensor,
        cache: KvCache,
        layout: AttentionLayout,
        *,
        norm: Norm | None,
        residual: Tensor | None,
    ) -> Tensor:
        """Returns `residual + attention(norm(x))`, and caches the rows' keys and values."""
        queries = self.qkv(x, norm, rotary, cache, layout)
        attended = self.kernels.attention(queries, cache, layout, self.spec.scale, self.spec.window)
        if self.output_gate is not None:
            attended = self.kernels.torch_call(scale_by_sigmoid, attended, self.output_gate(x, norm=norm))
        return self.o_proj(attended, residual=residual)


def _from_q_proj(load: WeightLoader, name: str, spec: GqaSpec, features: Tensor) -> Projection:
    """Returns these `features` of each of this rank's heads in `q_proj`, where a gate may follow each query."""
    width = 2 * spec.head_dim if spec.output_gate else spec.head_dim
    heads = load.group.shard(spec.num_attention_heads)
    return heads_projection(f"{name}.q_proj", spec.num_attention_heads, width, heads, features)
