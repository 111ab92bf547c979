"""Records a small pass once per shape, and replays it: what a CUDA graph does, for the C++ kernels.

Describing a 30-layer drafter's pass from Python takes a third as long as running it.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from spec_exec.kernels.cpu.library import Program, Runtime
from spec_exec.kernels.interface import AttentionLayout, Layers, TreeMask

_MAX_ROWS = 16  # beyond this, Python's share of a pass is negligible
_MAX_RECORDED_BYTES = 32 << 20  # a recording keeps all of its activations
_MAX_QUEUED_BYTES = 4 << 20  # of a pass that is not recorded


class _Recording(NamedTuple):
    program: Program
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]


class ReplayedLayers:
    def __init__(self, runtime: Runtime, layers: Layers) -> None:
        self._runtime, self._layers = runtime, layers
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()  # least recently used first

    def __call__(self, x: Tensor, layout: AttentionLayout, *constants: Hashable) -> tuple[Tensor, ...]:
        if len(x) > _MAX_ROWS:
            outputs, rest = self._runtime.queue(lambda: self._layers(x, layout, *constants), _MAX_QUEUED_BYTES)
            self._runtime.run(rest)
            return outputs
        inputs = _flatten(x, layout)
        key = (*(tensor.shape for tensor in inputs), *constants)
        if (recording := self._recordings.get(key)) is None:
            recording = self._record(key, [tensor.clone() for tensor in inputs], constants)
        else:
            self._recordings.move_to_end(key)
            for recorded, given in zip(recording.inputs, inputs, strict=True):
                recorded.copy_(given)
        self._runtime.run(recording.program)
        return tuple(output.clone() for output in recording.outputs)

    def _record(self, key: Hashable, inputs: list[Tensor], constants: tuple[Hashable, ...]) -> _Recording:
        outputs, program = self._runtime.queue(lambda: self._layers(*_unflatten(inputs), *constants), math.inf)
        recording = self._recordings[key] = _Recording(program, inputs, outputs)
        while sum(kept.program.output_bytes for kept in self._recordings.values()) > _MAX_RECORDED_BYTES:
            self._recordings.popitem(last=False)
        return recording


def _flatten(x: Tensor, layout: AttentionLayout) -> list[Tensor]:
    tree = [layout.tree.start, layout.tree.ancestors] if layout.tree else []
    return [x, layout.page_table, layout.sequence, layout.positions, layout.write_slots, layout.key_end, *tree]


def _unflatten(tensors: list[Tensor]) -> tuple[Tensor, AttentionLayout]:
    x, page_table, sequence, positions, write_slots, key_end, *tree = tensors
    return x, AttentionLayout(page_table, sequence, positions, write_slots, key_end, TreeMask(*tree) if tree else None)
