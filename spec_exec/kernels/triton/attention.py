"""Paged attention over ragged rows, with the online softmax of FlashAttention (Dao et al., 2022).

A *pair* is one query head of one row. A program takes one KV head, and a tile of one sequence's pairs that share that
head, so a verification reads its keys once for all its rows. If that leaves SMs idle, the keys are *split* between
programs, which take the blocks of keys in turn, and a second kernel merges the splits. So one launch, and one graph,
serves every length of context.

A block of keys lies at a fixed position. To be row-invariant, attention also has a fixed tile and a fixed number of
splits. Where one program for each split would be too many, one takes them all in turn, and merges them as it goes.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.interface import AttentionLayout, KvCache
from spec_exec.kernels.triton.float8 import as_loadable, from_e4m3
from spec_exec.kernels.triton.launch import (
    block_of,
    find_tile,
    follow_last_kernel,
    kernel,
    launched,
    next_power_of_two,
    ragged_tiles,
)

MAX_SPLITS = 32
_INVARIANT_SPLITS = 8
_KEY_BLOCK_BYTES = 16 << 10  # keeps a program within the 99 KB of shared memory that the smaller GPUs have
_MAX_BLOCK_KEYS = 64
_MIN_DOT = 16  # the least extent that `tl.dot` takes in any dimension
LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # finite, so that the difference of two is not NaN


def attention(
    queries: Tensor,
    cache: KvCache,
    layout: AttentionLayout,
    *,
    starts: Tensor,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    num_processors: int,
    is_row_invariant: bool,
) -> Tensor:
    """Returns the `[rows, heads * value_dim]` attention of `queries` over the cache.

    `starts` holds each sequence's first row, and then the number of rows.
    """
    shape = cache.shape
    num_rows = len(queries)
    num_sequences = len(layout.page_table)
    num_heads = queries.shape[1] // shape.head_dim
    num_kv_heads = shape.num_heads
    heads_per_kv = num_heads // num_kv_heads
    value_dim = shape.value_dim
    rope_dim = shape.head_dim - value_dim  # with MLA, the features that a key has beyond its value; else 0

    # Size the blocks. The tile of pairs is the smallest one if that holds an average sequence's.
    block_dim = next_power_of_two(value_dim, at_least=_MIN_DOT)
    keys_that_fit = _KEY_BLOCK_BYTES // (block_dim * queries.itemsize)
    block_keys = min(_MAX_BLOCK_KEYS, max(_MIN_DOT, keys_that_fit))
    pairs_per_kv = num_rows * heads_per_kv
    pairs_per_sequence = ceil_div(pairs_per_kv, num_sequences)
    block_pairs = _MIN_DOT if pairs_per_sequence <= _MIN_DOT and not is_row_invariant else block_keys
    num_tiles = ragged_tiles(pairs_per_kv, num_sequences, block_pairs)

    # Split the keys until each SM has about two programs with work to do.
    num_busy_programs = max(num_sequences, pairs_per_kv // block_pairs) * num_kv_heads
    programs_per_tile = min(MAX_SPLITS, max(1, 2 * num_processors // num_busy_programs))
    num_splits = programs_per_tile
    if is_row_invariant:
        num_splits = _INVARIANT_SPLITS
        programs_per_tile = num_splits if programs_per_tile > 1 else 1

    out = queries.new_empty(num_rows, num_heads * value_dim)
    split_outs = out  # a program that takes all of a tile's splits writes the result itself
    log_sums = None
    if programs_per_tile > 1:
        split_outs = out.new_empty(num_rows * num_heads, num_splits, value_dim, dtype=torch.float32)
        log_sums = split_outs.new_empty(num_rows * num_heads, num_splits)

    values = None if shape.latent_dim else as_loadable(cache.values)  # with MLA, a key holds its own value
    tree_start = None
    ancestors = None
    num_nodes = 0
    if layout.tree is not None:
        tree_start = layout.tree.start.contiguous()
        ancestors = layout.tree.ancestors.contiguous()
        num_nodes = ancestors.shape[1]

    _attend[num_tiles, num_kv_heads, programs_per_tile](
        queries,
        as_loadable(cache.keys),
        values,
        split_outs,
        log_sums,
        starts,
        layout.page_table.contiguous(),
        layout.positions.contiguous(),
        layout.key_end.contiguous(),
        tree_start,
        ancestors,
        sinks,
        num_sequences=num_sequences,
        num_pages=layout.page_table.shape[1],
        num_nodes=num_nodes,
        num_splits=num_splits,
        scale=scale * math.log2(math.e),
        MERGES=programs_per_tile < num_splits,
        WINDOW=window or 0,
        PAGE_SIZE=cache.page_size,
        KV_HEADS=num_kv_heads,
        HEADS_PER_KV=heads_per_kv,
        DIM=value_dim,
        ROPE_DIM=rope_dim,
        BLOCK_PAIRS=block_pairs,
        BLOCK_KEYS=block_keys,
        BLOCK_DIM=block_dim,
        BLOCK_ROPE=next_power_of_two(rope_dim, at_least=_MIN_DOT),
        num_warps=4 if block_dim <= 128 else 8,
        num_stages=2,
        enable_fp_fusion=not is_row_invariant,  # it could fuse other operations with `MERGES` than without
    )
    if log_sums is not None:
        merge_splits(split_outs, log_sums, out, block_dim)
    return out


def merge_splits(split_outs: Tensor, log_sums: Tensor, out: Tensor, block_dim: int) -> None:
    """Fills `out` from the `[pairs, splits, features]` results of the splits, and their denominators' logs."""
    num_pairs, num_splits, value_dim = split_outs.shape
    block_pairs = max(1, 128 // block_dim)
    _merge[(ceil_div(num_pairs, block_pairs),)](
        split_outs,
        log_sums,
        out,
        num_pairs=num_pairs,
        num_splits=num_splits,
        DIM=value_dim,
        BLOCK_PAIRS=block_pairs,
        BLOCK_SPLITS=_INVARIANT_SPLITS if num_splits <= _INVARIANT_SPLITS else MAX_SPLITS,
        BLOCK_DIM=block_dim,
        enable_fp_fusion=False,
    )


@launched
def _attend(
    queries: tl.tensor,  # [rows, heads, DIM + ROPE_DIM]
    keys: tl.tensor,  # [cache slots, KV_HEADS, DIM + ROPE_DIM]
    values: tl.tensor,  # [cache slots, KV_HEADS, DIM]; `None` with MLA
    out: tl.tensor,  # out: [rows, heads, splits, DIM]
    log_sums: tl.tensor | None,  # out: [rows, heads, splits], log2 of the softmax's denominator; `None` if unsplit
    starts: tl.tensor,  # [num_sequences + 1]
    page_table: tl.tensor,  # [num_sequences, num_pages]
    positions: tl.tensor,  # [rows]
    key_end: tl.tensor,  # [rows]
    tree_start: tl.tensor | None,  # [rows]; `None` without a tree
    ancestors: tl.tensor,  # [rows, num_nodes]; `None` without a tree
    sinks: tl.tensor | None,  # [heads]
    num_sequences: int,
    num_pages: int,
    num_nodes: int,
    num_splits: int,
    scale: float,  # includes log2(e), as the softmax is taken in base 2
    MERGES: tl.constexpr,  # whether this program takes all of several splits
    WINDOW: tl.constexpr,  # 0 for none
    PAGE_SIZE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
) -> None:
    """Attends from one tile of pairs over one split of their keys. The grid is (tiles, KV heads, splits).

    With MLA, a key is the latent, which is also its value, and then `ROPE_DIM` rotary features. Otherwise that is 0.
    """
    follow_last_kernel()
    sequence, first_pair, end_pair = find_tile(starts, num_sequences, HEADS_PER_KV, BLOCK_PAIRS)
    if first_pair >= end_pair:
        return
    kv_head = tl.program_id(1)
    own_split = tl.program_id(2)

    # Load the tile's queries. `kv_pairs` numbers the pairs of this KV head alone, and `pairs` those of all heads.
    kv_pairs = first_pair + tl.arange(0, BLOCK_PAIRS)
    features = tl.arange(0, BLOCK_DIM)[None, :]
    rope_features = tl.arange(0, BLOCK_ROPE)[None, :]
    rows = kv_pairs // HEADS_PER_KV
    exists = kv_pairs < end_pair
    pairs = (rows * KV_HEADS + kv_head) * HEADS_PER_KV + kv_pairs % HEADS_PER_KV
    query_ptrs = queries + pairs[:, None] * (DIM + ROPE_DIM)
    query = tl.load(query_ptrs + features, exists[:, None] & (features < DIM), 0)
    if ROPE_DIM > 0:
        q_pe = tl.load(query_ptrs + DIM + rope_features, exists[:, None] & (rope_features < ROPE_DIM), 0)

    # Each row sees the keys from its entry of `lows` up to its entry of `highs`, which is 0 for padding.
    highs = tl.load(key_end + rows, exists, 0).to(tl.int32)
    lows = tl.zeros([BLOCK_PAIRS], tl.int32)
    if WINDOW > 0:
        lows = tl.maximum(tl.load(positions + rows, exists, 0).to(tl.int32) + (1 - WINDOW), 0)
    if tree_start is not None:
        roots = tl.load(tree_start + rows, exists, 0).to(tl.int32)

    # Only the keys that some row sees are read, as other cache slots may hold NaN. Block b is in split b % num_splits.
    high = tl.max(highs)
    low = tl.min(tl.where(highs > 0, lows, high))
    stride = num_splits * BLOCK_KEYS
    origin = low // stride * stride

    top_log_sum = tl.full([BLOCK_PAIRS], NO_SCORE, tl.float32)  # these three are the state of `_add_split`
    total_weight = tl.zeros([BLOCK_PAIRS], tl.float32)
    total = tl.zeros([BLOCK_PAIRS, BLOCK_DIM], tl.float32)
    result = tl.zeros([BLOCK_PAIRS, BLOCK_DIM], tl.float32)
    log_sum = top_log_sum
    # A split without keys would change nothing, so merging stops at the last that has some.
    for turn in range(tl.minimum(num_splits, tl.cdiv(high - origin, BLOCK_KEYS)) if MERGES else 1):
        # The online softmax keeps each pair's largest score so far, and two sums that are relative to it.
        max_score = tl.full([BLOCK_PAIRS], NO_SCORE, tl.float32)
        weight_sum = tl.zeros([BLOCK_PAIRS], tl.float32)
        value_sum = tl.zeros([BLOCK_PAIRS, BLOCK_DIM], tl.float32)
        if sinks is not None:  # a sink counts as the first key of the first split
            has_sink = exists & (own_split + turn == 0)
            max_score = tl.where(has_sink, tl.load(sinks + pairs % (KV_HEADS * HEADS_PER_KV)) * LOG2_E, max_score)
            weight_sum = has_sink.to(tl.float32)
        for start in range(origin + (own_split + turn) * BLOCK_KEYS, high, stride):
            # Score a block of keys.
            index = start + tl.arange(0, BLOCK_KEYS)
            is_seen = (index >= low) & (index < high)
            pages = tl.load(page_table + sequence * num_pages + index // PAGE_SIZE, is_seen, 0)
            cache_slots = pages * PAGE_SIZE + index % PAGE_SIZE
            kv_offsets = (cache_slots * KV_HEADS + kv_head)[:, None] * (DIM + ROPE_DIM)
            is_read = is_seen[:, None] & (features < DIM)
            key = _load_cached(keys + kv_offsets + features, is_read, query.dtype)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if ROPE_DIM > 0:
                is_rope_read = is_seen[:, None] & (rope_features < ROPE_DIM)
                k_pe = _load_cached(keys + kv_offsets + DIM + rope_features, is_rope_read, query.dtype)
                scores = tl.dot(q_pe, tl.trans(k_pe), scores, input_precision="ieee")
                value = key
            else:
                value = _load_cached(values + kv_offsets + features, is_read, query.dtype)

            # Mask them. Of a tree's nodes, a row sees only its ancestors.
            is_visible = (index[None, :] >= lows[:, None]) & (index[None, :] < highs[:, None])
            if tree_start is not None:
                nodes = index[None, :] - roots[:, None]
                is_node = is_visible & (nodes >= 0) & (nodes < num_nodes)
                is_visible &= tl.load(ancestors + rows[:, None] * num_nodes + nodes, is_node, 1) != 0
            scores = tl.where(is_visible, scores * scale, -float("inf"))

            # Add them to the sums, which are first rescaled to the new maximum.
            new_max = tl.maximum(max_score, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max[:, None])
            rescale = tl.exp2(max_score - new_max)
            value_sum = tl.dot(weights.to(value.dtype), value, value_sum * rescale[:, None], input_precision="ieee")
            max_score = new_max
            weight_sum = weight_sum * rescale + tl.sum(weights, 1)

        log_sum = tl.where(weight_sum == 0, NO_SCORE, max_score + tl.log2(weight_sum))
        result = divided(value_sum, weight_sum)
        if MERGES:
            top_log_sum, total_weight, total = _add_split(top_log_sum, total_weight, total, log_sum, result)
    if MERGES:
        result = divided(total, total_weight)

    out_rows = pairs * tl.num_programs(2) + own_split
    result = tl.where(highs[:, None] > 0, result, 0)
    tl.store(out + out_rows[:, None] * DIM + features, result, exists[:, None] & (features < DIM))
    if log_sums is not None:
        tl.store(log_sums + out_rows, log_sum, exists)


@kernel
def _load_cached(pointers: tl.tensor, is_read: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns keys or values in `DTYPE`. A cache of bytes is in FP8."""
    cached = tl.load(pointers, is_read, 0)
    if cached.dtype == tl.uint8:
        cached = from_e4m3(cached)
    return cached.to(DTYPE)


@kernel
def divided(sums: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Returns `[pairs, features]` sums over their weights. A pair that saw no key has neither, and yields zeros."""
    return sums * (1 / tl.where(weights == 0, 1, weights))[:, None]


@kernel
def _add_split(
    top_log_sum: tl.tensor, total_weight: tl.tensor, total: tl.tensor, log_sum: tl.tensor, result: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Adds a split's result to a weighted sum, by its part of the softmax's denominator, and returns the new state.

    The weights are relative to the largest of those parts so far.
    """
    new_top = tl.maximum(top_log_sum, log_sum)
    rescale = tl.exp2(top_log_sum - new_top)
    weight = tl.exp2(log_sum - new_top)
    return new_top, total_weight * rescale + weight, total * rescale[:, None] + result * weight[:, None]


@launched
def _merge(
    split_outs: tl.tensor,  # [num_pairs, num_splits, DIM]
    log_sums: tl.tensor,  # [num_pairs, num_splits]
    out: tl.tensor,  # out: [num_pairs, DIM]
    num_pairs: int,
    num_splits: int,
    DIM: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Merges each pair's splits in order. The loop is unrolled, so that its loads do not wait for one another."""
    follow_last_kernel()
    pairs = block_of(0, BLOCK_PAIRS)
    features = tl.arange(0, BLOCK_DIM)[None, :]
    top_log_sum = tl.full([BLOCK_PAIRS], NO_SCORE, tl.float32)
    total_weight = tl.zeros([BLOCK_PAIRS], tl.float32)
    total = tl.zeros([BLOCK_PAIRS, BLOCK_DIM], tl.float32)
    for split in tl.static_range(BLOCK_SPLITS):
        entries = pairs * num_splits + split
        exists = (pairs < num_pairs) & (split < num_splits)
        log_sum = tl.load(log_sums + entries, exists, NO_SCORE)
        result = tl.load(split_outs + entries[:, None] * DIM + features, exists[:, None] & (features < DIM), 0)
        top_log_sum, total_weight, total = _add_split(top_log_sum, total_weight, total, log_sum, result)
    is_stored = (pairs[:, None] < num_pairs) & (features < DIM)
    tl.store(out + pairs[:, None] * DIM + features, divided(total, total_weight), is_stored)
