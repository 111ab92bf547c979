"""Conversions to and from FP8's E4M3, as bytes. They work on the bits, as GPUs before Ada have no such type."""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.kernels.triton.launch import CAPABILITY, kernel

_HAS_FLOAT8 = tl.constexpr(CAPABILITY >= 89)


def as_loadable(tensor: Tensor) -> Tensor:
    """Returns an 8-bit float tensor as bytes, and any other as it is."""
    return tensor.view(torch.uint8) if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


@kernel
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Returns the float16 values of some bytes."""
    if _HAS_FLOAT8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # In float16's fields the same bits have an exponent that is 8 too low.
        wide = codes.to(tl.uint16)
        bits = (wide & 0x7F) << 7 | (wide & 0x80) << 8
        values = tl.where((wide & 0x7F) == 0x7F, float("nan"), bits.to(tl.float16, bitcast=True) * 256).to(tl.float16)
    return values


@kernel
def to_e4m3(values: tl.tensor) -> tl.tensor:
    """Returns the bytes of float32 values that are within E4M3's range, or NaN. It rounds to the nearest, or even."""
    # Scaled down so far, a magnitude has E4M3's exponent, and 20 bits of mantissa too many.
    bits = (tl.abs(values) * 2.0**-120).to(tl.uint32, bitcast=True)
    rounded = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20
    sign = values.to(tl.uint32, bitcast=True) >> 24 & 0x80
    return tl.where(values == values, sign | rounded, 0x7F).to(tl.uint8)
