"""The formats in which a weight matrix can be held, by name and size. `quantised.py` has the numbers themselves."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class WeightFormat:
    """How a matrix's weights are represented. Their order in memory is each back end's own affair."""

    name: str  # as `quantization` or a checkpoint spells it
    bits: int | None  # for each weight; None if the weights stay floating-point numbers
    group_size: int | None  # how many adjacent inputs of one output share a scale; None if all do, or without scales
    scale_bits: float = 0.0  # what the scales, zero points and offsets add to each weight

    @property
    def is_quantised(self) -> bool:
        return self.bits is not None

    def weight_bytes(self, num_weights: int, dtype: torch.dtype) -> int:
        """Returns the size of so many weights, with their scales. Unquantised ones are held in `dtype`."""
        if self.bits is None:
            return num_weights * dtype.itemsize
        return round(num_weights * (self.bits + self.scale_bits) / 8)


# The formats into which floating-point weights can be rounded while they load. All are symmetric, with 16-bit scales.
UNQUANTISED = WeightFormat("none", bits=None, group_size=None)
INT8 = WeightFormat("int8", bits=8, group_size=64, scale_bits=16 / 64)
INT6 = WeightFormat("int6", bits=6, group_size=32, scale_bits=16 / 32)  # only for the head of an int4 target
INT4 = WeightFormat("int4", bits=4, group_size=32, scale_bits=16 / 32)

_BY_NAME = {weight_format.name: weight_format for weight_format in (UNQUANTISED, INT8, INT4)}


def weight_format_named(name: str | None) -> WeightFormat:
    """Returns the format of that name. None, like "none", is `UNQUANTISED`."""
    if name is None:
        return UNQUANTISED
    if name not in _BY_NAME:
        raise ValueError(f"There is no weight format {name!r}. Choose from {', '.join(_BY_NAME)}.")
    return _BY_NAME[name]


def head_format(weight_format: WeightFormat) -> WeightFormat:
    """Returns the format of a target's head, given that of its layers. No later layer averages out a head's errors."""
    return INT6 if weight_format == INT4 else weight_format
