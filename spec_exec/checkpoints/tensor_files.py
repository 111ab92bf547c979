"""Lists the tensors in a safetensors file or a PyTorch pickle, just as they are stored."""

import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.errors import CheckpointError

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
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Delete it and download it again.") from None


def load_pickled(path: Path) -> object:
    """Returns what `torch.save` wrote, if that is only tensors and plain containers. No code in the file can run."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # a damaged pickle fails with errors of any kind
        raise CheckpointError(
            f"{path} is damaged, or holds objects other than tensors, which are never unpickled. "
            "Download it again, or convert it to safetensors."
        ) from None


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
