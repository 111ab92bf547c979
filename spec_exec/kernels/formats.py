"""The formats in which a back end can hold a weight matrix."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class WeightFormat:
    """How a matrix's weights are represented. Their order in memory is each back end's own affair."""

    name: str  # as `quantization` spells it
    bits: int | None  # for each weight; None if the weights stay floating-point numbers
    group_size: int | None  # how many adjacent inputs of one output share a scale; None without scales

    @property
    def is_quantised(self) -> bool:
        return self.bits is not None

    def weight_bytes(self, num_weights: int, dtype: torch.dtype) -> int:
        """Returns the size of so many weights, without their scales. Unquantised ones are held in `dtype`."""
        if self.bits is None:
            return num_weights * dtype.itemsize
        return num_weights * self.bits // 8


UNQUANTISED = WeightFormat("none", bits=None, group_size=None)
INT8 = WeightFormat("int8", bits=8, group_size=64)  # symmetric, with bfloat16 scales

_BY_NAME = {weight_format.name: weight_format for weight_format in (UNQUANTISED, INT8)}


def weight_format_named(name: str | None) -> WeightFormat:
    """Returns the format of that name. None, like "none", is `UNQUANTISED`."""
    if name is None:
        return UNQUANTISED
    if name not in _BY_NAME:
        raise ValueError(f"There is no weight format {name!r}. Choose from {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]
