"""A mixture of experts without a read on the host: the grid is sized for the worst case, and spare programs leave."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.kernels.interface import GroupedWeight, Router
from spec_exec.kernels.triton.launch import block_of, blocks, find_tile, kernel, power_of_two, ragged_tiles
from spec_exec.kernels.triton.pointwise import gated

_TILE = 1024


class Grouping(NamedTuple):
    """The (row, part) pairs, sorted by the matrix that they chose."""

    order: Tensor  # [pairs]
    starts: Tensor  # [matrices + 1]
    num_parts: int

    @classmethod
    def of(cls, choices: Tensor, count: int) -> "Grouping":
        chosen, order = choices.flatten().sort()
        return cls(order, torch.searchsorted(chosen, torch.arange(count + 1, device=order.device)), choices.shape[1])


def grouped_linear(x: Tensor, bank: GroupedWeight, grouping: Grouping | None, dtype: torch.dtype) -> Tensor:
    count = len(bank.data)
    inputs = bank.in_features
    outputs = bank.out_features
    order, starts, parts = grouping or (None, None, count)
    num_pairs = len(x) * parts
    out = x.new_empty(len(x), parts * outputs, dtype=dtype)
    tile = 16 if num_pairs <= 16 * count else 64
    width = 64
    depth = 128 // bank.data.itemsize
    num_tiles = ragged_tiles(num_pairs, count, tile) if grouping else count * blocks(len(x), tile)
    _bank_linear[num_tiles, blocks(outputs, width)](
        x, bank.data, out, order, starts, len(x), count, parts, parts if x.shape[1] == inputs else 1,
        inputs, outputs, bank.gated, tile, width, depth,
    )  # fmt: skip
    return out


def route(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    rows, count = logits.shape
    choices, weights = (logits.new_empty(rows, router.top_k, dtype=dtype) for dtype in (torch.int64, torch.float32))
    groups = router.num_groups if router.top_groups < router.num_groups else 1
    _route[(rows,)](
        logits, router.bias, choices, weights, router.scale, count, router.top_k, groups, router.top_groups,
        router.sigmoid, router.normalise, power_of_two(groups), power_of_two(count // groups), num_warps=1,
    )  # fmt: skip
    return choices, weights


def mix(parts: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    rows = len(parts)
    size = parts.shape[1] // weights.shape[1]
    out = parts.new_empty(rows, size)
    width = min(_TILE, power_of_two(size))
    grid = blocks(rows, _TILE // width), blocks(size, width)
    _mix[grid](parts, weights, residual, out, rows, size, weights.shape[1], _TILE // width, width)
    return out


@kernel
def _bank_linear(
    x: tl.tensor, bank: tl.tensor, out: tl.tensor, order: tl.tensor | None, starts: tl.tensor, num_rows: int,
    COUNT: tl.constexpr, PARTS: tl.constexpr, PAIRS_PER_INPUT: tl.constexpr, INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    if order is not None:
        matrix, first, end = find_tile(starts, COUNT, 1, TILE)
        if first >= end:
            return
        exists = first + tl.arange(0, TILE) < end
        pairs = tl.load(order + first + tl.arange(0, TILE), exists, 0)
    else:
        matrix = tl.program_id(0) % COUNT
        rows = (tl.program_id(0) // COUNT).to(tl.int64) * TILE + tl.arange(0, TILE)
        exists = rows < num_rows
        pairs = rows * PARTS + matrix
    columns = block_of(1, WIDTH)[None, :]
    features = tl.arange(0, DEPTH)
    inputs = x + (pairs // PAIRS_PER_INPUT * INPUTS)[:, None] + features[None, :]
    weights = bank + (matrix.to(tl.int64) * (OUTPUTS + OUTPUTS * GATED) + columns) * INPUTS + features[:, None]

    y = tl.zeros([TILE, WIDTH], tl.float32)
    up = tl.zeros([TILE, WIDTH], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        is_left = start + features < INPUTS
        values = tl.load(inputs + start, exists[:, None] & is_left[None, :], 0).to(bank.dtype.element_ty)
        is_weight = is_left[:, None] & (columns < OUTPUTS)
        y = tl.dot(values, tl.load(weights + start, is_weight, 0), y, input_precision="ieee")
        if GATED:
            up = tl.dot(values, tl.load(weights + OUTPUTS * INPUTS + start, is_weight, 0), up, input_precision="ieee")
    if GATED:
        y = gated(y, up)
    tl.store(out + pairs[:, None] * OUTPUTS + columns, y, exists[:, None] & (columns < OUTPUTS))


@kernel
def _best(ranks: tl.tensor, places: tl.tensor, is_open: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Marks the best `COUNT` of the open places. Ties go to the earlier."""
    is_left = is_open
    for _ in range(COUNT):
        is_top = is_left & (ranks == tl.max(tl.where(is_left, ranks, -float("inf"))))
        is_left &= places != tl.min(tl.where(is_top, places, 1 << 30))
    return is_open & ~is_left


@kernel
def _route(
    logits: tl.tensor, bias: tl.tensor | None, choices: tl.tensor, weights: tl.tensor, scale: float,
    COUNT: tl.constexpr, TOP_K: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One row's experts, as `[groups, members]`."""
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, HEIGHT)
    members = tl.arange(0, WIDTH)[None, :]
    experts = groups[:, None] * (COUNT // GROUPS) + members
    exists = (groups[:, None] < GROUPS) & (members < COUNT // GROUPS)
    scores = tl.load(logits + row * COUNT + experts, exists, -float("inf"))
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + experts, exists, 0)
    ranks = tl.where(exists & (ranks == ranks), ranks, -float("inf"))  # a row of NaN still gets valid choices
    if GROUPS > 1:
        first, place = tl.max(ranks, 1, return_indices=True)
        second = tl.max(tl.where(members == place[:, None], -float("inf"), ranks), 1)
        ranks = tl.where(_best(first + second, groups, groups < GROUPS, TOP_GROUPS)[:, None], ranks, -float("inf"))

    is_chosen = _best(ranks, experts, exists, TOP_K)
    if NORMALISE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0)) + 1e-20
    counts = is_chosen.to(tl.int32)
    by_group = tl.sum(counts, 1)
    places = row * TOP_K + (tl.cumsum(by_group, 0) - by_group)[:, None] + tl.cumsum(counts, 1) - 1
    tl.store(choices + places, experts, is_chosen)
    tl.store(weights + places, scores * scale, is_chosen)


@kernel
def _mix(
    parts: tl.tensor, weights: tl.tensor, residual: tl.tensor | None, out: tl.tensor, num_rows: int,
    SIZE: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    rows = block_of(0, ROWS)[:, None]
    columns = block_of(1, WIDTH)[None, :]
    exists = (rows < num_rows) & (columns < SIZE)
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for part in tl.static_range(PARTS):
        pairs = rows * PARTS + part
        total += tl.load(parts + pairs * SIZE + columns, exists, 0) * tl.load(weights + pairs, rows < num_rows, 0)
    if residual is not None:
        total += tl.load(residual + rows * SIZE + columns, exists, 0)
    tl.store(out + rows * SIZE + columns, total, exists)
