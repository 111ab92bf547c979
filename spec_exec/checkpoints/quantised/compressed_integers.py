"""The layout of compressed-tensors' integer matrices, such as those of W4A16, W8A16 and W8A8."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.checkpoints.quantised.layout import (
    INTEGER_TYPES,
    PER_TENSOR,
    ZERO_POINT_BITS,
    Block,
    Layout,
    count_blocks,
    format_of,
    integer_matrix,
    repeat_for_rows,
)
from spec_exec.checkpoints.quantised.parts import FLOATS, Parts
from spec_exec.checkpoints.quantised.unpacking import WORD_BITS, to_unsigned, unpack_inputs, unpack_outputs
from spec_exec.kernels.formats import WeightFormat
from spec_exec.kernels.quantised import QuantisedMatrix


@dataclass(frozen=True, kw_only=True)
class CompressedIntegerLayout(Layout):
    """`weight_scale * (code - weight_zero_point)`, with signed codes and zero points.

    The codes are int8 in `weight`, or are packed along the inputs in `weight_packed`. Zero points are int8, or are
    packed along the outputs. Whatever is packed has had half its range added, just as a `QuantisedMatrix` wants it.
    """

    bits: int
    block: Block
    is_symmetric: bool
    has_act_order: bool  # so that the groups are scattered
    scale_bits: int  # the library keeps scales in the model's dtype

    @property
    def part_names(self) -> tuple[str, ...]:
        return "weight", "weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx"

    @property
    def format(self) -> WeightFormat:
        bits_per_group = self.scale_bits if self.is_symmetric else self.scale_bits + ZERO_POINT_BITS
        return format_of(INTEGER_TYPES[self.bits], self.block[1], bits_per_group)

    def shape(self, parts: Parts) -> tuple[int, int]:
        if "weight" in parts:
            return parts.matrix_shape("weight")
        num_rows, num_words = parts.matrix_shape("weight_packed")
        num_outputs, num_inputs = parts.read("weight_shape", [torch.int64, torch.int32], (2,)).tolist()
        if (num_rows, num_words) != (num_outputs, ceil_div(num_inputs * self.bits, WORD_BITS)):
            problem = f"as {[num_rows, num_words]}, which is not {[num_outputs, num_inputs]} codes of {self.bits} bits"
            raise parts.error("weight_packed", problem)
        return num_outputs, num_inputs

    def read(self, parts: Parts) -> QuantisedMatrix:
        shape = self.shape(parts)
        num_outputs, num_inputs = shape
        if "weight" in parts:
            codes = self._read_int8(parts, "weight", shape)
        else:
            codes = unpack_inputs(parts.read("weight_packed", [torch.int32]), self.bits)[:, :num_inputs]
        if self.has_act_order:
            parts.require("weight_g_idx")

        table_shape = count_blocks(shape, self.block)
        scales = parts.read_scales("weight_scale", FLOATS, table_shape)
        zero_points = self._read_zero_points(parts, table_shape)
        return integer_matrix(
            parts,
            bits=self.bits,
            codes=codes,
            group_size=self.block[1],
            scales=repeat_for_rows(scales, self.block, num_outputs),
            zero_points=None if zero_points is None else repeat_for_rows(zero_points, self.block, num_outputs),
            g_idx="weight_g_idx",
        )

    def _read_zero_points(self, parts: Parts, table_shape: tuple[int, int]) -> Tensor | None:
        """Returns the unsigned zero point of each block, or None if the matrix is symmetric."""
        part = "weight_zero_point"
        if self.is_symmetric and part not in parts:
            return None

        num_rows, num_groups = table_shape
        if parts.require(part).dtype is torch.int32 and self.block != PER_TENSOR:
            words = parts.read(part, [torch.int32], (ceil_div(num_rows * self.bits, WORD_BITS), num_groups))
            zero_points = unpack_outputs(words, self.bits)[:num_rows]
        else:
            zero_points = self._read_int8(parts, part, table_shape)

        if not self.is_symmetric:
            return zero_points
        if (zero_points != 1 << (self.bits - 1)).any():
            raise parts.error(part, "with zero points other than 0, although the matrix is symmetric")
        return None

    def _read_int8(self, parts: Parts, part: str, shape: tuple[int, int]) -> Tensor:
        """Returns signed values, which the file has a byte each for, as unsigned ones."""
        unsigned = to_unsigned(parts.read(part, [torch.int8], shape), self.bits)
        if self.bits < 8 and unsigned.numpy().max() >> self.bits:
            raise parts.error(part, f"with values that do not fit in {self.bits} bits")
        return unsigned
