"""`Ranks`: the processes that `torchrun` has started for one run, or else this one alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from spec_exec.errors import ConfigError

T = TypeVar("T")

_TIMEOUT = timedelta(hours=2)  # ranks wait for each other's downloads and answers


@dataclass(frozen=True)
class Ranks:
    """This process's place in a run. Every rank trains; the first also evaluates, and writes the drafter."""

    rank: int = 0
    size: int = 1
    local_size: int = 1  # on this machine

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def wait(self) -> None:
        """Returns once every rank has called it."""
        self.from_first(None)

    def from_first(self, value: T) -> T:
        """Returns the first rank's value on every rank, once all have called it."""
        if self.size == 1:
            return value
        values = [value] * self.size
        distributed.all_gather_object(values, value)
        return values[0]

    def sharing_gradients(self, module: nn.Module) -> nn.Module:
        """Returns a module whose backward pass averages its gradients over the ranks."""
        return module if self.size == 1 else DistributedDataParallel(module, broadcast_buffers=False)


@contextmanager
def joining_ranks(may_use_gpu: bool) -> Iterator[Ranks]:
    """Joins the other ranks if `torchrun` has started any, and gives each its own GPU."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        yield Ranks()
        return

    has_gpus = may_use_gpu and torch.cuda.device_count() > 0
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if has_gpus and local_size > torch.cuda.device_count():
        raise ConfigError(f"There are {local_size} ranks for {torch.cuda.device_count()} GPUs. Lower --nproc-per-node.")
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if has_gpus else "gloo", timeout=_TIMEOUT)
    try:
        yield Ranks(distributed.get_rank(), size, local_size)
    finally:
        distributed.destroy_process_group()
