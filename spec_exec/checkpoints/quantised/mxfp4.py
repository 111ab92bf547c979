"""Reads gpt-oss's MXFP4 checkpoints, in which only the experts are quantised, and a layer's are stacked."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from spec_exec.checkpoints.quantised.float_layouts import EXPONENTS, MX_GROUP_SIZE, Mxfp4Layout
from spec_exec.checkpoints.quantised.layout import Layout
from spec_exec.checkpoints.quantised.parts import Parts
from spec_exec.checkpoints.quantised.scheme import Scheme, is_listed
from spec_exec.checkpoints.quantised.settings import Settings
from spec_exec.checkpoints.quantised.unpacking import unpack_inputs
from spec_exec.checkpoints.stored import StoredTensor
from spec_exec.kernels.quantised import CodeType, QuantisedMatrix

_KEYS = ("quant_method", "modules_to_not_convert", "dequantize")
_STACKS = ("gate_up_proj", "down_proj")
_BLOCK_BYTES = MX_GROUP_SIZE // 2


class Mxfp4Scheme(Scheme):
    """The `mxfp4` method. `x_blocks` and `x_scales` become the one tensor `x`, as transformers names it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_unknown(_KEYS)
        self._skipped = settings.names("modules_to_not_convert")

    def layout(self, module: str) -> Layout | None:
        return Mxfp4Layout() if is_listed(module, ["experts"]) else None

    def skips(self, module: str) -> bool:
        return is_listed(module, self._skipped)

    def _gather_module(self, parts: Parts) -> Mapping[str, StoredTensor]:
        tensors = dict(super()._gather_module(parts))
        for name in _STACKS:
            stack = _ExpertStack(parts, blocks=f"{name}_blocks", scales=f"{name}_scales")
            if stack.blocks in parts or stack.scales in parts:
                tensors[name] = StoredTensor(stack.shape, stack.dequantise, read_expert=stack.expert)
                tensors.pop(stack.blocks, None)
                tensors.pop(stack.scales, None)
        return tensors


@dataclass(frozen=True)
class _ExpertStack:
    """One matrix of each of a layer's experts."""

    parts: Parts
    blocks: str  # uint8 [experts, out, groups, 16]
    scales: str  # uint8 [experts, out, groups]

    @property
    def shape(self) -> tuple[int, int, int]:
        """`[experts, in, out]`, since transformers holds gpt-oss's experts transposed."""
        stored_shape = self.parts.shape(self.blocks)
        if len(stored_shape) != 4 or stored_shape[3] != _BLOCK_BYTES or 0 in stored_shape:
            raise self.parts.error(self.blocks, f"as {list(stored_shape)}, and not in blocks of {_BLOCK_BYTES} bytes")
        num_experts, num_outputs, num_groups, _ = stored_shape
        return num_experts, num_groups * MX_GROUP_SIZE, num_outputs

    def expert(self, index: int) -> QuantisedMatrix:
        """Returns one expert's matrix, as it is stored."""
        blocks = self.parts.read(self.blocks, [torch.uint8])
        scales = self.parts.read_scales(self.scales, EXPONENTS, tuple(blocks.shape[:3]), only=index)
        codes = unpack_inputs(blocks[index].flatten(1), bits=4)
        return QuantisedMatrix(code_type=CodeType.E2M1, codes=codes, group_size=MX_GROUP_SIZE, scales=scales)

    def dequantise(self) -> Tensor:
        """Returns all the experts in bfloat16, which holds every MXFP4 weight exactly. That is for transformers."""
        weights = torch.empty(self.shape, dtype=torch.bfloat16)
        for index in range(len(weights)):
            weights[index] = self.expert(index).dequantise(torch.bfloat16).T
        return weights
