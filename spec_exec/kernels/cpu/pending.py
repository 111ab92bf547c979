"""What a fused pass holds in place of tensors, so that it cannot read values that are not there yet."""

from typing import Any, NoReturn, cast

import torch
from torch import Tensor


class PendingTensorError(RuntimeError):
    """A fused pass used torch on a tensor whose values do not exist until the pass runs."""

    def __init__(self, operation: str) -> None:
        super().__init__(
            f"`{operation}` was used on a tensor inside a fused pass, where kernels are only queued and tensors have "
            "no values yet. Hand the tensor to a kernel, put the torch code in `kernels.torch_call`, or move it out of "
            "the pass."
        )


class PendingTensor:
    """A stand-in for a buffer that holds its values only while the queued program runs.

    It tells its shape, dtype and device, and kernels accept it. Any other use raises `PendingTensorError`. It is not a
    `Tensor`, so no torch function can reach the buffer, and correct code pays nothing for the guard.
    """

    __slots__ = ("_buffer", "_free_list", "dtype", "shape")

    def __init__(self, buffer: Tensor, free_list: list[Tensor] | None) -> None:
        self._buffer = buffer
        self._free_list = free_list
        self.shape = buffer.shape
        self.dtype = buffer.dtype

    def __del__(self) -> None:
        # Commands run in order, so all that read this buffer come before any that is given it next.
        if self._free_list is not None:
            self._free_list.append(self._buffer)

    @property
    def device(self) -> torch.device:
        return self._buffer.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def __len__(self) -> int:
        return len(self._buffer)

    def __repr__(self) -> str:
        return f"PendingTensor({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: object = (), kwargs: object = None) -> NoReturn:
        raise PendingTensorError(getattr(function, "__name__", str(function)))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        raise PendingTensorError(name)


def _forbid(method: str) -> None:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise PendingTensorError(method)

    setattr(PendingTensor, method, refuse)


# Python looks for operators on the class, without asking `__getattr__`.
for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
):
    _forbid(f"__{_name}__")
    _forbid(f"__r{_name}__")
for _name in ("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    _forbid(f"__{_name}__")
for _name in ("getitem", "setitem", "iter", "contains", "bool", "int", "float", "index", "array"):
    _forbid(f"__{_name}__")


def pending(buffer: Tensor, free_list: list[Tensor] | None = None) -> Tensor:
    """Returns a stand-in for `buffer`, typed as the tensor that a pass takes it for.

    Once the pass drops the stand-in, the buffer joins `free_list`.
    """
    return cast(Tensor, PendingTensor(buffer, free_list))


def buffer_of(tensor: Tensor | PendingTensor) -> Tensor:
    """Returns the real tensor behind a stand-in, and any other tensor as it is."""
    if isinstance(tensor, PendingTensor):
        return tensor._buffer
    return tensor
