"""Packs a matrix's codes into bytes without waste, in the order in which a GPU's tensor cores take weights.

A code's bits are divided among *planes*: its low four bits are in the first, and any others in the second. A packed row
is its first plane and then its second. Within a plane, codes are in *runs* of 32, and a run is four *words* of 8 codes.

Of each 8 adjacent inputs, a tensor core's thread t takes the pair `2t` and `2t + 1`. So word t holds that pair from
each quarter of the run: the four even codes in its lower half, and the four odd ones in its upper half. One shift and
one mask then give the thread a pair, as the two halves of a 32-bit register.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.arithmetic import ceil_div

RUN = 32
LOW_BITS = 4  # of a code, in the first plane


def row_bytes(num_columns: int, bits: int) -> int:
    """Returns the size of a packed row."""
    return ceil_div(num_columns, RUN) * RUN * bits // 8


def pack_rows(codes: Tensor, bits: int) -> Tensor:
    """Packs uint8 `[rows, columns]` codes into `[rows, row_bytes]` bytes."""
    runs = F.pad(codes, (0, -codes.shape[1] % RUN)).reshape(len(codes), -1, 4, 4, 2)  # [.., quarter, word, parity]
    in_order = runs.permute(0, 1, 3, 4, 2).flatten(1)
    low = _pack_plane(in_order & 15, LOW_BITS)
    if bits == LOW_BITS:
        return low
    return torch.cat([low, _pack_plane(in_order >> LOW_BITS, bits - LOW_BITS)], dim=1)


def unpack_rows(packed: Tensor, bits: int) -> Tensor:
    """Undoes `pack_rows`, but for the padding of the last run."""
    low_bytes = packed.shape[1] * LOW_BITS // bits
    in_order = _unpack_plane(packed[:, :low_bytes], LOW_BITS)
    if bits > LOW_BITS:
        in_order |= _unpack_plane(packed[:, low_bytes:], bits - LOW_BITS) << LOW_BITS
    runs = in_order.view(len(packed), -1, 4, 2, 4)  # [.., word, parity, quarter]
    return runs.permute(0, 1, 4, 2, 3).flatten(1)


def _pack_plane(fields: Tensor, width: int) -> Tensor:
    """Packs `[rows, columns]` fields of `width` bits, filling each byte from its lowest bit."""
    fields_per_byte = 8 // width
    plane = fields[:, ::fields_per_byte].clone()
    for index in range(1, fields_per_byte):
        plane |= fields[:, index::fields_per_byte] << (index * width)
    return plane


def _unpack_plane(plane: Tensor, width: int) -> Tensor:
    fields = [(plane >> shift) & ((1 << width) - 1) for shift in range(0, 8, width)]
    return torch.stack(fields, dim=-1).flatten(1)
