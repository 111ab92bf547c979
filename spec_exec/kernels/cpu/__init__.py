"""The C++ back end: threaded, vectorised and row-invariant."""

from spec_exec.kernels.cpu.backend import CpuKernels

__all__ = ["CpuKernels"]
