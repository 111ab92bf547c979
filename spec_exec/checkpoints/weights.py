"""Reads a checkpoint's tensors one at a time, and accounts for every one."""

import logging
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.checkpoints.target_spec import MODEL_DTYPES
from spec_exec.errors import CheckpointError
from spec_exec.kernels.quantised import Matrix, QuantisedMatrix

logger = logging.getLogger(__name__)

ALL = slice(None)
_DERIVED_SUFFIX = "rotary_emb.inv_freq"  # saved by old exporters; it is computed from the config, and never read
_MODEL_PREFIX = re.compile(r"^(model\.)?(language_model\.(model\.)?)?")
_INDEX_DTYPES = (torch.int64, torch.int32, torch.bool)


def respell(name: str, respellings: Sequence[tuple[str, str]]) -> str:
    """Returns a tensor's name after each pattern in turn has been replaced."""
    for pattern, replacement in respellings:
        name = re.sub(pattern, replacement, name)
    return name


class Weights:
    """A checkpoint's tensors, by name. Each is checked against the shape that its reader expects.

    Opening it fetches the weight files. Names are given without the `model.` prefix, which a checkpoint may or may not
    have, and without a multimodal model's `language_model.`. It remembers what has been read, so that `check_all_read`
    can refuse a checkpoint with tensors left over.
    """

    def __init__(self, checkpoint: Checkpoint, respellings: Sequence[tuple[str, str]] = ()) -> None:
        """Opens the files. `respellings` are patterns in names, each with what replaces it, in order."""
        self.name = checkpoint.name
        self._config_name = checkpoint.config_name
        self._stored_name = checkpoint.stored_name
        tensors_by_key = checkpoint.tensors()
        # Each name's key in the files.
        self._keys = {respell(_MODEL_PREFIX.sub("", key), respellings): key for key in tensors_by_key}
        self._tensors = {name: tensors_by_key[key] for name, key in self._keys.items()}
        self._unread = {name for name in self._tensors if not name.endswith(_DERIVED_SUFFIX)}

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def stored_keys(self) -> dict[str, str]:
        """Returns each name with its key, as transformers spells it. A quantised matrix has one, `x.weight`."""
        return dict(self._keys)

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns a tensor's shape once it is dequantised. This does not count as reading it."""
        return self._stored(name).shape

    def read_matrix(
        self, name: str, out_features: int, in_features: int, *, rows: slice = ALL, columns: slice = ALL
    ) -> Matrix:
        """Returns a matrix that must have this whole shape, or only some `rows` and `columns` of it.

        A quantised one stays quantised. Floats come as they do from `read`.
        """
        read_shard = self._stored(name).read_shard
        if read_shard is not None:
            self._mark_read(name, (out_features, in_features))
            return read_shard(rows, columns)
        matrix = self._read_checked(name, (out_features, in_features))
        if isinstance(matrix, QuantisedMatrix):
            return matrix[rows].take_inputs(columns)
        return matrix[rows, columns]

    def read(self, name: str, *shape: int, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """Returns a float tensor that must have this whole `shape`, or only some `rows` and `columns` of it.

        A quantised matrix comes back as float32. Any other may be a view of the file. Each view has its own memory
        mapping, so dropping it takes its pages out of the process.
        """
        tensor = self._read_checked(name, shape)
        if isinstance(tensor, QuantisedMatrix):
            return tensor[rows].take_inputs(columns).dequantise()
        selection = (rows, columns)[: len(shape)]  # a vector has no columns
        return tensor[selection]

    def read_expert(self, name: str, shape: tuple[int, int, int], index: int, *, is_transposed: bool) -> Matrix:
        """Returns one expert's `[out, in]` matrix, from a stack of `shape`. A quantised one stays quantised.

        If `is_transposed`, the stack is `[experts, in, out]`.
        """
        read_expert = self._stored(name).read_expert
        if read_expert is not None:
            self._mark_read(name, shape)
            return read_expert(index)
        matrix = self.read(name, *shape)[index]
        return matrix.T if is_transposed else matrix

    def read_any(self, name: str) -> Tensor:
        """Returns a tensor in whatever shape it has.

        It may be a table of indices, but never quantised values that lack their scale.
        """
        tensor = self._stored(name).read()
        if isinstance(tensor, QuantisedMatrix):
            tensor = tensor.dequantise()
        is_index_table = tensor.dtype in _INDEX_DTYPES and not name.endswith("weight")
        if not is_index_table:
            self._check_floats(name, tensor)
        self._unread.discard(name)
        return tensor

    def read_vector(self, name: str, size: int) -> Tensor:
        """Returns a float32 copy of a vector, such as a bias or a norm's weight."""
        return self.read(name, size).to(torch.float32, copy=True)

    def read_integers(self, name: str, size: int, *further_sizes: int) -> Tensor:
        """Returns an int64 copy of a tensor of integers, such as a map between vocabularies."""
        tensor = self._stored(name).read()
        if isinstance(tensor, QuantisedMatrix) or tensor.is_floating_point():
            kind = tensor.dtype if isinstance(tensor, Tensor) else "a quantised matrix"
            raise CheckpointError(f"{self.name} stores {name} as {kind}, not as integers. Export it again.")
        self._mark_read(name, (size, *further_sizes))
        return tensor.to(torch.int64, copy=True)

    def skip(self, *prefixes: str) -> None:
        """Counts the tensors under these prefixes as explained, without reading them."""
        self._unread = {name for name in self._unread if not name.startswith(prefixes)}

    def check_all_read(self, prefix: str = "", *, only_warn: bool = False) -> None:
        """Refuses a checkpoint with tensors under `prefix` that were neither read nor skipped.

        Such a tensor usually means that the checkpoint is not the model that it was taken for.
        """
        unread = sorted(name for name in self._unread if name.startswith(prefix) and not self._tensors[name].is_filler)
        if not unread:
            return
        problem = (
            f"{self.name} holds {len(unread)} tensors that its {self._config_name} does not explain "
            f"({', '.join(map(self._stored_name, unread[:3]))})"
        )
        if not only_warn:
            raise CheckpointError(f"{problem}. Check that the two belong together.")
        logger.warning("%s. They are not used.", problem)

    def _stored(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise CheckpointError(
                f"{self.name} lacks the tensor {self._stored_name(name)}. "
                f"Check that its weights suit its {self._config_name}."
            )
        return self._tensors[name]

    def _read_checked(self, name: str, shape: tuple[int, ...]) -> Matrix:
        """Returns the floats or the quantised matrix of this name and shape, and counts it as read."""
        tensor = self._stored(name).read()
        if isinstance(tensor, Tensor):
            self._check_floats(name, tensor)
        self._mark_read(name, shape)
        return tensor

    def _check_floats(self, name: str, tensor: Tensor) -> None:
        """Refuses codes that came without any scales, which the checkpoint's config does not announce."""
        if tensor.dtype not in MODEL_DTYPES:
            raise CheckpointError(
                f"{self.name} stores {name} in the quantised format {str(tensor.dtype).removeprefix('torch.')}, "
                "which its config.json does not explain. Check that the two belong together."
            )

    def _mark_read(self, name: str, shape: tuple[int, ...]) -> None:
        """Checks that a tensor has the expected shape, and counts it as read."""
        stored_shape = self.shape(name)
        if stored_shape != shape:
            raise CheckpointError(
                f"{self.name} stores {self._stored_name(name)} as {list(stored_shape)}, but its {self._config_name} "
                f"implies {list(shape)}. Check that the two belong together."
            )
        self._unread.discard(name)
