"""The C++ back end. It is threaded and vectorised, and gives a row the same bits in any batch."""

from spec_exec.kernels.cpu.backend import CpuKernels

__all__ = ["CpuKernels"]
