"""Lists the tensors in a safetensors file or a PyTorch pickle, just as they are stored."""

import json
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.errors import CheckpointError

_MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit

# The dtypes by which quantised matrices are told apart, by their names in a safetensors header.
_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F4": torch.float4_e2m1fn_x2,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


def open_tensor_file(path: Path) -> dict[str, StoredTensor]:
    """Returns the tensors in one weight file, by their keys there."""
    if path.suffix == ".bin":
        tensors = load_pickled(path)
        if not isinstance(tensors, dict) or not all(torch.is_tensor(value) for value in tensors.values()):
            raise CheckpointError(f"{path} should map names to tensors. Save the model's state_dict alone.")
        return {str(key): StoredTensor(tuple(each.shape), each.detach, each.dtype) for key, each in tensors.items()}
    try:
        with safe_open(path, "pt") as file:
            return {key: _list_safetensor(path, key, file.get_slice(key)) for key in file.offset_keys()}
    except (OSError, SafetensorError) as error:
        cut_tensor = _find_cut_tensor(path)
        problem = f"truncated or damaged ({error})" if cut_tensor is None else f"truncated, in the tensor {cut_tensor}"
        raise CheckpointError(f"{path} is {problem}. Delete it and download it again.") from None


def load_pickled(path: Path) -> object:
    """Returns what `torch.save` wrote, if that is only tensors and plain containers. No code in the file can run."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # a damaged pickle fails with errors of any kind
        raise CheckpointError(
            f"{path} is damaged, or holds objects other than tensors, which are never unpickled. "
            "Download it again, or convert it to safetensors."
        ) from None


def _find_cut_tensor(path: Path) -> str | None:
    """Returns the first tensor that runs past the end of a safetensors file, which the library's error does not name.

    The file is a length in 8 bytes, a JSON header of that length, and the data. The result is None if no tensor is cut,
    or if the header itself is damaged.
    """
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError), path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        data_bytes = path.stat().st_size - 8 - header_bytes
        if data_bytes >= 0 and header_bytes <= _MAX_HEADER_BYTES:
            header = json.loads(file.read(header_bytes))
            ends = {key: entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"}
            return min((key for key in ends if ends[key] > data_bytes), key=ends.__getitem__, default=None)
    return None


def _list_safetensor(path: Path, key: str, header: Any) -> StoredTensor:
    """Returns a tensor with the shape and the dtype that the file's header gives it."""
    dtype = _DTYPES.get(header.get_dtype())
    shape = header.get_shape()
    if dtype is torch.float4_e2m1fn_x2:  # the header counts values, and torch counts pairs of them
        shape[-1] //= 2
    return StoredTensor(tuple(shape), partial(_read_safetensor, path, key), dtype)


def _read_safetensor(path: Path, key: str) -> Tensor:
    """Returns one tensor. The file is opened anew, so that the tensor has a memory mapping of its own."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(key)
    return tensor
