"""One kernel interface, and the choice of a back end for it."""

import logging
import os

import torch

from spec_exec.errors import ConfigError
from spec_exec.kernels.cpu import CpuKernels, library
from spec_exec.kernels.interface import (
    AttentionLayout,
    Filters,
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
    "AttentionLayout",
    "Filters",
    "Kernels",
    "KvCache",
    "KvShape",
    "LinearWeight",
    "Norm",
    "Ragged",
    "Router",
    "TreeMask",
    "WeightBank",
    "create_kernels",
]

logger = logging.getLogger(__name__)


def create_kernels(backend: str, dtype: torch.dtype, num_threads: int) -> Kernels:
    if backend == "reference":
        return ReferenceKernels(dtype, num_threads)
    try:
        native = library.load()
    except OSError as error:
        problem = f"The C++ kernels are not available ({error}). Install g++ or clang, then reinstall spec_exec."
        if backend == "cpu":
            raise ConfigError(problem) from None
        logger.warning("%s Running on the reference kernels: they are slow, and speculation rarely pays.", problem)
        return ReferenceKernels(dtype, num_threads)
    return CpuKernels(library.Runtime(native, os.environ.get("SPEC_EXEC_CPU_ISA") or None, num_threads), dtype)
