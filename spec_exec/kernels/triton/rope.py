"""The norm of each head, RoPE and the write to the KV cache, in one pass. A program takes some (row, head) pairs."""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.kernels.interface import KvCache, Latent, Norm
from spec_exec.kernels.triton.launch import block_of, blocks, kernel, power_of_two
from spec_exec.kernels.triton.pointwise import normalised

_TILE = 2048


def rope_and_cache(
    qkv: Tensor, rotary: Tensor, cache: KvCache, write_slots: Tensor, norms: tuple[Norm, Norm] | None
) -> Tensor:
    dim = cache.shape.head_dim
    kv_heads = cache.shape.num_heads
    dtype = cache.keys.dtype
    heads = qkv.shape[1] // dim
    width = power_of_two(dim)
    queries = qkv.new_empty(len(qkv), (heads - 2 * kv_heads) * dim, dtype=dtype)
    pairs = max(1, _TILE // width)
    gains = (norms[0].gain, norms[1].gain, norms[0].eps, norms[1].eps) if norms else (None, None, 0.0, 0.0)
    _rope_and_cache[(blocks(len(qkv) * heads, pairs),)](
        qkv, rotary, write_slots, queries, cache.keys, cache.values, *gains, len(qkv), torch.finfo(dtype).max,
        heads - 2 * kv_heads, kv_heads, dim, rotary.shape[1] // 2, pairs, width,
    )  # fmt: skip
    return queries


def cache_latent(
    queries: Latent, key: Latent, norm: Norm, rotary: Tensor, cache: KvCache, write_slots: Tensor
) -> Tensor:
    rank = cache.shape.value_dim
    half = rotary.shape[1] // 2
    dtype = cache.keys.dtype
    rows = len(rotary)
    heads = queries[0].shape[1] // rank
    width = power_of_two(rank)
    joined = rotary.new_empty(rows, heads * cache.shape.head_dim, dtype=dtype)
    pairs = max(1, _TILE // width)
    _cache_latent[(blocks(rows * (heads + 1), pairs),)](
        *queries, *key, norm.gain, rotary, write_slots, joined, cache.keys, rows, norm.eps, torch.finfo(dtype).max,
        heads, rank, half, pairs, width, power_of_two(2 * half),
    )  # fmt: skip
    return joined


@kernel
def _partners(features: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """The feature that each one is turned with; itself, if it is not turned."""
    return tl.where(features < 2 * HALF, (features + HALF) % (2 * HALF), features)


@kernel
def _turned(
    x: tl.tensor, partner: tl.tensor, rotary: tl.tensor, features: tl.tensor, turns: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    """`rotary` points at each pair's row."""
    cos = tl.load(rotary + features % HALF, turns, 1)
    sin = tl.load(rotary + HALF + features % HALF, turns, 0)
    return tl.where(turns, x * cos + tl.where(features < HALF, -partner, partner) * sin, x)


@kernel
def _saturated(x: tl.tensor, largest: float) -> tl.tensor:
    """NaN stays NaN, so that it is reported."""
    return tl.where(x > largest, largest, tl.where(x < -largest, -largest, x))


@kernel
def _rope_and_cache(
    qkv: tl.tensor, rotary: tl.tensor, write_slots: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    query_gain: tl.tensor | None, key_gain: tl.tensor, query_eps: float, key_eps: float, num_rows: int, largest: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    PAIRS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    pairs = block_of(0, PAIRS)[:, None]
    features = tl.arange(0, WIDTH)[None, :]
    rows = pairs // (HEADS + 2 * KV_HEADS)
    heads = pairs % (HEADS + 2 * KV_HEADS)
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS
    exists = (rows < num_rows) & (features < DIM)
    partners = _partners(features, HALF)
    x = tl.load(qkv + pairs * DIM + features, exists, 0)
    partner = tl.load(qkv + pairs * DIM + partners, exists, 0)
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + tl.where(is_query, query_eps, key_eps))
        gains = tl.where(is_query, query_gain, key_gain)
        x = tl.where(is_value, x, x * scale * tl.load(gains + features, exists, 0))
        partner *= scale * tl.load(gains + partners, exists, 0)
    x = _turned(x, partner, rotary + rows * 2 * HALF, features, exists & ~is_value & (features < 2 * HALF), HALF)

    x = _saturated(x, largest)
    slots = tl.load(write_slots + rows, rows < num_rows, -1)
    places = (slots * KV_HEADS + heads - HEADS) * DIM + features
    is_cached = exists & (slots >= 0) & ~is_query
    tl.store(queries + (rows * HEADS + heads) * DIM + features, x, exists & is_query)
    tl.store(keys + places, x, is_cached & ~is_value)
    tl.store(values + places - KV_HEADS * DIM, x, is_cached & is_value)


@kernel
def _cache_latent(
    query_latent: tl.tensor, query_turned: tl.tensor, key_latent: tl.tensor, key_turned: tl.tensor, gain: tl.tensor,
    rotary: tl.tensor, write_slots: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    num_rows: int, eps: float, largest: float, HEADS: tl.constexpr, RANK: tl.constexpr, HALF: tl.constexpr,
    PAIRS: tl.constexpr, WIDTH: tl.constexpr, TURNED_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A row's key counts as its last head."""
    pairs = block_of(0, PAIRS)[:, None]
    rows = pairs // (HEADS + 1)
    is_key = pairs % (HEADS + 1) == HEADS
    query = pairs - rows
    slots = tl.load(write_slots + rows, rows < num_rows, -1)
    is_wanted = (rows < num_rows) & (~is_key | (slots >= 0))
    out = tl.where(is_key, keys + slots * (RANK + 2 * HALF), queries + query * (RANK + 2 * HALF))

    features = tl.arange(0, WIDTH)[None, :]
    exists = is_wanted & (features < RANK)
    source = tl.where(is_key, key_latent + rows * RANK, query_latent + query * RANK)
    x = tl.load(source + features, exists, 0)
    x = tl.where(is_key, normalised(x, tl.load(gain + features, features < RANK, 0), eps, RANK), x)
    tl.store(out + features, _saturated(x, largest), exists)

    features = tl.arange(0, TURNED_WIDTH)[None, :]
    exists = is_wanted & (features < 2 * HALF)
    source = tl.where(is_key, key_turned + rows * 2 * HALF, query_turned + query * 2 * HALF)
    x = tl.load(source + features, exists, 0)
    partner = tl.load(source + _partners(features, HALF), exists, 0)
    x = _turned(x, partner, rotary + rows * 2 * HALF, features, exists, HALF)
    tl.store(out + RANK + features, _saturated(x, largest), exists)
