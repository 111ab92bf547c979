"""The kernels of sparse attention in Triton. `kernels/sparse.py` says what they compute.

Each row has its own entries, so a program of the attention takes one row and a tile of its heads, with the online
softmax. If that leaves SMs idle, the blocks of entries are split between programs, as in `attention.py`.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.interface import Norm
from spec_exec.kernels.sparse import Reading, Source, SparseKernels
from spec_exec.kernels.triton import entries, selection
from spec_exec.kernels.triton.attention import LOG2_E, MAX_SPLITS, NO_SCORE, divided, merge_splits
from spec_exec.kernels.triton.entries import Paging, find_entries
from spec_exec.kernels.triton.launch import contiguous, follow_last_kernel, kernel, launched, next_power_of_two

_BLOCK_HEADS = tl.constexpr(16)
_MIN_DOT = 16


class TritonSparseKernels(SparseKernels):
    """The sparse kernels of the GPU back end. With `num_processors` 0 it never splits, and so is row-invariant."""

    def __init__(self, num_processors: int) -> None:
        self._num_processors = num_processors

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
        return entries.layer_norm(x.contiguous(), norm, bias)

    def cache_entries(self, x: Tensor, source: Source) -> None:
        entries.cache_entries(x, source)

    def compress(self, inputs: Source, position_bias: Tensor, dim: int) -> Tensor:
        return entries.compress(inputs, position_bias, dim)

    def select(self, queries: Tensor, weights: Tensor, keys: Source, top_k: int) -> Tensor:
        return selection.select(queries, weights, keys, top_k)

    def attend(
        self, queries: Tensor, extra_queries: Tensor | None, reading: Reading, scale: float, sinks: Tensor | None
    ) -> Tensor:
        recent, window, distant, chosen = reading
        first = recent or distant
        last = distant or recent
        assert first is not None
        assert last is not None
        layout = first.layout
        value_dim = first.cache.shape.value_dim
        extra_dim = first.cache.shape.head_dim - value_dim
        num_rows = len(queries)
        num_heads = queries.shape[1] // value_dim
        head_tiles = ceil_div(num_heads, _BLOCK_HEADS.value)
        num_splits = min(MAX_SPLITS, max(1, self._num_processors // (num_rows * head_tiles)))
        block_dim = next_power_of_two(value_dim, at_least=_MIN_DOT)

        out = queries.new_empty(queries.shape, dtype=torch.float32)
        split_outs = out
        log_sums = None
        if num_splits > 1:
            split_outs = out.new_empty(num_rows * num_heads, num_splits, value_dim)
            log_sums = out.new_empty(num_rows * num_heads, num_splits)
        _attend_to_entries[num_rows, head_tiles, num_splits](
            queries.contiguous(),
            None if extra_queries is None else extra_queries.contiguous(),
            None if recent is None else recent.cache.keys,
            None if distant is None else distant.cache.keys,
            *contiguous(layout.page_table, last.layout.page_table, layout.sequence, layout.positions, layout.key_end),
            chosen,
            sinks,
            split_outs,
            log_sums,
            num_pages=layout.page_table.shape[1],
            scale=scale * math.log2(math.e),
            DTYPE=getattr(tl, str(first.cache.keys.dtype).removeprefix("torch.")),
            RECENT=Paging.of(first),
            DISTANT=Paging.of(last),
            WINDOW=window,
            TOP_K=0 if chosen is None else chosen.shape[1],
            HEADS=num_heads,
            DIM=value_dim,
            EXTRA_DIM=extra_dim,
            BLOCK_ENTRIES=32 if first.cache.keys.itemsize == 2 else _MIN_DOT,
            BLOCK_DIM=block_dim,
            BLOCK_EXTRA=next_power_of_two(extra_dim, at_least=_MIN_DOT),
            num_warps=8 if block_dim > 128 else 4,
            num_stages=2 if first.cache.keys.itemsize == 2 else 1,
        )
        if log_sums is not None:
            merge_splits(split_outs, log_sums, out, block_dim)
        return out


@kernel
def _add_block(
    query: tl.tensor,  # [heads, BLOCK_DIM]
    extra_query: tl.tensor,  # [heads, BLOCK_EXTRA]
    pointers: tl.tensor,  # [entries, 1]
    exists: tl.tensor,  # [entries]
    max_score: tl.tensor,
    weight_sum: tl.tensor,
    value_sum: tl.tensor,
    scale: float,
    DIM: tl.constexpr,
    EXTRA_DIM: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Adds a block of entries to the online softmax, and returns its new state."""
    features = tl.arange(0, query.shape[1])[None, :]
    values = tl.load(pointers + features, exists[:, None] & (features < DIM), 0)
    scores = tl.dot(query, tl.trans(values), input_precision="ieee")
    if EXTRA_DIM > 0:
        extra_features = tl.arange(0, extra_query.shape[1])[None, :]
        extras = tl.load(pointers + DIM + extra_features, exists[:, None] & (extra_features < EXTRA_DIM), 0)
        scores = tl.dot(extra_query, tl.trans(extras), scores, input_precision="ieee")
    scores = tl.where(exists[None, :], scores * scale, -float("inf"))

    new_max = tl.maximum(max_score, tl.max(scores, 1))
    weights = tl.exp2(scores - new_max[:, None])
    rescale = tl.exp2(max_score - new_max)
    value_sum = tl.dot(weights.to(values.dtype), values, value_sum * rescale[:, None], input_precision="ieee")
    return new_max, weight_sum * rescale + tl.sum(weights, 1), value_sum


@launched
def _attend_to_entries(
    queries: tl.tensor,  # [rows, HEADS, DIM]
    extra_queries: tl.tensor | None,  # [rows, HEADS, EXTRA_DIM]
    recent: tl.tensor | None,
    distant: tl.tensor | None,
    recent_table: tl.tensor,  # [sequences, num_pages]
    distant_table: tl.tensor,  # [sequences, num_pages]
    sequences: tl.tensor,  # these three are [rows]
    positions: tl.tensor,
    key_end: tl.tensor,
    chosen: tl.tensor | None,  # [rows, TOP_K] of the distant entries
    sinks: tl.tensor | None,  # [HEADS]
    out: tl.tensor,  # out: [rows, HEADS, splits, DIM]
    log_sums: tl.tensor | None,  # out: [rows, HEADS, splits]; `None` if unsplit
    num_pages: int,
    scale: float,  # includes log2(e)
    DTYPE: tl.constexpr,  # of the entries
    RECENT: tl.constexpr,
    DISTANT: tl.constexpr,
    WINDOW: tl.constexpr,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    EXTRA_DIM: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_EXTRA: tl.constexpr,
) -> None:
    """Attends from a tile of one row's heads over one split of its entries. The grid is (rows, tiles, splits)."""
    follow_last_kernel()
    row = tl.program_id(0).to(tl.int64)
    split = tl.program_id(2)
    heads = tl.program_id(1) * _BLOCK_HEADS + tl.arange(0, _BLOCK_HEADS)
    is_head = heads < HEADS
    pairs = (row * HEADS + heads)[:, None]
    features = tl.arange(0, BLOCK_DIM)[None, :]
    is_feature = is_head[:, None] & (features < DIM)
    query = tl.load(queries + pairs * DIM + features, is_feature, 0).to(DTYPE)
    extra = query
    if extra_queries is not None:
        columns = tl.arange(0, BLOCK_EXTRA)[None, :]
        extra = tl.load(extra_queries + pairs * EXTRA_DIM + columns, is_head[:, None] & (columns < EXTRA_DIM), 0).to(
            DTYPE
        )

    top = tl.full([_BLOCK_HEADS], NO_SCORE, tl.float32)
    total = tl.zeros([_BLOCK_HEADS], tl.float32)
    sums = tl.zeros([_BLOCK_HEADS, BLOCK_DIM], tl.float32)
    if sinks is not None:  # a sink counts as the first entry of the first split
        has_sink = is_head & (split == 0)
        top = tl.where(has_sink, tl.load(sinks + heads, is_head, 0) * LOG2_E, top)
        total = has_sink.to(tl.float32)

    first_page = tl.load(sequences + row) * num_pages
    end = tl.load(key_end + row).to(tl.int32)
    stride = tl.num_programs(2) * BLOCK_ENTRIES
    if recent is not None:
        start = tl.maximum(tl.load(positions + row).to(tl.int32) + (1 - WINDOW), 0)
        for first in range(start + split * BLOCK_ENTRIES, end, stride):
            indices = tl.arange(0, BLOCK_ENTRIES) + first
            pointers = find_entries(recent, recent_table + first_page, indices, indices < end, RECENT)
            top, total, sums = _add_block(
                query, extra, pointers, indices < end, top, total, sums, scale, DIM, EXTRA_DIM
            )
    if distant is not None:
        count = end // DISTANT.ratio
        if chosen is not None:
            count = tl.minimum(count, TOP_K)
        for first in range(split * BLOCK_ENTRIES, count, stride):
            indices = tl.arange(0, BLOCK_ENTRIES) + first
            exists = indices < count
            if chosen is not None:
                indices = tl.load(chosen + row * TOP_K + indices, exists, 0).to(tl.int32)
            pointers = find_entries(distant, distant_table + first_page, indices, exists, DISTANT)
            top, total, sums = _add_block(query, extra, pointers, exists, top, total, sums, scale, DIM, EXTRA_DIM)

    out_rows = (row * HEADS + heads) * tl.num_programs(2) + split
    tl.store(out + out_rows[:, None] * DIM + features, divided(sums, total), is_feature)
    if log_sums is not None:
        tl.store(log_sums + out_rows, tl.where(total == 0, NO_SCORE, top + tl.log2(total)), is_head)
