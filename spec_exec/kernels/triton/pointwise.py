"""What surrounds a dense product: the norm before it, and the bias, activation and residual after it."""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.kernels.interface import LinearWeight, Norm
from spec_exec.kernels.triton.launch import block_of, blocks, kernel, power_of_two

_TILE = 1024  # elements for one program


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(x, dtype=dtype)
    width = power_of_two(x.shape[1])
    rows = max(1, _TILE // width)
    warps = min(16, max(4, width // 512))
    _rms_norm[(blocks(len(x), rows),)](x, norm.gain, out, len(x), norm.eps, x.shape[1], rows, width, num_warps=warps)
    return out


def finish_product(y: Tensor, weight: LinearWeight, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
    size = weight.out_features
    out = y.new_empty(len(y), size, dtype=dtype)
    width = min(_TILE, power_of_two(size))
    grid = blocks(len(y), _TILE // width), blocks(size, width)
    _finish_product[grid](y, weight.bias, residual, out, len(y), size, weight.gated, _TILE // width, width)
    return out


@kernel
def normalised(x: tl.tensor, gain: tl.tensor, eps: float, SIZE: tl.constexpr) -> tl.tensor:
    """`[rows, features]`, with zeros past `SIZE`."""
    return x * tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None] * gain


@kernel
def gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


@kernel
def _rms_norm(
    x: tl.tensor, gain: tl.tensor, out: tl.tensor, num_rows: int, eps: float,
    SIZE: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    rows = block_of(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    places = rows * SIZE + columns
    exists = (rows < num_rows) & (columns < SIZE)
    values = tl.load(x + places, exists, 0).to(tl.float32)
    tl.store(out + places, normalised(values, tl.load(gain + columns, columns < SIZE, 0), eps, SIZE), exists)


@kernel
def _finish_product(
    y: tl.tensor, bias: tl.tensor | None, residual: tl.tensor | None, out: tl.tensor, num_rows: int,
    SIZE: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    rows = block_of(0, ROWS)[:, None]
    columns = block_of(1, WIDTH)[None, :]
    exists = (rows < num_rows) & (columns < SIZE)
    products = y + rows * (SIZE + SIZE * GATED) + columns
    values = tl.load(products, exists, 0)
    if bias is not None:
        values += tl.load(bias + columns, columns < SIZE, 0)
    if GATED:
        up = tl.load(products + SIZE, exists, 0)
        if bias is not None:
            up += tl.load(bias + SIZE + columns, columns < SIZE, 0)
        values = gated(values, up)
    if residual is not None:
        values += tl.load(residual + rows * SIZE + columns, exists, 0)
    tl.store(out + rows * SIZE + columns, values, exists)
