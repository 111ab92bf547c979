"""`ModelRunner`: the interface through which the host runs steps, and its implementation for this process's device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch

from spec_exec.executor.runner.cuda_graphs import CudaGraphs
from spec_exec.executor.runner.inputs import SlotUpdates, StepCommand, StepInputs, StepSizes
from spec_exec.executor.runner.kv_capacity import KvCapacity
from spec_exec.executor.runner.outputs import HostPass, StepOutputs
from spec_exec.executor.runner.step import Step
from spec_exec.executor.runner.transfer import Download, Upload, send
from spec_exec.modes import GoOn


class RunnerInfo(NamedTuple):
    """The facts that the host can know only once the runner has loaded the models."""

    capacity: KvCapacity
    num_threads: int
    has_graphs: bool
    has_drafter: bool
    stops_early: bool  # the drafter can end its passes early
    supports_prefix_reuse: bool
    takes_drafts: bool  # the target can forget rejected rows


class ModelRunner(ABC):
    """The device's side of the executor. It is in this process (`LocalRunner`) or on MPI ranks (`RemoteRunner`)."""

    info: RunnerInfo

    @abstractmethod
    def launch(
        self, command: StepCommand, host_pass: HostPass | None, keep_drafting: GoOn | None
    ) -> Callable[[], StepOutputs]:
        """Starts a step, and returns a function that waits for its outputs.

        At most two steps may be unread: call the function of step n before launching step n + 2.

        The two callbacks are the only ways in which a step can ask the host anything. A graph has no `keep_drafting`.
        """

    def check(self) -> None:  # noqa: B027
        """Raises if the runner can run no more steps. It is called only while no step is in flight."""

    def close(self) -> None:  # noqa: B027
        """Frees the runner's graphs, and ends whatever it has outside this process."""

    def abandon(self, *, has_timed_out: bool) -> None:  # noqa: B027
        """Ends what the runner has outside this process, by force and from another thread, even during a step.

        With `has_timed_out` the step is known to hang. Otherwise it may only be slow.
        """


class LocalRunner(ModelRunner):
    """A runner on this process's device. It uploads a command, runs the step or a graph, and downloads the outputs."""

    def __init__(self, step: Step, graphs: CudaGraphs | None, info: RunnerInfo) -> None:
        self.step = step
        self.graphs = graphs
        self.info = info

    def launch(
        self, command: StepCommand, host_pass: HostPass | None, keep_drafting: GoOn | None
    ) -> Callable[[], StepOutputs]:
        device = self.step.kernels.device
        if device.type == "cuda":
            torch.cuda.set_device(device)  # each thread has its own current device
        self._apply(command.updates)
        if isinstance(command.sizes, StepSizes):
            inputs = StepInputs(*send(command.inputs, device))
            outputs = self.step(command.sizes, inputs, host_pass, keep_drafting)
        else:
            assert self.graphs is not None
            outputs = self.graphs.replay(command.sizes, command.inputs, host_pass)
        if device.type == "cpu" and self.step.draft_budget is None:
            return lambda: outputs  # without overlap, they are read before another step could overwrite them
        return Download(outputs, device).wait

    def close(self) -> None:
        if self.graphs is not None:
            self.graphs.close()

    def _apply(self, updates: SlotUpdates) -> None:
        """Makes the host's changes to the slots on the device, before the step runs."""
        step = self.step
        for slot in updates.released:
            step.target.release(slot)
        upload = Upload()
        for write in updates.writes:
            upload.write(getattr(step.state, write.table), write.slot, write.values, write.column)
        for page, window_page in updates.window_pages.items():
            upload.write(step.page_map, page, [window_page])
        upload.flush(step.kernels.device)
        for slot, num_tokens, settings, options, snapshot in updates.admitted:
            step.sampler.setup_slot(slot, settings)
            step.options.setup_slot(slot, options, step.state.tokens[slot, :num_tokens])
            if snapshot is not None:
                for cache in step.target_states:
                    cache.restore(slot, snapshot.number, snapshot.position)
        for slot in updates.host_drafted:
            step.sampler.forget_draft_probs(slot)
