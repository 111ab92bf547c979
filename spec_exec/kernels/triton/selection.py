"""An indexer's choice of entries, in two kernels: one scores them all, and the next finds each row's best.

The second needs no sort. Scores are kept as integers that order as the floats do. Four histograms, one for each byte,
then find the lowest score that is chosen, and a last pass lists the entries that reach it.
"""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.kernels.sparse import NO_ENTRY, Source
from spec_exec.kernels.triton.entries import Paging, find_entries
from spec_exec.kernels.triton.launch import contiguous, follow_last_kernel, launched, next_power_of_two

_MAX_SCORES = 64 << 20  # that are held at once; more rows than that allows take turns
_SCORING_PROGRAMS = 1024  # about so many share the rows of one turn
_BLOCK_KEYS = tl.constexpr(64)
_BLOCK_SCORES = tl.constexpr(2048)
_NO_ENTRY = tl.constexpr(NO_ENTRY)
_MIN_DOT = 16


def select(queries: Tensor, weights: Tensor, keys: Source, top_k: int) -> Tensor:
    cache, layout = keys
    num_rows, num_heads = weights.shape
    num_pages = layout.page_table.shape[1]
    max_entries = max(1, num_pages * cache.page_size // cache.shape.ratio)
    rows_per_turn = min(num_rows, max(1, _MAX_SCORES // max_entries))
    scores = queries.new_empty(rows_per_turn, max_entries, dtype=torch.int32)
    selection = queries.new_empty(num_rows, top_k, dtype=torch.int64)
    tensors = contiguous(queries, weights, layout.page_table, layout.sequence, layout.key_end)

    for first_row in range(0, num_rows, rows_per_turn):
        count = min(rows_per_turn, num_rows - first_row)
        programs_per_row = max(1, min(_SCORING_PROGRAMS // count, max_entries // _BLOCK_KEYS.value))
        _score_entries[count, programs_per_row](
            *tensors,
            cache.keys,
            scores,
            num_earlier_rows=first_row,
            num_pages=num_pages,
            num_columns=max_entries,
            PAGING=Paging.of(keys),
            TOP_K=top_k,
            HEADS=num_heads,
            BLOCK_HEADS=next_power_of_two(num_heads, at_least=_MIN_DOT),
            BLOCK_DIM=next_power_of_two(cache.shape.head_dim, at_least=_MIN_DOT),
            num_stages=2,
        )
        _keep_best[(count,)](
            scores,
            layout.key_end.contiguous(),
            selection,
            num_earlier_rows=first_row,
            num_columns=max_entries,
            RATIO=cache.shape.ratio,
            TOP_K=top_k,
            num_warps=8,
        )
    return selection


@launched
def _score_entries(
    queries: tl.tensor,  # [rows, HEADS, PAGING.dim]
    weights: tl.tensor,  # [rows, HEADS]
    page_table: tl.tensor,  # [sequences, num_pages]
    sequences: tl.tensor,  # [rows]
    key_end: tl.tensor,  # [rows]
    entries: tl.tensor,
    scores: tl.tensor,  # out: [the turn's rows, num_columns], as unsigned integers
    num_earlier_rows: int,
    num_pages: int,
    num_columns: int,
    PAGING: tl.constexpr,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Scores some blocks of a row's entries. The row's programs take the blocks in turn."""
    follow_last_kernel()
    row = tl.program_id(0).to(tl.int64) + num_earlier_rows
    count = (tl.load(key_end + row) // PAGING.ratio).to(tl.int32)
    if count <= TOP_K:
        return
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    features = tl.arange(0, BLOCK_DIM)[None, :]
    is_feature = features < PAGING.dim
    query = tl.load(queries + (row * HEADS + heads) * PAGING.dim + features, (heads < HEADS) & is_feature, 0)
    query = query.to(entries.dtype.element_ty)
    weight = tl.load(weights + row * HEADS + heads, heads < HEADS, 0)
    pages = page_table + tl.load(sequences + row) * num_pages

    for first in range(tl.program_id(1) * _BLOCK_KEYS, count, tl.num_programs(1) * _BLOCK_KEYS):
        indices = tl.arange(0, _BLOCK_KEYS) + first
        exists = indices < count
        keys = tl.load(
            find_entries(entries, pages, indices, exists, PAGING) + features, exists[:, None] & is_feature, 0
        )
        products = tl.dot(query, tl.trans(keys), input_precision="ieee")
        score = tl.sum(weight * tl.where(products < 0, 0, products), 0)
        score = tl.where(score == score, tl.where(score == 0, 0, score), float("inf"))  # -0 ties with 0
        bits = score.to(tl.int32, bitcast=True)
        ordered = bits ^ (bits >> 31 | -0x80000000)
        tl.store(scores + tl.program_id(0).to(tl.int64) * num_columns + indices, ordered, exists)


@launched
def _keep_best(
    scores: tl.tensor,  # [the turn's rows, num_columns]
    key_end: tl.tensor,  # [rows]
    selection: tl.tensor,  # out: [rows, TOP_K]
    num_earlier_rows: int,
    num_columns: int,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    follow_last_kernel()
    row = tl.program_id(0).to(tl.int64) + num_earlier_rows
    count = (tl.load(key_end + row) // RATIO).to(tl.int32)
    own_scores = scores + tl.program_id(0).to(tl.int64) * num_columns
    own_selection = selection + row * TOP_K
    offsets = tl.arange(0, _BLOCK_SCORES)
    if count <= TOP_K:
        for first in range(0, TOP_K, _BLOCK_SCORES):
            indices = offsets + first
            tl.store(own_selection + indices, tl.where(indices < count, indices, _NO_ENTRY), indices < TOP_K)
        return

    # `lowest` gains a byte in each round. `num_wanted` counts the places left for the scores that start with it.
    digits = tl.arange(0, 256)
    lowest = tl.zeros((), tl.int64)
    num_wanted = tl.full((), TOP_K, tl.int32)
    for byte in tl.static_range(3, -1, -1):
        counts = tl.zeros([256], tl.int32)
        for first in range(0, count, _BLOCK_SCORES):
            own = tl.load(own_scores + offsets + first, offsets + first < count, 0).to(tl.int64) & 0xFFFFFFFF
            leading = own >> 8 * byte
            counts += tl.histogram(tl.where(leading >> 8 == lowest, leading & 255, 0).to(tl.int32), 256)
        # The digit 0 also counts scores that are out of the race, which is harmless, as it is the last resort.
        num_above = tl.sum(counts) - tl.cumsum(counts, 0)
        digit = tl.min(tl.where(num_above < num_wanted, digits, 255))
        num_wanted -= tl.sum(tl.where(digits == digit, num_above, 0))
        lowest = lowest * 256 + digit

    num_listed = tl.zeros((), tl.int32)
    for first in range(0, count, _BLOCK_SCORES):
        indices = offsets + first
        own = tl.load(own_scores + indices, indices < count, 0).to(tl.int64) & 0xFFFFFFFF
        ties = ((own == lowest) & (indices < count)).to(tl.int32)
        is_chosen = (own > lowest) | ((ties > 0) & (tl.cumsum(ties, 0) <= num_wanted))
        tl.store(own_selection + num_listed + tl.cumsum(is_chosen.to(tl.int32), 0) - 1, indices, is_chosen)
        num_listed += tl.sum(is_chosen.to(tl.int32))
        num_wanted -= tl.sum(ties)
