"""The norm of each head, RoPE, and the write to the KV cache, in one kernel.

A *pair* is one head of one row, and a program takes a block of pairs. RoPE rotates a head's first `2 * HALF` features:
feature i together with feature `i + HALF`, its *partner*. A row of `rotary` holds `HALF` cosines, then `HALF` sines.
"""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.interface import KvCache, Latent, Norm
from spec_exec.kernels.triton.float8 import as_loadable, to_e4m3
from spec_exec.kernels.triton.launch import block_of, follow_last_kernel, kernel, launched, next_power_of_two
from spec_exec.kernels.triton.pointwise import normalised

_ELEMENTS_PER_PROGRAM = 2048


def rotate(x: Tensor, rotary: Tensor, head_dim: int, last_pairs: bool) -> Tensor:
    """Returns `x` with each head rotated."""
    out = torch.empty_like(x, dtype=torch.float32)
    block_dim = next_power_of_two(head_dim)
    block_pairs = max(1, _ELEMENTS_PER_PROGRAM // block_dim)
    _rotate[(ceil_div(x.numel() // head_dim, block_pairs),)](
        x,
        rotary,
        out,
        num_rows=len(x),
        LAST_PAIRS=last_pairs,
        HEADS=x.shape[1] // head_dim,
        DIM=head_dim,
        HALF=rotary.shape[1] // 2,
        BLOCK_PAIRS=block_pairs,
        BLOCK_DIM=block_dim,
    )
    return out


def rope_and_cache(
    qkv: Tensor,
    rotary: Tensor,
    cache: KvCache,
    write_slots: Tensor,
    norms: tuple[Norm, Norm] | None,
    normalises_values: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Normalises and rotates the query and key heads, caches the keys and values, and returns the queries."""
    num_rows = len(qkv)
    head_dim = cache.shape.head_dim
    num_kv_heads = cache.shape.num_heads
    num_qkv_heads = qkv.shape[1] // head_dim
    num_heads = num_qkv_heads - 2 * num_kv_heads
    queries = qkv.new_empty(num_rows, num_heads * head_dim, dtype=dtype)

    query_gain = None
    key_gain = None
    query_eps = 0.0
    key_eps = 0.0
    if norms is not None:
        query_norm, key_norm = norms
        query_gain = query_norm.gain
        key_gain = key_norm.gain
        query_eps = query_norm.eps
        key_eps = key_norm.eps

    block_dim = next_power_of_two(head_dim)
    block_pairs = max(1, _ELEMENTS_PER_PROGRAM // block_dim)
    _rope_and_cache[(ceil_div(num_rows * num_qkv_heads, block_pairs),)](
        qkv,
        rotary,
        write_slots,
        queries,
        as_loadable(cache.keys),
        as_loadable(cache.values),
        query_gain,
        key_gain,
        query_eps=query_eps,
        key_eps=key_eps,
        num_rows=num_rows,
        query_max=torch.finfo(dtype).max,
        cache_max=torch.finfo(cache.keys.dtype).max,
        NORMALISES_VALUES=normalises_values,
        HEADS=num_heads,
        KV_HEADS=num_kv_heads,
        DIM=head_dim,
        HALF=rotary.shape[1] // 2,
        BLOCK_PAIRS=block_pairs,
        BLOCK_DIM=block_dim,
    )
    return queries


def cache_latent(
    queries: Latent, key: Latent, norm: Norm, rotary: Tensor, cache: KvCache, write_slots: Tensor, dtype: torch.dtype
) -> Tensor:
    """Caches MLA's normalised latent with its rotated part, and returns the queries, rotated and joined likewise."""
    q_latent, q_pe = queries
    kv_latent, k_pe = key
    num_rows = len(rotary)
    kv_lora_rank = cache.shape.value_dim
    num_heads = q_latent.shape[1] // kv_lora_rank
    half = rotary.shape[1] // 2
    joined = rotary.new_empty(num_rows, num_heads * cache.shape.head_dim, dtype=dtype)

    num_pairs = num_rows * (num_heads + 1)  # a row's key counts as one more head
    block_rank = next_power_of_two(kv_lora_rank)
    block_pairs = max(1, _ELEMENTS_PER_PROGRAM // block_rank)
    _cache_latent[(ceil_div(num_pairs, block_pairs),)](
        q_latent,
        q_pe,
        kv_latent,
        k_pe,
        norm.gain,
        rotary,
        write_slots,
        joined,
        as_loadable(cache.keys),
        num_rows=num_rows,
        eps=norm.eps,
        query_max=torch.finfo(dtype).max,
        cache_max=torch.finfo(cache.keys.dtype).max,
        HEADS=num_heads,
        RANK=kv_lora_rank,
        HALF=half,
        BLOCK_PAIRS=block_pairs,
        BLOCK_RANK=block_rank,
        BLOCK_ROPE=next_power_of_two(2 * half),
    )
    return joined


@kernel
def _partners(features: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Returns the feature that each one is rotated with. A feature that RoPE leaves alone is its own partner."""
    return tl.where(features < 2 * HALF, (features + HALF) % (2 * HALF), features)


@kernel
def _rotated(
    x: tl.tensor,
    partner: tl.tensor,  # the value of each feature's partner
    rotary_ptrs: tl.tensor,  # to each pair's row of `rotary`
    features: tl.tensor,
    is_rotated: tl.tensor,
    HALF: tl.constexpr,
) -> tl.tensor:
    """Returns `x` with RoPE applied wherever `is_rotated`."""
    cos = tl.load(rotary_ptrs + features % HALF, is_rotated, 1)
    sin = tl.load(rotary_ptrs + HALF + features % HALF, is_rotated, 0)
    signed_partner = tl.where(features < HALF, -partner, partner)
    return tl.where(is_rotated, x * cos + signed_partner * sin, x)


@kernel
def _store_saturated(pointers: tl.tensor, x: tl.tensor, is_stored: tl.tensor, largest: float) -> None:
    """Stores `x`, clamped to the finite range of its new type. NaN stays NaN, so that it is reported. Bytes are FP8."""
    x = tl.where(x > largest, largest, tl.where(x < -largest, -largest, x))
    if pointers.dtype.element_ty == tl.uint8:
        x = to_e4m3(x)
    tl.store(pointers, x, is_stored)


@kernel
def _has_nan(x: tl.tensor) -> tl.tensor:
    """Returns, as a column, whether each row of `x` holds a NaN."""
    return tl.max((x != x).to(tl.int32), 1)[:, None] > 0


@launched
def _rotate(
    x: tl.tensor,  # [num_rows, HEADS, DIM]
    rotary: tl.tensor,  # [num_rows, 2 * HALF]
    out: tl.tensor,  # out: like `x`
    num_rows: int,
    LAST_PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    follow_last_kernel()
    pairs = block_of(0, BLOCK_PAIRS)[:, None]
    features = tl.arange(0, BLOCK_DIM)[None, :]
    rows = pairs // HEADS
    exists = (rows < num_rows) & (features < DIM)
    # `places` is where each feature would be if the rotated ones came first, as two halves.
    if LAST_PAIRS:
        within = features - (DIM - 2 * HALF)
        places = tl.where(within >= 0, within // 2 + within % 2 * HALF, DIM)
        partners = tl.where(within >= 0, features + 1 - within % 2 * 2, features)
    else:
        places = features
        partners = _partners(features, HALF)
    own = tl.load(x + pairs * DIM + features, exists, 0).to(tl.float32)
    partner = tl.load(x + pairs * DIM + partners, exists, 0).to(tl.float32)
    rotated = _rotated(own, partner, rotary + rows * 2 * HALF, places, exists & (places < 2 * HALF), HALF)
    tl.store(out + pairs * DIM + features, rotated, exists)


@launched
def _rope_and_cache(
    qkv: tl.tensor,  # [num_rows, HEADS + 2 * KV_HEADS, DIM]: the query heads, the key heads, then the value heads
    rotary: tl.tensor,  # [num_rows, 2 * HALF]
    write_slots: tl.tensor,  # [num_rows]; -1 for a row that is not cached
    queries: tl.tensor,  # out: [num_rows, HEADS, DIM]
    keys: tl.tensor,  # out: [cache slots, KV_HEADS, DIM]
    values: tl.tensor,  # out: [cache slots, KV_HEADS, DIM]
    query_gain: tl.tensor | None,  # [DIM]; `None` if heads are not normalised
    key_gain: tl.tensor,  # [DIM]; `None` along with `query_gain`
    query_eps: float,
    key_eps: float,
    num_rows: int,
    query_max: float,
    cache_max: float,
    NORMALISES_VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Takes query, key and value heads alike, and tells them apart with masks."""
    follow_last_kernel()
    pairs = block_of(0, BLOCK_PAIRS)[:, None]
    features = tl.arange(0, BLOCK_DIM)[None, :]
    rows = pairs // (HEADS + 2 * KV_HEADS)
    heads = pairs % (HEADS + 2 * KV_HEADS)
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS
    exists = (rows < num_rows) & (features < DIM)

    # Normalise and rotate the queries and keys. Each feature loads, and normalises, its own copy of its partner.
    partners = _partners(features, HALF)
    x = tl.load(qkv + pairs * DIM + features, exists, 0)
    partner = tl.load(qkv + pairs * DIM + partners, exists, 0)
    if query_gain is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + tl.where(is_query, query_eps, key_eps))
        gain_ptrs = tl.where(is_query, query_gain, key_gain)
        value = x * inverse_rms if NORMALISES_VALUES else x
        x = tl.where(is_value, value, x * inverse_rms * tl.load(gain_ptrs + features, exists, 0))
        partner *= inverse_rms * tl.load(gain_ptrs + partners, exists, 0)
    rotary_ptrs = rotary + rows * 2 * HALF
    is_rotated = exists & ~is_value & (features < 2 * HALF)
    x = _rotated(x, partner, rotary_ptrs, features, is_rotated, HALF)

    # A value hands any NaN to its key; `KvCache` says why. The two may be in different programs, so the key looks.
    own_value = tl.load(qkv + (pairs + KV_HEADS) * DIM + features, exists & ~is_query & ~is_value, 0)
    x = tl.where(_has_nan(own_value) & (features == DIM - 1), float("nan"), x)
    x = tl.where(is_value & (x != x), 0, x)

    # Store each head where it belongs. `key_offsets` is right for a key, and `KV_HEADS` heads too far for a value.
    cache_slots = tl.load(write_slots + rows, rows < num_rows, -1)
    key_offsets = (cache_slots * KV_HEADS + heads - HEADS) * DIM + features
    is_cached = exists & (cache_slots >= 0) & ~is_query
    _store_saturated(queries + (rows * HEADS + heads) * DIM + features, x, exists & is_query, query_max)
    _store_saturated(keys + key_offsets, x, is_cached & ~is_value, cache_max)
    _store_saturated(values + key_offsets - KV_HEADS * DIM, x, is_cached & is_value, cache_max)


@launched
def _cache_latent(
    q_latent: tl.tensor,  # [num_rows, HEADS, RANK]
    q_pe: tl.tensor,  # [num_rows, HEADS, 2 * HALF]
    kv_latent: tl.tensor,  # [num_rows, RANK]
    k_pe: tl.tensor,  # [num_rows, 2 * HALF]
    gain: tl.tensor,  # [RANK]
    rotary: tl.tensor,  # [num_rows, 2 * HALF]
    write_slots: tl.tensor,  # [num_rows]; -1 for a row that is not cached
    queries: tl.tensor,  # out: [num_rows, HEADS, RANK + 2 * HALF]
    keys: tl.tensor,  # out: [cache slots, RANK + 2 * HALF]
    num_rows: int,
    eps: float,
    query_max: float,
    cache_max: float,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,  # `kv_lora_rank`
    HALF: tl.constexpr,  # half of `qk_rope_head_dim`
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    """Joins each head's latent part and its rotated part. A row's one key counts as its last head."""
    follow_last_kernel()
    pairs = block_of(0, BLOCK_PAIRS)[:, None]
    rows = pairs // (HEADS + 1)
    is_key = pairs % (HEADS + 1) == HEADS
    query_pairs = pairs - rows  # numbered without the keys, of which each earlier row has one
    cache_slots = tl.load(write_slots + rows, rows < num_rows, -1)
    is_stored = (rows < num_rows) & (~is_key | (cache_slots >= 0))
    key_ptrs = keys + cache_slots * (RANK + 2 * HALF)
    query_ptrs = queries + query_pairs * (RANK + 2 * HALF)

    # The latent part: a query's is copied, and a key's is normalised.
    features = tl.arange(0, BLOCK_RANK)[None, :]
    exists = is_stored & (features < RANK)
    in_ptrs = tl.where(is_key, kv_latent + rows * RANK, q_latent + query_pairs * RANK)
    x = tl.load(in_ptrs + features, exists, 0)
    gains = tl.load(gain + features, features < RANK, 0)
    x = tl.where(is_key, normalised(x, gains, eps, RANK), x)
    has_nan_value = is_key & _has_nan(x)  # the latent is the value too, so it hands any NaN to the rotary part
    x = tl.where(is_key & (x != x), 0, x)
    _store_saturated(key_ptrs + features, x, exists & is_key, cache_max)
    _store_saturated(query_ptrs + features, x, exists & ~is_key, query_max)

    # The rotary part.
    features = tl.arange(0, BLOCK_ROPE)[None, :]
    exists = is_stored & (features < 2 * HALF)
    in_ptrs = tl.where(is_key, k_pe + rows * 2 * HALF, q_pe + query_pairs * 2 * HALF)
    x = tl.load(in_ptrs + features, exists, 0)
    partner = tl.load(in_ptrs + _partners(features, HALF), exists, 0)
    x = _rotated(x, partner, rotary + rows * 2 * HALF, features, exists, HALF)
    x = tl.where(has_nan_value & (features == 2 * HALF - 1), float("nan"), x)
    _store_saturated(key_ptrs + RANK + features, x, exists & is_key, cache_max)
    _store_saturated(query_ptrs + RANK + features, x, exists & ~is_key, query_max)
