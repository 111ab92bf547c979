"""Quantised matrices in plain torch. They stay packed, and are dequantised a few rows at a time as they are used.

This saves memory and no time. It serves the reference back end, whose layout Triton's shares.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.kernels.packed import LinearWeight, Quantisation
from spec_exec.kernels.quantised import QuantisedMatrix
from spec_exec.kernels.word_planes import pack_rows, row_bytes, unpack_rows

_CHUNK_WEIGHTS = 1 << 23  # dequantised at a time


def allocate(count: int, like: QuantisedMatrix, device: torch.device) -> tuple[Tensor, Quantisation]:
    """Returns room for the codes, `[count, out, bytes of a row]`, and the tables of matrices like this one."""

    def stacked(tensor: Tensor) -> Tensor:
        return tensor.new_empty(count, *tensor.shape, device=device)

    num_rows, num_columns = like.codes.shape
    data = torch.empty(count, num_rows, row_bytes(num_columns, like.code_type.bits), dtype=torch.uint8, device=device)
    tables = {name: stacked(table) for name, table in like.tables.items()}
    input_order = None if like.input_order is None else stacked(like.input_order)
    return data, Quantisation.of(like, tables, input_order)


def fill(weight: LinearWeight, matrix: QuantisedMatrix) -> None:
    """Writes a matrix into the room that `allocate` made."""
    quantisation = weight.quantisation
    assert quantisation is not None
    weight.data.copy_(pack_rows(matrix.codes.to(weight.data.device), matrix.code_type.bits))
    for name, table in matrix.tables.items():
        quantisation.tables[name].copy_(table)
    if quantisation.input_order is not None and matrix.input_order is not None:
        quantisation.input_order.copy_(matrix.input_order)


def in_column_order(x: Tensor, weight: LinearWeight) -> Tensor:
    """Returns a matrix's inputs in the order of its columns."""
    if weight.quantisation is None or weight.quantisation.input_order is None:
        return x
    return F.pad(x, (0, 1))[..., weight.quantisation.input_order]  # `NO_INPUT` picks the added zero


def matmul(x: Tensor, weight: LinearWeight) -> Tensor:
    """Returns `x @ matrix.T`, whether the matrix is quantised or not."""
    quantisation = weight.quantisation
    if quantisation is None:
        return F.linear(x, weight.data)
    x = in_column_order(x, weight)
    rows_per_chunk = max(1, _CHUNK_WEIGHTS // quantisation.num_columns)
    parts = []
    for first in range(0, len(weight.data), rows_per_chunk):
        rows = _column_weights(weight.data, quantisation, slice(first, first + rows_per_chunk))
        parts.append(F.linear(x, rows.to(x.dtype)))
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
    codes = unpack_rows(data[rows], quantisation.code_type.bits)
    matrix = QuantisedMatrix(
        code_type=quantisation.code_type,
        codes=codes[:, : quantisation.num_columns],
        group_size=quantisation.group_size,
        zero_point=quantisation.zero_point,
        super_size=quantisation.super_size,
        **{name: table[rows] for name, table in quantisation.tables.items()},
    )
    return matrix.column_weights()
