"""One kernel interface, and the choice of a back end for it."""

import logging
import os

import torch

from spec_exec.errors import ConfigError
from spec_exec.kernels.cpu import CpuKernels, library
from spec_exec.kernels.formats import INT8, UNQUANTISED, WeightFormat, weight_format_named
from spec_exec.kernels.interface import (
    AttentionLayout,
    Filters,
    GroupedWeight,
    Kernels,
    KvCache,
    KvShape,
    LinearWeight,
    Norm,
    Router,
    TreeMask,
    WeightBank,
)
from spec_exec.kernels.ragged import Ragged
from spec_exec.kernels.reference import ReferenceKernels

__all__ = [
    "INT8",
    "UNQUANTISED",
    "AttentionLayout",
    "Filters",
    "GroupedWeight",
    "Kernels",
    "KvCache",
    "KvShape",
    "LinearWeight",
    "Norm",
    "Ragged",
    "Router",
    "TreeMask",
    "WeightBank",
    "WeightFormat",
    "create_kernels",
    "weight_format_named",
]

logger = logging.getLogger(__name__)


def create_kernels(backend: str, dtype: torch.dtype, num_threads: int, device: torch.device | None = None) -> Kernels:
    device = device or torch.device("cpu")
    if backend == "reference":
        return ReferenceKernels(dtype, num_threads, device)
    if backend == "triton" or device.type != "cpu":
        return _triton_kernels(dtype, device)
    try:
        native = library.load()
    except OSError as error:
        problem = f"The C++ kernels are not available ({error}). Install g++ or clang, then reinstall spec_exec."
        if backend == "cpu":
            raise ConfigError(problem) from None
        logger.warning("%s Running on the reference kernels: they are slow, and speculation rarely pays.", problem)
        return ReferenceKernels(dtype, num_threads)
    return CpuKernels(library.Runtime(native, os.environ.get("SPEC_EXEC_CPU_ISA") or None, num_threads), dtype)


def _triton_kernels(dtype: torch.dtype, device: torch.device) -> Kernels:
    try:
        from spec_exec.kernels.triton import TritonKernels
    except ImportError as error:
        raise ConfigError(
            f"The GPU kernels need triton 3.6 or newer ({error}). Install it, or set device to cpu."
        ) from None
    if device.type != "cpu":
        return TritonKernels(dtype, device, torch.cuda.get_device_properties(device).multi_processor_count)
    if not TritonKernels.is_interpreted():
        raise ConfigError("backend_kernels: triton needs a GPU. To test it on a CPU, set TRITON_INTERPRET=1.")
    if dtype is torch.bfloat16:
        raise ConfigError("dtype: Triton's interpreter multiplies bfloat16 wrongly. Set it to float32 or float16.")
    return TritonKernels(dtype, device, num_processors=1)
