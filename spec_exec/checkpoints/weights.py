"""Reads a checkpoint's tensors one at a time, and accounts for every one."""

import re
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spec_exec.checkpoints.dequantise import FP4_BLOCK, FP4_TYPES, dequantise, unpack_fp4
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.target_spec import MODEL_DTYPES
from spec_exec.errors import CheckpointError

ALL = slice(None)
_DERIVED = re.compile(r"rotary_emb\.inv_freq$")  # saved by old exporters, and computed from the config here


class Weights:
    """Names are given without the `model.` prefix, which a checkpoint may or may not have."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self._fp8_block = checkpoint.fp8_block
        readers = {key: reader for path in checkpoint.weight_files() for key, reader in _readers(path)}
        self._keys = {key.removeprefix("model."): key for key in readers}
        self._readers = {name: readers[key] for name, key in self._keys.items()}
        self._unread = {name for name in self._readers if not _DERIVED.search(name)}

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def stored_keys(self) -> dict[str, str]:
        """Each name's spelling in the files, less the scales of quantised matrices."""
        scales = {self._scale_name(name) for name in self._keys if name.endswith(".weight")}
        return {name: key for name, key in self._keys.items() if name not in scales}

    def shape(self, name: str) -> tuple[int, ...]:
        tensor = self._stored(name)
        return (len(tensor), 2 * tensor.shape[1]) if self._block(name, tensor) is FP4_BLOCK else tuple(tensor.shape)

    def read(self, name: str, *shape: int, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """May be a view of the file. Each has its own mapping, so dropping it takes its pages out of the process."""
        tensor = self._stored(name)
        if block := self._block(name, tensor):
            values = self._take(name, unpack_fp4(tensor) if block is FP4_BLOCK else tensor, shape)
            scale_name = self._scale_name(name)
            grid = tuple(-(-size // unit) for size, unit in zip(shape, block, strict=True))
            return dequantise(values, self._take(scale_name, self._stored(scale_name), grid), block, rows, columns)
        if tensor.dtype not in MODEL_DTYPES:
            raise CheckpointError(
                f"{self.name} stores {name} in the quantised format {str(tensor.dtype).removeprefix('torch.')}, "
                "which cannot be read. Use the model's bfloat16 or float16 checkpoint."
            )
        return self._take(name, tensor, shape)[(rows, columns)[: len(shape)]]

    def read_any(self, name: str) -> Tensor:
        """In whatever shape it has. It may be a table of indices, but never values that lack their scale."""
        if (tensor := self._stored(name)).dtype in (torch.int64, torch.int32, torch.bool) and not name.endswith(
            "weight"
        ):
            return tensor
        return self.read(name, *self.shape(name))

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

    def _block(self, name: str, tensor: Tensor) -> tuple[int, int] | None:
        """The outputs and inputs that share a scale, if it is a quantised matrix."""
        if self._fp8_block is None or tensor.dim() != 2:
            return None
        if tensor.dtype in FP4_TYPES and self._scale_name(name) in self:
            return FP4_BLOCK
        return self._fp8_block if tensor.dtype is torch.float8_e4m3fn else None

    def _scale_name(self, name: str) -> str:
        """Under either name, the scale multiplies."""
        return own if (own := f"{name.removesuffix('.weight')}.scale") in self else f"{name}_scale_inv"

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
