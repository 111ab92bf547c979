"""Describes the machine that a run is on, and measures its read bandwidth and this process's peak memory."""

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
from typing import TYPE_CHECKING, Any, NamedTuple

import spec_exec
from spec_exec import host

if TYPE_CHECKING:
    from torch import Tensor

    from spec_exec.kernels.cpu import CpuKernels

_BUFFER_BYTES = 1 << 30  # far beyond any cache
_STREAMS_PER_THREAD = (1, 2, 4)
_PREFETCH_DISTANCES = (0, 2048)


def describe() -> dict[str, Any]:
    """Returns the report's `machine` entry: the processor, the system and the libraries' versions."""
    return {
        "processor": _processor_name(),
        "cores": host.usable_cores(),
        "system": platform.system(),
        "versions": {
            "spec_exec": spec_exec.__version__,
            "python": platform.python_version(),
            "torch": metadata.version("torch"),
            "transformers": metadata.version("transformers"),
        },
    }


def _processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def peak_memory() -> int:
    """Returns the most resident memory that this process has held, in bytes."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024  # macOS counts in bytes, and Linux in KiB
    return peak * bytes_per_unit


class _AccessPattern(NamedTuple):
    """One way to read through a buffer. Which is fastest depends on the processor."""

    streams_per_thread: int
    prefetch_distance: int


class Bandwidth:
    """A meter for the machine's memory read bandwidth, which is sampled between turns.

    It reads in another process, so that its buffer stays out of this one's peak memory.
    """

    def __init__(self, num_threads: int) -> None:
        self._pool = ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn"))
        self._num_threads = num_threads
        self._total_seconds: dict[_AccessPattern, float] = defaultdict(float)
        self._num_samples = 0

    @staticmethod
    def fits() -> bool:
        """Returns whether there is memory to spare for the buffer."""
        return host.available_memory() > 2 * _BUFFER_BYTES

    def sample(self) -> None:
        """Times one read of the buffer in each access pattern."""
        timings = self._pool.submit(_time_reads, self._num_threads).result()
        for pattern, seconds in timings.items():
            self._total_seconds[pattern] += seconds
        self._num_samples += 1

    @property
    def bytes_per_second(self) -> float:
        """The bandwidth of the access pattern that was fastest over all samples."""
        return _BUFFER_BYTES * self._num_samples / min(self._total_seconds.values())

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _time_reads(num_threads: int) -> dict[_AccessPattern, float]:
    """Returns the seconds that each access pattern takes to read the buffer. It runs in the meter's process."""
    kernels, buffer = _kernels_and_buffer(num_threads)
    timings = {}
    for streams, distance in itertools.product(_STREAMS_PER_THREAD, _PREFETCH_DISTANCES):
        started = time.perf_counter()
        kernels.read_memory(buffer, streams, distance)
        seconds = time.perf_counter() - started
        timings[_AccessPattern(streams, distance)] = seconds
    return timings


@cache
def _kernels_and_buffer(num_threads: int) -> "tuple[CpuKernels, Tensor]":
    """Returns the C++ kernels and a buffer for them to read. Both are kept from one sample to the next."""
    import torch

    from spec_exec.kernels.cpu import CpuKernels, library
    from spec_exec.kernels.memory import lazy_zeros

    buffer = lazy_zeros((_BUFFER_BYTES,), torch.uint8, huge_pages=True)
    buffer.fill_(1)  # a page that was never written has no memory behind it
    runtime = library.Runtime(library.load(), isa=None, num_threads=num_threads)
    return CpuKernels(runtime, torch.bfloat16), buffer
