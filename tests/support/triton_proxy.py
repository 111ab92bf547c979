"""The Triton back end behind tensors on the CPU, for comparing it with the reference."""

import dataclasses

import torch
from torch.testing import assert_close

from spec_exec.kernels import KvCache

from gpu_stand_ins import DEVICE, ON_GPU

DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * ON_GPU  # the interpreter's bfloat16 matmuls are wrong
TOLERANCE = {torch.float32: 3e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


class Triton:
    """Takes and gives tensors on the CPU, wherever the kernels run."""

    def __init__(self, dtype=torch.float32, num_processors=1, **options):
        from spec_exec.kernels.triton import TritonKernels

        self.kernels = TritonKernels(dtype, torch.device(DEVICE), num_processors, **options)

    def __getattr__(self, name):
        return lambda *args, **kwargs: moved(getattr(self.kernels, name)(*moved(args, DEVICE), **kwargs), "cpu")


def moved(value, device):
    if isinstance(value, tuple | list):
        return getattr(value, "_make", tuple)(moved(item, device) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, KvCache):
        fields = dataclasses.fields(value)
        return type(value)(**{field.name: moved(getattr(value, field.name), device) for field in fields})
    if isinstance(value, dict):
        return {key: moved(item, device) for key, item in value.items()}
    return value.to(device) if torch.is_tensor(value) else value


def assert_near(actual, expected, dtype):
    assert_close(actual.float(), expected, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
