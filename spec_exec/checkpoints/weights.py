"""Reads a checkpoint's tensors one at a time, and accounts for every one."""

import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.errors import CheckpointError

ALL = slice(None)
_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_DERIVED = re.compile(r"rotary_emb\.inv_freq$")  # saved by old exporters, and computed from the config here


class Weights:
    """Names are given without the `model.` prefix, which a checkpoint may or may not have."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name, self._fp8_block = checkpoint.name, checkpoint.fp8_block
        self._readers = {
            key.removeprefix("model."): reader for path in checkpoint.weight_files() for key, reader in _readers(path)
        }
        self._unread = {name for name in self._readers if not _DERIVED.search(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._stored(name).shape)

    def read(self, name: str, *shape: int, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """May be a view of the file. Each has its own mapping, so dropping it takes its pages out of the process."""
        tensor = self._stored(name)
        if tensor.dtype is torch.float8_e4m3fn and self._fp8_block and len(shape) == 2:
            return self._dequantise(name, self._take(name, tensor, shape), self._fp8_block, rows, columns)
        if tensor.dtype not in _FLOAT_TYPES:
            raise CheckpointError(
                f"{self.name} stores {name} in the quantised format {str(tensor.dtype).removeprefix('torch.')}, "
                "which cannot be read. Use the model's bfloat16 or float16 checkpoint."
            )
        tensor = self._take(name, tensor, shape)
        return tensor[rows, columns] if len(shape) == 2 else tensor[rows]

    def read_vector(self, name: str, size: int) -> Tensor:
        return self.read(name, size).to(torch.float32, copy=True)

    def read_integers(self, name: str, size: int) -> Tensor:
        if (tensor := self._stored(name)).is_floating_point():
            raise CheckpointError(f"{self.name} stores {name} as {tensor.dtype}, not as integers. Export it again.")
        return self._take(name, tensor, (size,)).to(torch.int64, copy=True)

    def skip(self, *prefixes: str) -> None:
        """Counts tensors as explained without reading them."""
        self._unread = {name for name in self._unread if not name.startswith(prefixes)}

    def check_all_read(self, prefix: str = "") -> None:
        """A tensor that nothing reads means that the checkpoint is not the model it was taken for."""
        if unread := sorted(name for name in self._unread if name.startswith(prefix)):
            raise CheckpointError(
                f"{self.name} holds {len(unread)} tensors that its config.json does not explain "
                f"({', '.join(unread[:3])}). Check that the two belong together."
            )

    def _dequantise(self, name: str, values: Tensor, block: tuple[int, int], rows: slice, columns: slice) -> Tensor:
        """Despite its name, the scale multiplies. The last block of each dimension may be short."""
        by_row, by_column = (torch.arange(size) // unit for size, unit in zip(values.shape, block, strict=True))
        scales = self.read(f"{name}_scale_inv", int(by_row[-1]) + 1, int(by_column[-1]) + 1).float()
        values, scales = values[rows, columns], scales[:, by_column[columns]]
        result = torch.empty(values.shape, dtype=torch.bfloat16)
        for stored, blocks, restored in zip(
            *(each.split(block[0]) for each in (values, by_row[rows], result)), strict=True
        ):
            restored.copy_(stored.float() * scales[blocks])
        return result

    def _stored(self, name: str) -> Tensor:
        if name not in self._readers:
            raise CheckpointError(f"{self.name} lacks the tensor {name}. Check that its weights suit its config.json.")
        return self._readers[name]()

    def _take(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if tensor.shape != shape:
            raise CheckpointError(
                f"{self.name} stores {name} as {list(tensor.shape)}, but its config.json implies {list(shape)}. "
                "Check that the two belong together."
            )
        self._unread.discard(name)
        return tensor


def load_pickled(path: Path) -> object:
    """What `torch.save` wrote, if that is only tensors and plain containers. No code in the file can run."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # a damaged pickle fails with errors of any kind
        raise CheckpointError(
            f"{path} is damaged, or holds objects other than tensors, which are never unpickled. "
            "Download it again, or convert it to safetensors."
        ) from None


def _readers(path: Path) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    if path.suffix == ".bin":
        tensors = load_pickled(path)
        if not (isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values()))):
            raise CheckpointError(f"{path} should map names to tensors. Save the model's state_dict alone.")
        yield from ((str(key), tensor.detach) for key, tensor in tensors.items())
        return
    try:
        with safe_open(path, "pt") as file:
            yield from ((key, partial(_read_safetensor, path, key)) for key in file.offset_keys())
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Delete it and download it again.") from None


def _read_safetensor(path: Path, key: str) -> Tensor:
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(key)
    return tensor
