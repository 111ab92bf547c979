"""`StoredTensor`: what every kind of checkpoint gives `Weights` for each tensor that it holds."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from spec_exec.kernels.quantised import Matrix


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """A tensor that has yet to be read. A quantised matrix counts as one, however many tensors its file has for it."""

    shape: tuple[int, ...]  # as the model sees it, and not as it is packed
    read: Callable[[], Matrix]  # floats and integers may come as a view of the file
    dtype: torch.dtype | None = None  # if it comes straight from a file
    # For a quantised stack of experts' matrices: reads one of them as `[out, in]`, and leaves it quantised.
    read_expert: Callable[[int], Matrix] | None = None
    # For a matrix whose `read` would unpack more than is wanted: reads ranges of rows and columns, still quantised.
    read_shard: Callable[[slice, slice], Matrix] | None = None
    is_filler: bool = False  # whether it changes nothing, so that a model need not read it
