"""Grouped-query attention over the paged KV cache. Ranks divide the heads."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from spec_exec.checkpoints.layer_spec import GqaSpec, QueryGrowth
from spec_exec.checkpoints.weights import ALL
from spec_exec.kernels import AttentionLayout, KvCache, Norm
from spec_exec.kernels.combinations import MULTIPLY, SIGMOID_GATE, Combination, Formula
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
        query, key, value = _projections(load, name, spec)

        # What one norm spans cannot share a matrix with anything else.
        self.whole_norms = []
        projections = [query, key, value] if queries else [key, value]
        if spec.whole_qk_norm:
            self.whole_norms = [
                _WholeNormProjection(load, query, f"{name}.q_norm", in_features, bias=spec.qkv_bias),
                _WholeNormProjection(load, key, f"{name}.k_norm", in_features, bias=spec.qkv_bias),
            ]
            projections = [value]
        self.qkv_proj = load.column_parallel_linear(projections, in_features, bias=spec.qkv_bias)

        self.qk_norms = None
        if spec.qk_norm:
            rope_order = rope_feature_order(spec.rope, spec.head_dim)
            q_norm = load.norm(f"{name}.q_norm", spec.head_dim, rope_order)
            k_norm = load.norm(f"{name}.k_norm", spec.head_dim, rope_order)
            self.qk_norms = (q_norm, k_norm)

    def __call__(self, x: Tensor, norm: Norm | None, rotary: Tensor, cache: KvCache, layout: AttentionLayout) -> Tensor:
        qkv = self.qkv_proj(x, norm=norm)
        if self.whole_norms:
            qkv = self.kernels.concat([*(project(x, norm) for project in self.whole_norms), qkv])
        return self.kernels.rope_and_cache(qkv, rotary, cache, layout, self.qk_norms, self.spec.value_norm)


class QueryProjection:
    """The first half of attention in a layer that reads another's keys and values, and so caches nothing."""

    def __init__(self, load: WeightLoader, name: str, spec: GqaSpec, in_features: int) -> None:
        self.kernels = load.kernels
        self._head_dim = spec.head_dim
        query, _, _ = _projections(load, name, spec)
        self.q_proj = load.column_parallel_linear([query], in_features, bias=spec.qkv_bias)
        self.q_norm = load.norm(f"{name}.q_norm", spec.head_dim)
        load.weights.skip(f"{name}.k_", f"{name}.v_")  # some checkpoints hold them all the same

    def __call__(self, x: Tensor, norm: Norm | None, rotary: Tensor, cache: KvCache, layout: AttentionLayout) -> Tensor:
        queries = self.kernels.rms_norm(self.q_proj(x, norm=norm), self.q_norm)
        return self.kernels.rotate(queries, rotary, self._head_dim)


class Attention:
    """Grouped-query attention, from a layer's input to its output projection."""

    def __init__(self, load: WeightLoader, name: str, spec: GqaSpec, in_features: int, hidden_size: int) -> None:
        self.kernels = load.kernels
        self.spec = spec
        heads = load.group.shard(spec.num_attention_heads)
        first_half = QkvProjection if spec.kv_source is None else QueryProjection
        self.qkv = first_half(load, name, spec, in_features)

        self.output_gate = None
        if spec.output_gate:
            gates = _from_q_proj(load, name, spec, torch.arange(spec.head_dim, 2 * spec.head_dim))
            self.output_gate = load.column_parallel_linear([gates], in_features, bias=spec.qkv_bias)
        self.sinks = None
        if spec.sinks:
            self.sinks = load.tensor(f"{name}.{spec.sinks_name}", spec.num_attention_heads)[heads].clone()
        self._query_factors = None
        if spec.query_growth is not None:
            self._query_factors = _QueryFactors(spec.query_growth, load.kernels.device)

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
        kernels = self.kernels
        spec = self.spec
        queries = self.qkv(x, norm, rotary, cache, layout)
        if self._query_factors is not None:
            factors = kernels.torch_call(self._query_factors, layout.positions, shape=(len(queries), 1))
            queries = kernels.combine(MULTIPLY, queries, factors)

        attended = kernels.attention(queries, cache, layout, spec.scale, spec.window, self.sinks)
        if spec.value_scale != 1:
            attended = kernels.combine(Combination(Formula.SCALE, spec.value_scale), attended)
        if self.output_gate is not None:
            attended = kernels.combine(SIGMOID_GATE, attended, self.output_gate(x, norm=norm))
        return self.o_proj(attended, residual=residual)


class _WholeNormProjection:
    """A projection with one RMS norm over all its heads. Each rank computes them all, and then keeps its own."""

    def __init__(
        self, load: WeightLoader, projection: Projection, norm_name: str, in_features: int, *, bias: bool
    ) -> None:
        self._kernels = load.kernels
        self._linear = load.column_parallel_linear([replace(projection, shard=ALL)], in_features, bias=bias)
        self._norm = load.norm(norm_name, projection.out_features)
        self._shard = projection.shard

    def __call__(self, x: Tensor, norm: Norm | None) -> Tensor:
        whole = self._kernels.rms_norm(self._linear(x, norm=norm), self._norm)
        width = self._shard.stop - self._shard.start
        if width == whole.shape[1]:
            return whole
        own_columns = partial(torch.narrow, dim=1, start=self._shard.start, length=width)
        return self._kernels.torch_call(own_columns, whole, shape=(len(whole), width))


class _QueryFactors:
    """The factor of each row's queries, by its position. It comes from a table, so that it cannot vary with a batch."""

    def __init__(self, growth: QueryGrowth, device: torch.device) -> None:
        self._period = growth.period
        periods = torch.arange(growth.max_positions // growth.period + 2)  # drafts may run a little past the end
        self._table = (1 + growth.beta * torch.log(1 + periods.float())).to(device)

    def __call__(self, positions: Tensor) -> Tensor:
        return self._table[(positions // self._period).clamp(max=len(self._table) - 1), None]


def _projections(load: WeightLoader, name: str, spec: GqaSpec) -> tuple[Projection, Projection, Projection]:
    """Returns this rank's queries, keys and values, with the features of the first two in the order for RoPE."""
    head_dim = spec.head_dim
    rope_order = rope_feature_order(spec.rope, head_dim)

    # With fewer KV heads than ranks, a rank's shard of them is empty, and it holds the head where that starts.
    first_kv_head = load.group.shard(spec.num_key_value_heads).start
    kv_heads = slice(first_kv_head, first_kv_head + spec.kv_shape(load.group.size).num_heads)
    value_name = "k_proj" if spec.value_is_key else "v_proj"
    query = _from_q_proj(load, name, spec, rope_order)
    key = heads_projection(f"{name}.k_proj", spec.num_key_value_heads, head_dim, kv_heads, rope_order)
    value = heads_projection(f"{name}.{value_name}", spec.num_key_value_heads, head_dim, kv_heads)
    if not spec.is_fused:
        return query, key, value

    fused = partial(replace, name=f"{name}.qkv_proj", out_features=query.out_features + 2 * key.out_features)
    return (
        fused(query),
        fused(key).shifted(query.out_features),
        fused(value).shifted(query.out_features + key.out_features),
    )


def _from_q_proj(load: WeightLoader, name: str, spec: GqaSpec, features: Tensor) -> Projection:
    """Returns these `features` of each of this rank's heads in `q_proj`, where a gate may follow each query."""
    width = 2 * spec.head_dim if spec.output_gate else spec.head_dim
    heads = load.group.shard(spec.num_attention_heads)
    return heads_projection(f"{name}.q_proj", spec.num_attention_heads, width, heads, features)
