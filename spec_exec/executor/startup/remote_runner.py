"""A runner that is spread over MPI ranks: the program's end, and that of each rank.

The program schedules and plans, and so makes every decision that depends on time. The ranks only carry out its orders.
"""

import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.tokenizer import has_tokenizer
from spec_exec.config.llm_args import LlmArgs
from spec_exec.distributed.job import Job
from spec_exec.errors import ConfigError, RankError, SpecExecError
from spec_exec.executor.runner.model_runner import Runner, StepCommand
from spec_exec.executor.runner.step import HostPass, StepLogits, StepOutputs
from spec_exec.executor.startup.args import apply_env_overrides
from spec_exec.executor.startup.build_runner import load_runner
from spec_exec.executor.startup.resolved_config import ResolvedConfig
from spec_exec.modes import GoOn
from spec_exec.modes.registry import choose_mode

if TYPE_CHECKING:
    from spec_exec.distributed.ranks import Channel, Session


class RemoteRunner(Runner):
    def __init__(self, args: LlmArgs, checkpoints: Sequence[Checkpoint]) -> None:
        if not isinstance(args.tokenizer, str | os.PathLike | None):  # the ranks may be unable to import its class
            lacks_own = args.skip_tokenizer_init or not has_tokenizer(checkpoints[0])
            args = args.model_copy(update={"tokenizer": None, "skip_tokenizer_init": lacks_own})
        self._job = Job(args.tensor_parallel_size)
        self._num_launched = 0
        try:
            self._job.send(partial(_open_session, args, os.getcwd()))
            self._job.receive()  # the weights will fit
            for checkpoint in checkpoints:  # here, a download shows its progress
                checkpoint.weight_files()
            self._job.send(True)
            self.traits = self._job.receive()
        except BaseException:
            self.close()
            raise

    def launch(self, order: StepCommand, host: HostPass | None, go_on: GoOn | None) -> Callable[[], StepOutputs]:
        job = self._job
        self._num_launched = self._num_launched + 1
        try:
            job.send(methodcaller("launch", self._num_launched, order, host is not None, go_on is not None))
            if host is not None:
                host(_RemoteLogits(job))
                job.send(False)
            while go_on is not None and (confidences := job.receive()) is not None:
                job.send(go_on(confidences))
        except RankError:
            raise
        except Exception as error:
            raise RankError(f"A step was left unfinished on the ranks: {error!r}") from error
        return partial(_call, job, "outputs", self._num_launched)

    def check(self) -> None:
        self._job.check()

    def close(self) -> None:
        self._job.close()


class _RemoteLogits:
    def __init__(self, job: Job) -> None:
        self._job = job

    def read(self, rows: slice) -> Tensor:
        return torch.as_tensor(_call(self._job, "read", rows))

    def write(self, rows: slice, values: Tensor) -> None:
        _call(self._job, "write", rows, values)

    def of_prompt(self, rows: slice) -> Tensor:
        return torch.as_tensor(_call(self._job, "of_prompt", rows))


def _call(job: Job, method: str, *arguments: object) -> Any:
    job.send(methodcaller(method, *arguments))
    return job.receive()


def _open_session(args: LlmArgs, folder: str, channel: "Channel") -> "Session":
    from spec_exec.distributed.collectives import join

    with suppress(OSError):  # paths may be relative
        os.chdir(folder)
    apply_env_overrides(args)
    args = args.model_copy(update={"num_threads": args.num_threads or channel.world.num_cores})
    group = join(channel.world, args.device)
    checkpoint = Checkpoint(args.model, args.revision)
    resolved = ResolvedConfig.resolve(args, checkpoint, choose_mode(args.speculative_config, checkpoint), group)
    try:
        if len(kinds := {name.split()[0] for name in group.exchange(resolved.kernels.name)}) > 1:
            raise ConfigError(
                f"The ranks have unlike kernels: {', '.join(sorted(kinds))}. Install spec_exec alike on all nodes."
            )
        capacity = resolved.capacity()
    except SpecExecError as error:  # all ranks agree on these, so they stay in step
        channel.send(error)
        return lambda _: None
    channel.send(None)
    if not channel.receive():
        return lambda _: None
    rank = _Rank(load_runner(resolved, capacity), channel)
    torch.set_num_threads(resolved.kernels.torch_threads)
    channel.send(rank.runner.traits)
    return torch.inference_mode()(lambda call: call(rank))


class _Rank:
    """Answers a `RemoteRunner`. Should that vanish within a step, `receive` gives `None`, and the step runs out."""

    def __init__(self, runner: Runner, channel: "Channel") -> None:
        self.runner = runner
        self._channel = channel
        self._launched = deque[tuple[int, Callable[[], StepOutputs]]](maxlen=2)

    def launch(self, number: int, order: StepCommand, has_host_pass: bool, may_stop_early: bool) -> None:
        host = self._host_pass if has_host_pass else None
        go_on = self._go_on if may_stop_early else None
        self._launched.append((number, self.runner.launch(order, host, go_on)))
        if may_stop_early:
            self._channel.send(None)

    def outputs(self, number: int) -> None:
        self._channel.send(dict(self._launched)[number]())

    def _host_pass(self, logits: StepLogits) -> None:
        while call := self._channel.receive():
            self._channel.send(call(logits))

    def _go_on(self, confidences: Sequence[float]) -> bool:
        self._channel.send(confidences)
        return bool(self._channel.receive())
