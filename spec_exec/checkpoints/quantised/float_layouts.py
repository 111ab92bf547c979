"""The layouts of FP8 and FP4 matrices. Several libraries write them, and differ only in what they call the parts."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.checkpoints.quantised.layout import Block, Layout, count_blocks, format_of, repeat_for_rows
from spec_exec.checkpoints.quantised.parts import E4M3, E8M0, FLOATS, Parts
from spec_exec.checkpoints.quantised.unpacking import unpack_inputs
from spec_exec.kernels.formats import WeightFormat
from spec_exec.kernels.quantised import MIN_GROUP_SIZE, CodeType, QuantisedMatrix

FP4_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)  # each byte holds two inputs, the first in its low half
EXPONENTS = (torch.uint8, E8M0)
MX_GROUP_SIZE = 32  # the "microscaling" formats have a power of two for each such group
NVFP4_GROUP_SIZE = 16


class _RowMajorLayout(Layout):
    """A layout in which an output's codes are adjacent. So a rank reads only the groups that its shard lies in."""

    @property
    @abstractmethod
    def group_size(self) -> int:
        """How many adjacent inputs share a scale."""

    @abstractmethod
    def _read_groups(self, parts: Parts, rows: slice, groups: slice) -> QuantisedMatrix:
        """Returns a range of outputs, with a range of their groups of inputs."""

    def read(self, parts: Parts) -> QuantisedMatrix:
        return self.read_shard(parts, slice(None), slice(None))

    def read_shard(self, parts: Parts, rows: slice, columns: slice) -> QuantisedMatrix:
        _, num_inputs = self.shape(parts)
        start, stop, _ = columns.indices(num_inputs)
        groups = slice(start // self.group_size, ceil_div(stop, self.group_size))
        first_input = groups.start * self.group_size
        return self._read_groups(parts, rows, groups).take_inputs(slice(start - first_input, stop - first_input))

    def _read_group_scales(
        self, parts: Parts, part: str, dtypes: Sequence[torch.dtype], rows: slice, groups: slice
    ) -> Tensor:
        """Returns those groups' scales, from a table that has a row for each output."""
        shape = count_blocks(self.shape(parts), (1, self.group_size))
        return parts.read_scales(part, dtypes, shape, only=(rows, groups))


@dataclass(frozen=True, kw_only=True)
class Fp8Layout(_RowMajorLayout):
    """E4M3 codes in `weight`, times a scale for each block. Scales are widened to float32, whatever the file has."""

    block: Block
    scales: str = "weight_scale"

    @property
    def part_names(self) -> tuple[str, ...]:
        return "weight", self.scales

    @property
    def group_size(self) -> int:
        return self.block[1]

    @property
    def format(self) -> WeightFormat:
        return format_of(CodeType.E4M3, self.group_size, bits_per_group=32)

    def shape(self, parts: Parts) -> tuple[int, int]:
        return parts.matrix_shape("weight")

    def _read_groups(self, parts: Parts, rows: slice, groups: slice) -> QuantisedMatrix:
        shape = self.shape(parts)
        width = self.group_size
        codes = parts.read_e4m3_codes("weight", (rows, _scaled(groups, width)))
        scales = parts.read_scales(self.scales, FLOATS + EXPONENTS, count_blocks(shape, self.block))
        row_scales = repeat_for_rows(scales[:, groups].float(), self.block, shape[0])[rows]
        if width % MIN_GROUP_SIZE:  # so each block is filled up to a size that the kernels have
            group_of_input = torch.arange(codes.shape[1]) // width
            return QuantisedMatrix.from_scattered_groups(CodeType.E4M3, codes, group_of_input, scales=row_scales)
        return QuantisedMatrix(code_type=CodeType.E4M3, codes=codes, group_size=width, scales=row_scales)


@dataclass(frozen=True)
class Mxfp8Layout(_RowMajorLayout):
    """E4M3 codes in `weight`, times a power of two for each 32 inputs."""

    group_size = MX_GROUP_SIZE

    @property
    def part_names(self) -> tuple[str, ...]:
        return "weight", "weight_scale"

    @property
    def format(self) -> WeightFormat:
        return format_of(CodeType.E4M3, self.group_size, bits_per_group=8)

    def shape(self, parts: Parts) -> tuple[int, int]:
        return parts.matrix_shape("weight")

    def _read_groups(self, parts: Parts, rows: slice, groups: slice) -> QuantisedMatrix:
        codes = parts.read_e4m3_codes("weight", (rows, _scaled(groups, self.group_size)))
        scales = self._read_group_scales(parts, "weight_scale", EXPONENTS, rows, groups)
        return QuantisedMatrix(code_type=CodeType.E4M3, codes=codes, group_size=self.group_size, scales=scales)


@dataclass(frozen=True, kw_only=True)
class _Fp4Layout(_RowMajorLayout):
    """E2M1 codes, two to a byte, with a scale of one byte for each group."""

    codes: str = "weight"
    scales: str = "weight_scale"

    @property
    def format(self) -> WeightFormat:
        return format_of(CodeType.E2M1, self.group_size, bits_per_group=8)

    def shape(self, parts: Parts) -> tuple[int, int]:
        num_rows, bytes_per_row = parts.matrix_shape(self.codes)
        return num_rows, 2 * bytes_per_row

    def _read_codes(self, parts: Parts, rows: slice, groups: slice) -> Tensor:
        packed = parts.read(self.codes, FP4_DTYPES).view(torch.uint8)
        bytes_per_group = self.group_size // 2
        return unpack_inputs(packed[rows, _scaled(groups, bytes_per_group)], bits=4)


class Mxfp4Layout(_Fp4Layout):
    """E2M1 codes, two to a byte, times a power of two for each 32 inputs."""

    group_size = MX_GROUP_SIZE

    @property
    def part_names(self) -> tuple[str, ...]:
        return self.codes, self.scales

    def _read_groups(self, parts: Parts, rows: slice, groups: slice) -> QuantisedMatrix:
        codes = self._read_codes(parts, rows, groups)
        scales = self._read_group_scales(parts, self.scales, EXPONENTS + FLOATS, rows, groups)
        return QuantisedMatrix(code_type=CodeType.E2M1, codes=codes, group_size=self.group_size, scales=scales)


@dataclass(frozen=True, kw_only=True)
class Nvfp4Layout(_Fp4Layout):
    """E2M1 codes, two to a byte, times an E4M3 scale for each 16 inputs, and one global scale for the matrix."""

    group_size = NVFP4_GROUP_SIZE

    global_scale: str
    global_scale_divides: bool

    @property
    def part_names(self) -> tuple[str, ...]:
        return self.codes, self.scales, self.global_scale

    def _read_groups(self, parts: Parts, rows: slice, groups: slice) -> QuantisedMatrix:
        codes = self._read_codes(parts, rows, groups)
        scales = self._read_group_scales(parts, self.scales, [E4M3], rows, groups)
        factor = parts.read_scales(self.global_scale, FLOATS, (1, 1)).float()
        if self.global_scale_divides:
            factor = factor.reciprocal()  # which rounds it, by at most one part in 2**24
            if not factor.isfinite():
                raise parts.error(self.global_scale, "as zero, although it is a divisor")
        return QuantisedMatrix(
            code_type=CodeType.E2M1,
            codes=codes,
            group_size=self.group_size,
            scales=scales,
            super_scales=factor.repeat(len(codes), 1),
        )


def _scaled(groups: slice, size: int) -> slice:
    """Returns the columns of a range of groups, each of which has `size` of them."""
    return slice(groups.start * size, groups.stop * size)
