"""Fused passes on the C++ kernels. A small one is recorded once per shape and replayed, as a CUDA graph is.

That pays because describing a 30-layer drafter's pass from Python takes a third as long as running it.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import fields, replace
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from spec_exec.kernels.cpu.library import Program, Runtime
from spec_exec.kernels.cpu.pending import buffer_of, pending
from spec_exec.kernels.interface import AttentionLayout, Layers, TreeMask
from spec_exec.kernels.recurrence import Recurrence

_MAX_RECORDED_ROWS = 32  # beyond this, Python's share of a pass is negligible
_MAX_RECORDINGS = 128
_MAX_RECORDED_BYTES = 64 << 20
_MIN_TABLE_WIDTH = 64

# The arguments that are searched for input tensors. Any other, such as a `KvCache` or a weight, is a constant.
_SEQUENCES = (tuple, list)
_LAYOUTS = (AttentionLayout, TreeMask, Recurrence)


class _Inputs:
    """The tensors among one call's arguments, in order, and the key of the recording that can serve the call."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.tensors: list[Tensor] = []
        self.padded_shapes: dict[int, tuple[int, int]] = {}  # of the page tables, by their index in `tensors`
        self.key = self._collect(arguments)

    @property
    def num_rows(self) -> int:
        """The length of the first tensor that is neither a page table nor a scalar."""
        for index, tensor in enumerate(self.tensors):
            if index not in self.padded_shapes and tensor.ndim > 0:
                return tensor.shape[0]
        return 0

    def new_buffers(self) -> list[Tensor]:
        """Returns a buffer for each tensor, from which a recording can read it."""
        buffers = []
        for index, tensor in enumerate(self.tensors):
            if index in self.padded_shapes:
                buffers.append(tensor.new_full(self.padded_shapes[index], -1))
            else:
                buffers.append(tensor.new_empty(tensor.shape))
        return buffers

    def copy_into(self, buffers: list[Tensor]) -> None:
        for index, tensor in enumerate(self.tensors):
            if index in self.padded_shapes:
                buffers[index][:, : tensor.shape[1]] = tensor
            else:
                buffers[index].copy_(tensor)

    def _collect(self, value: Any) -> Hashable:
        """Notes the tensors in `value`, and returns `value` with a shape and a dtype in place of each."""
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return value.shape, value.dtype
        if isinstance(value, _SEQUENCES):
            if _are_constants(frozenset(map(type, value))):  # a short cut past every layer's cache
                return tuple(value)
            return tuple(map(self._collect, value))
        if isinstance(value, _LAYOUTS):
            return self._collect_layout(value)
        constant: Hashable = value
        return constant

    def _collect_layout(self, layout: AttentionLayout | TreeMask | Recurrence) -> Hashable:
        layout_type: type = type(layout)
        key = []
        for name in _field_names(layout_type):
            collect = self._collect_page_table if name == "page_table" else self._collect
            key.append(collect(getattr(layout, name)))
        return tuple(key)

    def _collect_page_table(self, table: Tensor) -> Hashable:
        # Its width is padded to a power of two, so that a recording still serves when the context has grown.
        sequences, pages = table.shape
        shape = (sequences, max(_MIN_TABLE_WIDTH, 1 << (pages - 1).bit_length()))
        self.padded_shapes[len(self.tensors)] = shape
        self.tensors.append(table)
        return shape, table.dtype


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Returns `value` with `function` applied to its tensors, in the order in which `_Inputs` finds them."""
    if isinstance(value, _SEQUENCES):
        items = [_map_tensors(function, item) for item in value]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, _LAYOUTS):
        mapped = {field.name: _map_tensors(function, getattr(value, field.name)) for field in fields(value)}
        return replace(value, **mapped)
    return value


@cache
def _are_constants(types: frozenset[type]) -> bool:
    return not any(issubclass(each, (Tensor, *_SEQUENCES, *_LAYOUTS)) for each in types)


@cache
def _field_names(layout_type: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(layout_type))


class _Recording(NamedTuple):
    """A queued pass, with the buffers from which it reads its inputs and in which it leaves its outputs."""

    program: Program
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]


class FusedPass:
    """A pass whose kernels run as one program. It is what `CpuKernels.fuse` returns."""

    def __init__(self, runtime: Runtime, layers: Layers) -> None:
        self._runtime = runtime
        self._layers = layers
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()  # least recently used first

    def __call__(self, *arguments: Any) -> tuple[Tensor, ...]:
        if self._runtime.is_queueing:  # within another fused pass, this one is simply a part of it
            return self._layers(*arguments)
        inputs = _Inputs(arguments)
        if inputs.num_rows > _MAX_RECORDED_ROWS:
            return self._run_once(arguments, inputs)
        return self._replay(arguments, inputs)

    def _run_once(self, arguments: tuple[Any, ...], inputs: _Inputs) -> tuple[Tensor, ...]:
        """Queues the pass on the caller's own tensors, runs it, and keeps nothing."""
        recording = self._record(arguments, [tensor.contiguous() for tensor in inputs.tensors])
        self._runtime.run(recording.program)
        return recording.outputs

    def _replay(self, arguments: tuple[Any, ...], inputs: _Inputs) -> tuple[Tensor, ...]:
        """Runs the recording for these shapes and constants, making it first if there is none."""
        recording = self._recordings.get(inputs.key)
        if recording is None:
            recording = self._record(arguments, inputs.new_buffers())
            self._recordings[inputs.key] = recording
            self._evict()
        else:
            self._recordings.move_to_end(inputs.key)

        inputs.copy_into(recording.inputs)
        self._runtime.run(recording.program)
        return tuple(output.clone() for output in recording.outputs)  # the next replay overwrites the originals

    def _record(self, arguments: tuple[Any, ...], buffers: list[Tensor]) -> _Recording:
        """Queues the pass, with `buffers` in place of the tensors among its arguments.

        The pass sees only stand-ins for them: torch work on an input would be done once, and be stale at each replay.
        """
        remaining = iter(buffers)
        stand_ins = _map_tensors(lambda _: pending(next(remaining)), arguments)
        outputs, program = self._runtime.queue(lambda: self._layers(*stand_ins))
        return _Recording(program, buffers, tuple(map(buffer_of, outputs)))

    def _evict(self) -> None:
        """Drops the least recently used recordings until the rest are within both limits."""
        while len(self._recordings) > _MAX_RECORDINGS or self._recorded_bytes() > _MAX_RECORDED_BYTES:
            self._recordings.popitem(last=False)

    def _recorded_bytes(self) -> int:
        return sum(recording.program.buffer_bytes for recording in self._recordings.values())
