"""The dense matmul, with its bias, SwiGLU and residual, for floats and for every quantised format.

A row's result does not depend on the rows beside it. The matrix's columns are cut into *parts* by its shape alone,
which is known as split-K. Each part is summed from its first column to its last, and then the parts are added in order.
With few rows each part has a program of its own, so that all SMs stream weights, and whichever finishes last does the
adding. With many rows one program takes the parts in turn. Both give the same bits.

The weights are the left operand of the product: that side of a tensor core is 64 tall and is read from registers, where
codes are unpacked, while the right side may be as narrow as a decoding step.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.packed import LinearWeight
from spec_exec.kernels.triton.launch import (
    CAPABILITY,
    OVERLAPS_LAUNCHES,
    kernel,
    launched,
    let_next_kernel_start,
    wait_for_last_kernel,
)
from spec_exec.kernels.triton.pointwise import gated
from spec_exec.kernels.triton.weights import Form, Matrices, load_weights

MAX_SHARED_TILES = 256  # with more tiles than this, there are enough programs without one for each part
_PART_UNIT = 256  # columns; every tile's block of columns divides it
_MAX_PARTS = 8
_FLOAT_PROGRAMS = 96  # so many keep the memory busy
_QUANTISED_PROGRAMS = 384  # unpacking needs several programs on each SM, to hide one another's waits
_PREFETCH_BYTES = 8 << 20  # about what memory can deliver while a small kernel runs
_LINE_BYTES = 128
_DOTS_ARE_ASYNCHRONOUS = tl.constexpr(CAPABILITY == 90)


class Tile(NamedTuple):
    """How much of the product one program takes, and how it is compiled."""

    rows: int
    weight_rows: int
    columns: int  # in one round of its loop
    num_warps: int
    num_stages: int


def choose_tile(num_rows: int, is_quantised: bool, dtype: torch.dtype) -> Tile:
    """Returns the tile for so many rows of input. Before Hopper, they fit in 99 KB of shared memory."""
    if dtype is torch.float32:
        return Tile(16 if num_rows <= 16 else 64, weight_rows=64, columns=32, num_warps=4, num_stages=2)
    num_stages = 4 if CAPABILITY >= 90 else 3
    if num_rows <= 16:
        return Tile(16, weight_rows=64, columns=256 if is_quantised else 128, num_warps=4, num_stages=num_stages)
    if num_rows <= 64:
        return Tile(64, weight_rows=64, columns=128, num_warps=4, num_stages=num_stages)
    return Tile(128, weight_rows=128, columns=64, num_warps=8, num_stages=num_stages)


def count_parts(weight: LinearWeight, num_columns: int) -> int:
    """Returns into how many parts a matrix's columns are cut. It must depend on nothing but the matrix."""
    wanted = _FLOAT_PROGRAMS if weight.quantisation is None else _QUANTISED_PROGRAMS
    num_tiles = ceil_div(len(weight.data), 64)
    return max(1, min(ceil_div(wanted, num_tiles), _MAX_PARTS, num_columns // (2 * _PART_UNIT)))


def matmul(x: Tensor, weight: LinearWeight, residual: Tensor | None, dtype: torch.dtype, arrivals: Tensor) -> Tensor:
    """Returns, in `dtype`, what `Kernels.linear` does without a norm. `x` has the matrix's columns, in their order.

    `arrivals` is `MAX_SHARED_TILES` int32 zeros, which the kernel counts in and leaves as zeros again.
    """
    num_rows = len(x)
    form = Form.of(weight, x.dtype)
    tile = choose_tile(num_rows, weight.quantisation is not None, x.dtype)
    row_tiles = ceil_div(num_rows, tile.rows)
    weight_tiles = ceil_div(len(weight.data), tile.weight_rows)
    num_parts = count_parts(weight, form.columns)
    part_columns = ceil_div(form.columns, num_parts * _PART_UNIT) * _PART_UNIT

    partial_sums = None
    programs_per_tile = 1
    num_tiles = row_tiles * weight_tiles
    if num_parts > 1 and num_tiles <= (MAX_SHARED_TILES if row_tiles == 1 else MAX_SHARED_TILES // 4):
        partial_sums = x.new_empty(num_tiles, num_parts, tile.rows, tile.weight_rows, dtype=torch.float32)
        programs_per_tile = num_parts

    out = x.new_empty(num_rows, weight.out_features, dtype=dtype)
    _matmul[row_tiles, weight_tiles, programs_per_tile](
        x,
        Matrices.of(weight),
        weight.bias,
        residual,
        out,
        partial_sums,
        arrivals,
        num_rows=num_rows,
        outputs=weight.out_features,
        FORM=form,
        SPAN=form.span(tile.columns),
        GATED=weight.gated,
        PARTS=num_parts,
        BLOCKS_PER_PART=part_columns // tile.columns,
        PREFETCH_LINES=_prefetch_lines(weight, num_parts) if tile.rows == 16 else 0,
        BLOCK_ROWS=tile.rows,
        BLOCK_WEIGHT_ROWS=tile.weight_rows,
        BLOCK_COLUMNS=tile.columns,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
        enable_fp_fusion=False,  # the compiler could fuse a multiplication and an addition in one tile and not another
    )
    return out


def _prefetch_lines(weight: LinearWeight, num_parts: int) -> int:
    """Returns how many cache lines to fetch early from each part of each of the matrix's rows: 0, or a power of two."""
    num_lines = min(_PREFETCH_BYTES, weight.data.nbytes) // (len(weight.data) * num_parts * _LINE_BYTES)
    return min(16, 1 << num_lines.bit_length() >> 1)


@kernel
def weight_rows_of(tile: tl.tensor, outputs: int, GATED: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns a tile's rows of a matrix. If `GATED`, each row of the gate is followed by that of the up projection.

    Past the matrix's end the last output is repeated, so that no load needs a mask.
    """
    indices = tile.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    HALVES: tl.constexpr = 2 if GATED else 1
    return tl.minimum(indices // HALVES, outputs - 1) + indices % HALVES * outputs


@kernel
def sum_blocks(
    input_ptrs: tl.tensor,  # [BLOCK_ROWS] to each row of the input
    exists: tl.tensor,  # [BLOCK_ROWS]
    matrices: Matrices,
    weight_rows: tl.tensor,  # [BLOCK_WEIGHT_ROWS]
    first_block: tl.tensor,
    BLOCKS: tl.constexpr,
    FORM: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns the `[BLOCK_WEIGHT_ROWS, BLOCK_ROWS]` products over so many blocks of columns, or as many as are left."""
    sums = tl.zeros([weight_rows.shape[0], exists.shape[0]], tl.float32)
    for block in range(first_block, tl.minimum(first_block + BLOCKS, tl.cdiv(FORM.columns, BLOCK_COLUMNS))):
        columns = (block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[:, None]
        is_read = exists[None, :]
        if FORM.columns % BLOCK_COLUMNS != 0:
            is_read &= columns < FORM.columns
        inputs = tl.load(input_ptrs[None, :] + columns, is_read, 0)
        weights = load_weights(matrices, weight_rows, block, FORM, SPAN, inputs.dtype, BLOCK_COLUMNS)
        sums = tl.dot(weights, inputs, sums, input_precision="ieee")
        if _DOTS_ARE_ASYNCHRONOUS and FORM.bits != 0 and inputs.dtype != tl.float32:  # which uses no tensor core
            _wait_for_dots()
    return sums


@kernel
def _wait_for_dots() -> None:
    """Waits until the tensor core has finished every product that this warp group has started.

    Triton leaves products running into a loop's next round. The tensor core reads unpacked weights from registers as it
    goes, and by then the compiled code may be unpacking the next block into those same registers. Reading the sums
    would force a wait too, but makes Triton send some formats' weights through shared memory.
    """
    tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@kernel
def store_outputs(
    sums: tl.tensor,  # [BLOCK_WEIGHT_ROWS, BLOCK_ROWS]
    rows: tl.tensor,  # [BLOCK_ROWS] of `out`
    exists: tl.tensor,  # [BLOCK_ROWS]
    residual: tl.tensor | None,
    out: tl.tensor,
    outputs: int,
    GATED: tl.constexpr,
) -> None:
    """Applies SwiGLU and the residual to a tile's sums, and stores them. The grid's second axis is over the outputs."""
    if GATED:
        gate, up = sums.reshape(sums.shape[0] // 2, 2, sums.shape[1]).permute(0, 2, 1).split()
        values = gated(gate, up)
    else:
        values = sums
    columns = (tl.program_id(1) * values.shape[0] + tl.arange(0, values.shape[0]))[:, None]
    offsets = rows[None, :] * outputs + columns
    is_stored = exists[None, :] & (columns < outputs)
    if residual is not None:
        values += tl.load(residual + offsets, is_stored, 0)
    tl.store(out + offsets, values, is_stored)


@kernel
def _prefetch(
    data: tl.tensor, weight_rows: tl.tensor, first_column: tl.tensor, FORM: tl.constexpr, LINES: tl.constexpr
) -> None:
    """Starts bringing the weights from a column on into the L2 cache. They are known before the input is."""
    if FORM.bits == 0:
        ROW_SIZE: tl.constexpr = FORM.columns
        first = first_column
    else:
        ROW_SIZE: tl.constexpr = 4 * FORM.runs * FORM.bits  # type: ignore[no-redef]
        first = first_column // 2
    LINE: tl.constexpr = 1024 // data.dtype.element_ty.primitive_bitwidth
    offsets = tl.minimum(first + tl.arange(0, LINES) * LINE, ROW_SIZE - 1)
    pointers = data + weight_rows[:, None] * ROW_SIZE + offsets[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


@launched
def _matmul(
    x: tl.tensor,  # [num_rows, FORM.columns]
    matrices: Matrices,  # one, of `outputs` rows; if `GATED`, the gate's and then as many of the up projection's
    bias: tl.tensor | None,  # one for each of the matrix's rows
    residual: tl.tensor | None,  # [num_rows, outputs]
    out: tl.tensor,  # out: [num_rows, outputs]
    partial_sums: tl.tensor | None,  # [tiles, PARTS, BLOCK_ROWS, BLOCK_WEIGHT_ROWS] if each part has its own program
    arrivals: tl.tensor,  # [tiles] how many of those have finished
    num_rows: int,
    outputs: int,
    FORM: tl.constexpr,
    SPAN: tl.constexpr,
    GATED: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCKS_PER_PART: tl.constexpr,
    PREFETCH_LINES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WEIGHT_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Computes one tile of the product, or one part of it. The grid is (tiles of rows, tiles of outputs, parts)."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    exists = rows < num_rows
    input_ptrs = x + rows * FORM.columns
    weight_rows = weight_rows_of(tl.program_id(1), outputs, GATED, BLOCK_WEIGHT_ROWS)
    own_part = tl.program_id(2)
    first_block = own_part * BLOCKS_PER_PART
    if OVERLAPS_LAUNCHES and PREFETCH_LINES > 0:
        _prefetch(matrices.data, weight_rows, first_block * BLOCK_COLUMNS, FORM, PREFETCH_LINES)
    wait_for_last_kernel()

    if PARTS == 1 or partial_sums is not None:
        sums = sum_blocks(
            input_ptrs, exists, matrices, weight_rows, first_block, BLOCKS_PER_PART, FORM, SPAN, BLOCK_COLUMNS
        )
    else:
        sums = tl.zeros([BLOCK_WEIGHT_ROWS, BLOCK_ROWS], tl.float32)
        for start in range(0, PARTS * BLOCKS_PER_PART, BLOCKS_PER_PART):
            sums += sum_blocks(
                input_ptrs, exists, matrices, weight_rows, start, BLOCKS_PER_PART, FORM, SPAN, BLOCK_COLUMNS
            )
    let_next_kernel_start()

    if partial_sums is not None:
        TILE_SIZE: tl.constexpr = BLOCK_ROWS * BLOCK_WEIGHT_ROWS
        tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        within = tl.arange(0, BLOCK_ROWS)[None, :] * BLOCK_WEIGHT_ROWS + tl.arange(0, BLOCK_WEIGHT_ROWS)[:, None]
        part_ptrs = partial_sums + tile * PARTS * TILE_SIZE + within
        tl.store(part_ptrs + own_part * TILE_SIZE, sums, exists[None, :])
        tl.debug_barrier()  # all threads have stored before one of them counts the program in
        if tl.atomic_add(arrivals + tile, 1) < PARTS - 1:
            return
        tl.store(arrivals + tile, 0)
        sums = tl.zeros([BLOCK_WEIGHT_ROWS, BLOCK_ROWS], tl.float32)
        for part in tl.static_range(PARTS):  # ".cg" reads past this SM's cache, which other SMs' stores do not reach
            sums += tl.load(part_ptrs + part * TILE_SIZE, exists[None, :], 0, cache_modifier=".cg")

    if bias is not None:
        sums += tl.load(bias + weight_rows)[:, None]
    store_outputs(sums, rows, exists, residual, out, outputs, GATED)
