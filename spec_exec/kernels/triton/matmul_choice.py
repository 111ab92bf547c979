"""`MatmulChoice`: whether our matmul or cuBLAS's multiplies a matrix of floats, found by timing both at start-up."""

import statistics
from collections.abc import Callable

import torch

from spec_exec.kernels.packed import LinearWeight
from spec_exec.kernels.triton.launch import next_power_of_two

_FEW_ROWS = 16  # all counts up to this are timed as one
_MAX_UNTIMED_ROWS = 64  # without a timing, ours takes so many rows and cuBLAS more
_MIN_TIMED_WEIGHTS = 1 << 20  # a smaller matrix takes about as long as its launch, and ours needs fewer of those
_TIMED_CALLS = 5
_FLUSH_BYTES = 128 << 20  # more than any L2 cache holds
_FLUSHES = 8  # they take longer than the host needs to launch a call, which thus is not timed
# Timed alone, ours cannot show that it starts while the kernel before it is still running, and the next one likewise.
_OVERLAP_MILLISECONDS = 0.003


class MatmulChoice:
    """The faster matmul for each shape of matrix, each epilogue, and each power of two of rows."""

    def __init__(self) -> None:
        self.may_time = False  # timing waits for the device, so it is done only at start-up
        self.ours_is_faster: dict[tuple[object, ...], bool] = {}

    def prefers_ours(
        self,
        weight: LinearWeight,
        num_rows: int,
        *,
        has_residual: bool,
        ours: Callable[[], object],
        cublas: Callable[[], object],
    ) -> bool:
        """Returns whether to call `ours` and not `cublas`. It may call both many times to find out."""
        rows = next_power_of_two(num_rows, at_least=_FEW_ROWS)
        key = (rows, *weight.data.shape, weight.gated, weight.bias is not None, has_residual)
        if self.may_time and key not in self.ours_is_faster and weight.data.numel() >= _MIN_TIMED_WEIGHTS:
            self.ours_is_faster[key] = _milliseconds(ours) - _OVERLAP_MILLISECONDS <= _milliseconds(cublas)
        return self.ours_is_faster.get(key, num_rows <= _MAX_UNTIMED_ROWS)


def _milliseconds(function: Callable[[], object]) -> float:
    """Returns the device's time for a call, with none of the weights in its cache.

    Triton's own `do_bench` waits for the whole device, which would break a capture in another thread.
    """
    function()  # compiles it
    flushed = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    times = []
    for _ in range(_TIMED_CALLS):
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        for _ in range(_FLUSHES):
            flushed.zero_()
        start.record()
        function()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)))
    return statistics.median(times)
