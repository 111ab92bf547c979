"""Reads the header of a GGUF file: its metadata, and the type, shape and place of each tensor."""

import math
import struct
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import gguf
import numpy as np
from numpy.typing import DTypeLike, NDArray

from spec_exec.checkpoints.files import ModelFiles
from spec_exec.checkpoints.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES
from spec_exec.checkpoints.gguf.metadata import STRING_LENGTH, Metadata, StringArray
from spec_exec.errors import CheckpointError

_FIRST_FETCH = 2 << 20  # bytes; a large vocabulary takes a few times as many
_LARGEST_HEADER = 128 << 20
_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_DOWNLOAD_AGAIN = "Delete it and download it again."


@dataclass(frozen=True, kw_only=True, slots=True)
class TensorEntry:
    """Where a tensor's bytes lie. Its rows follow one another, and each is a whole number of blocks."""

    name: str  # as the file spells it
    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, so the inputs come last
    filename: str
    start: int  # from the start of the file

    @property
    def num_bytes(self) -> int:
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_weights * block_bytes

    @property
    def end(self) -> int:
        return self.start + self.num_bytes

    def unstack(self) -> list[Self]:
        """Returns the tensors along the first dimension, such as the matrix of each expert."""
        first = replace(self, shape=self.shape[1:])
        return [replace(first, start=self.start + index * first.num_bytes) for index in range(self.shape[0])]

    def split(self, sizes: list[int]) -> list[Self]:
        """Returns consecutive runs of rows, as `torch.split` would."""
        runs = []
        start = self.start
        for size in sizes:
            runs.append(replace(self, shape=(size, *self.shape[1:]), start=start))
            start = runs[-1].end
        return runs


@dataclass(frozen=True)
class Header:
    """What the parts of one model say of it. Only the first part has the model's metadata."""

    metadata: Metadata
    tensors: dict[str, TensorEntry]  # by name
    # What each of RoPE's frequencies is divided by, by name. These are stored as tensors, but are settings.
    rope_tensors: dict[str, list[float]]


def read_header(model_name: str, files: ModelFiles, parts: list[str]) -> Header:
    """Reads and checks the headers of all of a model's parts. Of a file on the hub, it fetches only the start."""
    headers = [_read_part(model_name, files, part) for part in parts]
    metadata = headers[0].metadata
    tensors = {name: entry for header in headers for name, entry in header.tensors.items()}

    num_parts = metadata.get("split.count", int) or 1
    num_listed = sum(len(header.tensors) for header in headers)
    num_expected = metadata.get("split.tensors.count", int, num_listed)
    if num_parts != len(parts):
        raise CheckpointError(
            f"{model_name} is split into {num_parts} files, but its name implies {len(parts)}. "
            f"Keep the parts in one folder, with names that end as -00001-of-{num_parts:05}.gguf does."
        )
    if not len(tensors) == num_listed == num_expected:
        raise CheckpointError(
            f"The parts of {model_name} should hold {num_expected} tensors, but hold {len(tensors)} different ones. "
            "Download them all again."
        )
    rope_entries = [tensors.pop(name) for name in _ROPE_TENSORS if name in tensors]
    return Header(metadata, tensors, {entry.name: _read_vector(model_name, files, entry) for entry in rope_entries})


def _read_vector(model_name: str, files: ModelFiles, entry: TensorEntry) -> list[float]:
    if entry.type != gguf.GGMLQuantizationType.F32 or len(entry.shape) != 1:
        raise CheckpointError(f"{model_name} should store {entry.name} as an F32 vector. Convert the model again.")
    stored = files.read_range(entry.filename, entry.start, entry.end)
    return list(np.frombuffer(stored, np.float32).tolist())


def _read_part(model_name: str, files: ModelFiles, filename: str) -> Header:
    size = files.size(filename)
    if size is None:
        raise files.missing_error(filename, "Check the name, and that every part of a split model is there.")
    described = f"{files.name}/{filename}"
    try:
        reader = _read_start(files, filename, size)
        values = {key: _value_of(field) for key, field in reader.fields.items()}
        entries = [_entry_of(field, reader.data_offset, filename, described) for field in reader.tensor_fields]
    except CheckpointError:
        raise
    except EOFError:
        raise CheckpointError(f"{described} is truncated or damaged within its header. {_DOWNLOAD_AGAIN}") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {described} ({error}). Check its permissions, and the disk.") from None
    except (ValueError, KeyError, OverflowError) as error:
        raise CheckpointError(f"{described} is damaged, or is not a GGUF file ({error}). {_DOWNLOAD_AGAIN}") from None
    _check_layout(entries, size, described)
    return Header(Metadata(model_name, values), {entry.name: entry for entry in entries}, rope_tensors={})


def _read_start(files: ModelFiles, filename: str, size: int) -> "_HeaderReader":
    """Parses a copy of the file's start. A header does not state its length, so the copy grows until it is enough."""
    limit = min(size, _LARGEST_HEADER)
    with tempfile.NamedTemporaryFile() as copy:
        num_copied = 0
        while num_copied < limit:
            stop = min(limit, max(_FIRST_FETCH, 2 * num_copied))
            copy.write(files.read_range(filename, num_copied, stop))
            copy.flush()
            num_copied = stop
            try:
                return _HeaderReader(Path(copy.name))
            except EOFError:
                continue
    raise EOFError


def _value_of(field: gguf.ReaderField) -> Any:
    """Returns a value of the metadata, which no longer refers to the file."""
    if field.types[0] == gguf.GGUFValueType.FLOAT32:
        return float(str(field.parts[-1][0]))  # the shortest decimal, so that 1e-5 is what config.json had
    if field.types[0] != gguf.GGUFValueType.ARRAY:
        return field.contents()
    count, items = field.parts[-2:]
    if field.types[1] == gguf.GGUFValueType.STRING:
        return StringArray(int(count[0]), items.tobytes())
    return np.array(items)


def _entry_of(field: gguf.ReaderField, data_start: int, filename: str, described: str) -> TensorEntry:
    """Returns a tensor's entry, and refuses a type that cannot be read."""
    dimensions, type_ids, offsets = field.parts[-3:]
    type_id = int(type_ids[0])
    if type_id not in FLOAT_TYPES and type_id not in BLOCK_TYPES:
        type_names = {each.value: each.name for each in gguf.GGMLQuantizationType}
        readable = ", ".join(each.name for each in (*BLOCK_TYPES, *FLOAT_TYPES))
        raise CheckpointError(
            f"{described} stores {field.name} in the GGUF type {type_names.get(type_id, type_id)}, which cannot be "
            f"read. Use another file of the model, such as its Q4_K_M, Q4_0 or Q8_0. Readable types: {readable}."
        )
    return TensorEntry(
        name=field.name,
        type=gguf.GGMLQuantizationType(type_id),
        shape=tuple(reversed(dimensions.tolist())),
        filename=filename,
        start=int(data_start) + int(offsets[0]),
    )


def _check_layout(entries: list[TensorEntry], file_size: int, described: str) -> None:
    """Refuses tensors that are not made of whole blocks, that overlap, or that end after the file does."""
    names: set[str] = set()
    previous_end = 0
    for entry in sorted(entries, key=lambda each: each.start):
        block_weights, _ = gguf.GGML_QUANT_SIZES[entry.type]
        least_dimensions = 2 if entry.type in BLOCK_TYPES else 1  # only matrices are ever quantised
        if len(entry.shape) < least_dimensions or 0 in entry.shape or entry.shape[-1] % block_weights:
            fault = f"is damaged: its tensor {entry.name} of type {entry.type.name} cannot be {list(entry.shape)}"
        elif entry.start < previous_end or entry.name in names:
            fault = f"is damaged: its tensor {entry.name} overlaps or repeats another"
        elif entry.end > file_size:
            fault = f"is truncated: its tensor {entry.name} ends at byte {entry.end:,} of {file_size:,}"
        else:
            names.add(entry.name)
            previous_end = entry.end
            continue
        raise CheckpointError(f"{described} {fault}. {_DOWNLOAD_AGAIN}")


class _HeaderReader(gguf.GGUFReader):
    """The `gguf` package's reader, made to need only the header. It raises `EOFError` if that is cut short.

    The package makes several NumPy arrays for each item of an array, which costs seconds and hundreds of megabytes
    for a vocabulary. This reader keeps an array's items together.
    """

    tensor_fields: list[gguf.ReaderField]

    def _get(self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if self.byte_order != "I":
            raise ValueError("its byte order is not this machine's")
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[gguf.GGUFValueType]]:
        """Returns a value's size in bytes, its parts, which of those are data, and its types."""
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        raw_item_type = self._get(orig_offs, np.uint32)
        count = self._get(orig_offs + raw_item_type.nbytes, np.uint64)
        items_start = orig_offs + raw_item_type.nbytes + count.nbytes

        item_type = gguf.GGUFValueType(raw_item_type[0])
        if item_type == gguf.GGUFValueType.STRING:
            items = self._get(items_start, np.uint8, self._measure_strings(items_start, int(count[0])))
        else:
            items = self._get(items_start, self.gguf_scalar_to_np[item_type], count[0])
        size = items_start - orig_offs + items.nbytes
        return size, [raw_item_type, count, items], [2], [gguf.GGUFValueType.ARRAY, item_type]

    def _measure_strings(self, start: int, count: int) -> int:
        """Returns how many bytes so many strings take."""
        data = self.data.data  # a memoryview
        end = start
        try:
            for _ in range(count):
                (length,) = STRING_LENGTH.unpack_from(data, end)
                end += STRING_LENGTH.size + length
        except struct.error:
            raise EOFError from None
        return end - start

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.tensor_fields = fields
