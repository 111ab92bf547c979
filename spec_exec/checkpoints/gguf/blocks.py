"""Unpacks GGUF's quantised types into `QuantisedMatrix`, without changing a number.

A *block* is a run of 32 or 256 weights of one row, with its scales. Each type is a NumPy record with a field for each
part of a block. The K types have blocks of 256, whose groups have small integer scales under one 16-bit super scale.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, BinaryIO

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from spec_exec.kernels.formats import WeightFormat
from spec_exec.kernels.quantised import CodeType, QuantisedMatrix

_CHUNK_WEIGHTS = 1 << 18  # unpacked at a time, so that the temporaries stay in the processor's cache
_SUPER_SIZE = 256
_E8M0_NAN = 0xFF

_Array = NDArray[Any]
_Fields = dict[str, _Array]
"""The codes and tables of some blocks, by their names in `QuantisedMatrix`. Each array has a row for each block."""


@dataclass(frozen=True, kw_only=True)
class BlockType:
    """One quantised type: the bytes of its blocks, and the form of matrix that they make."""

    record: np.dtype[np.void]
    unpack: Callable[[_Array], _Fields]
    code_type: CodeType
    zero_point: int = 0
    group_size: int = 32


def read_matrix(file: BinaryIO, ggml_type: GGMLQuantizationType, num_rows: int, num_columns: int) -> QuantisedMatrix:
    """Returns the matrix whose blocks come next in a file. They are read and not mapped, so none stays in memory."""
    block_type = BLOCK_TYPES[ggml_type]
    block_weights, block_bytes = GGML_QUANT_SIZES[ggml_type]
    num_blocks = num_rows * num_columns // block_weights
    blocks_per_chunk = _CHUNK_WEIGHTS // block_weights

    fields = _zero_fields(block_type, num_blocks)
    for first in range(0, num_blocks, blocks_per_chunk):
        count = min(blocks_per_chunk, num_blocks - first)
        blocks = np.frombuffer(file.read(count * block_bytes), block_type.record, count)
        for name, values in block_type.unpack(blocks).items():
            fields[name][first : first + count] = values
    return _as_matrix(block_type, fields, num_rows)


def has_finite_scales(matrix: QuantisedMatrix) -> bool:
    """Returns whether no scale or offset is infinite or NaN. Only these can be, and one of them ruins every output."""
    tables = [table for table in matrix.tables.values() if table.is_floating_point()]
    if matrix.code_type is CodeType.E2M1:
        return all(table.view(torch.uint8).max() != _E8M0_NAN for table in tables)
    return all(extreme.isfinite() for table in tables for extreme in table.aminmax())


@cache
def format_of(ggml_type: GGMLQuantizationType) -> WeightFormat:
    """Returns the format that a matrix of this type has once it is unpacked."""
    block_weights, _ = GGML_QUANT_SIZES[ggml_type]
    return zero_row(ggml_type, block_weights).format


def zero_row(ggml_type: GGMLQuantizationType, num_columns: int) -> QuantisedMatrix:
    """Returns a matrix of this type with one row, whose codes and tables are all zero."""
    block_type = BLOCK_TYPES[ggml_type]
    block_weights, _ = GGML_QUANT_SIZES[ggml_type]
    return _as_matrix(block_type, _zero_fields(block_type, num_columns // block_weights), num_rows=1)


def _zero_fields(block_type: BlockType, num_blocks: int) -> _Fields:
    """Returns room for the codes and tables of so many blocks. Unpacking one block shows their shapes and dtypes."""
    example = block_type.unpack(np.zeros(1, block_type.record))
    return {name: np.zeros((num_blocks, *values.shape[1:]), values.dtype) for name, values in example.items()}


def _as_matrix(block_type: BlockType, fields: _Fields, num_rows: int) -> QuantisedMatrix:
    arguments: dict[str, Any] = {name: torch.from_numpy(values).view(num_rows, -1) for name, values in fields.items()}
    if block_type.code_type is CodeType.E2M1:
        arguments["scales"] = arguments["scales"].view(torch.float8_e8m0fnu)  # NumPy has no such dtype
    if "super_scales" in fields:
        arguments["super_size"] = _SUPER_SIZE
    return QuantisedMatrix(
        code_type=block_type.code_type, group_size=block_type.group_size, zero_point=block_type.zero_point, **arguments
    )


def _bytes_of(field: _Array) -> _Array:
    """Returns a field of raw bytes as contiguous uint8, `[blocks, bytes]`."""
    return field.copy().view(np.uint8).reshape(len(field), -1)


def _split_bytes(field: _Array, *, bits: int, run: int) -> _Array:
    """Returns the values of so many bits that a field's bytes hold, `[blocks, values]`.

    Each `run` bytes hold several runs of values: the first in their lowest bits, the next above that, and so on.
    """
    packed = _bytes_of(field)
    shifts = range(0, 8, bits)
    run_type = np.dtype((np.void, run))  # NumPy moves a run much faster as one item than byte by byte
    runs = [((packed >> shift) & (2**bits - 1)).view(run_type) for shift in shifts]
    return np.stack(runs, axis=-1).view(np.uint8).reshape(len(field), -1)


def _unpack_4_or_5_bits(blocks: _Array) -> _Fields:
    """Unpacks Q4_0, Q4_1, Q5_0, Q5_1 and MXFP4, which differ in whether they have a fifth bit and an offset."""
    codes = _split_bytes(blocks["low_bits"], bits=4, run=16)
    fields = {"codes": codes, "scales": blocks["scale"]}
    names = blocks.dtype.names or ()
    if "high_bits" in names:
        fifth_bits = np.unpackbits(_bytes_of(blocks["high_bits"]), bitorder="little")
        codes += 16 * fifth_bits.reshape(codes.shape)
    if "offset" in names:
        fields["offsets"] = blocks["offset"]
    return fields


def _unpack_q8_0(blocks: _Array) -> _Fields:
    codes = _bytes_of(blocks["values"]) ^ 0x80  # this adds 128 to a signed byte
    return {"codes": codes, "scales": blocks["scale"]}


def _unpack_q4_k_or_q5_k(blocks: _Array) -> _Fields:
    codes = _split_bytes(blocks["low_bits"], bits=4, run=32)
    if "high_bits" in (blocks.dtype.names or ()):
        codes += 16 * _split_bytes(blocks["high_bits"], bits=1, run=32)

    # Eight scales and eight minima, of 6 bits each, share three words. Groups 0 to 3 have the low 6 bits of each byte
    # of the first two words. Groups 4 to 7 have a nibble of the third word, under the 2 bits that those leave.
    scale_word, minimum_word, nibble_word = blocks["group_scales"].T

    def six_bit_values(word: _Array, nibbles: _Array) -> _Array:
        first_four = word & 0x3F3F3F3F
        last_four = (nibbles & 0x0F0F0F0F) | ((word >> 2) & 0x30303030)
        return np.stack([first_four, last_four], axis=-1).view(np.uint8)

    return {
        "codes": codes,
        "scales": six_bit_values(scale_word, nibble_word),
        "offsets": six_bit_values(minimum_word, nibble_word >> 4),
        "super_scales": blocks["scale"],
        "super_offsets": -blocks["minimum"],  # the minima are subtracted
    }


def _unpack_q6_k(blocks: _Array) -> _Fields:
    codes = _split_bytes(blocks["low_bits"], bits=4, run=64)
    codes += 16 * _split_bytes(blocks["high_bits"], bits=2, run=32)
    return {"codes": codes, "scales": blocks["group_scales"], "super_scales": blocks["scale"]}


def _record(**fields: str) -> np.dtype[np.void]:
    """Returns the record that has these fields, in order. "f2" is float16, and "V16" is 16 raw bytes."""
    return np.dtype(list(fields.items()))


FLOAT_TYPES = {
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
    GGMLQuantizationType.F32: torch.float32,
}

BLOCK_TYPES = {
    GGMLQuantizationType.Q4_0: BlockType(
        record=_record(scale="f2", low_bits="V16"),
        unpack=_unpack_4_or_5_bits,
        code_type=CodeType.UINT4,
        zero_point=8,
    ),
    GGMLQuantizationType.Q4_1: BlockType(
        record=_record(scale="f2", offset="f2", low_bits="V16"),
        unpack=_unpack_4_or_5_bits,
        code_type=CodeType.UINT4,
    ),
    GGMLQuantizationType.Q5_0: BlockType(
        record=_record(scale="f2", high_bits="V4", low_bits="V16"),
        unpack=_unpack_4_or_5_bits,
        code_type=CodeType.UINT5,
        zero_point=16,
    ),
    GGMLQuantizationType.Q5_1: BlockType(
        record=_record(scale="f2", offset="f2", high_bits="V4", low_bits="V16"),
        unpack=_unpack_4_or_5_bits,
        code_type=CodeType.UINT5,
    ),
    GGMLQuantizationType.Q8_0: BlockType(
        record=_record(scale="f2", values="V32"),
        unpack=_unpack_q8_0,
        code_type=CodeType.UINT8,
        zero_point=128,
    ),
    GGMLQuantizationType.Q4_K: BlockType(
        record=_record(scale="f2", minimum="f2", group_scales="(3,)u4", low_bits="V128"),
        unpack=_unpack_q4_k_or_q5_k,
        code_type=CodeType.UINT4,
    ),
    GGMLQuantizationType.Q5_K: BlockType(
        record=_record(scale="f2", minimum="f2", group_scales="(3,)u4", high_bits="V32", low_bits="V128"),
        unpack=_unpack_q4_k_or_q5_k,
        code_type=CodeType.UINT5,
    ),
    GGMLQuantizationType.Q6_K: BlockType(
        record=_record(low_bits="V128", high_bits="V64", group_scales="(16,)i1", scale="f2"),
        unpack=_unpack_q6_k,
        code_type=CodeType.UINT6,
        zero_point=32,
        group_size=16,
    ),
    GGMLQuantizationType.MXFP4: BlockType(
        record=_record(scale="u1", low_bits="V16"),
        unpack=_unpack_4_or_5_bits,
        code_type=CodeType.E2M1,
    ),
}
