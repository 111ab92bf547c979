"""A rank's place in its MPI job, and the messages that control the ranks. Importing this starts MPI."""

import os
import time
from typing import Any, NoReturn

from mpi4py import MPI

from spec_exec import host

_ORDER, _FAILURE = 1, 2  # tags
_SPIN_SECONDS = 0.005  # which covers the host's work between two steps
_LONGEST_NAP = 0.02


class World:
    def __init__(self) -> None:
        self._comm = MPI.COMM_WORLD
        node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
        assert isinstance(node, MPI.Intracomm)
        self.rank, self.size, self.local_rank, self.local_size = self._comm.rank, self._comm.size, node.rank, node.size
        own = host.allowed_processors()  # a launcher may have bound each rank to some already
        allowed = node.allgather(own)
        self.num_cores = max(1, host.usable_cores() // sum(bool(own & other) for other in allowed))
        self.node_processors = own.union(*allowed)
        node.Free()

    def tell(self, order: object) -> None:
        """From rank 0 to all others."""
        MPI.Request.waitall([self._comm.isend(order, rank, _ORDER) for rank in range(1, self.size)])

    def listen(self) -> Any:
        """Waits for rank 0. MPI's own wait would spin; this naps, for longer the longer it has been."""
        started = time.perf_counter()
        while (message := self._comm.improbe(0, _ORDER)) is None:
            if (waited := time.perf_counter() - started) < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited / 20, _LONGEST_NAP))
        return message.recv()

    def report(self, failure: Exception) -> None:
        """To rank 0, which may be waiting for this rank in a collective."""
        self._comm.send(failure, 0, _FAILURE)

    def reported_failure(self) -> Exception | None:
        message = self._comm.improbe(tag=_FAILURE)
        return None if message is None else message.recv()

    def abort(self, code: int) -> NoReturn:
        self._comm.Abort(code)
