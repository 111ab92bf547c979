"""Cuts and joins a checkpoint's matrices before they are packed, whether they hold floats or codes."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.kernels.quantised import Matrix, QuantisedMatrix, have_one_format


class UnlikeMatricesError(Exception):
    """Matrices that were to be packed as one differ in their formats. The loader then holds them in another way."""


def can_join(first: Matrix, second: Matrix) -> bool:
    """Returns whether the rows of the two can form one matrix."""
    if isinstance(first, QuantisedMatrix) and isinstance(second, QuantisedMatrix):
        return first.can_join(second)
    return isinstance(first, Tensor) and isinstance(second, Tensor)


def join(matrices: Sequence[Matrix]) -> Matrix:
    """Returns the rows of all the matrices, one after another."""
    if len(matrices) == 1:
        return matrices[0]
    if not all(can_join(matrices[0], matrix) for matrix in matrices):
        raise UnlikeMatricesError
    quantised = [matrix for matrix in matrices if isinstance(matrix, QuantisedMatrix)]
    if quantised:
        return QuantisedMatrix.join(quantised)
    return torch.cat([widen(matrix) for matrix in matrices])


def insist_on_one_format(read: Callable[[int], Matrix]) -> Callable[[int], Matrix]:
    """Returns a reader like `read`, which raises `UnlikeMatricesError` at a matrix that is unlike the first."""
    first_row: Matrix | None = None  # it shows the format, without keeping the whole matrix in memory

    def read_checked(index: int) -> Matrix:
        nonlocal first_row
        matrix = read(index)
        if first_row is None:
            first_row = matrix[torch.tensor([0])]
        if not have_one_format(first_row, matrix):
            raise UnlikeMatricesError
        return matrix

    return read_checked


def take_inputs(matrix: Matrix, inputs: slice) -> Matrix:
    """Returns the matrix of a range of inputs."""
    if isinstance(matrix, QuantisedMatrix):
        return matrix.take_inputs(inputs)
    return matrix[:, inputs]


def pad_rows(matrix: Matrix, count: int) -> Matrix:
    """Returns the matrix with `count` more rows of zeros."""
    if isinstance(matrix, QuantisedMatrix):
        return matrix.pad_rows(count)
    return F.pad(matrix, (0, 0, 0, count))


def widen(matrix: Matrix) -> Tensor:
    """Returns the matrix as floats. Pack the result unquantised if it was codes, so that nothing is rounded twice."""
    if isinstance(matrix, QuantisedMatrix):
        return matrix.dequantise()
    return matrix
