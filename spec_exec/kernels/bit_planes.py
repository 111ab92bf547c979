"""Packs codes of 4, 5, 6 or 8 bits into bytes without waste, in a way that takes only shifts and masks to undo.

Codes are packed in *runs* of 32, so a run of b-bit codes fills 4b bytes. A code's bits are divided among *planes*: its
low four bits are in the first, and any others in the second. A plane of w bits for each code has 4w bytes. Its byte i
holds the bits of codes i, i + 4w, i + 8w and so on, starting from the byte's lowest bit.
"""

import torch
from torch import Tensor

RUN = 32
_PLANE_WIDTHS = {4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}  # by the bits of a code


def pack_runs(codes: Tensor, bits: int) -> Tensor:
    """Packs uint8 `[..., runs, RUN]` codes into `[..., runs, 4 * bits]` bytes."""
    if bits == 8:
        return codes
    words = codes.contiguous().view(torch.int32)  # four codes move at once
    planes = []
    first_bit = 0
    for width in _PLANE_WIDTHS[bits]:
        mask = ((1 << width) - 1) * 0x01010101
        fields = ((words >> first_bit) & mask).split(width, dim=-1)
        plane = fields[0].clone()
        for index, field in enumerate(fields[1:], start=1):
            plane |= field << (index * width)
        planes.append(plane)
        first_bit += width
    return torch.cat(planes, dim=-1).view(torch.uint8)
