"""Reads a checkpoint's tensors one at a time, and accounts for every one."""

import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.checkpoints.dequantise import FP4_BLOCK, FP4_TYPES, dequantise, unpack_fp4
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.target_spec import MODEL_DTYPES
from spec_exec.errors import CheckpointError

ALL = slice(None)
_DERIVED_SUFFIX = "rotary_emb.inv_freq"  # saved by old exporters; it is computed from the config, and never read
_INDEX_DTYPES = (torch.int64, torch.int32, torch.bool)

_Reader = Callable[[], Tensor]
"""A function that returns one tensor as it is stored."""


class Weights:
    """A checkpoint's tensors, by name. Each is checked against the shape that its reader expects.

    Opening it fetches the weight files. Names are given without the `model.` prefix, which a checkpoint may or may not
    have. It remembers what has been read, so that `check_all_read` can refuse a checkpoint with tensors left over.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name = checkpoint.name
        self._fp8_block = checkpoint.fp8_block

        readers_by_key: dict[str, _Reader] = {}
        for path in checkpoint.weight_files():
            readers_by_key.update(_open_file(path))
        self._keys = {key.removeprefix("model."): key for key in readers_by_key}  # each name's key in the files
        self._readers = {name: readers_by_key[key] for name, key in self._keys.items()}
        self._unread = {name for name in self._readers if not name.endswith(_DERIVED_SUFFIX)}

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def stored_keys(self) -> dict[str, str]:
        """Returns each name with its spelling in the files. The scales of quantised matrices are left out."""
        scales = {self._scale_name(name) for name in self._keys if name.endswith(".weight")}
        return {name: key for name, key in self._keys.items() if name not in scales}

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns a tensor's shape once it is dequantised. This does not count as reading it."""
        tensor = self._stored(name)
        if self._scale_block(name, tensor) is FP4_BLOCK:
            num_rows, bytes_per_row = tensor.shape
            return num_rows, 2 * bytes_per_row
        return tuple(tensor.shape)

    def read(self, name: str, *shape: int, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """Returns a float tensor that must have this whole `shape`, or only some `rows` and `columns` of it.

        A quantised matrix comes back as bfloat16. Any other may be a view of the file. Each view has its own memory
        mapping, so dropping it takes its pages out of the process.
        """
        tensor = self._stored(name)
        block = self._scale_block(name, tensor)
        if block is not None:
            values = unpack_fp4(tensor) if block is FP4_BLOCK else tensor
            self._mark_read(name, values, shape)
            return dequantise(values, self._read_scales(name, shape, block), block, rows, columns)

        if tensor.dtype not in MODEL_DTYPES:
            raise CheckpointError(
                f"{self.name} stores {name} in the quantised format {str(tensor.dtype).removeprefix('torch.')}, "
                "which cannot be read. Use the model's bfloat16 or float16 checkpoint."
            )
        self._mark_read(name, tensor, shape)
        selection = (rows, columns)[: len(shape)]  # a vector has no columns
        return tensor[selection]

    def read_any(self, name: str) -> Tensor:
        """Returns a tensor in whatever shape it has.

        It may be a table of indices, but never quantised values that lack their scale.
        """
        tensor = self._stored(name)
        if tensor.dtype in _INDEX_DTYPES and not name.endswith("weight"):
            return tensor
        return self.read(name, *self.shape(name))

    def read_vector(self, name: str, size: int) -> Tensor:
        """Returns a float32 copy of a vector, such as a bias or a norm's weight."""
        return self.read(name, size).to(torch.float32, copy=True)

    def read_integers(self, name: str, size: int) -> Tensor:
        """Returns an int64 copy of a vector of integers, such as a map between vocabularies."""
        tensor = self._stored(name)
        if tensor.is_floating_point():
            raise CheckpointError(f"{self.name} stores {name} as {tensor.dtype}, not as integers. Export it again.")
        self._mark_read(name, tensor, (size,))
        return tensor.to(torch.int64, copy=True)

    def skip(self, *prefixes: str) -> None:
        """Counts the tensors under these prefixes as explained, without reading them."""
        self._unread = {name for name in self._unread if not name.startswith(prefixes)}

    def check_all_read(self, prefix: str = "") -> None:
        """Refuses a checkpoint with tensors under `prefix` that were neither read nor skipped.

        Such a tensor means that the checkpoint is not the model that it was taken for.
        """
        unread = sorted(name for name in self._unread if name.startswith(prefix))
        if unread:
            raise CheckpointError(
                f"{self.name} holds {len(unread)} tensors that its config.json does not explain "
                f"({', '.join(unread[:3])}). Check that the two belong together."
            )

    def _stored(self, name: str) -> Tensor:
        """Returns a tensor as the file has it."""
        if name not in self._readers:
            raise CheckpointError(f"{self.name} lacks the tensor {name}. Check that its weights suit its config.json.")
        return self._readers[name]()

    def _mark_read(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        """Checks that a tensor has the expected shape, and counts it as read."""
        if tensor.shape != shape:
            raise CheckpointError(
                f"{self.name} stores {name} as {list(tensor.shape)}, but its config.json implies {list(shape)}. "
                "Check that the two belong together."
            )
        self._unread.discard(name)

    def _scale_block(self, name: str, tensor: Tensor) -> tuple[int, int] | None:
        """Returns the rows and columns that share a scale, or None if the tensor is not a quantised matrix."""
        if self._fp8_block is None or tensor.dim() != 2:
            return None
        if tensor.dtype in FP4_TYPES and self._scale_name(name) in self:
            return FP4_BLOCK
        if tensor.dtype is torch.float8_e4m3fn:
            return self._fp8_block
        return None

    def _read_scales(self, name: str, shape: tuple[int, ...], block: tuple[int, int]) -> Tensor:
        """Returns the scales of a quantised matrix of this shape, one for each block."""
        scale_name = self._scale_name(name)
        scales = self._stored(scale_name)
        blocks = tuple(ceil_div(size, unit) for size, unit in zip(shape, block, strict=True))
        self._mark_read(scale_name, scales, blocks)
        return scales

    def _scale_name(self, name: str) -> str:
        """Returns the name of the scales of `x.weight`: `x.scale`, or else `x.weight_scale_inv`. Both multiply."""
        short_name = f"{name.removesuffix('.weight')}.scale"
        return short_name if short_name in self else f"{name}_scale_inv"


def load_pickled(path: Path) -> object:
    """Returns what `torch.save` wrote, if that is only tensors and plain containers. No code in the file can run."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception:  # a damaged pickle fails with errors of any kind
        raise CheckpointError(
            f"{path} is damaged, or holds objects other than tensors, which are never unpickled. "
            "Download it again, or convert it to safetensors."
        ) from None


def _open_file(path: Path) -> dict[str, _Reader]:
    """Returns a reader for each tensor in one weight file, by its key there."""
    if path.suffix == ".bin":
        tensors = load_pickled(path)
        if not isinstance(tensors, dict) or not all(torch.is_tensor(value) for value in tensors.values()):
            raise CheckpointError(f"{path} should map names to tensors. Save the model's state_dict alone.")
        return {str(key): tensor.detach for key, tensor in tensors.items()}
    try:
        with safe_open(path, "pt") as file:
            return {key: partial(_read_safetensor, path, key) for key in file.offset_keys()}
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Delete it and download it again.") from None


def _read_safetensor(path: Path, key: str) -> Tensor:
    """Returns one tensor. The file is opened anew, so that the tensor has a memory mapping of its own."""
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(key)
    return tensor
