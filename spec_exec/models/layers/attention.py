"""Attention over the paged cache: grouped-query, and DeepSeek's latent kind."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.checkpoints.decoder_spec import DecoderSpec, LatentSpec
from spec_exec.distributed.group import Group
from spec_exec.kernels import AttentionLayout, Kernels, KvCache, KvShape, Norm
from spec_exec.models.layers.loader import WeightLoader
from spec_exec.models.layers.parallel import AllReduce, scaled


def kv_shape(spec: DecoderSpec, group: Group) -> KvShape:
    """On each rank. Where there are fewer KV heads than ranks, several ranks hold each."""
    if spec.latent is None:
        return KvShape(max(1, spec.num_kv_heads // group.size), spec.head_dim)
    return KvShape(1, spec.latent.rank + spec.head_dim, spec.latent.rank)


def _rope_order(spec: DecoderSpec) -> Tensor:
    """The kernels turn halves, not adjacent pairs. Permuting queries and keys alike changes no score."""
    features = torch.arange(spec.head_dim)
    return features.view(-1, 2).T.flatten() if spec.rope_interleaved else features


class RotaryEmbedding:
    """Makes the cosines and sines that all layers of a pass share."""

    def __init__(self, kernels: Kernels, spec: DecoderSpec) -> None:
        self.kernels = kernels
        self.inv_freq = spec.rope_inv_freq.to(kernels.device)
        self.scale = spec.rope_scale

    def __call__(self, layout: AttentionLayout) -> Tensor:
        return self.kernels.rotary(layout.positions, self.inv_freq, self.scale)


class QkvProjection:
    """Caches each row's key and value, and returns its queries. Without `queries`, it only fills the cache."""

    def __init__(self, load: WeightLoader, name: str, spec: DecoderSpec, inputs: int, *, queries: bool = True) -> None:
        dim = spec.head_dim
        first_kv = load.group.shard(spec.num_kv_heads).start
        kv_size = kv_shape(spec, load.group).num_heads * dim
        query_width = dim * (1 + spec.is_gated)
        self.kernels = load.kernels
        self.gemma = spec.gemma
        self.kv_size = kv_size
        sizes = {f"{name}.q_proj": spec.num_heads * query_width} if queries else {}
        shares = [scaled(load.group.shard(spec.num_heads), query_width)] * queries
        for part in "k" if spec.gemma and spec.gemma.value_is_key else "kv":
            sizes[f"{name}.{part}_proj"] = spec.num_kv_heads * dim
            shares.append(slice(first_kv * dim, first_kv * dim + kv_size))

        head_order = None
        order = None
        features = torch.arange(sum(share.stop - share.start for share in shares))
        if spec.rope_interleaved:
            head_order = _rope_order(spec)
            order = torch.cat([features[:-kv_size].view(-1, dim)[:, head_order].flatten(), features[-kv_size:]])
        elif spec.is_gated:  # each head's query is followed by its gate
            order = torch.cat([features[: -2 * kv_size].view(-1, 2, dim)[:, 0].flatten(), features[-2 * kv_size :]])
        self.weight = load.linear(sizes, inputs, bias=spec.qkv_bias, shares=shares, order=order)
        self.qk_norms = None
        self.eps = load.norm_eps
        if spec.qk_norm:
            self.qk_norms = load.norm(f"{name}.q_norm", dim, head_order), load.norm(f"{name}.k_norm", dim, head_order)

    def __call__(self, x: Tensor, norm: Norm | None, rotary: Tensor, cache: KvCache, layout: AttentionLayout) -> Tensor:
        qkv = self.kernels.linear(x, self.weight, norm)
        if self.gemma:
            heads = qkv[:, -self.kv_size :].unflatten(1, (-1, cache.shape.head_dim))
            values = F.rms_norm(heads, heads.shape[-1:], eps=self.eps).flatten(1)
            qkv = torch.cat([qkv if self.gemma.value_is_key else qkv[:, : -self.kv_size], values], dim=1)
        return self.kernels.rope_and_cache(qkv, rotary, cache, layout, self.qk_norms)


class Attention:
    def __init__(
        self, load: WeightLoader, name: str, spec: DecoderSpec, window: int | None, inputs: int | None = None
    ) -> None:
        query_size = spec.num_heads * spec.head_dim
        share = scaled(load.group.shard(spec.num_heads), spec.head_dim)
        self.kernels = load.kernels
        self.sum = AllReduce(load.kernels, load.group)
        inputs = inputs or spec.hidden_size
        self.qkv = QkvProjection(load, name, spec, inputs)
        self.gate = None
        if spec.is_gated:
            gates = torch.arange(2 * query_size).view(-1, 2, spec.head_dim)[:, 1].flatten()[share]
            self.gate = load.linear({f"{name}.q_proj": 2 * query_size}, inputs, bias=spec.qkv_bias, order=gates)
        self.output = load.row_parallel_linear(
            f"{name}.o_proj", spec.hidden_size, query_size, share, bias=spec.output_bias
        )
        self.scale = spec.attention_scale
        self.window = window

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None,
        residual: Tensor | None,
        rotary: Tensor,
        cache: KvCache,
        layout: AttentionLayout,
    ) -> Tensor:
        queries = self.qkv(x, norm, rotary, cache, layout)
        mixed = self.kernels.attention(queries, cache, layout, self.scale, self.window)
        if self.gate is not None:
            mixed = mixed * self.kernels.linear(x, self.gate, norm).sigmoid()
        return self.sum(self.kernels.linear(mixed, self.output, residual=self.sum.once(residual)))


class LatentAttention:
    """MLA in its absorbed form, for prefill and decode alike: all heads attend over one cached latent.

    The matrices that would expand the latent into keys and values are applied to queries and outputs instead. Ranks
    divide the heads, and each caches the whole latent.
    """

    def __init__(self, load: WeightLoader, name: str, spec: DecoderSpec, latent: LatentSpec) -> None:
        hidden = spec.hidden_size
        heads = spec.num_heads
        plain = latent.plain_dim
        rank = latent.rank
        load = replace(load, norm_eps=latent.norm_eps)
        turned = _rope_order(spec)
        self.kernels = load.kernels
        self.scale = spec.attention_scale
        self.sum = AllReduce(load.kernels, load.group)
        own = load.group.shard(heads)
        up_size = plain + latent.value_dim

        self.query_down = self.query_norm = None
        if latent.query_rank:
            self.query_down = load.linear({f"{name}.q_a_proj": latent.query_rank}, hidden, bias=spec.qkv_bias)
            self.query_norm = load.norm(f"{name}.q_a_layernorm", latent.query_rank)
        width = plain + spec.head_dim
        features = torch.arange((own.stop - own.start) * width).view(-1, width)
        queries = {f"{name}.q_b_proj" if latent.query_rank else f"{name}.q_proj": heads * width}
        self.query_plain, self.query_turned = (
            load.linear(queries, latent.query_rank or hidden, shares=[scaled(own, width)], order=part.flatten())
            for part in (features[:, :plain], features[:, plain + turned])
        )

        self.key_latent, self.key_turned = (
            load.linear({f"{name}.kv_a_proj_with_mqa": rank + spec.head_dim}, hidden, bias=spec.qkv_bias, order=part)
            for part in (torch.arange(rank), rank + turned)
        )
        self.key_norm = load.norm(f"{name}.kv_a_layernorm", rank)
        up = load.weights.read(f"{name}.kv_b_proj.weight", heads * up_size, rank, rows=scaled(own, up_size)).split(
            up_size
        )
        self.key_up = load.kernels.pack_grouped(len(up), lambda head: up[head][:plain].T, int8=load.int8)
        self.value_up = load.kernels.pack_grouped(len(up), lambda head: up[head][plain:], int8=load.int8)
        self.output = load.row_parallel_linear(
            f"{name}.o_proj", hidden, heads * latent.value_dim, scaled(own, latent.value_dim), bias=spec.output_bias
        )

    def __call__(
        self, x: Tensor, norm: Norm | None, residual: Tensor, rotary: Tensor, cache: KvCache, layout: AttentionLayout
    ) -> Tensor:
        kernels = self.kernels
        linear = self.kernels.linear
        query, query_norm = (linear(x, self.query_down, norm), self.query_norm) if self.query_down else (x, norm)
        absorbed = kernels.grouped_linear(linear(query, self.query_plain, query_norm), self.key_up)
        key = linear(x, self.key_latent, norm), linear(x, self.key_turned, norm)
        queries = kernels.cache_latent(
            (absorbed, linear(query, self.query_turned, query_norm)), key, self.key_norm, rotary, cache, layout
        )
        mixed = kernels.attention(queries, cache, layout, self.scale, None)
        return self.sum(
            linear(kernels.grouped_linear(mixed, self.value_up), self.output, residual=self.sum.once(residual))
        )

    def fill_cache(
        self, x: Tensor, norm: Norm | None, rotary: Tensor, cache: KvCache, layout: AttentionLayout
    ) -> Tensor:
        """Like a `QkvProjection` without queries. The key stands in for the one query that the kernel needs."""
        key = self.kernels.linear(x, self.key_latent, norm), self.kernels.linear(x, self.key_turned, norm)
        return self.kernels.cache_latent(key, key, self.key_norm, rotary, cache, layout)
