"""Collectives on tensors: MPI's for CPUs, and those of torch.distributed for GPUs."""

import atexit
import os
import socket
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from mpi4py import MPI
from torch import Tensor

from spec_exec.distributed.group import Group, Value
from spec_exec.distributed.world import World
from spec_exec.errors import ConfigError

_LOOPBACK = "127.0.0.1"


def join(world: World, device: str, *, adds_in_order: bool = False) -> Group:
    """Returns this rank's group for a kind of device. On GPUs, it also makes this rank's GPU the current one.

    With `adds_in_order`, a sum over GPUs is added in rank order, as one over CPUs always is.
    """
    if device != "cuda":
        return MpiGroup(world.rank, world.size, world.local_size)

    torch.cuda.set_device(world.local_rank % torch.cuda.device_count())  # Slurm may show each task only its own
    own_gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    num_gpus = len(set(MPI.COMM_WORLD.allgather(own_gpu)))
    if num_gpus < world.size:
        raise ConfigError(
            f"tensor_parallel_size: {world.size} ranks need as many GPUs, and have {num_gpus}. "
            "Lower it, or check CUDA_VISIBLE_DEVICES."
        )
    return (OrderedTorchGroup if adds_in_order else TorchGroup).start(world, "nccl")


@dataclass(frozen=True)
class MpiGroup(Group):
    """A group whose tensors are on CPUs, and travel by MPI."""

    def all_reduce(self, x: Tensor) -> None:
        """Replaces `x` with its sum over the ranks, added in rank order.

        MPI's own all-reduce may change its order with the size of the message. Rounding would then depend on the batch.
        """
        total = x.numpy()  # a view of `x`
        parts = self.all_gather(x).numpy()
        with np.errstate(all="ignore"):
            np.add(parts[0], parts[1], out=total)
            for part in parts[2:]:
                total += part

    def all_gather(self, x: Tensor) -> Tensor:
        parts = x.new_empty(self.size, *x.shape)
        _wait_for(MPI.COMM_WORLD.Iallgather(x.numpy(), parts.numpy()))
        return parts

    def broadcast(self, x: Tensor) -> None:
        _wait_for(MPI.COMM_WORLD.Ibcast(x.numpy()))

    def exchange(self, value: Value) -> list[Value]:
        all_arrived = MPI.COMM_WORLD.Ibarrier()
        while not all_arrived.Test():  # a rank may take minutes to load; meanwhile, signals must get through
            time.sleep(0.001)
        return MPI.COMM_WORLD.allgather(value)


@dataclass(frozen=True)
class TorchGroup(MpiGroup):
    """A group whose tensors travel by torch.distributed. Only `exchange` still goes by MPI.

    With NCCL, its collectives are queued on the device, and captured with the rest of a step.
    """

    @classmethod
    def start(cls, world: World, backend: str) -> "TorchGroup":
        """Returns this rank's group. The first call in a process also starts torch.distributed."""
        if not dist.is_initialized():
            dist.init_process_group(backend, store=_rendezvous_store(world), rank=world.rank, world_size=world.size)
            atexit.register(dist.destroy_process_group)  # otherwise its threads abort the process as it exits
        return cls(world.rank, world.size, world.local_size)

    def all_reduce(self, x: Tensor) -> None:
        dist.all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        parts = x.new_empty(self.size, *x.shape)
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in newer versions
        gather(parts.view(-1), x.view(-1))
        return parts

    def broadcast(self, x: Tensor) -> None:
        dist.broadcast(x, src=0)


@dataclass(frozen=True)
class OrderedTorchGroup(TorchGroup):
    """A `TorchGroup` whose sums are row-invariant. NCCL's own order of adding depends on the size of the message."""

    def all_reduce(self, x: Tensor) -> None:
        first, second, *others = self.all_gather(x)
        torch.add(first, second, out=x)
        for part in others:
            x += part


def _wait_for(request: MPI.Request) -> None:
    """Waits for a collective, yielding the core. MPI's own wait would keep the core from a rank that shares it."""
    while not request.Test():
        os.sched_yield()


def _rendezvous_store(world: World) -> Any:
    """Returns the store through which torch.distributed's ranks find each other.

    Rank 0 hosts it, and tells the others its address by MPI. It is open to the network only if there are other nodes.
    """
    if world.rank != 0:
        host, port = MPI.COMM_WORLD.bcast(None)
        return dist.TCPStore(host, port, world.size)  # type: ignore[attr-defined]

    if world.local_size == world.size:
        host = _LOOPBACK
        interface = _LOOPBACK
    else:
        host = socket.gethostname()
        interface = ""  # all of them
    listener = socket.create_server((interface, 0))  # on any free port
    port = listener.getsockname()[1]
    MPI.COMM_WORLD.bcast((host, port))
    return dist.TCPStore(  # type: ignore[attr-defined]
        host, port, world.size, is_master=True, master_listen_fd=listener.detach()
    )
