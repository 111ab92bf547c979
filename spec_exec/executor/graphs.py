"""Runs a decoding step as one CUDA graph: the target, acceptance and drafting, captured once for each bucket."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spec_exec.config.llm_args import CudaGraphConfig
from spec_exec.executor.bucket import Bucket, StepInputs, padded_inputs
from spec_exec.executor.messages import UncapturedReason
from spec_exec.executor.plan import Work
from spec_exec.executor.step import Step, StepOutputs
from spec_exec.executor.transfer import stage

_FREE_ROWS = 8  # a GPU verifies so many for the price of one


class Shape(NamedTuple):
    """What tells one graph from another. The length of the context does not: the kernels read it on the device."""

    num_requests: int
    num_rows: int
    num_ingest_rows: int
    draft_len: int


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor
    outputs: StepOutputs


class Graphs:
    """All share one memory pool, so a replay's outputs last only until the next replay of any of them."""

    def __init__(self, step: Step, config: CudaGraphConfig, num_slots: int, token_budget: int) -> None:
        self._step, self._budget, self._pads = step, token_budget, config.enable_padding
        most = min(num_slots, config.max_batch_size or num_slots)
        listed = config.batch_sizes or map(_round_up, range(1, most + 1))
        self._sizes = sorted({min(size, most) for size in listed})
        self._takes_any_size = not (config.enable_padding or config.batch_sizes)
        self._graphs: dict[Shape, _Graph] = {}
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __len__(self) -> int:
        return len(self._graphs)

    def capture_common(self) -> None:
        """Full drafts, or else none, at each batch size. The largest goes first, so that the rest fit in its memory."""
        needs, drafts = self._step.needs, self._step.drafter is not None
        for size in reversed(self._sizes):
            rows = min(size * (needs.max_drafts + 1), self._budget)
            self._graph(self._shape(size, rows, drafts, False, needs.max_draft_len * drafts))

    def shape_of(self, batch: Sequence[Work]) -> Shape | UncapturedReason:
        if any(work.is_context for work in batch):
            return "prefill"
        if any(work.request.num_predicted for work in batch):
            return "prediction"
        if (size := self._size_for(len(batch))) is None:
            return "batch_size"
        if (backlog := sum(work.backlog for work in batch)) > size:
            return "catching_up"
        rows, ingests = sum(work.num_rows for work in batch), any(work.num_ingest_rows for work in batch)
        rows = size if all(work.most_rows == 1 for work in batch) else max(rows, size, _FREE_ROWS)
        return self._shape(size, rows, ingests, backlog > 0, max(work.draft_len for work in batch))

    def replay(self, shape: Shape, batch: Sequence[Work]) -> StepOutputs:
        graph = self._graph(shape)
        graph.inputs.copy_(self._staged(batch, shape.num_requests), non_blocking=True)
        graph.graph.replay()
        return graph.outputs

    def _size_for(self, count: int) -> int | None:
        if count > self._sizes[-1]:
            return None
        if self._pads:
            return self._sizes[bisect.bisect_left(self._sizes, count)]
        return count if self._takes_any_size or count in self._sizes else None

    def _shape(self, size: int, rows: int, ingests: bool, has_backlog: bool, draft_len: int) -> Shape:
        """Only the total of rows counts, so ragged lengths need no graphs of their own."""
        needs = self._step.needs
        rows = rows if rows == size else min(_round_up(rows), size * (needs.max_drafts + 1), self._budget)
        ingest_rows = min(rows, size * (needs.max_draft_len + 1)) + size * has_backlog
        return Shape(size, rows, ingest_rows * ingests, draft_len)

    def _staged(self, batch: Sequence[Work], size: int) -> Tensor:
        columns = padded_inputs(batch, size, self._step.state.padding_slot)
        return stage(columns, self._step.kernels.device).view(-1, size)

    def _graph(self, shape: Shape) -> _Graph:
        if shape not in self._graphs:
            self._graphs[shape] = self._capture(shape)
        return self._graphs[shape]

    def _capture(self, shape: Shape) -> _Graph:
        """Runs on padding alone, and so is safe between any two steps."""
        step, (size, rows, ingest_rows, draft_len) = self._step, shape
        inputs, graph = self._staged([], size).to(step.kernels.device, non_blocking=True), torch.cuda.CUDAGraph()
        arguments = Bucket(rows, rows, step.state.page_table.shape[1], ingest_rows, draft_len), StepInputs(*inputs)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step(*arguments)  # compiles the kernels and sets up cuBLAS, which a capture may not do
        # Other threads of the program may use the GPU meanwhile.
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream, capture_error_mode="thread_local"):
            outputs = step(*arguments)
        return _Graph(graph, inputs, outputs)


def _round_up(count: int) -> int:
    """To 1, 2, 4, a multiple of 8, and from 64 on to one of four sizes in each doubling."""
    unit = 1 << (count - 1).bit_length() if count <= 8 else max(8, 1 << count.bit_length() - 3)
    return -(-count // unit) * unit
