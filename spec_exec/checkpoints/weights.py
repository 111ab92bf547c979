"""Reads a checkpoint's tensors one at a time, and accounts for every one."""

import re
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.errors import CheckpointError

_FLOAT_TYPES = ("BF16", "F16", "F32")
_DERIVED = re.compile(r"rotary_emb\.inv_freq$")  # saved by old exporters, and computed from the config here


class Weights:
    """Names are given without the `model.` prefix, which a checkpoint may or may not have."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.name
        self._stored: dict[str, tuple[Path, str]] = {}
        for path in checkpoint.weight_files():
            try:
                with safe_open(path, "pt") as file:
                    self._stored |= {key.removeprefix("model."): (path, key) for key in file.offset_keys()}
            except (OSError, SafetensorError) as error:
                raise CheckpointError(
                    f"{path} is truncated or damaged ({error}). Delete it and download it again."
                ) from None
        self._unread = {name for name in self._stored if not _DERIVED.search(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, name: str, *shape: int) -> Tensor:
        """May be a view of the file. Each has its own mapping, so dropping it takes its pages out of the process."""
        if name not in self._stored:
            raise CheckpointError(f"{self._name} lacks the tensor {name}. Check that its weights suit its config.json.")
        path, key = self._stored[name]
        with safe_open(path, "pt") as file:
            header = file.get_slice(key)
            if header.get_dtype() not in _FLOAT_TYPES:
                raise CheckpointError(
                    f"{self._name} stores {key} in the quantised format {header.get_dtype()}, which cannot be read. "
                    "Use the model's bfloat16 or float16 checkpoint."
                )
            if tuple(header.get_shape()) != shape:
                raise CheckpointError(
                    f"{self._name} stores {key} as {header.get_shape()}, but its config.json implies {list(shape)}. "
                    "Check that the two belong together."
                )
            tensor: Tensor = file.get_tensor(key)
        self._unread.discard(name)
        return tensor

    def read_vector(self, name: str, size: int) -> Tensor:
        return self.read(name, size).to(torch.float32, copy=True)

    def check_all_read(self) -> None:
        """A tensor that nothing reads means that the checkpoint is not the model it was taken for."""
        if self._unread:
            examples = ", ".join(sorted(self._unread)[:3])
            raise CheckpointError(
                f"{self._name} holds {len(self._unread)} tensors that its config.json does not explain ({examples}). "
                "Check that the two belong together."
            )
