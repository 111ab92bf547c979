"""Weight matrices as a back end holds them, once it has packed them."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from spec_exec.kernels.formats import UNQUANTISED, WeightFormat
from spec_exec.kernels.quantised import CodeType, Matrix, QuantisedMatrix


@dataclass(frozen=True, slots=True, kw_only=True)
class Quantisation:
    """All that turns a packed matrix's codes into weights. `QuantisedMatrix` explains the fields.

    The tensors are in the back end's layout. For a `GroupedWeight`, each has one more dimension in front.
    """

    code_type: CodeType
    num_columns: int  # more than the inputs, if `input_order` fills up some groups
    group_size: int
    super_size: int
    zero_point: int
    tables: dict[str, Tensor]
    input_order: Tensor | None

    @classmethod
    def of(cls, matrix: QuantisedMatrix, tables: dict[str, Tensor], input_order: Tensor | None) -> Self:
        """Returns the settings of `matrix`, with a back end's own copies of its tensors."""
        return cls(
            code_type=matrix.code_type,
            num_columns=matrix.codes.shape[1],
            group_size=matrix.group_size,
            super_size=matrix.super_size,
            zero_point=matrix.zero_point if matrix.zero_points is None else 0,
            tables=tables,
            input_order=input_order,
        )

    def __getitem__(self, index: int) -> Self:
        """Returns the part that belongs to one matrix of a `GroupedWeight`."""
        tables = {name: table[index] for name, table in self.tables.items()}
        input_order = None if self.input_order is None else self.input_order[index]
        return replace(self, tables=tables, input_order=input_order)


@dataclass(frozen=True, slots=True)
class LinearWeight:
    """A matrix in the layout of the back end that packed it."""

    data: Tensor  # floats, or the codes of a quantised matrix
    scales: Tensor | None  # the released name of `quantisation.tables["scales"]`
    bias: Tensor | None
    in_features: int
    out_features: int  # of the result, so half of a gated matrix's rows
    gated: bool  # it holds a gate and an up projection, and yields their SwiGLU
    format: WeightFormat = UNQUANTISED
    quantisation: Quantisation | None = None

    @property
    def nbytes(self) -> int:
        """The size of the weights and their tables."""
        return _count_bytes(self.data, self.quantisation)


@dataclass(frozen=True, slots=True)
class GroupedWeight:
    """The matrices of a grouped GEMM, one per expert or per head, stacked along the first dimension of `data`."""

    data: Tensor
    scales: Tensor | None
    in_features: int
    out_features: int
    gated: bool
    format: WeightFormat = UNQUANTISED
    quantisation: Quantisation | None = None

    @classmethod
    def of(cls, like: Matrix, gated: bool, data: Tensor, quantisation: Quantisation | None = None) -> Self:
        """Returns the weight whose matrices have the shape and format of `like`, and are held in these tensors."""
        num_rows, in_features = like.shape
        return cls(
            data=data,
            scales=None if quantisation is None else quantisation.tables["scales"],
            in_features=in_features,
            out_features=num_rows // 2 if gated else num_rows,
            gated=gated,
            format=like.format if isinstance(like, QuantisedMatrix) else UNQUANTISED,
            quantisation=quantisation,
        )

    @property
    def nbytes(self) -> int:
        """The size of the weights and their tables."""
        return _count_bytes(self.data, self.quantisation)

    def matrix(self, index: int, bias: Tensor | None = None) -> LinearWeight:
        """Returns one of the matrices, without copying it. `bias` must be in the back end's layout."""
        return LinearWeight(
            data=self.data[index],
            scales=None if self.scales is None else self.scales[index],
            bias=bias,
            in_features=self.in_features,
            out_features=self.out_features,
            gated=self.gated,
            format=self.format,
            quantisation=None if self.quantisation is None else self.quantisation[index],
        )


WeightBank = GroupedWeight  # its released name


def _count_bytes(data: Tensor, quantisation: Quantisation | None) -> int:
    tables = () if quantisation is None else quantisation.tables.values()
    return data.nbytes + sum(table.nbytes for table in tables)
