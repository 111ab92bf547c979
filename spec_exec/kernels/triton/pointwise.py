"""What surrounds a dense matmul: the norm before it, and after cuBLAS's the bias, activation and residual."""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.interface import Norm
from spec_exec.kernels.packed import LinearWeight
from spec_exec.kernels.triton.launch import block_of, follow_last_kernel, kernel, launched, next_power_of_two

_ELEMENTS_PER_PROGRAM = 1024


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype, residual: Tensor | None = None) -> Tensor:
    """Returns, as `dtype`, `residual` plus the RMS norm of each stretch of `x` that is as wide as the gain."""
    size = len(norm.gain)
    num_rows = x.numel() // size
    out = torch.empty_like(x, dtype=dtype)
    block_columns = next_power_of_two(size)  # a program takes whole rows
    block_rows = max(1, _ELEMENTS_PER_PROGRAM // block_columns)
    _rms_norm[(ceil_div(num_rows, block_rows),)](
        x,
        norm.gain,
        residual,
        out,
        num_rows=num_rows,
        eps=norm.eps,
        SIZE=size,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
        num_warps=min(16, max(4, block_columns // 512)),
    )
    return out


def matmul_epilogue(y: Tensor, weight: LinearWeight, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Returns a matmul's result `y` after the weight's bias, its SwiGLU and the residual, wherever those apply."""
    num_rows = len(y)
    size = weight.out_features
    out = y.new_empty(num_rows, size, dtype=dtype)
    block_columns = min(_ELEMENTS_PER_PROGRAM, next_power_of_two(size))
    block_rows = _ELEMENTS_PER_PROGRAM // block_columns
    _matmul_epilogue[ceil_div(num_rows, block_rows), ceil_div(size, block_columns)](
        y,
        weight.bias,
        residual,
        out,
        num_rows=num_rows,
        SIZE=size,
        GATED=weight.gated,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
    )
    return out


@kernel
def normalised(x: tl.tensor, gain: tl.tensor, eps: float, SIZE: tl.constexpr) -> tl.tensor:
    """Returns the RMS norm of a `[rows, features]` block, which must hold zeros past `SIZE` features."""
    return x * tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None] * gain


@kernel
def gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    """Returns SwiGLU: `silu(gate) * up`."""
    return gate * tl.sigmoid(gate) * up


@kernel
def softplus(x: tl.tensor) -> tl.tensor:
    """Returns `log(1 + exp(x))`. Far below zero it takes the series, as the sum would lose its digits there."""
    power = tl.exp(x)
    return tl.where(x > 20, x, tl.where(x < -6, power - 0.5 * power * power, tl.log(1 + power)))


@launched
def _rms_norm(
    x: tl.tensor,  # [num_rows, SIZE]
    gain: tl.tensor,  # [SIZE]
    residual: tl.tensor | None,  # [num_rows, SIZE]
    out: tl.tensor,  # out: [num_rows, SIZE]
    num_rows: int,
    eps: float,
    SIZE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    follow_last_kernel()
    rows = block_of(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_COLUMNS)[None, :]
    offsets = rows * SIZE + columns
    exists = (rows < num_rows) & (columns < SIZE)
    values = tl.load(x + offsets, exists, 0).to(tl.float32)
    gains = tl.load(gain + columns, columns < SIZE, 0)
    values = normalised(values, gains, eps, SIZE)
    if residual is not None:
        values += tl.load(residual + offsets, exists, 0)
    tl.store(out + offsets, values, exists)


@launched
def _matmul_epilogue(
    y: tl.tensor,  # [num_rows, SIZE]; if `GATED`, a row is twice as wide: the gate, then the up projection
    bias: tl.tensor | None,  # like a row of `y`
    residual: tl.tensor | None,  # [num_rows, SIZE]
    out: tl.tensor,  # out: [num_rows, SIZE]
    num_rows: int,
    SIZE: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Applies a matmul's epilogue to one block: the bias, then SwiGLU, then the residual."""
    follow_last_kernel()
    Y_SIZE: tl.constexpr = 2 * SIZE if GATED else SIZE
    rows = block_of(0, BLOCK_ROWS)[:, None]
    columns = block_of(1, BLOCK_COLUMNS)[None, :]
    exists = (rows < num_rows) & (columns < SIZE)
    y_ptrs = y + rows * Y_SIZE + columns
    values = tl.load(y_ptrs, exists, 0)
    if bias is not None:
        values += tl.load(bias + columns, columns < SIZE, 0)
    if GATED:
        up = tl.load(y_ptrs + SIZE, exists, 0)
        if bias is not None:
            up += tl.load(bias + SIZE + columns, columns < SIZE, 0)
        values = gated(values, up)
    if residual is not None:
        values += tl.load(residual + rows * SIZE + columns, exists, 0)
    tl.store(out + rows * SIZE + columns, values, exists)
