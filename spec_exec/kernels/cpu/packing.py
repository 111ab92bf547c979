"""Rearranges `[out, in]` matrices into the panels that the C++ matmuls stream.

A *panel* is the weights of 32 outputs. It is stored as a series of *steps*, each of which holds 4 bytes for every
output: one or two floats, or a part of the codes that `bit_planes.py` has packed. So a whole matrix is read as a single
stream. Each table of a quantised matrix is a smaller stream beside it, `[panels, entries, PANEL]`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels.bit_planes import RUN, pack_runs
from spec_exec.kernels.memory import Arena
from spec_exec.kernels.packed import GroupedWeight, LinearWeight, Quantisation
from spec_exec.kernels.quantised import CodeType, Matrix, QuantisedMatrix

PANEL = 32  # outputs per panel
COLUMN_ALIGNMENT = 64  # columns are padded to a multiple of this
_CHUNK_ELEMENTS = 1 << 19  # packed at a time, to keep temporaries small


def allocate_floats(arena: Arena, count: int, like: Tensor, gated: bool, dtype: torch.dtype) -> GroupedWeight:
    """Returns room for `count` float matrices of one shape, which will be held in `dtype`."""
    inputs_per_step = 4 // dtype.itemsize
    num_steps = _padded(like.shape[1]) // inputs_per_step
    # float16 is widened a vector of outputs at a time. In the other dtypes, an output's inputs form one 32-bit word.
    step_shape = (inputs_per_step, PANEL) if dtype is torch.float16 else (PANEL, inputs_per_step)
    data = arena.allocate((count, _count_panels(like), num_steps, *step_shape), dtype)
    return GroupedWeight.of(like, gated, data)


def allocate_quantised(arena: Arena, count: int, like: QuantisedMatrix, gated: bool) -> GroupedWeight:
    """Returns room for `count` quantised matrices of one shape and format."""
    num_panels = _count_panels(like)
    num_columns = _padded(like.codes.shape[1])
    num_steps = num_columns // RUN * like.code_type.bits
    data = arena.allocate((count, num_panels, num_steps, PANEL, 4), torch.uint8)
    tables = {}
    for name, table in like.tables.items():
        num_entries = ceil_div(num_columns, like.inputs_per_entry(name))
        tables[name] = arena.allocate((count, num_panels, num_entries, PANEL), table.dtype)
    input_order = None if like.input_order is None else arena.allocate((count, len(like.input_order)), torch.int64)
    return GroupedWeight.of(like, gated, data, Quantisation.of(like, tables, input_order))


def fill_floats(weight: LinearWeight, matrix: Tensor) -> None:
    """Writes a matrix into the room that `allocate_floats` made."""
    dtype = weight.data.dtype
    for panels in _chunks(weight):
        source = _cut_panels(matrix, weight.gated, panels, _padded(weight.in_features)).to(dtype)
        if dtype is torch.float16:
            weight.data[panels].flatten(1, 2).copy_(source.transpose(1, 2))
        else:
            _write_words(weight.data[panels], source)


def fill_quantised(weight: LinearWeight, matrix: QuantisedMatrix) -> None:
    """Writes a matrix into the room that `allocate_quantised` made."""
    quantisation = weight.quantisation
    assert quantisation is not None
    for panels in _chunks(weight):
        codes = _cut_panels(matrix.codes, weight.gated, panels, _padded(quantisation.num_columns))
        if matrix.code_type is CodeType.E4M3:  # like float16, it is widened a vector of outputs at a time
            weight.data[panels].view(len(codes), -1, PANEL).copy_(codes.transpose(1, 2))
        else:
            runs = codes.reshape(len(codes), PANEL, -1, RUN)
            _write_words(weight.data[panels], pack_runs(runs, matrix.code_type.bits).flatten(2))
    for name, table in matrix.tables.items():
        destination = quantisation.tables[name]
        if table.dtype.itemsize == 1:  # torch can do little with 8-bit floats
            table = table.view(torch.uint8)
            destination = destination.view(torch.uint8)
        num_panels, num_entries, _ = destination.shape
        destination.copy_(_cut_panels(table, weight.gated, slice(0, num_panels), num_entries).transpose(1, 2))
    if quantisation.input_order is not None and matrix.input_order is not None:
        quantisation.input_order.copy_(matrix.input_order)


def pack_bias(bias: Tensor, gated: bool) -> Tensor:
    """Returns a float32 copy of a bias, in the panels' order."""
    panels = slice(0, _count_panels(bias))
    return _cut_panels(bias[:, None], gated, panels, width=1).flatten().to(torch.float32, copy=True)


def _padded(num_columns: int) -> int:
    return ceil_div(num_columns, COLUMN_ALIGNMENT) * COLUMN_ALIGNMENT


def _count_panels(matrix: Matrix) -> int:
    return ceil_div(len(matrix), PANEL)


def _chunks(weight: LinearWeight) -> list[slice]:
    """Returns the ranges of panels that are packed together."""
    num_panels = len(weight.data)
    size = max(1, _CHUNK_ELEMENTS // (PANEL * weight.in_features))
    return [slice(start, min(start + size, num_panels)) for start in range(0, num_panels, size)]


def _write_words(destination: Tensor, source: Tensor) -> None:
    """Copies `[panels, PANEL, elements]` into `[panels, steps, PANEL, elements of a step]`, 4 bytes at a time."""
    words = source.contiguous().view(torch.int32)
    destination.view(torch.int32).squeeze(3).copy_(words.transpose(1, 2))


def _cut_panels(matrix: Tensor, gated: bool, panels: slice, width: int) -> Tensor:
    """Returns the rows of some panels as `[panels, PANEL, width]`, padded with zeros.

    A gated panel is 16 rows of the gate, then the same 16 rows of the up projection.
    """
    num_projections = 2 if gated else 1
    outputs_per_panel = PANEL // num_projections
    projections: Tensor = matrix.unflatten(0, (num_projections, -1))
    rows = projections[:, panels.start * outputs_per_panel : panels.stop * outputs_per_panel]
    missing_rows = (panels.stop - panels.start) * outputs_per_panel - rows.shape[1]
    rows = F.pad(rows, (0, width - rows.shape[2], 0, missing_rows))
    by_panel = torch.unflatten(rows, 1, (-1, outputs_per_panel))  # [projections, panels, outputs, width]
    return by_panel.transpose(0, 1).flatten(1, 2)
