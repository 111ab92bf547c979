"""Rearranges `[out, in]` matrices into the panels that `csrc/linear.h` streams."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.kernels.formats import INT8, WeightFormat
from spec_exec.kernels.interface import GroupedWeight, LinearWeight
from spec_exec.kernels.memory import Arena

PANEL = 32  # outputs per panel
GROUP = 64  # inputs are padded to a multiple of this, and share an int8 scale in groups of it
_CHUNK_ELEMENTS = 1 << 20  # packed at a time, to keep temporaries small


def pack(
    arena: Arena, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, gated: bool, weight_format: WeightFormat
) -> LinearWeight:
    bank = allocate_bank(arena, 1, weight, dtype, gated, weight_format)
    fill(bank, 0, weight)
    if bias is not None:
        bias = _panels(bias[:, None], gated, 0, bank.data.shape[1]).flatten().float()
    scales = None if bank.scales is None else bank.scales[0]
    return LinearWeight(bank.data[0], scales, bias, bank.in_features, bank.out_features, gated, weight_format)


def allocate_bank(
    arena: Arena, count: int, example: Tensor, dtype: torch.dtype, gated: bool, weight_format: WeightFormat
) -> GroupedWeight:
    in_features = example.shape[1]
    out_features = example.shape[0] // (2 if gated else 1)
    outputs_per_panel = PANEL // 2 if gated else PANEL
    num_panels = -(-out_features // outputs_per_panel)
    num_groups = -(-in_features // GROUP)
    if weight_format == INT8:
        dtype = torch.int8
    step_inputs = 4 // dtype.itemsize
    step = (step_inputs, PANEL) if dtype is torch.float16 else (PANEL, step_inputs)
    data = arena.allocate((count, num_panels, num_groups * GROUP // step_inputs, *step), dtype)
    scales = arena.allocate((count, num_panels, num_groups, PANEL), torch.bfloat16) if dtype is torch.int8 else None
    return GroupedWeight(data, scales, in_features, out_features, gated, weight_format)


def fill(bank: GroupedWeight, index: int, weight: Tensor) -> None:
    data = by_output(bank.data[index])
    dtype = bank.data.dtype
    chunk = max(1, _CHUNK_ELEMENTS // (PANEL * bank.in_features))
    for first in range(0, len(data), chunk):
        panels = _panels(weight, bank.gated, first, min(first + chunk, len(data)))
        panels = F.pad(panels, (0, -bank.in_features % GROUP))
        if bank.scales is not None:
            panels, group_scales = quantize(panels)
            bank.scales[index, first : first + chunk] = group_scales.transpose(1, 2)
        source = panels.to(dtype).contiguous().unflatten(2, data.shape[2:])
        destination = data[first : first + chunk]
        if dtype is not torch.float16:  # a step's inputs stay together, and move faster as one word
            source = source.view(torch.int32)
            destination = destination.view(torch.int32)
        destination.copy_(source)


def by_output(data: Tensor) -> Tensor:
    """Packed data seen as `[panels, PANEL, steps, inputs per step]`."""
    return data.permute(0, 3, 1, 2) if data.dtype is torch.float16 else data.transpose(1, 2)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 values, and a bf16 scale for each group along the last dimension."""
    groups = weight.float().unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / 127).clamp(min=1e-30).bfloat16()
    return (groups / scales[..., None]).round().clamp(-127, 127).to(torch.int8).flatten(-2), scales


def _panels(weight: Tensor, gated: bool, first: int, last: int) -> Tensor:
    """`[last - first, PANEL, in]`, padded with zero rows. A gated panel is half gate rows and half up rows."""
    parts: Tensor = weight.unflatten(0, (2 if gated else 1, -1))
    width = PANEL // len(parts)
    rows = parts[:, first * width : last * width]
    rows = F.pad(rows, (0, 0, 0, (last - first) * width - rows.shape[1]))
    return torch.unflatten(rows, 1, (-1, width)).transpose(0, 1).flatten(1, 2)
