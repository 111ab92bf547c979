"""The back end for NVIDIA GPUs. With TRITON_INTERPRET=1 it runs on a CPU too, slowly, which is how it is tested."""

from spec_exec.kernels.triton.backend import TritonKernels

__all__ = ["TritonKernels"]
