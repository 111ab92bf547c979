"""How the sampling kernels cut the vocabulary into chunks, so that even one row keeps every SM busy.

A first kernel runs on a (rows, chunks) grid, and leaves one value for each chunk in a `[rows, chunks]` table. A later
kernel reads a whole row of that table.
"""

import triton.language as tl

from spec_exec.kernels.triton.launch import block_of, kernel

CHUNK = 1024  # tokens


@kernel
def load_chunk(matrix: tl.tensor, VOCAB: tl.constexpr, CHUNK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns this program's row, its chunk's tokens, and their values in a `[rows, VOCAB]` matrix.

    NaN reads as +inf, so that a maximum shows it. Tokens past the vocabulary read as -inf.
    """
    row = tl.program_id(0).to(tl.int64)
    tokens = block_of(1, CHUNK)
    values = tl.load(matrix + row * VOCAB + tokens, tokens < VOCAB, -float("inf"))
    return row, tokens, tl.where(values == values, values, float("inf"))


@kernel
def store_by_chunk(table: tl.tensor, value: tl.tensor) -> None:
    """Stores this program's entry of a `[rows, chunks]` table."""
    tl.store(table + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), value)


@kernel
def load_by_chunk(table: tl.tensor, other: float, CHUNKS: tl.constexpr, BLOCK_CHUNKS: tl.constexpr) -> tl.tensor:
    """Returns this program's row of a `[rows, CHUNKS]` table, padded with `other`."""
    chunks = tl.arange(0, BLOCK_CHUNKS)
    return tl.load(table + tl.program_id(0) * CHUNKS + chunks, chunks < CHUNKS, other)


@kernel
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")
