"""A mixture of experts: routing, the grouped GEMM, and the weighted sum of the experts' results.

A row has one *part* for each matrix that it is multiplied by, and a *pair* is one part of one row. Nothing is read on
the host, so the GEMM's grid is sized for the worst case, and its spare programs return at once.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.interface import Router
from spec_exec.kernels.packed import GroupedWeight
from spec_exec.kernels.triton.launch import (
    block_of,
    find_tile,
    follow_last_kernel,
    kernel,
    launched,
    next_power_of_two,
    ragged_tiles,
)
from spec_exec.kernels.triton.matmul import choose_tile, store_outputs, sum_blocks, weight_rows_of
from spec_exec.kernels.triton.pointwise import softplus
from spec_exec.kernels.triton.weights import Form, Matrices

_ELEMENTS_PER_PROGRAM = 1024  # in `mix`


class Grouping(NamedTuple):
    """The pairs, sorted by the matrix that they chose. Pair `row * num_parts + part` is that part of that row."""

    order: Tensor  # [pairs]
    starts: Tensor  # [matrices + 1] where each matrix's pairs begin in `order`, and then the number of pairs
    num_parts: int

    @classmethod
    def of(cls, choices: Tensor, count: int) -> "Grouping":
        """Sorts the pairs of `[rows, parts]` choices among `count` matrices."""
        sorted_choices, order = choices.flatten().sort()
        starts = torch.searchsorted(sorted_choices, torch.arange(count + 1, device=order.device))
        return cls(order, starts, num_parts=choices.shape[1])


def grouped_linear(
    x: Tensor, weight: GroupedWeight, grouping: Grouping | None, dtype: torch.dtype, *, may_skip: bool
) -> Tensor:
    """Returns `[rows, parts * out_features]`: each pair's input times the matrix that it chose.

    Without a grouping, part j takes matrix j. A row of `x` holds one input for all its parts, or one for each, in
    the order of the matrices' columns.
    """
    num_rows = len(x)
    num_matrices = len(weight.data)
    num_parts = num_matrices if grouping is None else grouping.num_parts
    num_pairs = num_rows * num_parts
    form = Form.of(weight, x.dtype)
    parts_share_input = x.shape[1] == form.columns

    tile = choose_tile(ceil_div(num_pairs, num_matrices), weight.quantisation is not None, x.dtype)
    if grouping is None:
        order = None
        starts = None
        num_tiles = num_matrices * ceil_div(num_rows, tile.rows)
    else:
        order = grouping.order
        starts = grouping.starts
        num_tiles = ragged_tiles(num_pairs, num_matrices, tile.rows)

    out = x.new_empty(num_rows, num_parts * weight.out_features, dtype=dtype)
    if may_skip:  # the pairs that are skipped sort after those of the last matrix, where no program looks
        out.zero_()
    _grouped_gemm[num_tiles, ceil_div(weight.data.shape[1], tile.weight_rows)](
        x,
        Matrices.of(weight),
        out,
        order,
        starts,
        num_rows=num_rows,
        outputs=weight.out_features,
        FORM=form,
        SPAN=form.span(tile.columns),
        GATED=weight.gated,
        MATRICES=num_matrices,
        PARTS=num_parts,
        PAIRS_PER_INPUT=num_parts if parts_share_input else 1,
        BLOCK_PAIRS=tile.rows,
        BLOCK_WEIGHT_ROWS=tile.weight_rows,
        BLOCK_COLUMNS=tile.columns,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        enable_fp_fusion=False,  # as in the dense matmul
    )
    return out


def route(logits: Tensor, router: Router, given: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns each row's experts in rising order, and their weights. Both are `[rows, top_k]`."""
    num_rows, num_experts = logits.shape
    choices = logits.new_empty(num_rows, router.top_k, dtype=torch.int64)
    weights = logits.new_empty(num_rows, router.top_k, dtype=torch.float32)
    # If every group would be kept, the experts may as well be one group.
    num_groups = router.num_groups if router.top_groups < router.num_groups else 1
    _route[(num_rows,)](
        logits,
        router.bias,
        given,
        choices,
        weights,
        scale=router.scale,
        EXPERTS=num_experts,
        TOP_K=router.top_k,
        GROUPS=num_groups,
        TOP_GROUPS=router.top_groups,
        SIGMOID=router.sigmoid,
        SQRT_SOFTPLUS=router.sqrt_softplus,
        NORMALISE=router.normalise,
        BLOCK_GROUPS=next_power_of_two(num_groups),
        BLOCK_MEMBERS=next_power_of_two(num_experts // num_groups),
        num_warps=1,
    )
    return choices, weights


def mix(parts: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    """Returns the sum of each row's parts times their `[rows, parts]` weights, plus any residual."""
    num_rows = len(parts)
    num_parts = weights.shape[1]
    size = parts.shape[1] // num_parts
    out = parts.new_empty(num_rows, size)
    block_columns = min(_ELEMENTS_PER_PROGRAM, next_power_of_two(size))
    block_rows = _ELEMENTS_PER_PROGRAM // block_columns
    _mix[ceil_div(num_rows, block_rows), ceil_div(size, block_columns)](
        parts,
        weights,
        residual,
        out,
        num_rows=num_rows,
        SIZE=size,
        PARTS=num_parts,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
    )
    return out


@launched
def _grouped_gemm(
    x: tl.tensor,  # [pairs // PAIRS_PER_INPUT, FORM.columns]
    matrices: Matrices,  # each has `outputs` rows; if `GATED`, the gate's and then as many of the up projection's
    out: tl.tensor,  # out: [pairs, outputs]
    order: tl.tensor | None,  # as in `Grouping`; `None` if part j takes matrix j
    starts: tl.tensor,  # as in `Grouping`; `None` along with `order`
    num_rows: int,
    outputs: int,
    FORM: tl.constexpr,
    SPAN: tl.constexpr,
    GATED: tl.constexpr,
    MATRICES: tl.constexpr,
    PARTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_WEIGHT_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Computes one block of the grouped GEMM: some outputs, for a tile of the pairs that chose one matrix."""
    follow_last_kernel()
    if order is not None:
        matrix, first, end = find_tile(starts, MATRICES, 1, BLOCK_PAIRS)
        if first >= end:
            return
        exists = first + tl.arange(0, BLOCK_PAIRS) < end
        pairs = tl.load(order + first + tl.arange(0, BLOCK_PAIRS), exists, 0)
    else:
        matrix = tl.program_id(0) % MATRICES
        rows = (tl.program_id(0) // MATRICES).to(tl.int64) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
        exists = rows < num_rows
        pairs = rows * PARTS + matrix

    first_row = matrix.to(tl.int64) * outputs * (2 if GATED else 1)
    weight_rows = first_row + weight_rows_of(tl.program_id(1), outputs, GATED, BLOCK_WEIGHT_ROWS)
    input_ptrs = x + pairs // PAIRS_PER_INPUT * FORM.columns
    ALL_BLOCKS: tl.constexpr = (FORM.columns + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    sums = sum_blocks(input_ptrs, exists, matrices, weight_rows, 0, ALL_BLOCKS, FORM, SPAN, BLOCK_COLUMNS)
    store_outputs(sums, pairs, exists, None, out, outputs, GATED)


@kernel
def _best(scores: tl.tensor, ids: tl.tensor, is_eligible: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Returns a mask of the `COUNT` eligible entries with the highest scores. Ties go to the lower id."""
    is_left = is_eligible
    for _ in range(COUNT):
        is_top = is_left & (scores == tl.max(tl.where(is_left, scores, -float("inf"))))
        taken = tl.min(tl.where(is_top, ids, 1 << 30))
        is_left &= ids != taken
    return is_eligible & ~is_left


@launched
def _route(
    logits: tl.tensor,  # [rows, EXPERTS]
    bias: tl.tensor | None,  # [EXPERTS]
    given: tl.tensor | None,  # [rows, TOP_K]
    choices: tl.tensor,  # out: [rows, TOP_K]
    weights: tl.tensor,  # out: [rows, TOP_K]
    scale: float,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr,
    SQRT_SOFTPLUS: tl.constexpr,
    NORMALISE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
) -> None:
    """Chooses one row's experts, as `Router` describes. It holds them as a `[groups, members]` block."""
    follow_last_kernel()
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, BLOCK_GROUPS)
    members = tl.arange(0, BLOCK_MEMBERS)[None, :]
    experts = groups[:, None] * (EXPERTS // GROUPS) + members
    exists = (groups[:, None] < GROUPS) & (members < EXPERTS // GROUPS)

    scores = tl.load(logits + row * EXPERTS + experts, exists, -float("inf"))
    if SQRT_SOFTPLUS:
        scores = tl.sqrt(softplus(scores))
    elif SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)

    # The bias counts in the choice, but not in the weights. NaN reads as -inf, so that any row gets valid choices.
    biased = scores
    if bias is not None:
        biased += tl.load(bias + experts, exists, 0)
    biased = tl.where(exists & (biased == biased), biased, -float("inf"))

    # A group scores the sum of its best two experts, and only the best groups compete.
    if GROUPS > 1:
        best, best_member = tl.max(biased, 1, return_indices=True)
        second_best = tl.max(tl.where(members == best_member[:, None], -float("inf"), biased), 1)
        is_top_group = _best(best + second_best, groups, groups < GROUPS, TOP_GROUPS)
        biased = tl.where(is_top_group[:, None], biased, -float("inf"))

    if given is not None:
        biased = tl.zeros_like(biased)
        for place in tl.static_range(TOP_K):
            biased = tl.where(experts == tl.load(given + row * TOP_K + place), 1, biased)
    is_chosen = _best(biased, experts, exists, TOP_K)
    if NORMALISE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0)) + 1e-20

    # Store the chosen experts in rising order: each goes after those of earlier groups, and earlier ones of its own.
    counts = is_chosen.to(tl.int32)
    in_group = tl.sum(counts, 1)
    in_earlier_groups = tl.cumsum(in_group, 0) - in_group
    offsets = row * TOP_K + in_earlier_groups[:, None] + tl.cumsum(counts, 1) - 1
    tl.store(choices + offsets, experts, is_chosen)
    tl.store(weights + offsets, scores * scale, is_chosen)


@launched
def _mix(
    parts: tl.tensor,  # [num_rows, PARTS, SIZE]
    weights: tl.tensor,  # [num_rows, PARTS]
    residual: tl.tensor | None,  # [num_rows, SIZE]
    out: tl.tensor,  # out: [num_rows, SIZE]
    num_rows: int,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    follow_last_kernel()
    rows = block_of(0, BLOCK_ROWS)[:, None]
    columns = block_of(1, BLOCK_COLUMNS)[None, :]
    exists = (rows < num_rows) & (columns < SIZE)
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for part in tl.static_range(PARTS):
        pairs = rows * PARTS + part
        values = tl.load(parts + pairs * SIZE + columns, exists, 0)
        weight = tl.load(weights + pairs, rows < num_rows, 0)
        total += values * weight
    if residual is not None:
        total += tl.load(residual + rows * SIZE + columns, exists, 0)
    tl.store(out + rows * SIZE + columns, total, exists)
