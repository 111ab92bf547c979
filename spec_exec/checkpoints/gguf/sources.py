"""The ways to read a tensor of transformers from the tensors of a GGUF file. Each undoes a change of the converter's.

A source has a `shape` and a `format`, which are known from the header, and a method `read`.
"""

import io
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.checkpoints.gguf import blocks
from spec_exec.checkpoints.gguf.header import TensorEntry
from spec_exec.errors import CheckpointError
from spec_exec.kernels.formats import UNQUANTISED, WeightFormat
from spec_exec.kernels.quantised import SUPER_TABLES, WHOLE_ROW, Matrix, QuantisedMatrix

_ROWS_PER_MAPPING = 4096

Paths = Mapping[str, Path]
"""The local path of each part of the model, by its filename."""


@dataclass(frozen=True, slots=True)
class PlainTensor:
    """A tensor that the file holds just as transformers would."""

    entry: TensorEntry

    @property
    def shape(self) -> tuple[int, ...]:
        return self.entry.shape

    @property
    def format(self) -> WeightFormat:
        return UNQUANTISED if self.entry.type in blocks.FLOAT_TYPES else blocks.format_of(self.entry.type)

    def read(self, paths: Paths) -> Matrix:
        return _read_entry(self.entry, paths)


@dataclass(frozen=True, slots=True)
class InterleavedHeads(PlainTensor):
    """Llama's query or key projection. In GGUF, the rows of the two halves of each head alternate."""

    head_dim: int

    def read(self, paths: Paths) -> Matrix:
        stored_rows = torch.arange(self.shape[0]).view(-1, self.head_dim // 2, 2)  # [heads, pairs, halves]
        return _read_entry(self.entry, paths)[stored_rows.transpose(1, 2).flatten()]


@dataclass(frozen=True, slots=True)
class PickedRows(PlainTensor):
    """Some rows of a tensor, in some order."""

    rows: Tensor  # where the file has each of them

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.entry.shape[1:]

    def read(self, paths: Paths) -> Matrix:
        return _read_entry(self.entry, paths)[self.rows]


@dataclass(frozen=True, slots=True)
class PermutedInputs(PlainTensor):
    """A matrix whose inputs are heads, which the file has in another order."""

    heads: Tensor  # where the file has each of them

    @property
    def format(self) -> WeightFormat:
        if self.entry.type in blocks.FLOAT_TYPES:
            return UNQUANTISED
        return self._permute(blocks.zero_row(self.entry.type, self.shape[1])).format

    def read(self, paths: Paths) -> Matrix:
        matrix = _read_entry(self.entry, paths)
        return self._permute(matrix) if isinstance(matrix, QuantisedMatrix) else matrix[:, self._stored_columns()]

    def _stored_columns(self) -> Tensor:
        return torch.arange(self.shape[1]).view(len(self.heads), -1)[self.heads].flatten()

    def _permute(self, matrix: QuantisedMatrix) -> QuantisedMatrix:
        """Moves the codes with their scales. Where two heads share a super scale, each gets a copy of it."""
        columns = self._stored_columns()
        if torch.equal(columns, torch.arange(len(columns))):
            return matrix
        head_dim = len(columns) // len(self.heads)
        if head_dim % matrix.group_size != 0:  # heads share groups, so the inputs are permuted instead, at run time
            return replace(matrix, input_order=columns.argsort())

        super_size = WHOLE_ROW if matrix.super_size == WHOLE_ROW else math.gcd(matrix.super_size, head_dim)
        changes: dict[str, Any] = {"codes": matrix.codes[:, columns], "super_size": super_size}
        for name, table in matrix.tables.items():
            step = super_size if name in SUPER_TABLES else matrix.group_size
            changes[name] = table[:, columns[::step] // matrix.inputs_per_entry(name)]
        return replace(matrix, **changes)


@dataclass(frozen=True, slots=True)
class WideTable(PlainTensor):
    """A table of which each layer has some columns. It is too large to be unpacked whole for each of them."""

    def read_shard(self, paths: Paths, rows: slice, columns: slice) -> Matrix:
        return self._read_columns(paths, columns)[rows]

    def _read_columns(self, paths: Paths, columns: slice) -> Matrix:
        """Returns a range of columns, and unpacks only the blocks that hold them."""
        entry = self.entry
        if entry.type in blocks.FLOAT_TYPES:
            return _read_floats(entry, paths)[:, columns]

        block_weights, block_bytes = GGML_QUANT_SIZES[entry.type]
        num_rows, num_columns = entry.shape
        start, stop, _ = columns.indices(num_columns)
        first_block = start // block_weights
        end_block = ceil_div(stop, block_weights)

        path = _path_of(entry, paths)
        row_bytes = entry.num_bytes // num_rows
        gathered = io.BytesIO()
        for first_row in range(0, num_rows, _ROWS_PER_MAPPING):  # a mapping's pages leave the process with it
            shape = (min(_ROWS_PER_MAPPING, num_rows - first_row), row_bytes)
            rows = np.memmap(path, np.uint8, mode="r", offset=entry.start + first_row * row_bytes, shape=shape)
            gathered.write(np.ascontiguousarray(rows[:, first_block * block_bytes : end_block * block_bytes]).data)
        gathered.seek(0)

        matrix = _read_blocks(
            gathered, replace(entry, shape=(num_rows, (end_block - first_block) * block_weights)), path
        )
        num_skipped = first_block * block_weights
        return matrix.take_inputs(slice(start - num_skipped, stop - num_skipped))


@dataclass(frozen=True, slots=True)
class ConvertedFloats:
    """A small tensor, such as a norm, whose values the converter has changed."""

    entry: TensorEntry
    shape: tuple[int, ...]
    restore: Callable[[Tensor], Tensor]  # from the stored values, in float32

    @property
    def format(self) -> WeightFormat:
        return UNQUANTISED

    def read(self, paths: Paths) -> Matrix:
        restored = self.restore(_read_floats(self.entry, paths).float())
        if restored.isnan().any():
            raise CheckpointError(
                f"{paths[self.entry.filename]} is damaged: its tensor {self.entry.name} has a value that it cannot "
                "have. Download it again, or use another file of the model."
            )
        return restored.view(self.shape)


def without_one(entry: TensorEntry) -> ConvertedFloats:
    """Returns the weight of a norm whose gain is `1 + weight`. The file holds the gain."""
    return ConvertedFloats(entry, entry.shape, lambda gain: gain - 1)


@dataclass(frozen=True, slots=True)
class InterleavedBiases:
    """The biases of all experts' gates and up projections, whose features alternate in transformers."""

    gate: TensorEntry  # [experts, features]
    up: TensorEntry

    @property
    def shape(self) -> tuple[int, ...]:
        num_experts, num_features = self.gate.shape
        return num_experts, 2 * num_features

    @property
    def format(self) -> WeightFormat:
        return UNQUANTISED

    def read(self, paths: Paths) -> Matrix:
        return torch.stack([_read_floats(self.gate, paths), _read_floats(self.up, paths)], dim=2).view(self.shape)


@dataclass(frozen=True, slots=True)
class LatentExpansion:
    """MLA's `kv_b_proj`, of which GGUF holds the keys' half transposed.

    The two halves are then quantised along different axes, so they can be joined only as floats. They are small.
    """

    keys: TensorEntry  # [heads, kv_lora_rank, qk_nope_head_dim]
    values: TensorEntry  # [heads, v_head_dim, kv_lora_rank]

    @property
    def shape(self) -> tuple[int, ...]:
        num_heads, rank, key_dim = self.keys.shape
        return num_heads * (key_dim + self.values.shape[1]), rank

    @property
    def format(self) -> WeightFormat:
        return UNQUANTISED

    def read(self, paths: Paths) -> Matrix:
        keys = _read_floats(self.keys, paths)
        values = _read_floats(self.values, paths)
        return torch.cat([keys.transpose(1, 2), values], dim=1).view(self.shape)


TensorSource = PlainTensor | ConvertedFloats | InterleavedBiases | LatentExpansion


def _read_entry(entry: TensorEntry, paths: Paths) -> Matrix:
    """Returns floats as a view with a memory mapping of its own, or quantised rows as one matrix."""
    path = _path_of(entry, paths)
    if entry.type in blocks.FLOAT_TYPES:
        mapped = np.memmap(path, np.uint8, mode="c", offset=entry.start, shape=(entry.num_bytes,))
        return torch.from_numpy(mapped).view(blocks.FLOAT_TYPES[entry.type]).view(entry.shape)
    with path.open("rb") as file:
        file.seek(entry.start)
        return _read_blocks(file, entry, path)


def _read_floats(entry: TensorEntry, paths: Paths) -> Tensor:
    stored = _read_entry(entry, paths)
    return stored.dequantise().view(entry.shape) if isinstance(stored, QuantisedMatrix) else stored


def _path_of(entry: TensorEntry, paths: Paths) -> Path:
    """Returns the file that holds a tensor, and refuses one that has been cut since its header was read."""
    path = paths[entry.filename]
    if path.stat().st_size < entry.end:
        raise CheckpointError(f"{path} is truncated within its tensor {entry.name}. Delete it and download it again.")
    return path


def _read_blocks(file: BinaryIO, entry: TensorEntry, path: Path) -> QuantisedMatrix:
    """Returns the matrix whose blocks come next in `file`, and refuses one with a scale that is not a number."""
    matrix = blocks.read_matrix(file, entry.type, math.prod(entry.shape[:-1]), entry.shape[-1])
    if not blocks.has_finite_scales(matrix):
        raise CheckpointError(
            f"{path} is damaged: its tensor {entry.name} has a scale that is infinite or NaN. "
            "Download it again, or use another file of the model."
        )
    return matrix
