"""How a kernel reads a block of a matrix, whether it holds floats or any quantised format.

`word_planes.py` has the layout of the codes, and `quantised.py` the formula that turns them into weights.

Converting integers to floats is slow on a GPU, so no code is converted. Its bits are placed in a 16-bit float, where
they read as its value times a tiny power of two: an integer lands in the subnormal range, in which floats are evenly
spaced. One exact multiply-add then restores its size and takes off the zero point, for two codes at once.

Between the loads and the matmul there are only reshapes, joins and elementwise operations on constants. Triton then
unpacks each code in the thread that multiplies it. With an `arange` there, the weights would go through shared memory.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.packed import GroupedWeight, LinearWeight
from spec_exec.kernels.quantised import CodeType
from spec_exec.kernels.triton.float8 import as_loadable, from_e4m3
from spec_exec.kernels.triton.launch import kernel
from spec_exec.kernels.word_planes import RUN

_FLOAT8_SCALES = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0"}


class Matrices(NamedTuple):
    """The tensors of one matrix, or of several that lie end to end. Each has a row for each of theirs."""

    data: Tensor
    scales: Tensor | None = None
    zero_points: Tensor | None = None
    offsets: Tensor | None = None
    super_scales: Tensor | None = None
    super_offsets: Tensor | None = None

    @classmethod
    def of(cls, weight: LinearWeight | GroupedWeight) -> "Matrices":
        tables = {} if weight.quantisation is None else weight.quantisation.tables
        return cls(weight.data, **{name: as_loadable(table) for name, table in tables.items()})


class Form(NamedTuple):
    """All that a kernel knows of a matrix when it is compiled. Floats have only `columns`."""

    columns: int
    bits: int = 0
    runs: int = 0  # in a row
    group_size: int = 0
    super_size: int = 0
    zero_point: float = 0.0  # times `unit`
    float8_scales: str = ""  # their kind, if they are 8-bit floats
    is_float32: bool = False  # the tables are applied in float32, which is slower

    # A code is read as a bfloat16, or else as a float16. A float code's sign goes to the top bit, and the rest moves up
    # by `shift`. Times `lift`, that float is `unit` times the code's value.
    is_bfloat16: bool = False
    is_float_code: bool = False
    shift: int = 0
    lift: float = 1.0
    unit: float = 1.0

    @classmethod
    def of(cls, weight: LinearWeight | GroupedWeight, dtype: torch.dtype) -> "Form":
        """Describes a weight that is to be read as `dtype`."""
        quantisation = weight.quantisation
        if quantisation is None:
            return cls(weight.in_features)
        code_type = quantisation.code_type
        is_bfloat16 = dtype is torch.bfloat16
        shift, lift, unit = _placement(code_type, torch.bfloat16 if is_bfloat16 else torch.float16)
        # float16 has too little range for any scales but those that are stored in it.
        has_half_scales = quantisation.tables["scales"].dtype is dtype and "super_scales" not in quantisation.tables
        return cls(
            columns=quantisation.num_columns,
            bits=code_type.bits,
            runs=ceil_div(quantisation.num_columns, RUN),
            group_size=quantisation.group_size,
            super_size=quantisation.super_size,
            zero_point=quantisation.zero_point * unit,
            float8_scales=_FLOAT8_SCALES.get(quantisation.tables["scales"].dtype, ""),
            is_float32=not (is_bfloat16 or (dtype is torch.float16 and has_half_scales)),
            is_bfloat16=is_bfloat16,
            is_float_code=code_type in (CodeType.E2M1, CodeType.E4M3),
            shift=shift,
            lift=lift,
            unit=unit,
        )

    def span(self, block_columns: int) -> int:
        """Returns a block's *span*: the most adjacent columns that always share their entries of the tables."""
        return math.gcd(self.group_size, block_columns)


def _placement(code_type: CodeType, half: torch.dtype) -> tuple[int, float, float]:
    """Returns `Form`'s `shift`, `lift` and `unit` for codes that are read as 16-bit floats of that type."""
    mantissa_bits, bias = (7, 127) if half is torch.bfloat16 else (10, 15)
    if code_type is CodeType.E2M1:
        return mantissa_bits - 1, 2.0 ** (bias - 1), 1.0
    if code_type is CodeType.E4M3:
        return mantissa_bits - 3, 2.0 ** (bias - 7), 1.0
    return 0, 2.0**bias, 2.0 ** (1 - mantissa_bits)


@kernel
def load_weights(
    matrices: Matrices,
    rows: tl.tensor,  # [BLOCK_ROWS], all of which exist
    block: tl.tensor,  # which `BLOCK_COLUMNS` columns
    FORM: tl.constexpr,
    SPAN: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns a `[BLOCK_ROWS, BLOCK_COLUMNS]` block of weights. Those past the last column are finite."""
    if FORM.bits == 0:
        weights = _load_block(matrices.data, rows, block, FORM.columns, FORM.columns, BLOCK_COLUMNS)
    else:
        values = _code_values(matrices.data, rows, block, FORM, BLOCK_COLUMNS)
        values = values.reshape(rows.shape[0], BLOCK_COLUMNS // SPAN, SPAN)
        if FORM.is_float32:
            values = values.to(tl.float32)
        weights = _apply_tables(values, matrices, rows, block, FORM, BLOCK_COLUMNS // SPAN, SPAN)
        weights = weights.reshape(rows.shape[0], BLOCK_COLUMNS)
    return weights.to(DTYPE)


@kernel
def _load_block(
    table: tl.tensor, rows: tl.tensor, block: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Returns a block of `BLOCK` entries from each of some rows of `SIZE`, with zeros past their ends."""
    columns = (tl.arange(0, BLOCK) + block * BLOCK)[None, :]
    pointers = table + rows[:, None] * STRIDE + columns
    return tl.load(pointers) if SIZE % BLOCK == 0 else tl.load(pointers, columns < SIZE, 0)


@kernel
def _code_pairs(
    plane: tl.tensor,  # to the words of the first row
    rows: tl.tensor,
    block: tl.tensor,
    WIDTH: tl.constexpr,  # the bits of each code in this plane, and so the bytes of a word
    FORM: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Returns one plane's part of a block, with each two adjacent codes in the halves of a uint32."""
    ROW_WORDS: tl.constexpr = 4 * FORM.runs * FORM.bits // WIDTH
    words = _load_block(plane, rows, block, ROW_WORDS, 4 * FORM.runs, BLOCK_COLUMNS // 8).to(tl.uint32)
    words = words.reshape(rows.shape[0], BLOCK_COLUMNS // 32, 4)
    if WIDTH < 4:
        words |= words << (16 - 4 * WIDTH)  # moves a short word's upper half to bit 16
    by_quarter = tl.join(tl.join(words, words >> WIDTH), tl.join(words >> 2 * WIDTH, words >> 3 * WIDTH))
    pairs = by_quarter.permute(0, 1, 4, 3, 2).reshape(rows.shape[0], BLOCK_COLUMNS // 2)
    return pairs & 0x10001 * (2**WIDTH - 1)


@kernel
def _code_values(
    data: tl.tensor, rows: tl.tensor, block: tl.tensor, FORM: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tensor:
    """Returns a block's codes less `FORM.zero_point`, as exact 16-bit floats in units of `FORM.unit`."""
    pairs = _code_pairs(data.to(tl.pointer_type(tl.uint32)), rows, block, 4, FORM, BLOCK_COLUMNS)
    if FORM.bits > 4:
        WORD: tl.constexpr = tl.uint8 if FORM.bits == 5 else (tl.uint16 if FORM.bits == 6 else tl.uint32)
        second_plane = data.to(tl.pointer_type(WORD)) + 16 * FORM.runs // (FORM.bits - 4)
        pairs |= _code_pairs(second_plane, rows, block, FORM.bits - 4, FORM, BLOCK_COLUMNS) << 4
    if FORM.is_float_code:
        SIGNS: tl.constexpr = 0x10001 * 2 ** (FORM.bits - 1)
        pairs = (pairs & SIGNS) << (16 - FORM.bits) | (pairs & SIGNS - 0x10001) << FORM.shift

    HALF: tl.constexpr = tl.bfloat16 if FORM.is_bfloat16 else tl.float16
    tiny = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(HALF, bitcast=True)
    return tl.fma(tiny, tl.full(tiny.shape, FORM.lift, HALF), tl.full(tiny.shape, -FORM.zero_point, HALF))


@kernel
def _entries(
    table: tl.tensor,
    rows: tl.tensor,
    block: tl.tensor,
    SIZE: tl.constexpr,  # the columns that share an entry
    COLUMNS: tl.constexpr,
    SPANS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Returns a table's entry for each span of a block, as `[rows, SPANS, 1]`."""
    ENTRIES: tl.constexpr = (COLUMNS + SIZE - 1) // SIZE
    if SIZE == SPAN:
        entries = _load_block(table, rows, block, ENTRIES, ENTRIES, SPANS)
    else:
        indices = tl.minimum((tl.arange(0, SPANS) + block * SPANS) * SPAN // SIZE, ENTRIES - 1)
        entries = tl.load(table + rows[:, None] * ENTRIES + indices[None, :])
    return entries.reshape(rows.shape[0], SPANS, 1)


@kernel
def _apply_tables(
    values: tl.tensor,
    matrices: Matrices,
    rows: tl.tensor,
    block: tl.tensor,
    FORM: tl.constexpr,
    SPANS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """Returns the weights of `[rows, SPANS, SPAN]` values from `_code_values`, in the same shape and dtype."""
    if matrices.zero_points is not None:
        zero_points = _entries(matrices.zero_points, rows, block, FORM.group_size, FORM.columns, SPANS, SPAN)
        values -= (zero_points.to(tl.float32) * FORM.unit).to(values.dtype)

    scales = _entries(matrices.scales, rows, block, FORM.group_size, FORM.columns, SPANS, SPAN)
    if FORM.float8_scales == "e4m3":
        scales = from_e4m3(scales)
    elif FORM.float8_scales == "e8m0":  # it is float32's exponent field
        scales = (scales.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    scales = scales.to(tl.float32)
    if matrices.super_scales is not None:
        scales *= _entries(matrices.super_scales, rows, block, FORM.super_size, FORM.columns, SPANS, SPAN)
    scales = (scales * (1 / FORM.unit)).to(values.dtype)

    if matrices.offsets is None:
        weights = values * scales
    else:
        offsets = _entries(matrices.offsets, rows, block, FORM.group_size, FORM.columns, SPANS, SPAN).to(tl.float32)
        if matrices.super_offsets is not None:
            offsets *= _entries(matrices.super_offsets, rows, block, FORM.super_size, FORM.columns, SPANS, SPAN)
        weights = tl.fma(values, scales, offsets.to(values.dtype))
    return weights
