"""Host memory taken straight from the system: it costs nothing until written, and goes back when dropped."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from spec_exec.errors import InsufficientMemoryError
from spec_exec.host import format_bytes


def lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype, *, huge_pages: bool = False) -> Tensor:
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.zeros(shape, dtype=dtype)
    try:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) if hasattr(mmap, "MAP_PRIVATE") else mmap.mmap(-1, size)
    except OSError as error:
        raise InsufficientMemoryError(
            f"The system refused {format_bytes(size)} of memory. Free some, or lower kv_cache_config.max_tokens."
        ) from error
    with suppress(AttributeError, OSError):  # only Linux takes the advice
        region.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(region, dtype=dtype).view(shape)


class Arena:
    """Lays weights end to end on huge pages, so that streaming them rarely misses the TLB."""

    _CHUNK_BYTES = 256 << 20

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        aligned = -(-size // 64) * 64
        if aligned > len(self._free):
            self._free = lazy_zeros((max(aligned, self._CHUNK_BYTES),), torch.uint8, huge_pages=True)
        taken = self._free[:size]
        self._free = self._free[aligned:]
        return taken.view(dtype).view(shape)
