"""The CUDA graphs of decoding steps. Each holds a whole step: the target, acceptance and drafting."""

import gc
import logging
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from spec_exec.executor.runner.inputs import GraphKey, StepInputs, StepSizes, padding_inputs
from spec_exec.executor.runner.step import Step, StepOutputs
from spec_exec.executor.runner.transfer import stage

logger = logging.getLogger(__name__)

USES_BEFORE_CAPTURE = 32  # a capture stalls all requests for many steps' time, so only common keys get one
MAX_GRAPHS = 512
CAPTURE_LOCK = threading.Lock()  # held for a capture, and for whatever would break one


class _Graph(NamedTuple):
    """A captured step, with the static buffers that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: Tensor  # [columns of `StepInputs`, requests]
    outputs: StepOutputs


class CudaGraphs:
    """The captured steps of one executor, by key.

    The widest key of each batch size is captured at start-up, and narrower ones once they have been asked for often.
    All share one memory pool, so a replay's outputs last only until the next replay of any of them.
    """

    def __init__(self, step: Step, widest_keys: Iterable[GraphKey]) -> None:
        self._step = step
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._num_uses = Counter[GraphKey]()
        self._may_grow = True
        self._attempts: list[torch.cuda.CUDAGraph] = []  # a failed one is kept too: it may own what the others use
        self._graphs = {key: self._capture(key) for key in widest_keys}

    def replay(self, key: GraphKey, inputs: StepInputs[list[int]]) -> StepOutputs:
        """Runs a step as a graph. Until its key has a graph of its own, it takes the cheapest that covers the key."""
        if key not in self._graphs:
            self._capture_if_earned(key)
        if key not in self._graphs:
            key = min(wider for wider in self._graphs if wider.covers(key))
        captured = self._graphs[key]
        captured.inputs.copy_(self._staged(inputs), non_blocking=True)
        captured.graph.replay()
        return captured.outputs

    def _capture_if_earned(self, key: GraphKey) -> None:
        self._num_uses[key] += 1
        if not self._may_grow or self._num_uses[key] < USES_BEFORE_CAPTURE or len(self._graphs) >= MAX_GRAPHS:
            return
        try:
            self._graphs[key] = self._capture(key)
        except torch.OutOfMemoryError:
            if self._step.group.size > 1:  # the other ranks are inside a collective
                raise
            self._may_grow = False
            logger.warning(
                "There is no memory for more CUDA graphs, so some steps are padded further than they need be. "
                "Lower kv_cache_config.free_gpu_memory_fraction."
            )

    def _staged(self, inputs: StepInputs[list[int]]) -> Tensor:
        return stage(inputs, self._step.kernels.device).view(len(inputs), -1)

    def _capture(self, key: GraphKey) -> _Graph:
        """Captures the step for a key. It runs on padding alone, and so is safe between any two steps."""
        step = self._step
        sizes = StepSizes(
            num_rows=key.num_rows,
            num_logits=key.num_rows,
            num_pages=step.state.page_table.shape[1],
            num_ingest_rows=key.num_ingest_rows,
            draft_len=key.draft_len,
            has_prompt_rows=False,
        )
        padding = self._staged(padding_inputs(key.num_requests, step.state.padding_slot))
        static_inputs = padding.to(step.kernels.device, non_blocking=True)
        inputs = StepInputs(*static_inputs)
        graph = torch.cuda.CUDAGraph()
        self._attempts.append(graph)

        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step(sizes, inputs)  # compiles the kernels and sets up cuBLAS, which a capture may not do
        # The mode is thread-local because other threads may launch work meanwhile, such as another executor's steps.
        with (
            _undisturbed(),
            torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"),
        ):
            outputs = step(sizes, inputs)
        return _Graph(graph, static_inputs, outputs)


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
