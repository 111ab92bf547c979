"""Every kernel in plain torch: the statement that other back ends are tested against, and the fallback.

No operation reads a value back or branches on one, so a step on these kernels can be traced.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.kernels import combinations, dequantising, philox
from spec_exec.kernels.combinations import Combination
from spec_exec.kernels.delta_net import DeltaNetKernels
from spec_exec.kernels.indexing import IndexKernels
from spec_exec.kernels.interface import AttentionLayout, Filters, Kernels, KvCache, KvShape, Latent, Norm, Router
from spec_exec.kernels.packed import GroupedWeight, LinearWeight
from spec_exec.kernels.quantised import Matrix, QuantisedMatrix
from spec_exec.kernels.sparse import SparseKernels
from spec_exec.kernels.streams import StreamKernels


class ReferenceKernels(Kernels):
    """The back end in plain torch. A matrix is `[out, in]`, and a cache is `[cache slots, heads, features]`."""

    name = "reference"

    def __init__(
        self, dtype: torch.dtype, num_threads: int, device: torch.device | None = None, *, has_fp8_cache: bool = False
    ) -> None:
        self.has_fp8_cache = has_fp8_cache
        self.indexing = IndexKernels()
        self.delta_net = DeltaNetKernels()
        self.sparse = SparseKernels()
        self.streams = StreamKernels()
        self.device = device or torch.device("cpu")
        self.dtype = dtype
        self.torch_threads = num_threads

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        return self.dtype

    def _allocate_grouped(self, count: int, like: Matrix, gated: bool) -> GroupedWeight:
        if isinstance(like, QuantisedMatrix):
            return GroupedWeight.of(like, gated, *dequantising.allocate(count, like, self.device))
        return GroupedWeight.of(like, gated, torch.empty(count, *like.shape, dtype=self.dtype, device=self.device))

    def _fill(self, weight: LinearWeight, matrix: Matrix) -> None:
        if isinstance(matrix, QuantisedMatrix):
            dequantising.fill(weight, matrix)
        else:
            weight.data.copy_(matrix)

    def _pack_bias(self, bias: Tensor, gated: bool) -> Tensor:
        return bias.to(self.device, torch.float32, copy=True)

    def allocate_kv(self, shape: KvShape, num_pages: int, page_size: int) -> KvCache:
        if shape.ratio:
            return self._allocate_entries(shape, num_pages, page_size)
        num_cache_slots = num_pages * page_size + 1  # padding rows, whose write slot is -1, write to the extra one
        keys = self.zeros((num_cache_slots, shape.num_heads, shape.head_dim), self.kv_dtype)
        values = self.zeros((num_cache_slots, shape.num_heads, shape.value_dim), self.kv_dtype)
        return KvCache(keys, values, shape, num_pages, page_size)

    def copy_kv(self, caches: Sequence[KvCache], sources: Tensor, destinations: Tensor) -> None:
        for cache in caches:
            # Both are read before either is written, since MLA's values may be a view of its keys.
            keys = cache.keys[sources]
            values = cache.values[sources]
            cache.keys[destinations] = keys
            cache.values[destinations] = values

    def embed(self, tokens: Tensor, table: LinearWeight) -> Tensor:
        if table.quantisation is not None:
            return dequantising.read_rows(table, tokens)
        return F.embedding(tokens, table.data).float()

    def linear(
        self, x: Tensor, weight: LinearWeight, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if norm is not None:
            x = self.rms_norm(x, norm)
        y = dequantising.matmul(x.to(self.dtype), weight).float()
        if weight.bias is not None:
            y = y + weight.bias
        if weight.gated:
            y = _swiglu(y)
        return y if residual is None else residual + y

    def grouped_linear(
        self, x: Tensor, weight: GroupedWeight, choices: Tensor | None = None, may_skip: bool = False
    ) -> Tensor:
        inputs = x.view(len(x), -1, weight.in_features).to(self.dtype)  # [rows, 1 or k, in]
        count = len(weight.data)
        if choices is not None:  # every matrix is applied, since which of them are needed is data
            y = inputs.new_zeros(*choices.shape, weight.data.shape[1])
            for index in range(count):
                y = dequantising.matmul(inputs, weight.matrix(index)).where(choices[..., None] == index, y)
        elif weight.quantisation is None:
            y = torch.einsum("rki,koi->rko", inputs.expand(-1, count, -1), weight.data)
        else:
            parts = enumerate(inputs.expand(-1, count, -1).unbind(1))
            y = torch.stack([dequantising.matmul(part, weight.matrix(index)) for index, part in parts], dim=1)
        y = y.float()
        if weight.gated:
            y = _swiglu(y)
        return y.flatten(1)

    def route(self, logits: Tensor, router: Router, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid() if router.sigmoid else logits.softmax(-1)
        if router.sqrt_softplus:
            scores = F.softplus(logits).sqrt()
        ranks = scores if router.bias is None else scores + router.bias
        if router.top_groups < router.num_groups:
            ranks = _drop_weak_groups(ranks, router)
        best_first = ranks.argsort(descending=True, stable=True)
        choices = (best_first[:, : router.top_k] if given is None else given).sort().values
        weights = scores.gather(1, choices)
        if router.normalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return choices, weights * router.scale

    def mix(self, parts: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        total = (parts.view(*weights.shape, -1) * weights[..., None]).sum(1)
        return total if residual is None else residual + total

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        heads = torch.unflatten(x, -1, (-1, len(norm.gain)))
        y = (heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + norm.eps) * norm.gain).flatten(-2)
        return y if residual is None else residual + y

    def combine(self, combination: Combination, a: Tensor, b: Tensor | None = None) -> Tensor:
        return combinations.combine(combination, a, b)

    def take_rows(self, table: Tensor, choices: Tensor) -> Tensor:
        return table[choices].flatten(1)

    def rotary(self, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
        angles = positions[:, None] * inv_freq
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    def rotate(self, x: Tensor, rotary: Tensor, head_dim: int, last_pairs: bool = False) -> Tensor:
        heads = x.reshape(len(x), -1, head_dim)
        if not last_pairs:
            return _rotate(heads, rotary).flatten(1)
        kept, turned = heads.tensor_split([head_dim - rotary.shape[1]], dim=-1)
        halves = _rotate(torch.cat([turned[..., 0::2], turned[..., 1::2]], dim=-1), rotary).chunk(2, dim=-1)
        return torch.cat([kept, torch.stack(halves, dim=-1).flatten(2)], dim=-1).flatten(1)

    def rope_and_cache(
        self,
        qkv: Tensor,
        rotary: Tensor,
        cache: KvCache,
        layout: AttentionLayout,
        qk_norms: tuple[Norm, Norm] | None,
        normalises_values: bool = False,
    ) -> Tensor:
        heads = qkv.unflatten(1, (-1, cache.shape.head_dim))
        kv_heads = cache.shape.num_heads
        query_heads = heads.shape[1] - 2 * kv_heads
        queries, keys, values = heads.split([query_heads, kv_heads, kv_heads], dim=1)
        if qk_norms is not None:
            queries = self.rms_norm(queries, qk_norms[0])
            keys = self.rms_norm(keys, qk_norms[1])
            if normalises_values:
                values = F.rms_norm(values, values.shape[-1:], eps=qk_norms[1].eps)
        _write_cache(cache, layout, _rotate(keys, rotary), values)
        return _rotate(queries, rotary).flatten(1)

    def cache_latent(
        self, queries: Latent, key: Latent, norm: Norm, rotary: Tensor, cache: KvCache, layout: AttentionLayout
    ) -> Tensor:
        rows, rope_dim = rotary.shape
        latent_dim = cache.shape.value_dim

        def join(latent: Tensor, rope: Tensor) -> Tensor:
            rotated = _rotate(rope.view(rows, -1, rope_dim), rotary)
            return torch.cat([latent.view(rows, -1, latent_dim), rotated], dim=-1)

        key_latent, key_rope = key
        keys = join(self.rms_norm(key_latent, norm), key_rope)
        _write_cache(cache, layout, keys, values=keys[..., :latent_dim])
        return join(*queries).flatten(1)

    def attention(
        self,
        queries: Tensor,
        cache: KvCache,
        layout: AttentionLayout,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        page_size = cache.page_size
        index = torch.arange(layout.page_table.shape[1] * page_size, device=queries.device)  # [keys]
        cache_slots = layout.page_table[:, index // page_size] * page_size + index % page_size  # [sequences, keys]
        visible = _visible_keys(index, layout, window)

        # Below, r is a row, h a KV head, g one of that head's query heads, k a key and d a feature.
        grouped = queries.float().view(len(queries), cache.shape.num_heads, -1, cache.shape.head_dim) * scale
        output = grouped.new_zeros(*grouped.shape[:-1], cache.shape.value_dim)
        for sequence in range(len(cache_slots)):
            sees = visible & (layout.sequence == sequence)[:, None]  # [rows, keys]
            keys = cache.keys[cache_slots[sequence]].float()
            # Cache slots that no row sees may hold an earlier request's NaN, which a zero weight would not remove.
            values = cache.values[cache_slots[sequence]].float().where(sees.any(0)[:, None, None], 0)
            scores = torch.einsum("rhgd,khd->rhgk", grouped, keys)
            scores = scores.masked_fill(~sees[:, None, None], -math.inf)
            weights = scores.softmax(-1)
            if sinks is not None:  # the keys together get this share
                weights = weights * torch.sigmoid(scores.logsumexp(-1) - sinks.view(grouped.shape[1:3]))[..., None]
            attended = torch.einsum("rhgk,khd->rhgd", weights, values)
            output = attended.where(sees.any(1)[:, None, None, None], output)
        return output.flatten(1)

    def filter_logits(self, logits: Tensor, filters: Filters) -> Tensor:
        top, first_top = logits.max(-1, keepdim=True)
        scores = (logits - top) / filters.temperature[:, None]
        sampled = scores.where(scores >= _lowest_kept_score(scores, filters), -math.inf)
        greedy = torch.full_like(logits, -math.inf).scatter(1, first_top, 0.0)
        return sampled.where(filters.temperature[:, None] > 0, greedy).where(top.isfinite(), -math.inf)

    def gumbel_argmax(self, scores: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        noisy = scores + philox.gumbel(seeds, offsets, scores.shape[1])
        best, tokens = noisy.max(-1)
        return tokens.where(best.isfinite(), -1)

    def top_share(self, logits: Tensor, scales: Tensor, seeds: Tensor, offsets: Tensor) -> Tensor:
        noisy = logits + scales[:, None] * philox.gumbel(seeds, offsets, logits.shape[1])
        return noisy.softmax(-1).amax(-1).nan_to_num(0.0)


def _drop_weak_groups(ranks: Tensor, router: Router) -> Tensor:
    """Returns `[rows, experts]` ranks with -inf for the experts outside each row's best groups."""
    groups = ranks.view(len(ranks), router.num_groups, -1)
    group_scores = groups.topk(2).values.sum(-1)
    losers = group_scores.argsort(descending=True, stable=True)[:, router.top_groups :]
    return groups.scatter(1, losers[..., None].expand(-1, -1, groups.shape[2]), -math.inf).flatten(1)


def _swiglu(y: Tensor) -> Tensor:
    gate, up = y.chunk(2, dim=-1)
    return F.silu(gate) * up


def _rotate(heads: Tensor, rotary: Tensor) -> Tensor:
    """Applies RoPE to the leading features of `[rows, heads, features]`, pairing their first half with their second."""
    rotary_dim = rotary.shape[1]
    cos, sin = rotary[:, None].chunk(2, dim=-1)
    a, b = heads[..., :rotary_dim].chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, heads[..., rotary_dim:]], dim=-1)


def _write_cache(cache: KvCache, layout: AttentionLayout, keys: Tensor, values: Tensor) -> None:
    """Writes `[rows, heads, features]` keys and values. A value saturates, and hands any NaN to its key."""
    largest = torch.finfo(cache.keys.dtype).max
    keys = keys.clamp(-largest, largest)
    keys[..., -1].masked_fill_(values.isnan().any(-1), math.nan)
    values = values.clamp(-largest, largest).nan_to_num(0.0)
    cache.keys[layout.write_slots] = keys.to(cache.keys.dtype)
    cache.values[layout.write_slots] = values.to(cache.keys.dtype)


def _visible_keys(index: Tensor, layout: AttentionLayout, window: int | None) -> Tensor:
    """Returns a `[rows, keys]` mask of the keys that each row sees in its own sequence."""
    visible = index < layout.key_end[:, None]
    if window is not None:
        visible = visible & (index > layout.positions[:, None] - window)
    if layout.tree is not None:
        node = index - layout.tree.start[:, None]
        num_nodes = layout.tree.ancestors.shape[1]
        is_ancestor = layout.tree.ancestors.gather(1, node.clamp(0, num_nodes - 1))
        is_outside_tree = (node < 0) | (node >= num_nodes)
        visible = visible & (is_ancestor | is_outside_tree)
    return visible


def _lowest_kept_score(scores: Tensor, filters: Filters) -> Tensor:
    """Returns the lowest score that passes each row's filters, `[rows, 1]`. A row's best score is 0."""
    vocab_size = scores.shape[1]
    ranked = scores.sort(-1, descending=True).values

    top_k = filters.top_k.clamp(max=vocab_size).where(filters.top_k > 0, vocab_size)
    floor = torch.maximum(filters.min_p.log()[:, None], ranked.gather(1, top_k[:, None] - 1))

    # Top-p takes its share of the mass that min-p and top-k have left.
    top_p = filters.top_p[:, None]
    mass = ranked.exp().where(ranked >= floor, 0).double().cumsum(-1)
    last_kept = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
    return torch.maximum(floor, ranked.gather(1, last_kept)).where(top_p < 1, floor)
