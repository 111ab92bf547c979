"""Rearranges `[out, in]` matrices into the panels that `csrc/linear.h` streams.

A *panel* is the weights of 32 outputs. It is stored as a run of *steps*, each of which holds 4 bytes for every output:
1, 2 or 4 consecutive inputs, according to the dtype. So a whole matrix is read as a single stream.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.formats import INT8, WeightFormat
from spec_exec.kernels.interface import GroupedWeight, LinearWeight
from spec_exec.kernels.memory import Arena

PANEL = 32  # outputs per panel
GROUP = 64  # inputs are padded to a multiple of this, and share an int8 scale in groups of it
_CHUNK_ELEMENTS = 1 << 20  # packed at a time, to keep temporaries small


def pack(
    arena: Arena, weight: Tensor, bias: Tensor | None, *, dtype: torch.dtype, gated: bool, weight_format: WeightFormat
) -> LinearWeight:
    """Packs one matrix, and puts its bias in the panels' order. If it is unquantised, it is held in `dtype`."""
    grouped = allocate(arena, 1, weight.shape, dtype=dtype, gated=gated, weight_format=weight_format)
    fill(grouped, 0, weight)
    data = grouped.data[0]
    if bias is not None:
        bias = _cut_panels(bias[:, None], gated, start=0, stop=len(data)).flatten().float()
    return LinearWeight(
        data=data,
        scales=None if grouped.scales is None else grouped.scales[0],
        bias=bias,
        in_features=grouped.in_features,
        out_features=grouped.out_features,
        gated=gated,
        format=weight_format,
    )


def allocate(
    arena: Arena, count: int, shape: torch.Size, *, dtype: torch.dtype, gated: bool, weight_format: WeightFormat
) -> GroupedWeight:
    """Returns room for `count` matrices of one shape, for `fill` to write."""
    num_rows, in_features = shape
    rows_per_output = 2 if gated else 1
    out_features = num_rows // rows_per_output
    num_panels = ceil_div(out_features, PANEL // rows_per_output)
    num_groups = ceil_div(in_features, GROUP)

    if weight_format == INT8:
        dtype = torch.int8
    inputs_per_step = 4 // dtype.itemsize
    num_steps = num_groups * GROUP // inputs_per_step
    # float16 is widened a vector of outputs at a time. In the other dtypes, an output's inputs form one 32-bit word.
    step_shape = (inputs_per_step, PANEL) if dtype is torch.float16 else (PANEL, inputs_per_step)
    data = arena.allocate((count, num_panels, num_steps, *step_shape), dtype)

    scales = None
    if weight_format == INT8:
        scales = arena.allocate((count, num_panels, num_groups, PANEL), torch.bfloat16)
    return GroupedWeight(
        data=data, scales=scales, in_features=in_features, out_features=out_features, gated=gated, format=weight_format
    )


def fill(grouped: GroupedWeight, index: int, weight: Tensor) -> None:
    """Writes `weight` as matrix `index`, quantising it if the format says so."""
    data = _by_output(grouped.data[index])
    panels_per_chunk = max(1, _CHUNK_ELEMENTS // (PANEL * grouped.in_features))
    missing_inputs = -grouped.in_features % GROUP
    for start in range(0, len(data), panels_per_chunk):
        stop = min(start + panels_per_chunk, len(data))
        panels = F.pad(_cut_panels(weight, grouped.gated, start, stop), (0, missing_inputs))
        if grouped.scales is not None:
            panels, scales = quantize(panels)
            grouped.scales[index, start:stop] = scales.transpose(1, 2)

        source = panels.to(data.dtype).contiguous().unflatten(2, data.shape[2:])
        destination = data[start:stop]
        if data.dtype is not torch.float16:  # a step's inputs stay together, and move faster as one word
            source = source.view(torch.int32)
            destination = destination.view(torch.int32)
        destination.copy_(source)


def read_rows(weight: LinearWeight, indices: Tensor) -> Tensor:
    """Returns some rows of an unquantised matrix as they were before packing: `[indices, in]`."""
    rows = _by_output(weight.data)[indices // PANEL, indices % PANEL]
    return rows.flatten(1)[:, : weight.in_features]


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns symmetric int8 values, and a bfloat16 scale for each group along the last dimension."""
    groups = weight.float().unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / 127).clamp(min=1e-30).bfloat16()
    values = (groups / scales[..., None]).round().clamp(-127, 127).to(torch.int8)
    return values.flatten(-2), scales


def _by_output(data: Tensor) -> Tensor:
    """Returns a view of one packed matrix as `[panels, PANEL, steps, inputs per step]`."""
    if data.dtype is torch.float16:
        return data.permute(0, 3, 1, 2)
    return data.transpose(1, 2)


def _cut_panels(weight: Tensor, gated: bool, start: int, stop: int) -> Tensor:
    """Returns the rows of panels `start` to `stop` as `[panels, PANEL, in]`, padded with rows of zeros.

    A gated panel is 16 rows of the gate, then the same 16 rows of the up projection.
    """
    num_projections = 2 if gated else 1
    outputs_per_panel = PANEL // num_projections
    projections: Tensor = weight.unflatten(0, (num_projections, -1))
    rows = projections[:, start * outputs_per_panel : stop * outputs_per_panel]
    missing_rows = (stop - start) * outputs_per_panel - rows.shape[1]
    rows = F.pad(rows, (0, 0, 0, missing_rows))
    by_panel = torch.unflatten(rows, 1, (-1, outputs_per_panel))  # [projections, panels, outputs, in]
    return by_panel.transpose(0, 1).flatten(1, 2)
