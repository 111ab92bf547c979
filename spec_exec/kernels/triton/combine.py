"""The elementwise formulas of `combinations.py`, and the look-up of a small table's rows."""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.combinations import GPT_OSS_SHARPNESS, Combination
from spec_exec.kernels.triton.launch import block_of, follow_last_kernel, kernel, launched

_BLOCK = tl.constexpr(1024)
_SHARPNESS = tl.constexpr(GPT_OSS_SHARPNESS)


def combine(combination: Combination, a: Tensor, b: Tensor | None) -> Tensor:
    """Returns the combination in float32."""
    num_rows, width = a.shape
    out = torch.empty_like(a, dtype=torch.float32)
    _combine[(ceil_div(a.numel(), _BLOCK.value),)](
        a,
        b,
        out,
        constant=min(combination.constant, torch.finfo(torch.float32).max),
        num_rows=num_rows,
        WIDTH=width,
        IS_COLUMN=b is not None and b.shape[1] < width,
        FORMULA=combination.formula.name,
    )
    return out


def take_rows(table: Tensor, choices: Tensor) -> Tensor:
    """Returns the chosen rows of a table, side by side for each row of `choices`."""
    width = table.shape[1]
    out = table.new_empty(len(choices), choices.shape[1] * width)
    _take_rows[(ceil_div(out.numel(), _BLOCK.value),)](table, choices, out, num_choices=choices.numel(), WIDTH=width)
    return out


@kernel
def _tanh(x: tl.tensor) -> tl.tensor:
    """Returns tanh. Near zero it takes the series, as the sigmoid's form would lose its digits there."""
    square = x * x
    series = x * (1 + square * (square * (2 / 15 - square * (17 / 315)) - 1 / 3))
    return tl.where(square < 0.03, series, 2 * tl.sigmoid(2 * x) - 1)


@kernel
def _of_two(a: tl.tensor, b: tl.tensor, constant: float, FORMULA: tl.constexpr) -> tl.tensor:
    if FORMULA == "ADD":
        result = a + constant * b
    elif FORMULA == "MULTIPLY":
        result = a * b
    elif FORMULA == "SIGMOID_GATE":
        result = a * tl.sigmoid(b)
    elif FORMULA == "GEGLU":  # (1 + tanh(y)) / 2 is sigmoid(2y)
        result = a * tl.sigmoid(1.5957691216 * (a + 0.044715 * a * a * a)) * b
    else:
        gate = tl.where(a > constant, constant, a)  # unlike `tl.minimum`, this keeps NaN
        up = tl.where(b > constant, constant, tl.where(b < -constant, -constant, b))
        is_shifted: tl.constexpr = FORMULA == "SHIFTED_SWIGLU"
        result = gate * tl.sigmoid(gate * _SHARPNESS) * (up + 1) if is_shifted else gate * tl.sigmoid(gate) * up
    return result


@launched
def _combine(
    a: tl.tensor,  # [num_rows, WIDTH]
    b: tl.tensor | None,  # the same, or [num_rows] if `IS_COLUMN`
    out: tl.tensor,  # out: [num_rows, WIDTH]
    constant: float,
    num_rows: int,
    WIDTH: tl.constexpr,
    IS_COLUMN: tl.constexpr,
    FORMULA: tl.constexpr,
) -> None:
    follow_last_kernel()
    entries = block_of(0, _BLOCK)
    rows = entries // WIDTH
    exists = rows < num_rows
    values = tl.load(a + entries, exists, 0).to(tl.float32)
    if b is not None:
        others = tl.load(b + (rows if IS_COLUMN else entries), exists, 0).to(tl.float32)
        values = _of_two(values, others, constant, FORMULA)
    elif FORMULA == "SOFT_CAP":
        values = _tanh(values / constant) * constant
    else:
        values *= constant
    tl.store(out + entries, values, exists)


@launched
def _take_rows(
    table: tl.tensor,  # [table rows, WIDTH]
    choices: tl.tensor,  # [num_choices]
    out: tl.tensor,  # out: [num_choices, WIDTH]
    num_choices: int,
    WIDTH: tl.constexpr,
) -> None:
    follow_last_kernel()
    entries = block_of(0, _BLOCK)
    exists = entries // WIDTH < num_choices
    rows = tl.load(choices + entries // WIDTH, exists, 0)
    tl.store(out + entries, tl.load(table + rows * WIDTH + entries % WIDTH, exists), exists)
