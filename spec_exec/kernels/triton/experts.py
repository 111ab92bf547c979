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
from spec_exec.kernels.triton.launch import block_of, find_tile, kernel, next_power_of_two, ragged_tiles
from spec_exec.kernels.triton.pointwise import gated

_ELEMENTS_PER_PROGRAM = 1024  # in `mix`
_BLOCK_OUTPUTS = 64
_BLOCK_INPUT_BYTES = 128  # of each of a matrix's rows, in one round of the GEMM's loop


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


def grouped_linear(x: Tensor, weight: GroupedWeight, grouping: Grouping | None, dtype: torch.dtype) -> Tensor:
    """Returns `[rows, parts * out_features]`: each pair's input times the matrix that it chose.

    Without a grouping, part j takes matrix j. A row of `x` holds one input for all its parts, or one for each.
    """
    num_rows = len(x)
    num_matrices = len(weight.data)
    num_parts = num_matrices if grouping is None else grouping.num_parts
    num_pairs = num_rows * num_parts
    parts_share_input = x.shape[1] == weight.in_features

    block_pairs = 16 if num_pairs <= 16 * num_matrices else 64
    if grouping is None:
        order = None
        starts = None
        num_tiles = num_matrices * ceil_div(num_rows, block_pairs)
    else:
        order = grouping.order
        starts = grouping.starts
        num_tiles = ragged_tiles(num_pairs, num_matrices, block_pairs)

    out = x.new_empty(num_rows, num_parts * weight.out_features, dtype=dtype)
    _grouped_gemm[num_tiles, ceil_div(weight.out_features, _BLOCK_OUTPUTS)](
        x,
        weight.data,
        out,
        order,
        starts,
        num_rows=num_rows,
        MATRICES=num_matrices,
        PARTS=num_parts,
        PAIRS_PER_INPUT=num_parts if parts_share_input else 1,
        INPUTS=weight.in_features,
        OUTPUTS=weight.out_features,
        GATED=weight.gated,
        BLOCK_PAIRS=block_pairs,
        BLOCK_OUTPUTS=_BLOCK_OUTPUTS,
        BLOCK_INPUTS=_BLOCK_INPUT_BYTES // weight.data.itemsize,
    )
    return out


def route(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Returns each row's experts in rising order, and their weights. Both are `[rows, top_k]`."""
    num_rows, num_experts = logits.shape
    choices = logits.new_empty(num_rows, router.top_k, dtype=torch.int64)
    weights = logits.new_empty(num_rows, router.top_k, dtype=torch.float32)
    # If every group would be kept, the experts may as well be one group.
    num_groups = router.num_groups if router.top_groups < router.num_groups else 1
    _route[(num_rows,)](
        logits,
        router.bias,
        choices,
        weights,
        scale=router.scale,
        EXPERTS=num_experts,
        TOP_K=router.top_k,
        GROUPS=num_groups,
        TOP_GROUPS=router.top_groups,
        SIGMOID=router.sigmoid,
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


@kernel
def _grouped_gemm(
    x: tl.tensor,  # [pairs // PAIRS_PER_INPUT, INPUTS]
    matrices: tl.tensor,  # [MATRICES, OUTPUTS, INPUTS]; if `GATED`, each has the gate's rows, then the up projection's
    out: tl.tensor,  # out: [pairs, OUTPUTS]
    order: tl.tensor | None,  # as in `Grouping`; `None` if part j takes matrix j
    starts: tl.tensor,  # as in `Grouping`; `None` along with `order`
    num_rows: int,
    MATRICES: tl.constexpr,
    PARTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    """Computes one block of the grouped GEMM: some outputs, for a tile of the pairs that chose one matrix."""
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

    MATRIX_ROWS: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    columns = block_of(1, BLOCK_OUTPUTS)[None, :]
    features = tl.arange(0, BLOCK_INPUTS)
    input_ptrs = x + (pairs // PAIRS_PER_INPUT * INPUTS)[:, None] + features[None, :]
    weight_ptrs = matrices + (matrix.to(tl.int64) * MATRIX_ROWS + columns) * INPUTS + features[:, None]

    y = tl.zeros([BLOCK_PAIRS, BLOCK_OUTPUTS], tl.float32)  # if `GATED`, this is the gate
    up = tl.zeros([BLOCK_PAIRS, BLOCK_OUTPUTS], tl.float32)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        is_feature = start + features < INPUTS
        inputs = tl.load(input_ptrs + start, exists[:, None] & is_feature[None, :], 0).to(matrices.dtype.element_ty)
        is_weight = is_feature[:, None] & (columns < OUTPUTS)
        weights = tl.load(weight_ptrs + start, is_weight, 0)
        y = tl.dot(inputs, weights, y, input_precision="ieee")
        if GATED:
            up_weights = tl.load(weight_ptrs + OUTPUTS * INPUTS + start, is_weight, 0)
            up = tl.dot(inputs, up_weights, up, input_precision="ieee")
    if GATED:
        y = gated(y, up)
    tl.store(out + pairs[:, None] * OUTPUTS + columns, y, exists[:, None] & (columns < OUTPUTS))


@kernel
def _best(scores: tl.tensor, ids: tl.tensor, is_eligible: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Returns a mask of the `COUNT` eligible entries with the highest scores. Ties go to the lower id."""
    is_left = is_eligible
    for _ in range(COUNT):
        is_top = is_left & (scores == tl.max(tl.where(is_left, scores, -float("inf"))))
        taken = tl.min(tl.where(is_top, ids, 1 << 30))
        is_left &= ids != taken
    return is_eligible & ~is_left


@kernel
def _route(
    logits: tl.tensor,  # [rows, EXPERTS]
    bias: tl.tensor | None,  # [EXPERTS]
    choices: tl.tensor,  # out: [rows, TOP_K]
    weights: tl.tensor,  # out: [rows, TOP_K]
    scale: float,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
) -> None:
    """Chooses one row's experts, as `Router` describes. It holds them as a `[groups, members]` block."""
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, BLOCK_GROUPS)
    members = tl.arange(0, BLOCK_MEMBERS)[None, :]
    experts = groups[:, None] * (EXPERTS // GROUPS) + members
    exists = (groups[:, None] < GROUPS) & (members < EXPERTS // GROUPS)

    scores = tl.load(logits + row * EXPERTS + experts, exists, -float("inf"))
    if SIGMOID:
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


@kernel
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
