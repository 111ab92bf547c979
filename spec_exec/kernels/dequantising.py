"""Quantised matrices in plain torch. They stay packed, and are dequantised a few rows at a time as they are used.

This saves memory and no time. It serves the reference back end, and Triton's.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.bit_planes import RUN, pack_runs, unpack_runs
from spec_exec.kernels.packed import LinearWeight, Quantisation
from spec_exec.kernels.quantised import QuantisedMatrix

_CHUNK_WEIGHTS = 1 << 23  # dequantised at a time


def allocate(count: int, like: QuantisedMatrix, device: torch.device) -> tuple[Tensor, Quantisation]:
    """Returns room for the codes, `[count, out, runs, bytes of a run]`, and the tables of matrices like this one."""

    def stacked(tensor: Tensor) -> Tensor:
        return tensor.new_empty(count, *tensor.shape, device=device)

    num_rows, num_columns = like.codes.shape
    bytes_per_run = RUN * like.code_type.bits // 8
    data = torch.empty(count, num_rows, ceil_div(num_columns, RUN), bytes_per_run, dtype=torch.uint8, device=device)
    tables = {name: stacked(table) for name, table in like.tables.items()}
    input_order = None if like.input_order is None else stacked(like.input_order)
    return data, Quantisation.of(like, tables, input_order)


def fill(weight: LinearWeight, matrix: QuantisedMatrix) -> None:
    """Writes a matrix into the room that `allocate` made."""
    quantisation = weight.quantisation
    assert quantisation is not None
    codes = F.pad(matrix.codes.to(weight.data.device), (0, -quantisation.num_columns % RUN))
    weight.data.copy_(pack_runs(codes.reshape(len(codes), -1, RUN), matrix.code_type.bits))
    for name, table in matrix.tables.items():
        quantisation.tables[name].copy_(table)
    if quantisation.input_order is not None and matrix.input_order is not None:
        quantisation.input_order.copy_(matrix.input_order)


def matmul(x: Tensor, weight: LinearWeight, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Returns `multiply(x, matrix)`, which is `x @ matrix.T`, whether the matrix is quantised or not."""
    quantisation = weight.quantisation
    if quantisation is None:
        return multiply(x, weight.data)
    if quantisation.input_order is not None:
        x = F.pad(x, (0, 1))[..., quantisation.input_order]  # `NO_INPUT` picks the added zero
    rows_per_chunk = max(1, _CHUNK_WEIGHTS // quantisation.num_columns)
    parts = []
    for first in range(0, len(weight.data), rows_per_chunk):
        rows = _column_weights(weight.data, quantisation, slice(first, first + rows_per_chunk))
        parts.append(multiply(x, rows.to(x.dtype)))
    return torch.cat(parts, dim=-1)


def read_rows(weight: LinearWeight, indices: Tensor) -> Tensor:
    """Returns some rows of a quantised matrix, as float32 `[indices, in]`."""
    quantisation = weight.quantisation
    assert quantisation is not None
    by_column = _column_weights(weight.data, quantisation, indices)
    if quantisation.input_order is None:
        return by_column
    column_of_input = quantisation.input_order.argsort()[-weight.in_features :]  # `NO_INPUT` sorts first
    return by_column[:, column_of_input]


def _column_weights(data: Tensor, quantisation: Quantisation, rows: slice | Tensor) -> Tensor:
    codes = unpack_runs(data[rows], quantisation.code_type.bits).flatten(1)
    matrix = QuantisedMatrix(
        code_type=quantisation.code_type,
        codes=codes[:, : quantisation.num_columns],
        group_size=quantisation.group_size,
        zero_point=quantisation.zero_point,
        super_size=quantisation.super_size,
        **{name: table[rows] for name, table in quantisation.tables.items()},
    )
    return matrix.column_weights()
