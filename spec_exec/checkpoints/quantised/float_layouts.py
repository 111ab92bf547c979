"""The layouts of FP8 and FP4 matrices. Several libraries write them, and differ only in what they call the parts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from spec_exec.checkpoints.quantised.layout import Block, Layout, count_blocks, format_of, repeat_for_rows
from spec_exec.checkpoints.quantised.parts import E4M3, E8M0, FLOATS, Parts
from spec_exec.checkpoints.quantised.unpacking import unpack_inputs
from spec_exec.kernels.formats import WeightFormat
from spec_exec.kernels.quantised import MIN_GROUP_SIZE, CodeType, QuantisedMatrix

FP4_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)  # each byte holds two inputs, the first in its low half
EXPONENTS = (torch.uint8, E8M0)
MX_GROUP_SIZE = 32  # the "microscaling" formats have a power of two for each such group
NVFP4_GROUP_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class Fp8Layout(Layout):
    """E4M3 codes in `weight`, times a scale for each block. Scales are widened to float32, whatever the file has."""

    block: Block
    scales: str = "weight_scale"

    @property
    def part_names(self) -> tuple[str, ...]:
        return "weight", self.scales

    @property
    def format(self) -> WeightFormat:
        return format_of(CodeType.E4M3, self.block[1], bits_per_group=32)

    def shape(self, parts: Parts) -> tuple[int, int]:
        return parts.matrix_shape("weight")

    def read(self, parts: Parts) -> QuantisedMatrix:
        codes = parts.read_e4m3_codes("weight")
        scales = parts.read_scales(self.scales, FLOATS + EXPONENTS, count_blocks(self.shape(parts), self.block))
        row_scales = repeat_for_rows(scales.float(), self.block, len(codes))
        width = self.block[1]
        if width % MIN_GROUP_SIZE:  # so each block is filled up to a size that the kernels have
            groups = torch.arange(codes.shape[1]) // width
            return QuantisedMatrix.from_scattered_groups(CodeType.E4M3, codes, groups, scales=row_scales)
        return QuantisedMatrix(code_type=CodeType.E4M3, codes=codes, group_size=width, scales=row_scales)


@dataclass(frozen=True)
class Mxfp8Layout(Layout):
    """E4M3 codes in `weight`, times a power of two for each 32 inputs."""

    @property
    def part_names(self) -> tuple[str, ...]:
        return "weight", "weight_scale"

    @property
    def format(self) -> WeightFormat:
        return format_of(CodeType.E4M3, MX_GROUP_SIZE, bits_per_group=8)

    def shape(self, parts: Parts) -> tuple[int, int]:
        return parts.matrix_shape("weight")

    def read(self, parts: Parts) -> QuantisedMatrix:
        codes = parts.read_e4m3_codes("weight")
        scales = parts.read_scales("weight_scale", EXPONENTS, count_blocks(self.shape(parts), (1, MX_GROUP_SIZE)))
        return QuantisedMatrix(code_type=CodeType.E4M3, codes=codes, group_size=MX_GROUP_SIZE, scales=scales)


@dataclass(frozen=True, kw_only=True)
class _Fp4Layout(Layout):
    codes: str = "weight"
    scales: str = "weight_scale"

    def shape(self, parts: Parts) -> tuple[int, int]:
        num_rows, bytes_per_row = parts.matrix_shape(self.codes)
        return num_rows, 2 * bytes_per_row

    def _read_codes(self, parts: Parts) -> Tensor:
        return unpack_inputs(parts.read(self.codes, FP4_DTYPES), bits=4)


class Mxfp4Layout(_Fp4Layout):
    """E2M1 codes, two to a byte, times a power of two for each 32 inputs."""

    @property
    def part_names(self) -> tuple[str, ...]:
        return self.codes, self.scales

    @property
    def format(self) -> WeightFormat:
        return format_of(CodeType.E2M1, MX_GROUP_SIZE, bits_per_group=8)

    def read(self, parts: Parts) -> QuantisedMatrix:
        codes = self._read_codes(parts)
        table_shape = count_blocks(self.shape(parts), (1, MX_GROUP_SIZE))
        scales = parts.read_scales(self.scales, EXPONENTS + FLOATS, table_shape)
        return QuantisedMatrix(code_type=CodeType.E2M1, codes=codes, group_size=MX_GROUP_SIZE, scales=scales)


@dataclass(frozen=True, kw_only=True)
class Nvfp4Layout(_Fp4Layout):
    """E2M1 codes, two to a byte, times an E4M3 scale for each 16 inputs, and one global scale for the matrix."""

    global_scale: str
    global_scale_divides: bool

    @property
    def part_names(self) -> tuple[str, ...]:
        return self.codes, self.scales, self.global_scale

    @property
    def format(self) -> WeightFormat:
        return format_of(CodeType.E2M1, NVFP4_GROUP_SIZE, bits_per_group=8)

    def read(self, parts: Parts) -> QuantisedMatrix:
        codes = self._read_codes(parts)
        scales = parts.read_scales(self.scales, [E4M3], count_blocks(self.shape(parts), (1, NVFP4_GROUP_SIZE)))
        factor = parts.read_scales(self.global_scale, FLOATS, (1, 1)).float()
        if self.global_scale_divides:
            factor = factor.reciprocal()  # which rounds it, by at most one part in 2**24
            if not factor.isfinite():
                raise parts.error(self.global_scale, "as zero, although it is a divisor")
        return QuantisedMatrix(
            code_type=CodeType.E2M1,
            codes=codes,
            group_size=NVFP4_GROUP_SIZE,
            scales=scales,
            super_scales=factor.repeat(len(codes), 1),
        )
