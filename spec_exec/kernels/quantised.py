"""`QuantisedMatrix`: the one form in which every quantised checkpoint hands its matrices to a back end.

A checkpoint's reader unpacks its own layout into this form, and a back end packs it into its own. Neither changes a
number. A *code* is the few bits that are stored for one weight, and a *group* is a run of inputs of one output that
share a scale. The weight of an output and an input is

    scale * super_scale * (value of the code - zero point) + offset * super_offset

A format has only some of these terms:

    GPTQ, AWQ                 scale * (code - zero point)
    GGUF's Q4_0, Q5_0, Q8_0   scale * (code - 8, 16 or 128)
    GGUF's Q4_K, Q5_K         scale * super_scale * code + offset * super_offset
    NVFP4                     scale * super_scale * E2M1 value
    MXFP4, FP8                scale * E2M1 or E4M3 value
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.formats import WeightFormat

WHOLE_ROW = 1 << 30
"""The size of a group that takes in all of an output's inputs."""

MIN_GROUP_SIZE = 16
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)  # by code
SUPER_TABLES = ("super_scales", "super_offsets")
NO_INPUT = -1  # in `input_order`, for a column that only fills up its group
_CHUNK_WEIGHTS = 1 << 20  # dequantised at a time, which bounds the float32 temporaries


class CodeType(enum.Enum):
    """What a weight's code is: an unsigned integer, or a float with so many bits of exponent and mantissa."""

    UINT4 = "int4"
    UINT5 = "int5"
    UINT6 = "int6"
    UINT8 = "int8"
    E2M1 = "fp4"
    E4M3 = "fp8"

    @property
    def bits(self) -> int:
        return int(self.value[-1])

    def values_of(self, codes: Tensor) -> Tensor:
        """Returns the float32 value of each uint8 code."""
        if self is CodeType.E2M1:
            # It is computed and not looked up, so that no table has to be on the codes' device.
            magnitudes = (codes & 7).float()
            magnitudes = torch.maximum(torch.maximum(magnitudes / 2, magnitudes - 2), 2 * magnitudes - 8)
            return torch.where(codes >= 8, -magnitudes, magnitudes)
        if self is CodeType.E4M3:
            return codes.view(torch.float8_e4m3fn).float()
        return codes.float()


@dataclass(frozen=True, kw_only=True, eq=False)
class QuantisedMatrix:
    """An `[out, in]` matrix as codes and scales, unpacked to a byte for each weight. It lives only while it is loaded.

    The *tables* are the scales, zero points and offsets. Each keeps the dtype that its checkpoint gave it, which may be
    float32, float16, bfloat16, float8_e4m3fn, float8_e8m0fnu, int8 or uint8. A row's last group may be short.
    """

    code_type: CodeType
    codes: Tensor  # uint8 [out, columns]; a signed integer is stored with half its range added
    group_size: int  # a multiple of `MIN_GROUP_SIZE`, or `WHOLE_ROW`
    scales: Tensor  # [out, groups]
    zero_point: int = 0  # for all weights
    zero_points: Tensor | None = None  # [out, groups], in place of `zero_point`; only for integer codes
    offsets: Tensor | None = None  # [out, groups]; only for integer codes
    super_size: int = WHOLE_ROW  # the inputs that share a super scale; a multiple of `group_size`
    super_scales: Tensor | None = None  # [out, super groups]
    super_offsets: Tensor | None = None  # [out, super groups]
    # Unless a group's inputs are adjacent, the columns are sorted by group, and this gives each column's input.
    input_order: Tensor | None = None  # int64 [columns]

    def __post_init__(self) -> None:
        if self.codes.dtype is not torch.uint8:
            raise ValueError(f"codes should be uint8, but are {self.codes.dtype}")
        if self.group_size <= 0 or self.group_size % MIN_GROUP_SIZE:
            raise ValueError(f"a group of {self.group_size} inputs is not a multiple of {MIN_GROUP_SIZE}")
        if self.super_size != WHOLE_ROW and self.super_size % self.group_size:
            raise ValueError(f"a super group of {self.super_size} inputs is not made of groups of {self.group_size}")
        num_rows, num_columns = self.codes.shape
        for name, table in self.tables.items():
            expected = (num_rows, ceil_div(num_columns, self.inputs_per_entry(name)))
            if table.shape != expected:
                raise ValueError(f"the {name} should be {list(expected)}, but are {list(table.shape)}")

    @classmethod
    def from_scattered_groups(
        cls,
        code_type: CodeType,
        codes: Tensor,
        groups: Tensor,
        *,
        scales: Tensor,
        zero_point: int = 0,
        zero_points: Tensor | None = None,
    ) -> Self:
        """Returns the matrix whose input i is in group `groups[i]`, as in GPTQ's `g_idx`. Groups may be any size."""
        tables = {"scales": scales}
        if zero_points is not None:
            tables["zero_points"] = zero_points
        return cls._sort_by_group(code_type, zero_point, codes, torch.arange(len(groups)), groups.long(), tables)

    @property
    def shape(self) -> torch.Size:
        """The numbers of outputs and inputs."""
        if self.input_order is None:
            return self.codes.shape
        return torch.Size([len(self.codes), int((self.input_order != NO_INPUT).sum())])

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def tables(self) -> dict[str, Tensor]:
        """The tables that this matrix has, by the names of their fields."""
        candidates = {
            "scales": self.scales,
            "zero_points": self.zero_points,
            "offsets": self.offsets,
            "super_scales": self.super_scales,
            "super_offsets": self.super_offsets,
        }
        return {name: table for name, table in candidates.items() if table is not None}

    def inputs_per_entry(self, table_name: str) -> int:
        """Returns how many adjacent columns share one entry of a table."""
        return self.super_size if table_name in SUPER_TABLES else self.group_size

    @property
    def format(self) -> WeightFormat:
        """The name and the size of this matrix's format."""
        table_bits = sum(8 * table.dtype.itemsize * table.shape[1] for table in self.tables.values())
        return WeightFormat(
            name=self.code_type.value,
            bits=self.code_type.bits,
            group_size=None if self.group_size == WHOLE_ROW else self.group_size,
            scale_bits=table_bits / self.codes.shape[1],
        )

    def is_like(self, other: "QuantisedMatrix") -> bool:
        """Returns whether the two differ only in their numbers, their rows and the order of their inputs."""
        return self._layout() == other._layout()

    def can_join(self, other: "QuantisedMatrix") -> bool:
        """Returns whether the rows of the two can form one matrix."""
        if not self.is_like(other):
            return False
        if self.input_order is None or other.input_order is None:
            return True
        return torch.equal(self.input_order, other.input_order)

    @staticmethod
    def join(matrices: Sequence["QuantisedMatrix"]) -> "QuantisedMatrix":
        """Returns the rows of all the matrices, one after another, as `torch.cat` would."""
        first = matrices[0]
        if not all(first.can_join(matrix) for matrix in matrices):
            raise ValueError("matrices of different quantised formats cannot be joined")
        tables = {name: torch.cat([matrix.tables[name] for matrix in matrices]) for name in first.tables}
        return first._with(torch.cat([matrix.codes for matrix in matrices]), tables)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        """Returns the matrix of some rows, which a slice or a tensor of indices picks."""
        return self._map_rows(lambda part: part[rows])

    def pad_rows(self, count: int) -> Self:
        """Returns the matrix with `count` more rows, whose codes and tables are all zero, and so their weights too."""
        return self._map_rows(lambda part: torch.cat([part, part.new_zeros(count, part.shape[1])]))

    def take_inputs(self, inputs: slice) -> Self:
        """Returns the matrix of a range of inputs, which may start and end anywhere."""
        start, stop, _ = inputs.indices(self.shape[1])
        if (start, stop) == (0, self.shape[1]):
            return self
        starts_a_group = self.group_size == WHOLE_ROW or start % self.group_size == 0
        if self.input_order is None and starts_a_group:
            return self._take_whole_groups(start, stop)

        order = torch.arange(self.codes.shape[1]) if self.input_order is None else self.input_order
        columns = ((order >= start) & (order < stop)).nonzero().flatten()
        return self._sort_by_group(
            code_type=self.code_type,
            zero_point=self.zero_point,
            codes=self.codes[:, columns],
            inputs=order[columns] - start,
            groups=columns // self.group_size,
            tables=self._tables_by_group(),
        )

    def dequantise(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the `[out, in]` weights. They are computed in float32, and then rounded to `dtype`."""
        weights = torch.empty(self.shape, dtype=dtype, device=self.codes.device)
        rows_per_chunk = max(1, _CHUNK_WEIGHTS // self.codes.shape[1])
        for first in range(0, len(self), rows_per_chunk):
            rows = slice(first, first + rows_per_chunk)
            by_column = self[rows].column_weights().to(dtype)
            if self.input_order is None:
                weights[rows] = by_column
            else:
                is_real = self.input_order != NO_INPUT
                weights[rows, self.input_order[is_real]] = by_column[:, is_real]
        return weights

    def column_weights(self) -> Tensor:
        """Returns the float32 weight of each code, `[out, columns]`. This is the formula at the top of the file."""
        num_rows, num_columns = self.codes.shape
        group_size = min(self.group_size, num_columns)
        codes = F.pad(self.codes, (0, -num_columns % group_size))
        values = self.code_type.values_of(codes).view(num_rows, -1, group_size)
        tables = {name: table.float()[:, :, None] for name, table in self._tables_by_group().items()}

        scales = tables["scales"] * tables.get("super_scales", 1.0)
        weights = scales * (values - tables.get("zero_points", self.zero_point))
        if "offsets" in tables:
            weights += tables["offsets"] * tables.get("super_offsets", 1.0)
        return weights.flatten(1)[:, :num_columns]

    def _layout(self) -> tuple[object, ...]:
        tables = [(name, table.dtype, self.inputs_per_entry(name)) for name, table in self.tables.items()]
        return self.code_type, self.codes.shape[1], self.zero_point, self.input_order is None, tables

    def _with(self, codes: Tensor, tables: dict[str, Tensor], **changes: object) -> Self:
        return replace(self, codes=codes, **tables, **changes)  # type: ignore[arg-type]

    def _map_rows(self, function: Callable[[Tensor], Tensor]) -> Self:
        return self._with(function(self.codes), {name: function(table) for name, table in self.tables.items()})

    def _tables_by_group(self) -> dict[str, Tensor]:
        """Returns every table as `[out, groups]`, by repeating the entries of the super groups."""
        first_columns = torch.arange(self.scales.shape[1], device=self.scales.device) * self.group_size
        tables = self.tables
        for name, table in tables.items():
            if self.inputs_per_entry(name) != self.group_size:
                tables[name] = table[:, first_columns // self.super_size]
        return tables

    def _take_whole_groups(self, start: int, stop: int) -> Self:
        """Returns columns `start` to `stop`, of which the first begins a group."""
        # Super groups are cut into halves, or smaller parts, until one of those begins there too.
        super_size = self.super_size
        while super_size != WHOLE_ROW and start % super_size:
            is_halvable = super_size % (2 * self.group_size) == 0
            super_size = super_size // 2 if is_halvable else self.group_size

        tables = {}
        for name, table in self.tables.items():
            size = super_size if name in SUPER_TABLES else self.group_size
            tables[name] = table[:, torch.arange(start, stop, size) // self.inputs_per_entry(name)]
        return self._with(self.codes[:, start:stop], tables, super_size=super_size)

    @classmethod
    def _sort_by_group(
        cls,
        code_type: CodeType,
        zero_point: int,
        codes: Tensor,
        inputs: Tensor,
        groups: Tensor,
        tables: dict[str, Tensor],
    ) -> Self:
        """Returns the matrix in which column i of `codes` belongs to `inputs[i]`, and takes table entry `groups[i]`.

        If the groups are not all of one allowed size, each is cut into small ones, and the last of those is filled up.
        """
        counts = torch.bincount(groups)
        size = int(counts.max())
        if size % MIN_GROUP_SIZE or ((counts != 0) & (counts != size)).any():
            size = MIN_GROUP_SIZE if size <= MIN_GROUP_SIZE else 2 * MIN_GROUP_SIZE
        num_parts = (counts + size - 1) // size  # into which each old group is cut
        old_group = torch.repeat_interleave(num_parts)  # of each new one

        sorted_groups, sources = groups.sort(stable=True)
        padding = num_parts * size - counts
        padding_before = padding.cumsum(0) - padding
        destinations = torch.arange(len(groups)) + padding_before[sorted_groups]

        input_order = torch.full((len(old_group) * size,), NO_INPUT)
        input_order[destinations] = inputs[sources]
        sorted_codes = codes.new_zeros(len(codes), len(input_order))
        sorted_codes[:, destinations] = codes[:, sources]
        is_in_order = torch.equal(input_order, torch.arange(len(input_order)))
        return cls(
            code_type=code_type,
            codes=sorted_codes,
            group_size=size,
            zero_point=zero_point,
            super_size=size,
            input_order=None if is_in_order else input_order,
            **{name: table[:, old_group] for name, table in tables.items()},
        )


Matrix = Tensor | QuantisedMatrix
"""An `[out, in]` matrix as a checkpoint holds it: floats, or codes and scales."""


def have_one_format(first: Matrix, second: Matrix) -> bool:
    """Returns whether two matrices are both floats, or both quantised in the same way."""
    if isinstance(first, QuantisedMatrix) and isinstance(second, QuantisedMatrix):
        return first.is_like(second)
    return isinstance(first, Tensor) and isinstance(second, Tensor)


def are_alike(first: Matrix, second: Matrix) -> bool:
    """Returns whether two matrices have one shape and one format, so that they can be in one grouped GEMM."""
    return first.shape == second.shape and have_one_format(first, second)
