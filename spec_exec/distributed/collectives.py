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


def join(world: World, device: str) -> Group:
    """On GPUs, it also makes this rank's the current one."""
    if device != "cuda":
        return MpiGroup(world.rank, world.size, world.local_size)
    torch.cuda.set_device(world.local_rank % torch.cuda.device_count())  # Slurm may show each task only its own
    gpus = MPI.COMM_WORLD.allgather(str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid))
    if len(set(gpus)) < world.size:
        raise ConfigError(
            f"tensor_parallel_size: {world.size} ranks need as many GPUs, and have {len(set(gpus))}. "
            "Lower it, or check CUDA_VISIBLE_DEVICES."
        )
    return TorchGroup.start(world, "nccl")


@dataclass(frozen=True)
class MpiGroup(Group):
    def all_reduce(self, x: Tensor) -> None:
        """In rank order. A library's own order may change with the size of the message, and so with the batch."""
        total = x.numpy()
        parts = self.all_gather(x).numpy()
        with np.errstate(all="ignore"):
            np.add(parts[0], parts[1], out=total)
            for part in parts[2:]:
                total += part

    def all_gather(self, x: Tensor) -> Tensor:
        parts = x.new_empty(self.size, *x.shape)
        _await(MPI.COMM_WORLD.Iallgather(x.numpy(), parts.numpy()))
        return parts

    def broadcast(self, x: Tensor) -> None:
        _await(MPI.COMM_WORLD.Ibcast(x.numpy()))

    def exchange(self, value: Value) -> list[Value]:
        arrival = MPI.COMM_WORLD.Ibarrier()
        while not arrival.Test():  # a rank may take minutes to load; meanwhile, signals must get through
            time.sleep(0.001)
        return MPI.COMM_WORLD.allgather(value)


@dataclass(frozen=True)
class TorchGroup(MpiGroup):
    """With NCCL, its collectives are queued on the device, and captured with the rest of a step."""

    @classmethod
    def start(cls, world: World, backend: str) -> "TorchGroup":
        if not dist.is_initialized():
            dist.init_process_group(backend, store=_meeting_place(world), rank=world.rank, world_size=world.size)
            atexit.register(dist.destroy_process_group)  # its threads would else abort the exit
        return cls(world.rank, world.size, world.local_size)

    def all_reduce(self, x: Tensor) -> None:
        dist.all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        parts = x.new_empty(self.size, *x.shape)
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in newer versions
        gather(parts.view(-1), x.view(-1))
        return parts

    def broadcast(self, x: Tensor) -> None:
        dist.broadcast(x, 0)


def _await(request: MPI.Request) -> None:
    """MPI's own wait would keep the core from a rank that shares it."""
    while not request.Test():
        os.sched_yield()


def _meeting_place(world: World) -> Any:
    """Rank 0 holds it, and opens it to the network only if there are other nodes."""
    if world.rank:
        host, port = MPI.COMM_WORLD.bcast(None)
        return dist.TCPStore(host, port, world.size)  # type: ignore[attr-defined]
    is_local = world.local_size == world.size
    listener = socket.create_server(("127.0.0.1" if is_local else "", 0))
    host, port = MPI.COMM_WORLD.bcast(("127.0.0.1" if is_local else socket.gethostname(), listener.getsockname()[1]))
    return dist.TCPStore(host, port, world.size, True, master_listen_fd=listener.detach())  # type: ignore[attr-defined]
