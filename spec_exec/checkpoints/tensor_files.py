"""Lists the tensors in a safetensors file or a PyTorch pickle, just as they are stored."""

import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.errors import CheckpointError

_MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit

# torch's dtypes, by their names in a safetensors header.
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True, slots=True)
class _HeaderEntry:
    """What the header of a safetensors file says of one tensor."""

    dtype_name: str
    shape: tuple[int, ...]  # as torch counts it
    start: int  # in bytes from the start of the file
    stop: int


def open_tensor_file(path: Path) -> dict[str, StoredTensor]:
    """Returns the tensors in one weight file, by their keys there."""
    if path.suffix == ".bin":
        tensors = load_pickled(path)
        if not isinstance(tensors, dict) or not all(torch.is_tensor(value) for value in tensors.values()):
            raise CheckpointError(f"{path} should map names to tensors. Save the model's state_dict alone.")
        return {str(key): StoredTensor(tuple(each.shape), each.detach, each.dtype) for key, each in tensors.items()}
    try:
        with safe_open(path, "pt") as file:  # the library checks the header, and that the data fits it
            keys = file.offset_keys()
    except (OSError, SafetensorError) as error:
        cut_tensor = _find_cut_tensor(path)
        problem = f"truncated or damaged ({error})" if cut_tensor is None else f"truncated, in the tensor {cut_tensor}"
        raise CheckpointError(f"{path} is {problem}. Delete it and download it again.") from None

    header = _read_header(path)
    return {key: _list_safetensor(path, key, header[key]) for key in keys}


def load_pickled(path: Path) -> object:
    """Returns what `torch.save` wrote, if that is only tensors and plain containers. No code in the file can run."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # a damaged pickle fails with errors of any kind
        raise CheckpointError(
            f"{path} is damaged, or holds objects other than tensors, which are never unpickled. "
            "Download it again, or convert it to safetensors."
        ) from None


def _read_header(path: Path) -> dict[str, _HeaderEntry]:
    """Returns the header of a safetensors file, with the tensors' places, which the library keeps to itself.

    The file is a length in 8 bytes, a JSON header of that length, and the data.
    """
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        fields_by_key = json.loads(file.read(min(header_bytes, _MAX_HEADER_BYTES)))
    fields_by_key.pop("__metadata__", None)

    data_start = 8 + header_bytes
    header = {}
    for key, fields in fields_by_key.items():
        shape = fields["shape"]
        dtype_name = fields["dtype"]
        if dtype_name == "F4":  # the header counts values, and torch counts pairs of them
            if shape[-1] % 2:
                dtype_name = "F4 in rows of odd length"
            shape[-1] //= 2
        start, stop = fields["data_offsets"]
        header[key] = _HeaderEntry(dtype_name, tuple(shape), data_start + start, data_start + stop)
    return header


def _find_cut_tensor(path: Path) -> str | None:
    """Returns the first tensor that runs past the end of a safetensors file, which the library's error does not name.

    The result is None if no tensor is cut, or if the header itself is damaged.
    """
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        header = _read_header(path)
        file_bytes = path.stat().st_size
        cut_keys = [key for key, entry in header.items() if entry.stop > file_bytes]
        return min(cut_keys, key=lambda key: header[key].stop, default=None)
    return None


def _list_safetensor(path: Path, key: str, entry: _HeaderEntry) -> StoredTensor:
    """Returns a tensor with the shape and the dtype that the file's header gives it."""
    return StoredTensor(entry.shape, partial(_map_safetensor, path, key, entry), _DTYPES.get(entry.dtype_name))


def _map_safetensor(path: Path, key: str, entry: _HeaderEntry) -> Tensor:
    """Returns one tensor as a view of its file.

    Each tensor has a memory mapping of its own, so its pages are given back as soon as it has been packed. The library
    makes a new mapping only by parsing the whole header again, which adds up to hours for a file of 75,000 tensors.
    """
    dtype = _DTYPES.get(entry.dtype_name)
    if dtype is None:
        raise CheckpointError(
            f"{path} stores {key} as {entry.dtype_name}, which torch cannot hold. Use a checkpoint in another format."
        )
    mapping = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=entry.stop)
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    return tensor.set_(mapping[entry.start : entry.stop]).view(entry.shape)
