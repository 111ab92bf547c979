"""Records a small pass once per shape, and replays it: what a CUDA graph does, for the C++ kernels.

Describing a 30-layer drafter's pass from Python takes a third as long as running it.
"""

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from spec_exec.kernels.cpu.library import Program, Runtime
from spec_exec.kernels.interface import AttentionLayout, Layers, TreeMask

_MAX_ROWS = 32  # beyond this, Python's share of a pass is negligible
_MAX_RECORDINGS = 128
_MAX_RECORDED_BYTES = 64 << 20
_MIN_TABLE_WIDTH = 64  # page tables are padded to a power of two, so that a recording outlives its context length


class _Recording(NamedTuple):
    program: Program
    page_table: Tensor
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]


class ReplayedLayers:
    def __init__(self, runtime: Runtime, layers: Layers) -> None:
        self._runtime = runtime
        self._layers = layers
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()  # least recently used first

    def __call__(self, x: Tensor, layout: AttentionLayout, *constants: Hashable) -> tuple[Tensor, ...]:
        if len(x) > _MAX_ROWS:
            outputs, program = self._runtime.queue(lambda: self._layers(x, layout, *constants))
            self._runtime.run(program)
            return outputs
        table = layout.page_table
        inputs = _flatten(x, layout)
        sequences, pages = table.shape
        width = max(_MIN_TABLE_WIDTH, 1 << (pages - 1).bit_length())
        key = (sequences, width, *(tensor.shape for tensor in inputs), *constants)
        if (recording := self._recordings.get(key)) is None:
            padded = table.new_full((sequences, width), -1)
            recording = self._record(key, padded, [tensor.clone() for tensor in inputs], constants)
        else:
            self._recordings.move_to_end(key)
            for recorded, given in zip(recording.inputs, inputs, strict=True):
                recorded.copy_(given)
        recording.page_table[:, :pages] = table
        self._runtime.run(recording.program)
        return tuple(output.clone() for output in recording.outputs)

    def _record(
        self, key: Hashable, table: Tensor, inputs: list[Tensor], constants: tuple[Hashable, ...]
    ) -> _Recording:
        outputs, program = self._runtime.queue(lambda: self._layers(*_unflatten(table, inputs), *constants))
        kept = self._recordings
        recording = kept[key] = _Recording(program, table, inputs, outputs)
        while (
            len(kept) > _MAX_RECORDINGS
            or sum(each.program.buffer_bytes for each in kept.values()) > _MAX_RECORDED_BYTES
        ):
            kept.popitem(last=False)
        return recording


def _flatten(x: Tensor, layout: AttentionLayout) -> list[Tensor]:
    tree = [layout.tree.start, layout.tree.ancestors] if layout.tree else []
    return [x, layout.sequence, layout.positions, layout.write_slots, layout.key_end, *tree]


def _unflatten(page_table: Tensor, tensors: list[Tensor]) -> tuple[Tensor, AttentionLayout]:
    x, sequence, positions, write_slots, key_end, *tree = tensors
    return x, AttentionLayout(page_table, sequence, positions, write_slots, key_end, TreeMask(*tree) if tree else None)
