"""Copies between host and device that never wait for the device.

They go through pinned buffers, which torch hands out again only once the copy that uses them has run. All are queued
on the stream that runs the steps, so a slot or page may be given away while a step that names it is still in flight.
"""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Tensors = TypeVar("Tensors", bound=tuple[Any, ...])


def stage(columns: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Returns the columns end to end, in host memory that `device` can read by itself.

    An odd one is followed by a spare entry. Each then starts at a multiple of 16 bytes, for which Triton has compiled.
    """
    integers = array("q")
    for column in columns:
        integers.extend(column)
        integers.extend([0] * (len(column) % 2))
    return _pinned(torch.frombuffer(integers, dtype=torch.int64), device)


def split_columns(staged: Tensor, columns: Sequence[Sequence[int]]) -> Sequence[Tensor]:
    """Returns a view of each of the columns in a tensor that `stage` laid out."""
    sizes = [size for column in columns for size in (len(column), len(column) % 2)]
    return staged.split_with_sizes(sizes)[::2]


def send(columns: Sequence[Sequence[int]], device: torch.device) -> Sequence[Tensor]:
    """Returns a tensor on `device` for each column. They all travel in one copy."""
    return split_columns(stage(columns, device).to(device, non_blocking=True), columns)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns a host tensor's values on `device`."""
    return _pinned(tensor, device).to(device, non_blocking=True)


def _pinned(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.pin_memory() if device.type == "cuda" else tensor


class Upload:
    """A collection of writes to tables of integers on the device, which are made with one copy for all requests."""

    def __init__(self) -> None:
        self._writes: dict[Tensor, tuple[list[int], list[int]]] = {}  # by table: the flat indices, and their values

    def write(self, table: Tensor, row: int, values: Sequence[int], column: int = 0) -> None:
        """Adds a write of `values` to one row of a table, from `column` on."""
        indices, all_values = self._writes.setdefault(table, ([], []))
        first = row * table.stride(0) + column
        indices += range(first, first + len(values))
        all_values += values

    def flush(self, device: torch.device) -> None:
        """Makes the writes."""
        if not self._writes:
            return
        sent = send(list(chain.from_iterable(self._writes.values())), device)
        for table, indices, values in zip(self._writes, sent[::2], sent[1::2], strict=True):
            table.view(-1).index_copy_(0, indices, values)


class Download(Generic[Tensors]):
    """A queued copy of nested named tuples of tensors to the host. The next step is free to overwrite the originals."""

    def __init__(self, tensors: Tensors, device: torch.device) -> None:
        self._copy: Tensors = _on_host(tensors)
        self._arrival = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def wait(self) -> Tensors:
        """Waits for this copy, and not for what was queued after it."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy


def _on_host(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to("cpu", non_blocking=True, copy=True)
    return type(value)(*map(_on_host, value)) if isinstance(value, tuple) else value
