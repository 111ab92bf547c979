"""Paged attention over ragged rows, with the online softmax of FlashAttention (Dao et al., 2022).

A program takes one KV head and a tile of one sequence's (row, grouped head) pairs, so a verification reads its keys
once for all its rows. If that leaves processors idle, the keys are split between programs. The bounds of the splits
are found on the device, so one launch, and one graph, serves every length of context.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.kernels.interface import AttentionLayout, KvCache
from spec_exec.kernels.triton.launch import block_of, blocks, find_tile, kernel, power_of_two, ragged_tiles

_MAX_SPLITS = 32
_KEY_TILE_BYTES = 16 << 10  # keeps a program within the 99 KB of shared memory that the smaller GPUs have
_LEAST_DOT = 16


def attention(
    queries: Tensor,
    cache: KvCache,
    layout: AttentionLayout,
    starts: Tensor,
    scale: float,
    window: int | None,
    num_processors: int,
) -> Tensor:
    """`starts` holds each sequence's first row, and then the number of rows."""
    shape = cache.shape
    num_rows = len(queries)
    num_sequences = len(layout.page_table)
    heads = queries.shape[1] // shape.head_dim
    dim = shape.value_dim
    width = power_of_two(shape.value_dim, _LEAST_DOT)
    group = heads // shape.num_heads
    widest = min(64, max(_LEAST_DOT, _KEY_TILE_BYTES // (width * queries.itemsize)))
    tile = min(widest, power_of_two(blocks(num_rows * group, num_sequences), _LEAST_DOT))
    num_tiles = ragged_tiles(num_rows * group, num_sequences, tile)
    busy = max(num_sequences, num_rows * group // tile) * shape.num_heads
    num_splits = min(_MAX_SPLITS, max(1, 2 * num_processors // busy))

    out = queries.new_empty(num_rows, heads * dim)
    parts = out
    log_sums = None
    if num_splits > 1:
        parts = out.new_empty(num_rows * heads, num_splits, dim, dtype=torch.float32)
        log_sums = parts.new_empty(num_rows * heads, num_splits)
    tree = layout.tree
    table = layout.page_table.contiguous()
    values = None if shape.latent_dim else cache.values
    mask = (tree.start.contiguous(), tree.ancestors.contiguous(), tree.ancestors.shape[1]) if tree else (None, None, 0)
    _attend[num_tiles, shape.num_heads, num_splits](
        queries, cache.keys, values, parts, log_sums, starts, num_sequences, table, table.shape[1],
        layout.positions.contiguous(), layout.key_end.contiguous(), *mask, scale * math.log2(math.e), window or 0,
        cache.page_size, shape.num_heads, group, dim, shape.head_dim - dim, tile, widest, width,
        power_of_two(shape.head_dim - dim, _LEAST_DOT), num_warps=4 if width <= 128 else 8, num_stages=2,
    )  # fmt: skip
    if log_sums is not None:
        pairs = max(1, 128 // width)
        _merge[(blocks(len(parts), pairs),)](
            parts, log_sums, out, len(parts), num_splits, dim, pairs, _MAX_SPLITS, width
        )
    return out


@kernel
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, out: tl.tensor, log_sums: tl.tensor | None,
    starts: tl.tensor, num_sequences: int, page_table: tl.tensor, num_pages: int,
    positions: tl.tensor, key_end: tl.tensor, tree_start: tl.tensor | None, ancestors: tl.tensor, num_nodes: int,
    scale: float, WINDOW: tl.constexpr, PAGE_SIZE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, EXTRA: tl.constexpr,
    TILE: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, EXTRA_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are in base 2. With MLA, a key is its own value and then `EXTRA` positional features."""
    sequence, first, end = find_tile(starts, num_sequences, GROUP, TILE)
    if first >= end:
        return
    head = tl.program_id(1)
    split = tl.program_id(2)
    num_splits = tl.num_programs(2)
    pairs = first + tl.arange(0, TILE)
    features = tl.arange(0, WIDTH)[None, :]
    extras = tl.arange(0, EXTRA_WIDTH)[None, :]
    rows = pairs // GROUP
    exists = pairs < end
    pairs = (rows * KV_HEADS + head) * GROUP + pairs % GROUP  # among all heads
    own = queries + pairs[:, None] * (DIM + EXTRA)
    query = tl.load(own + features, exists[:, None] & (features < DIM), 0)
    if EXTRA > 0:
        extra_query = tl.load(own + DIM + extras, exists[:, None] & (extras < EXTRA), 0)

    # Each row sees the keys from `lows` to `highs`. Slots outside all rows' bounds may hold NaN, and are never read.
    highs = tl.load(key_end + rows, exists, 0).to(tl.int32)
    lows = tl.zeros([TILE], tl.int32)
    if WINDOW > 0:
        lows = tl.maximum(tl.load(positions + rows, exists, 0).to(tl.int32) + (1 - WINDOW), 0)
    if tree_start is not None:
        roots = tl.load(tree_start + rows, exists, 0).to(tl.int32)
    high = tl.max(highs)
    low = tl.min(tl.where(highs > 0, lows, high))
    share = tl.cdiv(high - low, num_splits * KEYS) * KEYS
    low += split * share
    high = tl.minimum(high, low + share)

    top = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, WIDTH], tl.float32)
    for start in range(low, high, KEYS):
        index = start + tl.arange(0, KEYS)
        pages = tl.load(page_table + sequence * num_pages + index // PAGE_SIZE, index < high, 0)
        places = ((pages * PAGE_SIZE + index % PAGE_SIZE) * KV_HEADS + head)[:, None] * (DIM + EXTRA)
        is_read = (index < high)[:, None]
        key = tl.load(keys + places + features, is_read & (features < DIM), 0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if EXTRA > 0:
            extra_key = tl.load(keys + places + DIM + extras, is_read & (extras < EXTRA), 0)
            scores = tl.dot(extra_query, tl.trans(extra_key), scores, input_precision="ieee")
            value = key
        else:
            value = tl.load(values + places + features, is_read & (features < DIM), 0)

        sees = (index[None, :] >= lows[:, None]) & (index[None, :] < highs[:, None])
        if tree_start is not None:
            nodes = index[None, :] - roots[:, None]
            is_node = sees & (nodes >= 0) & (nodes < num_nodes)
            sees &= tl.load(ancestors + rows[:, None] * num_nodes + nodes, is_node, 1) != 0
        scores = tl.where(sees, scores * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        kept = tl.exp2(top - new_top)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * kept[:, None], input_precision="ieee")
        top = new_top
        total = total * kept + tl.sum(weights, 1)

    parts = pairs * num_splits + split
    total = tl.where(total == 0, 1, total)
    mixed = tl.where(highs[:, None] > 0, mixed / total[:, None], 0)
    tl.store(out + parts[:, None] * DIM + features, mixed, exists[:, None] & (features < DIM))
    if log_sums is not None:
        tl.store(log_sums + parts, top + tl.log2(total), exists)


@kernel
def _merge(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, num_pairs: int, num_splits: int,
    DIM: tl.constexpr, PAIRS: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    pairs = block_of(0, PAIRS)[:, None]
    splits = tl.arange(0, SPLITS)[None, :]
    features = tl.arange(0, WIDTH)
    places = pairs * num_splits + splits
    exists = (pairs < num_pairs) & (splits < num_splits)
    logs = tl.load(log_sums + places, exists, -1e30)
    weights = tl.exp2(logs - tl.max(logs, 1)[:, None])
    values = tl.load(parts + places[:, :, None] * DIM + features, exists[:, :, None] & (features < DIM), 0)
    mixed = tl.sum(values * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(out + pairs * DIM + features, mixed, (pairs < num_pairs) & (features < DIM))
