"""Runs a decoding step as one CUDA graph: the target, acceptance and drafting."""

import gc
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from spec_exec.executor.graph_dispatch import GraphKey
from spec_exec.executor.runner.inputs import StepInputs, StepSizes, padded_inputs
from spec_exec.executor.runner.step import Step, StepOutputs
from spec_exec.executor.runner.transfer import stage
from spec_exec.executor.startup.devices import CAPTURE_LOCK

logger = logging.getLogger(__name__)

# A capture stalls every request for as long as many steps take, so a shape has to earn it.
USES_BEFORE_CAPTURE = 32
MAX_GRAPHS = 512


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    outputs: StepOutputs


class CudaGraphs:
    """All share one memory pool, so a replay's outputs last only until the next replay of any of them."""

    def __init__(self, step: Step, widest: Iterable[GraphKey]) -> None:
        self._step = step
        self._uses = Counter[GraphKey]()
        self._may_grow = True
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._attempts: list[torch.cuda.CUDAGraph] = []  # a failed one is kept too: it may own what the others use
        self._graphs = {shape: self._capture(shape) for shape in widest}

    def replay(self, shape: GraphKey, inputs: Sequence[Sequence[int]]) -> StepOutputs:
        """Until a shape has a graph of its own, it is padded to the cheapest that covers it."""
        if shape not in self._graphs:
            self._note_use(shape)
        graph = self._graphs.get(shape) or self._graphs[min(each for each in self._graphs if each.covers(shape))]
        graph.inputs.copy_(self._staged(inputs), non_blocking=True)
        graph.graph.replay()
        return graph.outputs

    def _note_use(self, shape: GraphKey) -> None:
        self._uses[shape] += 1
        if self._may_grow and self._uses[shape] >= USES_BEFORE_CAPTURE and len(self._graphs) < MAX_GRAPHS:
            try:
                self._graphs[shape] = self._capture(shape)
            except torch.OutOfMemoryError:
                if self._step.group.size > 1:  # the other ranks are inside a collective
                    raise
                self._may_grow = False
                logger.warning(
                    "There is no memory for more CUDA graphs, so some steps are padded further than they need be. "
                    "Lower kv_cache_config.free_gpu_memory_fraction."
                )

    def _staged(self, inputs: Sequence[Sequence[int]]) -> Tensor:
        return stage(inputs, self._step.kernels.device).view(len(inputs), -1)

    def _capture(self, shape: GraphKey) -> _Graph:
        """Runs on padding alone, and so is safe between any two steps."""
        step = self._step
        (size, rows, ingest_rows, draft_len) = shape
        inputs = self._staged(padded_inputs([], size, step.state.padding_slot)).to(
            step.kernels.device, non_blocking=True
        )
        arguments = StepSizes(rows, rows, step.state.page_table.shape[1], ingest_rows, draft_len), StepInputs(*inputs)
        self._attempts.append(graph := torch.cuda.CUDAGraph())
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step(*arguments)  # compiles the kernels and sets up cuBLAS, which a capture may not do
        # Other threads may launch work meanwhile, such as the steps of another executor.
        with (
            _undisturbed(),
            torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"),
        ):
            outputs = step(*arguments)
        return _Graph(graph, inputs, outputs)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Neither another capture, nor the collection of some dead executor's graphs, may happen during a capture."""
    with CAPTURE_LOCK:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()
