"""`Layout`: how one quantised matrix lies in a file, and the steps that several layouts share."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.checkpoints.quantised.parts import Parts
from spec_exec.kernels.formats import WeightFormat
from spec_exec.kernels.quantised import WHOLE_ROW, CodeType, QuantisedMatrix

Block = tuple[int, int]
"""How many outputs and how many inputs share a scale."""

PER_TENSOR: Block = (WHOLE_ROW, WHOLE_ROW)
PER_CHANNEL: Block = (1, WHOLE_ROW)
INTEGER_TYPES = {4: CodeType.UINT4, 8: CodeType.UINT8}  # by their bits
ZERO_POINT_BITS = 8  # in memory, however few the file has


class Layout(ABC):
    """One way to store a quantised matrix, with its sizes filled in from the checkpoint's settings."""

    @property
    @abstractmethod
    def part_names(self) -> tuple[str, ...]:
        """Every part that such a matrix may have."""

    @property
    @abstractmethod
    def format(self) -> WeightFormat:
        """The format of what `read` returns. It leaves out the few bytes that a row has once, however long it is."""

    @abstractmethod
    def shape(self, parts: Parts) -> tuple[int, int]:
        """Returns the numbers of outputs and inputs, without reading any codes."""

    @abstractmethod
    def read(self, parts: Parts) -> QuantisedMatrix:
        """Returns the matrix, once every part has been checked."""

    def read_shard(self, parts: Parts, rows: slice, columns: slice) -> QuantisedMatrix:
        """Returns a range of outputs and of inputs. By default it cuts them from the whole matrix."""
        return self.read(parts)[rows].take_inputs(columns)


def format_of(code_type: CodeType, group_size: int, bits_per_group: int) -> WeightFormat:
    """Returns the format whose scales and zero points take `bits_per_group` together."""
    if group_size == WHOLE_ROW:
        return WeightFormat(code_type.value, bits=code_type.bits, group_size=None)
    scale_bits = bits_per_group / group_size
    return WeightFormat(code_type.value, bits=code_type.bits, group_size=group_size, scale_bits=scale_bits)


def count_blocks(shape: tuple[int, int], block: Block) -> tuple[int, int]:
    """Returns how many blocks a matrix has down and across. The last ones may be short."""
    return ceil_div(shape[0], block[0]), ceil_div(shape[1], block[1])


def repeat_for_rows(table: Tensor, block: Block, num_rows: int) -> Tensor:
    """Returns a table with a row for each output, from one with a row for each row of blocks."""
    block_height = block[0]
    return table if block_height == 1 else table[torch.arange(num_rows) // block_height]


def integer_matrix(
    parts: Parts, *, bits: int, codes: Tensor, group_size: int, scales: Tensor, zero_points: Tensor | None, g_idx: str
) -> QuantisedMatrix:
    """Returns a matrix of integer codes. Without `zero_points`, zero is the middle code.

    `g_idx` names the part that gives each input's group. If there is no such part, a group's inputs are adjacent.
    """
    code_type = INTEGER_TYPES[bits]
    zero_point = 1 << (bits - 1) if zero_points is None else 0
    groups = _read_scattered_groups(parts, g_idx, codes.shape[1], group_size)
    if groups is not None:
        return QuantisedMatrix.from_scattered_groups(
            code_type, codes, groups, scales=scales, zero_point=zero_point, zero_points=zero_points
        )
    return QuantisedMatrix(
        code_type=code_type,
        codes=codes,
        group_size=group_size,
        scales=scales,
        zero_point=zero_point,
        zero_points=zero_points,
    )


def _read_scattered_groups(parts: Parts, part: str, num_inputs: int, group_size: int) -> Tensor | None:
    """Returns each input's group, or None if the groups are in order."""
    if part not in parts:
        return None
    groups = parts.read(part, [torch.int32, torch.int64], (num_inputs,)).long()
    num_groups = ceil_div(num_inputs, group_size)
    if groups.min() < 0 or groups.max() >= num_groups:
        raise parts.error(part, f"with groups outside 0 to {num_groups - 1}")
    return None if torch.equal(groups, torch.arange(num_inputs) // group_size) else groups
