"""Host memory taken straight from the system: it costs nothing until written, and goes back when dropped."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.errors import InsufficientMemoryError
from spec_exec.host import format_bytes


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, *, huge_pages: bool = False) -> Tensor:
    """Returns a tensor of zeros whose pages the system supplies when they are first written."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.zeros(shape, dtype=dtype)
    try:
        region = _map_anonymous(size)
    except OSError as error:
        raise InsufficientMemoryError(
            f"The system refused {format_bytes(size)} of memory. Free some, or lower kv_cache_config.max_tokens."
        ) from error
    with suppress(AttributeError, OSError):  # only Linux takes the advice
        region.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(region, dtype=dtype).view(shape)


def _map_anonymous(size: int) -> mmap.mmap:
    if hasattr(mmap, "MAP_PRIVATE"):  # Windows has no such flag
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return mmap.mmap(-1, size)


class Arena:
    """An allocator that lays weights end to end on huge pages, so that streaming them rarely misses the TLB."""

    _CHUNK_BYTES = 256 << 20
    _CACHE_LINE_BYTES = 64

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Returns a tensor of zeros that starts on a cache line."""
        size = math.prod(shape) * dtype.itemsize
        aligned = ceil_div(size, self._CACHE_LINE_BYTES) * self._CACHE_LINE_BYTES
        if aligned > len(self._free):
            self._free = lazy_zeros((max(aligned, self._CHUNK_BYTES),), torch.uint8, huge_pages=True)
        taken = self._free[:size]
        self._free = self._free[aligned:]
        return taken.view(dtype).view(shape)
