"""How a kernel finds the cached entries that `kernels/sparse.py` describes, and the kernels that make them."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.interface import Norm
from spec_exec.kernels.sparse import Source
from spec_exec.kernels.triton.launch import (
    block_of,
    contiguous,
    follow_last_kernel,
    kernel,
    launched,
    next_power_of_two,
)
from spec_exec.kernels.triton.pointwise import normalised

_BLOCK_FEATURES = tl.constexpr(64)


class Paging(NamedTuple):
    """All that a kernel knows of a cache of entries when it is compiled."""

    page_size: int
    ratio: int
    per_page: int
    dim: int

    @classmethod
    def of(cls, source: Source) -> "Paging":
        cache = source.cache
        return cls(
            cache.page_size, cache.shape.ratio, cache.shape.entries_per_page(cache.page_size), cache.shape.head_dim
        )


def layer_norm(x: Tensor, norm: Norm, bias: Tensor) -> Tensor:
    out = torch.empty_like(x)
    width = x.shape[1]
    _layer_norm[(len(x),)](x, norm.gain, bias, out, eps=norm.eps, WIDTH=width, BLOCK=next_power_of_two(width))
    return out


def cache_entries(x: Tensor, source: Source) -> None:
    cache, layout = source
    _cache_entries[(len(x),)](
        *contiguous(x, layout.write_slots, layout.positions),
        cache.keys,
        largest=torch.finfo(cache.keys.dtype).max,
        PAGING=Paging.of(source),
        BLOCK=next_power_of_two(x.shape[1]),
    )


def compress(inputs: Source, position_bias: Tensor, dim: int) -> Tensor:
    cache, layout = inputs
    ratio, width = position_bias.shape
    out = position_bias.new_empty(len(layout.positions), dim)
    _compress[len(out), ceil_div(dim, _BLOCK_FEATURES.value)](
        cache.keys,
        *contiguous(layout.page_table, layout.sequence, layout.positions, layout.key_end, position_bias),
        out,
        num_pages=layout.page_table.shape[1],
        PAGING=Paging.of(inputs),
        RATIO=ratio,
        HALVES=width // dim,
        DIM=dim,
        BLOCK_MEMBERS=next_power_of_two(ratio * width // dim),
    )
    return out


@kernel
def find_entries(
    entries: tl.tensor, pages: tl.tensor, indices: tl.tensor, exists: tl.tensor, PAGING: tl.constexpr
) -> tl.tensor:
    """Returns a column of pointers to some of a sequence's entries. `pages` points to its row of the page table."""
    last_positions = (indices + 1) * PAGING.ratio - 1
    page = tl.load(pages + last_positions // PAGING.page_size, exists, 0)
    places = page * PAGING.per_page + last_positions % PAGING.page_size // PAGING.ratio
    return entries + places[:, None] * PAGING.dim


@launched
def _layer_norm(
    x: tl.tensor, gain: tl.tensor, bias: tl.tensor, out: tl.tensor, eps: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    follow_last_kernel()
    columns = tl.arange(0, BLOCK)[None, :]
    exists = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x + offsets, exists, 0)
    centred = tl.where(exists, values - tl.sum(values) / WIDTH, 0)
    normed = normalised(centred, tl.load(gain + columns, exists, 0), eps, WIDTH)
    tl.store(out + offsets, normed + tl.load(bias + columns, exists, 0), exists)


@launched
def _cache_entries(
    x: tl.tensor,  # [rows, PAGING.dim]
    write_slots: tl.tensor,  # [rows]
    positions: tl.tensor,  # [rows]
    entries: tl.tensor,  # out
    largest: float,
    PAGING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow_last_kernel()
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(write_slots + row)
    features = tl.arange(0, BLOCK)
    is_written = (features < PAGING.dim) & (slot >= 0) & ((tl.load(positions + row) + 1) % PAGING.ratio == 0)
    values = tl.load(x + row * PAGING.dim + features, is_written, 0)
    values = tl.where(values > largest, largest, tl.where(values < -largest, -largest, values))
    place = slot // PAGING.page_size * PAGING.per_page + slot % PAGING.page_size // PAGING.ratio
    tl.store(entries + place * PAGING.dim + features, values, is_written)


@launched
def _compress(
    entries: tl.tensor,  # of [2, HALVES, DIM] features: the candidates, then the scores
    page_table: tl.tensor,  # [sequences, num_pages]
    sequences: tl.tensor,  # these three are [rows]
    positions: tl.tensor,
    key_end: tl.tensor,
    position_bias: tl.tensor,  # [RATIO, HALVES, DIM]
    out: tl.tensor,  # out: [rows, DIM]
    num_pages: int,
    PAGING: tl.constexpr,
    RATIO: tl.constexpr,
    HALVES: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
) -> None:
    """Pools a block of features over the group that a row ends."""
    follow_last_kernel()
    row = tl.program_id(0).to(tl.int64)
    features = block_of(1, _BLOCK_FEATURES)
    end = tl.load(positions + row) + 1
    pooled = tl.zeros([_BLOCK_FEATURES], tl.float32)
    if (tl.load(key_end + row) > 0) & (end % RATIO == 0):
        members = tl.arange(0, BLOCK_MEMBERS)
        indices = end - HALVES * RATIO + members
        exists = (members < HALVES * RATIO) & (indices >= 0)
        pages = page_table + tl.load(sequences + row) * num_pages
        columns = members[:, None] // RATIO * DIM + features[None, :]
        pointers = find_entries(entries, pages, indices, exists, PAGING) + columns
        is_read = exists[:, None] & (features[None, :] < DIM)
        biases = tl.load(position_bias + members[:, None] % RATIO * HALVES * DIM + columns, is_read, 0)
        scores = tl.where(is_read, tl.load(pointers + HALVES * DIM, is_read, 0).to(tl.float32) + biases, -1e30)
        weights = tl.exp(scores - tl.max(scores, 0)[None, :])
        pooled = tl.sum(weights * tl.load(pointers, is_read, 0).to(tl.float32), 0) / tl.sum(weights, 0)
    tl.store(out + row * DIM + features, pooled, features < DIM)
