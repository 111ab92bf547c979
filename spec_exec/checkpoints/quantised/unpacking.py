"""Unpacks codes to a byte each. It uses numpy, whose one thread does not compete with the kernels' own."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

WORD_BITS = 32  # most formats pack their codes into int32 words, the first code in the lowest bits
_CHUNK_BYTES = 1 << 17  # of packed codes at a time, so that the temporaries stay in the processor's cache
_TILE_ROWS = 64  # transposed at a time, for the same reason


def unpack_inputs(packed: Tensor, bits: int) -> Tensor:
    """Returns uint8 `[out, in]` codes, from bytes or words that each hold adjacent inputs of one output."""
    stored_bytes = packed.contiguous().view(torch.uint8)
    if bits == 8:
        return stored_bytes

    source = stored_bytes.numpy()
    pairs = np.empty(source.shape, dtype=np.uint16)
    rows_per_chunk = max(1, _CHUNK_BYTES // source.shape[1])
    for first in range(0, len(source), rows_per_chunk):
        chunk = pairs[first : first + rows_per_chunk]
        chunk[:] = source[first : first + rows_per_chunk]
        chunk |= chunk << 4  # 0x00BA becomes 0x0B?A
        chunk &= 0x0F0F
    return torch.from_numpy(pairs.view(np.uint8))


def unpack_outputs(words: Tensor, bits: int, order: Sequence[int] | None = None) -> Tensor:
    """Returns uint8 `[out, columns]` codes, from int32 words that each hold adjacent outputs of one column.

    `order` says which of a word's outputs is in each place, from the lowest bits up.
    """
    codes_per_word = WORD_BITS // bits
    source = words.numpy()
    num_words, num_columns = source.shape
    codes = np.empty((num_words, codes_per_word, num_columns), dtype=np.uint8)
    rows_per_chunk = max(1, _CHUNK_BYTES // (source.itemsize * num_columns))
    for first in range(0, num_words, rows_per_chunk):
        rows = slice(first, first + rows_per_chunk)
        for place, output in enumerate(order or range(codes_per_word)):
            codes[rows, output] = source[rows] >> (bits * place)  # which keeps the lowest byte
        codes[rows] &= (1 << bits) - 1
    return torch.from_numpy(codes.reshape(-1, num_columns))


def transpose_words(words: Tensor) -> Tensor:
    """Returns a contiguous copy of the transpose of a matrix of int32 words."""
    source = words.numpy()
    result = np.empty(source.shape[::-1], dtype=source.dtype)
    for first in range(0, len(source), _TILE_ROWS):
        tile = slice(first, first + _TILE_ROWS)
        result[:, tile] = source[tile].T
    return torch.from_numpy(result)


def to_unsigned(codes: Tensor, bits: int) -> Tensor:
    """Returns int8 codes as uint8, with half the range of so many bits added."""
    return torch.from_numpy(codes.view(torch.uint8).numpy() + np.uint8(1 << (bits - 1)))


def has_e4m3_nan(codes: Tensor) -> bool:
    """Returns whether any E4M3 code is NaN. Its two NaNs, 0x7F and 0xFF, are the largest int8 and the largest uint8."""
    unsigned = codes.view(torch.uint8).numpy()
    return bool(unsigned.max() == 0xFF or unsigned.view(np.int8).max() == 0x7F)
