"""The kernel interface, and the choice of a back end for it: C++, Triton, or the reference in plain torch."""

import logging
import os

import torch

from spec_exec.errors import ConfigError
from spec_exec.kernels.cpu import CpuKernels, library
from spec_exec.kernels.formats import INT4, INT8, UNQUANTISED, WeightFormat, weight_format_named
from spec_exec.kernels.interface import (
    AttentionLayout,
    Cache,
    Filters,
    Kernels,
    KvCache,
    KvShape,
    Norm,
    Router,
    TreeMask,
)
from spec_exec.kernels.packed import GroupedWeight, LinearWeight, WeightBank
from spec_exec.kernels.quantised import Matrix, QuantisedMatrix
from spec_exec.kernels.ragged import Ragged
from spec_exec.kernels.recurrence import StateCache, StateShape
from spec_exec.kernels.reference import ReferenceKernels

__all__ = [
    "INT4",
    "INT8",
    "UNQUANTISED",
    "AttentionLayout",
    "Cache",
    "Filters",
    "GroupedWeight",
    "Kernels",
    "KvCache",
    "KvShape",
    "LinearWeight",
    "Matrix",
    "Norm",
    "QuantisedMatrix",
    "Ragged",
    "Router",
    "StateCache",
    "StateShape",
    "TreeMask",
    "WeightBank",
    "WeightFormat",
    "create_kernels",
    "plan_gpu_kernels",
    "weight_format_named",
]

logger = logging.getLogger(__name__)


def create_kernels(
    backend: str,
    dtype: torch.dtype,
    num_threads: int,
    device: torch.device | None = None,
    *,
    prefers_fp8_cache: bool = False,
    batch_invariant: bool = False,
) -> Kernels:
    """Returns the back end that `backend` names: "reference", "cpu", "triton", or "auto" for the device's best.

    The result's `has_fp8_cache` and `is_row_invariant` say whether it could do as the last two options ask.
    """
    device = device or torch.device("cpu")
    if backend == "reference":
        return ReferenceKernels(dtype, num_threads, device, has_fp8_cache=prefers_fp8_cache)
    if backend == "triton" or device.type != "cpu":
        return _triton_kernels(dtype, device, has_fp8_cache=prefers_fp8_cache, is_row_invariant=batch_invariant)
    return _cpu_kernels(dtype, num_threads, may_fall_back=backend != "cpu")


def plan_gpu_kernels(backend: str, dtype: torch.dtype, *, prefers_fp8_cache: bool, batch_invariant: bool) -> Kernels:
    """Returns what `create_kernels` would on a GPU. It is on the meta device, and gives only names and sizes."""
    device = torch.device("meta")
    reference = ReferenceKernels(dtype, 1, device, has_fp8_cache=prefers_fp8_cache)
    if backend == "reference":
        return reference
    try:
        from spec_exec.kernels.triton import TritonKernels
    except ImportError:
        logger.warning("triton is not installed, so this plan is for the reference kernels, which need more memory.")
        return reference
    return TritonKernels(
        dtype, device, num_processors=1, has_fp8_cache=prefers_fp8_cache, is_row_invariant=batch_invariant
    )


def _cpu_kernels(dtype: torch.dtype, num_threads: int, *, may_fall_back: bool) -> Kernels:
    try:
        native = library.load()
    except OSError as error:
        problem = f"The C++ kernels are not available ({error}). Install g++ or clang, then reinstall spec_exec."
        if not may_fall_back:
            raise ConfigError(problem) from None
        logger.warning("%s Running on the reference kernels: they are slow, and speculation rarely pays.", problem)
        return ReferenceKernels(dtype, num_threads)
    isa = os.environ.get("SPEC_EXEC_CPU_ISA") or None
    return CpuKernels(library.Runtime(native, isa, num_threads), dtype)


def _triton_kernels(dtype: torch.dtype, device: torch.device, **options: bool) -> Kernels:
    try:
        from spec_exec.kernels.triton import TritonKernels
    except ImportError as error:
        raise ConfigError(
            f"The GPU kernels need triton 3.6 or newer ({error}). Install it, or set device to cpu."
        ) from None
    if device.type != "cpu":
        return TritonKernels(dtype, device, torch.cuda.get_device_properties(device).multi_processor_count, **options)

    # On a CPU, Triton runs only under its interpreter, for tests.
    if not TritonKernels.is_interpreted():
        raise ConfigError("backend_kernels: triton needs a GPU. To test it on a CPU, set TRITON_INTERPRET=1.")
    if dtype is torch.bfloat16:
        raise ConfigError("dtype: Triton's interpreter multiplies bfloat16 wrongly. Set it to float32 or float16.")
    return TritonKernels(dtype, device, num_processors=1, **options)
