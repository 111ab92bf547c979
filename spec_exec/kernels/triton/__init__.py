"""The back end for NVIDIA GPUs. With TRITON_INTERPRET=1 it runs on a CPU too, slowly, which is how it is tested.

`backend.py` implements the kernel interface. Each other file holds plain functions that allocate outputs and launch
kernels, followed by those kernels. They share these conventions:

- A *program* is one instance of a kernel in its launch grid.
- Parameters in capitals are compile-time constants. A `BLOCK_*` one is the extent of a program's block, which must be
  a power of two, and so may overhang the data; a mask named `exists` marks the lanes that do not.
- Tensors are contiguous, so a kernel computes addresses from sizes, and takes no strides.
- A launch passes its tensors by position, and everything else by keyword.
"""

from spec_exec.kernels.triton.backend import TritonKernels

__all__ = ["TritonKernels"]
