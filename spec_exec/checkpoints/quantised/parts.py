"""`Parts`: the tensors that a file has for one quantised matrix, each checked as it is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spec_exec.checkpoints.quantised.unpacking import has_e4m3_nan
from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.errors import CheckpointError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
E4M3 = torch.float8_e4m3fn
E8M0 = torch.float8_e8m0fnu
_REMEDY = "Check that its weights suit its config.json, or download it again."

Region = tuple[slice, slice]
"""A range of a matrix's rows, and one of its columns."""


@dataclass(frozen=True)
class Parts:
    """The tensors of one module, by the last part of their names, such as `qweight` or `weight_scale`."""

    checkpoint_name: str
    prefix: str  # what comes before a part in a tensor's key, such as "model.layers.0.mlp.up_proj."
    tensors: Mapping[str, StoredTensor]

    def __contains__(self, part: object) -> bool:
        return part in self.tensors

    def require(self, part: str) -> StoredTensor:
        """Returns a part that must be there, without reading it."""
        if part not in self.tensors:
            raise CheckpointError(f"{self.checkpoint_name} lacks the tensor {self._name(part)}. {_REMEDY}")
        return self.tensors[part]

    def shape(self, part: str) -> tuple[int, ...]:
        return self.require(part).shape

    def matrix_shape(self, part: str) -> tuple[int, int]:
        """Returns the stored shape of a part that must be a matrix."""
        shape = self.shape(part)
        if len(shape) != 2 or 0 in shape:
            raise self.error(part, f"as {list(shape)}, which is not a matrix")
        return shape[0], shape[1]

    def read(self, part: str, dtypes: Sequence[torch.dtype], shape: tuple[int, ...] | None = None) -> Tensor:
        """Returns a part, which must have one of these dtypes, and this shape if one is given."""
        tensor = self.require(part).read()
        assert isinstance(tensor, Tensor)
        if tensor.dtype not in dtypes:
            expected = " or ".join(_dtype_name(dtype) for dtype in dtypes)
            raise self.error(part, f"as {_dtype_name(tensor.dtype)}, but its format has {expected}")
        if shape is not None and _without_ones(tensor.shape) != _without_ones(shape):
            raise self.error(part, f"as {list(tensor.shape)}, but its format implies {list(shape)}")
        return tensor if shape is None else tensor.reshape(shape)

    def read_scales(
        self, part: str, dtypes: Sequence[torch.dtype], shape: tuple[int, ...], only: int | Region | None = None
    ) -> Tensor:
        """Returns scales, which must all be finite. Those that are stored as uint8 are E8M0 exponents.

        `only` picks those of one matrix in a stack, or of a region of a matrix.
        """
        scales = self.read(part, dtypes, shape)
        if only is not None:
            scales = scales[only]
        if scales.dtype is torch.uint8:
            scales = scales.view(E8M0)
        if not _is_finite(scales):
            raise self.error(part, "with scales that are infinite or NaN")
        return scales

    def read_e4m3_codes(self, part: str, region: Region) -> Tensor:
        """Returns FP8 weights as uint8 codes. A NaN is refused here, since the kernels would take it for a number."""
        codes = self.read(part, [E4M3])[region]
        if has_e4m3_nan(codes):
            raise self.error(part, "with weights that are NaN")
        return codes.view(torch.uint8)

    def error(self, part: str, problem: str) -> CheckpointError:
        """Returns the error for a part that is wrong. `problem` follows its name, as in "with a negative index"."""
        return CheckpointError(f"{self.checkpoint_name} stores {self._name(part)} {problem}. {_REMEDY}")

    def _name(self, part: str) -> str:
        return f"{self.prefix}{part}".removeprefix("model.")


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _without_ones(shape: Sequence[int]) -> list[int]:
    """Returns a shape without its sizes of 1, on which writers differ. One scale may be `[]`, `[1]` or `[1, 1]`."""
    return [size for size in shape if size != 1]


def _is_finite(scales: Tensor) -> bool:
    if scales.dtype is E4M3:
        return not has_e4m3_nan(scales)
    if scales.dtype is E8M0:
        return bool(scales.view(torch.uint8).max() != 0xFF)
    return bool(scales.isfinite().all())
