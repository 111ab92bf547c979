"""The device's side of a step. It takes plain data, so that it may just as well be on other ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from spec_exec.executor.graph_dispatch import GraphKey
from spec_exec.executor.runner.cuda_graphs import CudaGraphs
from spec_exec.executor.runner.inputs import StepInputs, StepSizes
from spec_exec.executor.runner.kv_capacity import KvCapacity
from spec_exec.executor.runner.step import HostPass, Step, StepOutputs
from spec_exec.executor.runner.transfer import Download, Upload, send
from spec_exec.modes import GoOn
from spec_exec.samplers import SlotSettings

TableName = Literal["tokens", "num_tokens", "max_len", "num_cached", "num_draft_cached", "page_table", "parents"]


@dataclass(slots=True)
class SlotUpdates:
    """What only the host knows. The device takes it in before the step, in this order."""

    released: list[int] = field(default_factory=list)  # slots
    settings: dict[int, SlotSettings] = field(default_factory=dict)  # by slot
    host_drafted: list[int] = field(default_factory=list)  # slots whose drafts the host has replaced
    writes: list[tuple[TableName, int, Sequence[int], int]] = field(default_factory=list)

    def write(self, table: TableName, slot: int, values: Sequence[int], column: int = 0) -> None:
        """To a table of `SlotState`."""
        self.writes.append((table, slot, values, column))


class StepCommand(NamedTuple):
    changes: SlotUpdates
    size: GraphKey | StepSizes  # a shape is replayed as a graph, and its inputs are padded to it
    inputs: Sequence[Sequence[int]]  # the columns of `StepInputs`


class RunnerInfo(NamedTuple):
    """What is known only once the models are loaded."""

    capacity: KvCapacity
    num_threads: int
    has_drafter: bool
    stops_early: bool
    supports_prefix_reuse: bool
    takes_drafts: bool


class Runner(ABC):
    traits: RunnerInfo

    @abstractmethod
    def launch(self, order: StepCommand, host: HostPass | None, go_on: GoOn | None) -> Callable[[], StepOutputs]:
        """Returns a call that waits for the outputs. It must come before the next launch but one."""

    def check(self) -> None:  # noqa: B027
        """Raises if it can run no more steps. For when none is in flight."""

    def close(self) -> None:  # noqa: B027
        """Ends what it has outside this process."""


class LocalRunner(Runner):
    def __init__(self, step: Step, graphs: CudaGraphs | None, traits: RunnerInfo) -> None:
        self.step = step
        self.graphs = graphs
        self.traits = traits

    def launch(self, order: StepCommand, host: HostPass | None, go_on: GoOn | None) -> Callable[[], StepOutputs]:
        device = self.step.kernels.device
        if device.type == "cuda":
            torch.cuda.set_device(device)  # each thread has its own current one
        self._take_in(order.changes)
        if isinstance(order.size, StepSizes):
            outputs = self.step(order.size, StepInputs(*send(order.inputs, device)), host, go_on)
        else:
            assert self.graphs is not None
            outputs = self.graphs.replay(order.size, order.inputs)
        return Download(outputs, device).wait

    def _take_in(self, changes: SlotUpdates) -> None:
        step = self.step
        upload = Upload()
        for slot in changes.released:
            step.target.release(slot)
        for slot, settings in changes.settings.items():
            step.sampler.setup_slot(slot, settings)
        for slot in changes.host_drafted:
            step.sampler.forget_draft_probs(slot)
        for table, slot, values, column in changes.writes:
            upload.write(getattr(step.state, table), slot, values, column)
        upload.flush(step.kernels.device)
