"""Dequantises FP8 and FP4 matrices that have a scale for each block, as DeepSeek, Qwen and GLM publish them."""

import torch
from torch import Tensor

FP4_TYPES = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)  # each byte holds two inputs, the first in its low half
FP4_BLOCK = (1, 32)  # the rows and columns that share a scale
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's low three bits; the fourth is its sign
_CHUNK_ROWS = 128  # dequantised at a time, which bounds the float32 temporaries


def unpack_fp4(packed: Tensor) -> Tensor:
    """Expands `[rows, columns / 2]` bytes into `[rows, columns]` bfloat16 values, which have yet to be scaled."""
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.bfloat16)
    value_by_code = torch.cat([magnitudes, -magnitudes])

    # A byte's two bfloat16 values are viewed as one int32, so that one look-up expands the byte.
    all_bytes = torch.arange(256)
    pairs = torch.stack([value_by_code[all_bytes & 15], value_by_code[all_bytes >> 4]], dim=1)
    pair_by_byte = pairs.view(torch.int32).flatten()

    stored_bytes = packed.view(torch.uint8).flatten().int()
    return pair_by_byte.index_select(0, stored_bytes).view(torch.bfloat16).view(len(packed), -1)


def dequantise(values: Tensor, scales: Tensor, block: tuple[int, int], rows: slice, columns: slice) -> Tensor:
    """Returns `values[rows, columns]`, each times its block's scale, in bfloat16.

    `block` is the rows and columns that share a scale. The last block of each dimension may be short.
    """
    if scales.dtype is torch.uint8:  # bare exponents
        scales = scales.view(torch.float8_e8m0fnu)
    scales = scales.float()

    block_height, block_width = block
    height, width = values.shape
    block_of_row = (torch.arange(height) // block_height)[rows]
    selected = values[rows, columns]

    result = torch.empty(selected.shape, dtype=torch.bfloat16)
    for first in range(0, len(selected), _CHUNK_ROWS):
        chunk = slice(first, first + _CHUNK_ROWS)
        scale_by_block = scales[block_of_row[chunk], :, None]  # [chunk, blocks across, 1]
        scale_by_column = scale_by_block.expand(-1, -1, block_width).flatten(1)[:, :width]
        result[chunk] = selected[chunk].float() * scale_by_column[:, columns]
    return result
