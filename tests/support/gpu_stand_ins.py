"""What stands in for a GPU where there is none: for its graphs, and for its memory."""

import os
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from spec_exec.executor.startup import devices

ON_GPU = os.environ.get("SPEC_EXEC_TEST_DEVICE") == "cuda"
DEVICE = "cuda" if ON_GPU else "cpu"
SLOW_WITHOUT_A_GPU = [] if ON_GPU else [pytest.mark.slow]


def slow_without_a_gpu(variants, quick=()):
    """Returns a test's variants. All are quick on a GPU, and in the interpreter only those in `quick` are."""
    return [pytest.param(variant, marks=[] if variant in quick else SLOW_WITHOUT_A_GPU) for variant in variants]


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


class TracedGraph(TorchDispatchMode):
    """A trace with a CUDA graph's rules: Python runs once, and a replay repeats its operations on the same memory."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output} & {*function.tags} or function.__name__.startswith(("item", "is_nonzero")):
            raise RuntimeError(f"{function} reads the device during a capture")
        result = function(*args, **(kwargs or {}))
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in((args, kwargs))}
        is_new = [tensor.untyped_storage().data_ptr() not in given for tensor in tensors_in(result)]
        if any(is_new) or function._schema.is_mutable:  # else it is a view, which follows its base
            self.calls.append((function, args, kwargs or {}, tensors_in(result) if any(is_new) else ()))
        return result

    def capture_begin(self, pool, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def replay(self):
        for function, args, kwargs, kept in self.calls:
            result = function(*args, **kwargs)
            for old, new in zip(kept, [result] if torch.is_tensor(result) else result, strict=False):
                old.copy_(new)


def trace_instead_of_capturing(patch):
    """The executor's own graph code then runs on the CPU. It needs the reference kernels, which are all torch."""
    patch.setattr(devices, "has_graphs", lambda device: True)
    for name, stand_in in {
        "CUDAGraph": TracedGraph,
        "graph_pool_handle": object,
        "Stream": object,
        "stream": nullcontext,
    }.items():
        patch.setattr(torch.cuda, name, stand_in)


class MetaGpu(TorchDispatchMode):
    """Lets the meta device play a GPU. Tensors there have no values, so a read fails, and nothing is computed."""

    def __init__(self, patch, free_bytes=1 << 30, step_bytes=1 << 20):
        super().__init__()
        self.free_bytes, self.is_strict = free_bytes, False
        self.strays = []
        self.launches = []  # the names of Triton's kernels and of torch's
        self.variants = set()  # what Triton would have compiled
        trace_instead_of_capturing(patch)
        patch.setattr(devices, "torch_device", lambda name: torch.device("meta"))
        for name, stand_in in {
            "is_available": lambda: True,
            "get_device_capability": lambda: (9, 0),
            "get_device_properties": lambda device: SimpleNamespace(multi_processor_count=132),
            "mem_get_info": lambda: (self.free_bytes, 1 << 40),
            "reset_peak_memory_stats": lambda: None,
            "memory_allocated": lambda: 0,
            "max_memory_allocated": lambda: step_bytes,
            "CUDAGraph": Mock,
        }.items():
            patch.setattr(torch.cuda, name, stand_in)

        from triton.runtime import KernelInterface

        patch.setattr(
            KernelInterface,
            "__getitem__",
            lambda kernel, grid: lambda *args, **kwargs: self._launch(kernel, (args, kwargs)),
        )

    def _launch(self, kernel, args):
        self.launches.append(kernel.__name__)
        compiled_for = [value for name, value in args[1].items() if name.isupper() or name == "num_warps"]
        types = [getattr(value, "dtype", None) for value in tree_leaves(args)]
        self.variants.add((kernel.__name__, *compiled_for, *types))
        self.strays += [
            kernel.__name__ for tensor in tensors_in(args) if not (tensor.is_meta and tensor.is_contiguous())
        ]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        """Once strict, a host tensor may meet the device only in a copy that does not wait."""
        kwargs, name = kwargs or {}, function.__name__.partition(".")[0]
        is_copy = name in ("to", "_to_copy", "copy_")
        if name in ("to", "_to_copy") and args[0].is_meta and torch.device("cpu") in tree_leaves((args[1:], kwargs)):
            result = torch.zeros_like(args[0], device="cpu")
        else:
            result = function(*args, **kwargs)
        if not (function.is_view or "empty" in name) and any(tensor.is_meta for tensor in tensors_in(result)):
            self.launches.append(name)
        if self.is_strict and len({tensor.device for tensor in tensors_in((args, kwargs, result))}) > 1:
            given = dict(zip((argument.name for argument in function._schema.arguments), args, strict=False)) | kwargs
            self.strays += [] if is_copy and given.get("non_blocking") else [str(function)]
        return result
