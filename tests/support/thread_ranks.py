"""Threads in the place of MPI ranks, for the arithmetic of sharding."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from spec_exec.distributed.group import Group


@dataclass(frozen=True, kw_only=True)
class ThreadGroup(Group):
    parts: list
    barrier: threading.Barrier
    sent: list = field(default_factory=list)  # bytes, for each collective

    def all_gather(self, x):
        self.sent.append(x.nbytes)
        self.parts[self.rank] = x
        self.barrier.wait()
        gathered = torch.stack(self.parts)
        self.barrier.wait()
        return gathered

    def all_reduce(self, x):
        x.copy_(sum(self.all_gather(x)))


def on_ranks(size, function):
    """Returns what `function(group)` gives on each."""
    shared = {"size": size, "parts": [None] * size, "barrier": threading.Barrier(size, timeout=20)}

    def run(rank):
        return function(ThreadGroup(rank=rank, **shared))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))
