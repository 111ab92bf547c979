"""A runner on MPI ranks: its end in the driver process, and its end in each rank.

The driver, which is the user's process, schedules and plans, and so makes every decision that depends on time. The
ranks only carry out its commands. Each message to them is a callable, which every rank calls on its own object. Rank 0
alone answers.
"""

import atexit
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from spec_exec.checkpoints.hub import Repositories, pinned_commits
from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.config.llm_args import LlmArgs
from spec_exec.distributed.group import Group
from spec_exec.distributed.job import Job
from spec_exec.errors import ConfigError, RankError, SpecExecError
from spec_exec.executor.runner.inputs import StepCommand
from spec_exec.executor.runner.model_runner import ModelRunner
from spec_exec.executor.runner.outputs import HostPass, StepLogits, StepOutputs
from spec_exec.executor.startup.args import apply_env_overrides
from spec_exec.executor.startup.build_runner import build_runner
from spec_exec.executor.startup.resolved_config import ResolvedConfig
from spec_exec.modes import GoOn
from spec_exec.modes.registry import choose_mode

if TYPE_CHECKING:
    from spec_exec.distributed.ranks import Channel, Session


class RemoteRunner(ModelRunner):
    """The driver's end. It starts the ranks, has each build a `LocalRunner`, and forwards every step to those."""

    def __init__(self, args: LlmArgs, checkpoints: Sequence[Checkpoint]) -> None:
        """Has the ranks load the models. `checkpoints` are the target's, and then the drafter's if it has one."""
        if not isinstance(args.tokenizer, str | os.PathLike | None):  # the ranks may be unable to import its class
            lacks_own = args.skip_tokenizer_init or not checkpoints[0].has_tokenizer()
            args = args.model_copy(update={"tokenizer": None, "skip_tokenizer_init": lacks_own})
        self._job = Job(args.tensor_parallel_size)
        self._num_launched = 0
        try:
            with pinned_commits() as repositories:  # the ranks read the commits that the driver has found
                self._job.send(partial(_open_session, args, os.getcwd(), repositories))
            self._job.receive()  # raises unless the weights will fit
            for checkpoint in checkpoints:  # the driver downloads them, since here the progress can be seen
                checkpoint.weight_files()
            self._job.send(True)  # the ranks may load them
            self.info = self._job.receive()
        except BaseException:
            self.close()
            raise

    def launch(
        self, command: StepCommand, host_pass: HostPass | None, keep_drafting: GoOn | None
    ) -> Callable[[], StepOutputs]:
        self._num_launched += 1
        message = methodcaller(
            "launch",
            self._num_launched,
            command,
            has_host_pass=host_pass is not None,
            may_stop_early=keep_drafting is not None,
        )
        try:
            self._job.send(message)
            if host_pass is not None:
                host_pass(_RemoteLogits(self._job))
                self._job.send(False)  # ends `_Rank._host_pass`
            if keep_drafting is not None:
                while (confidences := self._job.receive()) is not None:
                    self._job.send(keep_drafting(confidences))
        except RankError:
            raise
        except Exception as error:
            raise RankError(f"A step was left unfinished on the ranks: {error!r}") from error
        return partial(_call, self._job, "send_outputs", self._num_launched)

    def check(self) -> None:
        # Ranks that were handed over may be busy with another model, and so be slow to answer without any fault.
        if self._job.owns_ranks:
            _call(self._job, "answer_roll_call")
        else:
            self._job.check()

    def close(self) -> None:
        self._job.close()

    def abandon(self, *, has_timed_out: bool) -> None:
        self._job.abandon(ends_launch=has_timed_out)


class _RemoteLogits:
    """The `StepLogits` of a step on the ranks, as the driver sees them."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def read(self, rows: slice) -> Tensor:
        return torch.as_tensor(_call(self._job, "read", rows))

    def write(self, rows: slice, values: Tensor) -> None:
        _call(self._job, "write", rows, values)

    def mask(self, rows: slice, masks: Tensor) -> None:
        _call(self._job, "mask", rows, masks)

    def of_prompt(self, rows: slice) -> Tensor:
        return torch.as_tensor(_call(self._job, "of_prompt", rows))


def _call(job: Job, method: str, *arguments: object) -> Any:
    """Calls a method on every rank, and returns rank 0's answer."""
    job.send(methodcaller(method, *arguments))
    return job.receive()


def _open_session(args: LlmArgs, folder: str, repositories: Repositories, channel: "Channel") -> "Session":
    """Loads the models on one rank, in step with `RemoteRunner.__init__`, and returns what takes the later messages."""
    from spec_exec.distributed.collectives import join

    with suppress(OSError):  # the options' paths may be relative to the driver's folder
        os.chdir(folder)
    apply_env_overrides(args)
    args = args.model_copy(update={"num_threads": args.num_threads or channel.world.num_cores})
    group = join(channel.world, args.device, adds_in_order=args.batch_invariant)
    with pinned_commits(repositories):
        checkpoint = open_checkpoint(args.model, args.revision, args.lora)
        resolved = ResolvedConfig.resolve(args, checkpoint, choose_mode(args.speculative_config, checkpoint), group)
    try:
        _check_same_kernels(group, resolved.kernels.name)
        capacity = resolved.capacity()
    except SpecExecError as error:  # all ranks agree on these errors, so they stay in step
        channel.send(error)
        return _ignore
    channel.send(None)
    may_load = channel.receive()
    if not may_load:
        return _ignore

    rank = _Rank(build_runner(resolved, capacity), channel, group)
    # The graphs are freed when the session ends, or else at exit. This handler runs before that of the process group.
    atexit.register(weakref.finalize(rank, rank.runner.close))
    torch.set_num_threads(resolved.kernels.torch_threads)
    channel.send(rank.runner.info)
    return torch.inference_mode()(lambda message: message(rank))


def _check_same_kernels(group: Group, own_name: str) -> None:
    backends = {name.split()[0] for name in group.exchange(own_name)}  # the instruction sets may differ
    if len(backends) > 1:
        raise ConfigError(
            f"The ranks have unlike kernels: {', '.join(sorted(backends))}. Install spec_exec alike on all nodes."
        )


def _ignore(message: object) -> None:
    """Takes the messages of a session that has loaded nothing."""


class _Rank:
    """A rank's end. If the driver vanishes within a step, `Channel.receive` gives `None`, and the step runs out."""

    def __init__(self, runner: ModelRunner, channel: "Channel", group: Group) -> None:
        self.runner = runner
        self._group = group
        self._channel = channel
        self._launched = deque[tuple[int, Callable[[], StepOutputs]]](maxlen=2)  # with overlap, two may be unread

    def launch(self, number: int, command: StepCommand, *, has_host_pass: bool, may_stop_early: bool) -> None:
        """Starts a step, whose callbacks ask the driver."""
        host_pass = self._host_pass if has_host_pass else None
        keep_drafting = self._keep_drafting if may_stop_early else None
        self._launched.append((number, self.runner.launch(command, host_pass, keep_drafting)))
        if may_stop_early:
            self._channel.send(None)  # no more confidences will come

    def send_outputs(self, number: int) -> None:
        """Waits for the step of that number, and sends the driver its outputs."""
        wait_for_outputs = dict(self._launched)[number]
        self._channel.send(wait_for_outputs())

    def answer_roll_call(self) -> None:
        """Answers the driver once every rank has come here, which a hung one never does."""
        self._channel.send(self._group.exchange(None))

    def _host_pass(self, logits: StepLogits) -> None:
        while message := self._channel.receive():
            self._channel.send(message(logits))

    def _keep_drafting(self, confidences: Sequence[float]) -> bool:
        self._channel.send(confidences)
        return bool(self._channel.receive())
