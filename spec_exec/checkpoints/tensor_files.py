"""Lists the tensors in a safetensors file or a PyTorch pickle, just as they are stored."""

import zipfile
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.errors import CheckpointError


def open_tensor_file(path: Path) -> dict[str, StoredTensor]:
    """Returns the tensors in one weight file, by their keys there."""
    if path.suffix == ".bin":
        tensors = load_pickled(path)
        if not isinstance(tensors, dict) or not all(torch.is_tensor(value) for value in tensors.values()):
            raise CheckpointError(f"{path} should map names to tensors. Save the model's state_dict alone.")
        return {str(key): StoredTensor(tuple(tensor.shape), tensor.detach) for key, tensor in tensors.items()}
    try:
        with safe_open(path, "pt") as file:
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()}
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Delete it and download it again.") from None
    return {key: StoredTensor(shape, partial(_read_safetensor, path, key)) for key, shape in shapes.items()}


def load_pickled(path: Path) -> object:
    """Returns what `torch.save` wrote, if that is only tensors and plain containers. No code in the file can run."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # a damaged pickle fails with errors of any kind
        raise CheckpointError(
            f"{path} is damaged, or holds objects other than tensors, which are never unpickled. "
            "Download it again, or convert it to safetensors."
        ) from None


def _read_safetensor(path: Path, key: str) -> Tensor:
    """Returns one tensor. The file is opened anew, so that the tensor has a memory mapping of its own."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(key)
    return tensor
