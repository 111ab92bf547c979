"""`IndexKernels` on Triton, with one kernel for each method. `kernels/indexing.py` says what they compute.

A program is one warp, so the thread that reads an entry of a table is also the one that writes it.
"""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.indexing import IndexKernels, Lengths
from spec_exec.kernels.ragged import Ragged
from spec_exec.kernels.triton.launch import block_of, contiguous, follow_last_kernel, launched

_BLOCK = tl.constexpr(32)


class TritonIndexKernels(IndexKernels):
    """The index arithmetic of the GPU back end."""

    def gather(self, tables: Sequence[Tensor], indices: Tensor) -> Sequence[Tensor]:
        count = indices.numel()
        outs = tuple(table.new_empty(indices.shape) for table in tables)
        _gather[_grid(count)](tuple(tables), indices.contiguous(), outs, num_indices=count, num_warps=1)
        return outs

    def row_bounds(
        self, lengths: Lengths, num_drafts: Tensor, slots: Tensor, min_rows: Tensor, max_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        fewest = torch.empty_like(slots)
        most = torch.empty_like(slots)
        _row_bounds[_grid(len(slots))](
            lengths,
            num_drafts,
            *contiguous(slots, min_rows, max_rows),
            fewest,
            most,
            num_requests=len(slots),
            num_warps=1,
        )
        return fewest, most

    def divide_rows(self, lengths: Tensor, num_rows: int) -> Ragged:
        rows = Ragged(
            lengths=lengths.contiguous(),
            starts=lengths.new_empty(len(lengths)),
            sequence=lengths.new_empty(num_rows),
            offset=lengths.new_empty(num_rows),
            live=lengths.new_empty(num_rows, dtype=torch.bool),
        )
        _divide_rows[_grid(max(1, num_rows))](
            rows.lengths,
            rows.starts,
            rows.sequence,
            rows.offset,
            rows.live,
            num_sequences=len(lengths),
            num_rows=num_rows,
            num_warps=1,
        )
        return rows

    def stored_rows(
        self, token_table: Tensor, slots: Tensor, rows: Ragged, start: Tensor, end: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        num_rows = len(rows.live)
        outs = (slots.new_empty(num_rows), slots.new_empty(num_rows), rows.live.new_empty(num_rows))
        _stored_rows[_grid(num_rows)](
            token_table,
            *contiguous(slots, start, end, rows.sequence, rows.offset, rows.live),
            *outs,
            num_rows=num_rows,
            num_columns=token_table.shape[1],
            num_warps=1,
        )
        return outs

    def causal_places(
        self, page_table: Tensor, page_size: int, sequence: Tensor, positions: Tensor, live: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        shape = positions.shape
        outs = (positions.new_empty(shape), positions.new_empty(shape), positions.new_empty(shape))
        _causal_places[_grid(positions.numel())](
            *contiguous(page_table, sequence, positions, live.expand(shape)),
            *outs,
            num_entries=positions.numel(),
            num_rows=len(sequence),
            num_pages=page_table.shape[1],
            PAGE_SIZE=page_size,
            num_warps=1,
        )
        return outs

    def append_tokens(
        self, token_table: Tensor, slots: Tensor, anchors: Tensor, tokens: Tensor, counts: Tensor
    ) -> None:
        _append_tokens[_grid(tokens.numel())](
            token_table,
            *contiguous(slots, anchors, tokens, counts),
            num_entries=tokens.numel(),
            num_tokens=tokens.shape[1],
            num_columns=token_table.shape[1],
            num_warps=1,
        )

    def advance(self, lengths: Lengths, slots: Tensor, num_rows: Tensor, counts: Tensor) -> None:
        _advance[_grid(len(slots))](lengths, *contiguous(slots, num_rows, counts), num_requests=len(slots), num_warps=1)


def _grid(count: int) -> tuple[int]:
    return (ceil_div(count, _BLOCK.value),)


@launched
def _gather(tables: tl.tuple, indices: tl.tensor, outs: tl.tuple, num_indices: int) -> None:
    follow_last_kernel()
    places = block_of(0, _BLOCK)
    exists = places < num_indices
    entries = tl.load(indices + places, exists, 0)
    for index in tl.static_range(len(tables)):
        tl.store(outs[index] + places, tl.load(tables[index] + entries, exists), exists)


@launched
def _row_bounds(
    lengths: Lengths,
    draft_counts: tl.tensor,  # [slots]
    slots: tl.tensor,  # the rest are [num_requests]
    min_rows: tl.tensor,
    max_rows: tl.tensor,
    out_fewest: tl.tensor,
    out_most: tl.tensor,
    num_requests: int,
) -> None:
    follow_last_kernel()
    requests = block_of(0, _BLOCK)
    exists = requests < num_requests
    slot = tl.load(slots + requests, exists, 0)
    is_unfinished = tl.load(lengths.num_tokens + slot) < tl.load(lengths.max_len + slot)
    at_hand = tl.where(is_unfinished, 1 + tl.load(draft_counts + slot), 0)
    tl.store(draft_counts + slot, 0, exists)
    low = tl.load(min_rows + requests, exists, 0)
    high = tl.load(max_rows + requests, exists, 0)
    fewest = tl.where(high > 0, tl.minimum(low, at_hand), low)
    tl.store(out_fewest + requests, fewest, exists)
    tl.store(out_most + requests, tl.maximum(fewest, tl.minimum(high, at_hand)), exists)


@launched
def _divide_rows(
    lengths: tl.tensor,  # [num_sequences]
    out_starts: tl.tensor,  # [num_sequences]
    out_sequence: tl.tensor,  # these three are [num_rows]
    out_offset: tl.tensor,
    out_live: tl.tensor,
    num_sequences: int,
    num_rows: int,
) -> None:
    """Finds, for a block of rows, how many sequences end at or before each, and how many rows those have."""
    follow_last_kernel()
    rows = block_of(0, _BLOCK)
    num_ended = tl.zeros([_BLOCK], tl.int64)
    start = tl.zeros([_BLOCK], tl.int64)
    total = tl.zeros((), tl.int64)
    for first in range(0, num_sequences, _BLOCK):
        sequences = first + tl.arange(0, _BLOCK)
        own_lengths = tl.load(lengths + sequences, sequences < num_sequences, 0)
        ends = total + tl.cumsum(own_lengths, 0)
        tl.store(out_starts + sequences, ends - own_lengths, (sequences < num_sequences) & (tl.program_id(0) == 0))
        has_ended = ends[None, :] <= rows[:, None]
        num_ended += tl.sum(has_ended.to(tl.int64), 1)
        start += tl.sum(tl.where(has_ended, own_lengths[None, :], 0), 1)
        total += tl.sum(own_lengths)

    exists = rows < num_rows
    tl.store(out_sequence + rows, tl.minimum(num_ended, num_sequences - 1), exists)
    tl.store(out_offset + rows, tl.where(rows < total, rows - start, 0), exists)
    tl.store(out_live + rows, rows < total, exists)


@launched
def _stored_rows(
    token_table: tl.tensor,  # [slots, num_columns]
    slots: tl.tensor,  # these three are [sequences]
    starts: tl.tensor,
    ends: tl.tensor,
    sequences: tl.tensor,  # the rest are [num_rows]
    offsets: tl.tensor,
    is_live: tl.tensor,
    out_tokens: tl.tensor,
    out_positions: tl.tensor,
    out_live: tl.tensor,
    num_rows: int,
    num_columns: int,
) -> None:
    follow_last_kernel()
    rows = block_of(0, _BLOCK)
    exists = rows < num_rows
    sequence = tl.load(sequences + rows, exists, 0)
    position = tl.load(starts + sequence) + tl.load(offsets + rows, exists, 0)
    live = (tl.load(is_live + rows, exists, 0) != 0) & (position < tl.load(ends + sequence))
    column = tl.minimum(tl.maximum(position, 0), num_columns - 1)
    token = tl.load(token_table + tl.load(slots + sequence) * num_columns + column, live, 0)
    tl.store(out_tokens + rows, token, exists)
    tl.store(out_positions + rows, position, exists)
    tl.store(out_live + rows, live, exists)


@launched
def _causal_places(
    page_table: tl.tensor,  # [sequences, num_pages]
    sequences: tl.tensor,  # [num_rows]
    positions: tl.tensor,  # the rest are [num_entries], which is `num_rows` for each pass
    is_live: tl.tensor,
    out_positions: tl.tensor,
    out_write_slots: tl.tensor,
    out_key_end: tl.tensor,
    num_entries: int,
    num_rows: int,
    num_pages: int,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Lays out a block of rows. One that lies outside its sequence's pages becomes padding, and so harms no other."""
    follow_last_kernel()
    entries = block_of(0, _BLOCK)
    exists = entries < num_entries
    position = tl.load(positions + entries, exists, 0)
    live = (tl.load(is_live + entries, exists, 0) != 0) & (position >= 0) & (position < num_pages * PAGE_SIZE)
    sequence = tl.load(sequences + entries % num_rows)
    page = tl.load(page_table + sequence * num_pages + position // PAGE_SIZE, live, 0)
    tl.store(out_positions + entries, tl.where(live, position, 0), exists)
    tl.store(out_write_slots + entries, tl.where(live, page * PAGE_SIZE + position % PAGE_SIZE, -1), exists)
    tl.store(out_key_end + entries, tl.where(live, position + 1, 0), exists)


@launched
def _append_tokens(
    token_table: tl.tensor,  # [slots, num_columns]
    slots: tl.tensor,  # [requests]
    anchors: tl.tensor,  # [requests]
    tokens: tl.tensor,  # [requests, num_tokens]
    counts: tl.tensor,  # [requests]
    num_entries: int,  # of `tokens`
    num_tokens: int,
    num_columns: int,
) -> None:
    follow_last_kernel()
    entries = block_of(0, _BLOCK)
    exists = entries < num_entries
    request = entries // num_tokens
    offset = entries % num_tokens
    position = tl.load(anchors + request, exists, 0) + 1 + offset
    is_written = (offset < tl.load(counts + request, exists, 0)) & (position < num_columns)
    token = tl.maximum(tl.load(tokens + entries, exists, 0), 0)
    tl.store(token_table + tl.load(slots + request, exists, 0) * num_columns + position, token, is_written)


@launched
def _advance(lengths: Lengths, slots: tl.tensor, row_counts: tl.tensor, counts: tl.tensor, num_requests: int) -> None:
    follow_last_kernel()
    requests = block_of(0, _BLOCK)
    exists = requests < num_requests
    slot = tl.load(slots + requests, exists, 0)
    num_tokens = tl.load(lengths.num_tokens + slot) + tl.load(counts + requests, exists, 0)
    num_run = tl.load(lengths.num_cached + slot) + tl.load(row_counts + requests, exists, 0)
    num_cached = tl.maximum(tl.minimum(num_run, num_tokens - 1), 0)
    tl.store(lengths.num_tokens + slot, num_tokens, exists)
    tl.store(lengths.num_cached + slot, num_cached, exists)
    tl.store(lengths.num_draft_cached + slot, tl.minimum(tl.load(lengths.num_draft_cached + slot), num_cached), exists)
