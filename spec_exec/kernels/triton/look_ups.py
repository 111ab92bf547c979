"""What a pass starts with: its tokens' embeddings, and the cosines and sines of its positions."""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.packed import LinearWeight
from spec_exec.kernels.triton.launch import block_of, follow_last_kernel, launched, next_power_of_two
from spec_exec.kernels.triton.weights import Form, Matrices, load_weights

_BLOCK_ROWS = 4
_BLOCK_COLUMNS = 256


def embed(tokens: Tensor, table: LinearWeight) -> Tensor:
    """Returns the tokens' rows of a matrix whose columns are in the order of its inputs, in float32."""
    form = Form.of(table, torch.float32)
    out = tokens.new_empty(*tokens.shape, form.columns, dtype=torch.float32)
    num_rows = tokens.numel()
    _embed[ceil_div(num_rows, _BLOCK_ROWS), ceil_div(form.columns, _BLOCK_COLUMNS)](
        tokens,
        Matrices.of(table),
        out,
        num_rows=num_rows,
        last_token=len(table.data) - 1,
        FORM=form,
        SPAN=form.span(_BLOCK_COLUMNS),
        BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK_COLUMNS=_BLOCK_COLUMNS,
    )
    return out


def rotary(positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
    """Returns each row's scaled cosines, then its sines."""
    num_rows = len(positions)
    half = len(inv_freq)
    out = inv_freq.new_empty(num_rows, 2 * half)
    _rotary[(ceil_div(num_rows, _BLOCK_ROWS),)](
        positions,
        inv_freq,
        out,
        num_rows=num_rows,
        scale=float(scale),
        HALF=half,
        BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK_HALF=next_power_of_two(half),
    )
    return out


@launched
def _embed(
    tokens: tl.tensor,  # [num_rows]
    table: Matrices,
    out: tl.tensor,  # out: [num_rows, FORM.columns]
    num_rows: int,
    last_token: int,
    FORM: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    follow_last_kernel()
    rows = block_of(0, BLOCK_ROWS)
    columns = block_of(1, BLOCK_COLUMNS)[None, :]
    # A wrong draft from a plug-in must not read outside the table, which would end every request on the device.
    table_rows = tl.minimum(tl.maximum(tl.load(tokens + rows, rows < num_rows, 0), 0), last_token)
    values = load_weights(table, table_rows, tl.program_id(1), FORM, SPAN, tl.float32, BLOCK_COLUMNS)
    exists = (rows[:, None] < num_rows) & (columns < FORM.columns)
    tl.store(out + rows[:, None] * FORM.columns + columns, values, exists)


@launched
def _rotary(
    positions: tl.tensor,  # [num_rows]
    inv_freq: tl.tensor,  # [HALF]
    out: tl.tensor,  # out: [num_rows, 2 * HALF]
    num_rows: int,
    scale: float,
    HALF: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    follow_last_kernel()
    rows = block_of(0, BLOCK_ROWS)[:, None]
    features = tl.arange(0, BLOCK_HALF)[None, :]
    angles = tl.load(positions + rows, rows < num_rows, 0) * tl.load(inv_freq + features, features < HALF, 0)
    exists = (rows < num_rows) & (features < HALF)
    tl.store(out + rows * 2 * HALF + features, tl.cos(angles) * scale, exists)
    tl.store(out + rows * 2 * HALF + HALF + features, tl.sin(angles) * scale, exists)
