"""The CUDA graphs of steps. A graph holds a whole step: the target, acceptance and drafting.

A step with options is captured in two halves, which meet at the logits. Between them the host may upload a grammar's
masks, which it makes while the first half runs, or edit the rows of a request that needs it.
"""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import NamedTuple, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from spec_exec.executor.runner.graph_cache import CaptureError, GraphCache
from spec_exec.executor.runner.inputs import GraphKey, StepInputs, pad_inputs, padding_inputs
from spec_exec.executor.runner.outputs import HostPass, LocalLogits, StepOutputs
from spec_exec.executor.runner.step import Step
from spec_exec.executor.runner.transfer import split_columns, stage

CAPTURE_LOCK = threading.Lock()  # held for a capture, and for whatever would break one
_POOLED_STREAMS = 32  # torch hands out so many streams in turn, and then the same ones again
_OPEN = WeakSet["CudaGraphs"]()  # of this process

Result = TypeVar("Result")


class _CapturedStep(NamedTuple):
    """A step's one graph or two, with the static buffers that they read and write."""

    inputs: Tensor  # the columns of `StepInputs`, as `stage` lays them out
    first_half: "torch.cuda.CUDAGraph | None"  # up to the logits; `None` in a step without options
    logits: LocalLogits | None  # valid only between the two halves
    rest: torch.cuda.CUDAGraph
    outputs: StepOutputs


class CudaGraphs:
    """The captured steps of one executor.

    All share one memory pool, so a replay's outputs last only until the next replay of any of them.
    """

    def __init__(self, step: Step, widest_keys: Iterable[GraphKey]) -> None:
        """Captures the widest keys. It raises `CaptureError` if the step does something that a graph cannot hold."""
        self._step = step
        self._pool = torch.cuda.graph_pool_handle()
        self._attempts: list[torch.cuda.CUDAGraph] = []  # a failed one is kept too: it may own what the others use
        with CAPTURE_LOCK:
            self._stream: torch.cuda.Stream = _stream_other_than([other._stream for other in _OPEN])
            _OPEN.add(self)
        self.cache = GraphCache(self._capture, widest_keys)

    def replay(self, key: GraphKey, inputs: StepInputs[list[int]], host_pass: HostPass | None = None) -> StepOutputs:
        """Runs a step as its key's graph, or as one that covers the key."""
        choice = self.cache.choose(key, self._capture_while_serving)
        captured = self.cache.graphs[choice.key]
        padded = pad_inputs(inputs, choice.key.num_requests, self._step.state.padding_slot)
        captured.inputs.copy_(stage(padded, self._step.kernels.device), non_blocking=True)
        if captured.first_half is not None:
            captured.first_half.replay()
        if host_pass is not None:
            assert captured.logits is not None
            host_pass(captured.logits)
        captured.rest.replay()
        return captured.outputs._replace(is_borrowed=choice.is_borrowed)

    def close(self) -> None:
        """Frees the graphs. Those that hold NCCL's calls must go before its process group does, or that hangs."""
        with CAPTURE_LOCK:
            self.cache.graphs.clear()
            self._attempts.clear()
            _OPEN.discard(self)

    def _capture_while_serving(self, key: GraphKey) -> _CapturedStep:
        try:
            return self._capture(key)
        except torch.OutOfMemoryError:
            if self._step.group.size > 1:  # the other ranks are inside a collective
                raise
            raise CaptureError("There is no memory for them: lower kv_cache_config.free_gpu_memory_fraction.") from None

    def _capture(self, key: GraphKey) -> _CapturedStep:
        """Captures the step for a key. It runs on padding alone, and so is safe between any two steps."""
        step = self._step
        device = step.kernels.device
        sizes = key.step_sizes(num_pages=step.state.page_table.shape[1])
        padding = padding_inputs(key.num_requests, step.state.padding_slot)
        static_inputs = stage(padding, device).to(device, non_blocking=True)
        inputs = StepInputs(*split_columns(static_inputs, padding))
        step(sizes, inputs)  # compiles the kernels and sets up cuBLAS, which a capture may not do

        if not key.has_options:
            whole, outputs = self._record(lambda: step(sizes, inputs))
            return _CapturedStep(static_inputs, first_half=None, logits=None, rest=whole, outputs=outputs)
        first_half, halfway = self._record(lambda: step.run_target(sizes, inputs))
        rest, outputs = self._record(lambda: step.finish(sizes, inputs, halfway))
        logits = LocalLogits(step.target, step.options, _unowned(halfway.forward.hidden), _unowned(halfway.logits))
        return _CapturedStep(static_inputs, first_half, logits, rest, outputs)

    def _record(self, function: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Returns the graph of the work that `function` queues, and its result.

        `torch.cuda.graph` would first wait for the whole device and empty torch's caches, while requests are waiting.
        """
        graph = torch.cuda.CUDAGraph()
        self._attempts.append(graph)
        with _undisturbed(), torch.cuda.stream(self._stream):
            # The mode is thread-local because other threads may launch work meanwhile, such as another executor's.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                result = function()
                graph.capture_end()
            except BaseException as error:
                self._abandon(graph)
                if isinstance(error, Exception) and not isinstance(error, torch.OutOfMemoryError):
                    reason = str(error).partition("\n")[0]
                    raise CaptureError(f"A capture failed: {type(error).__name__}: {reason}") from error
                raise
        return graph, result

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """Ends a capture that has failed.

        If CUDA has found it invalid, torch 2.11 stops halfway through ending it. Its allocator then has to be told, and
        its random generator needs a capture that does end.
        """
        try:
            graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):  # a later torch has done this itself
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            trivial = torch.cuda.CUDAGraph()
            trivial.capture_begin(capture_error_mode="thread_local")
            self._step.kernels.clock()
            trivial.capture_end()


def _stream_other_than(taken: list[torch.cuda.Stream]) -> torch.cuda.Stream:
    """Returns a stream to capture on. A graph keeps its stream's cuBLAS workspace, so no two executors share one."""
    for _ in range(_POOLED_STREAMS):
        stream = torch.cuda.Stream()
        if stream not in taken:
            return stream
    raise CaptureError(f"{len(taken)} other models in this process have graphs, which is all that torch allows.")


def _unowned(tensor: Tensor) -> Tensor:
    """Returns a view of a graph's tensor that does not keep its memory from the graphs that are captured later."""
    if not tensor.is_cuda:
        return tensor
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__))


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps out what would break a capture: another capture, and the garbage collection of a dead executor's graphs."""
    with CAPTURE_LOCK:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()
