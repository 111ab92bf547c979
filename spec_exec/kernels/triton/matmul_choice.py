"""`MatmulChoice`: whether our matmul or cuBLAS's multiplies a matrix of floats, found by timing both at start-up."""

from collections.abc import Callable

from triton.testing import do_bench

from spec_exec.kernels.packed import LinearWeight
from spec_exec.kernels.triton.launch import next_power_of_two

_FEW_ROWS = 16  # all counts up to this are timed as one
_MAX_UNTIMED_ROWS = 64  # without a timing, ours takes so many rows and cuBLAS more
_MIN_TIMED_WEIGHTS = 1 << 20  # a smaller matrix takes about as long as its launch, and ours needs fewer of those
_TIMED_MILLISECONDS = 2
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
    """Returns the device's time for a call, with none of the weights in its cache."""
    return float(do_bench(function, warmup=0, rep=_TIMED_MILLISECONDS, return_mode="median"))
