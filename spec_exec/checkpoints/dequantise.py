"""FP8 and FP4 matrices with a scale for each block, as DeepSeek, Qwen and GLM publish them."""

import torch
from torch import Tensor

FP4_TYPES = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)  # each byte holds two inputs, the first in its low half
FP4_BLOCK = (1, 32)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_CHUNK_ROWS = 128


def unpack_fp4(packed: Tensor) -> Tensor:
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.bfloat16)
    codes = torch.arange(256)
    pairs = torch.stack([values[codes & 15], values[codes >> 4]], dim=1).view(torch.int32).flatten()
    return pairs.index_select(0, packed.view(torch.uint8).flatten().int()).view(torch.bfloat16).view(len(packed), -1)


def dequantise(values: Tensor, scales: Tensor, block: tuple[int, int], rows: slice, columns: slice) -> Tensor:
    """Those rows and columns, in bfloat16. The last block of each dimension may be short."""
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype is torch.uint8 else scales).float()
    by_row = (torch.arange(len(values)) // block[0])[rows]
    width = values.shape[1]
    values = values[rows, columns]
    result = torch.empty(values.shape, dtype=torch.bfloat16)
    for first in range(0, len(values), _CHUNK_ROWS):
        chunk = slice(first, first + _CHUNK_ROWS)
        each = scales[by_row[chunk], :, None].expand(-1, -1, block[1]).flatten(1)[:, :width]
        result[chunk] = values[chunk].float() * each[:, columns]
    return result
