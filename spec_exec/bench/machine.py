"""The machine that a run is on: its description, its read bandwidth, and the memory that was used."""

import itertools
import multiprocessing
import platform
import resource
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import spec_exec
from spec_exec import host

if TYPE_CHECKING:
    from torch import Tensor

    from spec_exec.kernels.cpu import CpuKernels

_BUFFER_BYTES = 1 << 30  # far beyond any cache


def describe() -> dict[str, Any]:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    versions = {"spec_exec": spec_exec.__version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("torch", "transformers")}
    return {"processor": processor, "cores": host.usable_cores(), "system": platform.system(), "versions": versions}


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Bandwidth:
    """Sampled between turns, in another process, whose buffer stays out of this one's peak memory."""

    def __init__(self, num_threads: int) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._num_threads = num_threads
        self._seconds: dict[object, float] = defaultdict(float)
        self._num_samples = 0

    @staticmethod
    def fits() -> bool:
        return host.available_memory() > 2 * _BUFFER_BYTES

    def sample(self) -> None:
        for pattern, seconds in self._pool.submit(_time_reads, self._num_threads).result().items():
            self._seconds[pattern] += seconds
        self._num_samples += 1

    @property
    def bytes_per_second(self) -> float:
        """Of the way of reading that was fastest over the whole run."""
        return _BUFFER_BYTES * self._num_samples / min(self._seconds.values())

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


@cache
def _reader(num_threads: int) -> "tuple[CpuKernels, Tensor]":
    import torch

    from spec_exec.kernels.cpu import CpuKernels, library
    from spec_exec.kernels.memory import lazy_zeros

    buffer = lazy_zeros((_BUFFER_BYTES,), torch.uint8, huge_pages=True).fill_(1)
    return CpuKernels(library.Runtime(library.load(), None, num_threads), torch.bfloat16), buffer


def _time_reads(num_threads: int) -> dict[tuple[int, int], float]:
    """By streams per thread and prefetch distance."""
    (kernels, buffer) = _reader(num_threads)
    seconds = {}
    for pattern in itertools.product((1, 2, 4), (0, 2048)):
        started = time.perf_counter()
        kernels.read_memory(buffer, *pattern)
        seconds[pattern] = time.perf_counter() - started
    return seconds
