"""A rank's place in its MPI job, and the messages that control the ranks. Importing this starts MPI."""

import os
import time
from typing import Any, NoReturn

from mpi4py import MPI

from spec_exec import host

_CONTROL_TAG = 1  # from rank 0 to the others
_FAILURE_TAG = 2  # from another rank to rank 0
_SPIN_SECONDS = 0.005  # long enough to cover the driver's work between two steps
_MAX_SLEEP_SECONDS = 0.02


class World:
    """This rank's view of the MPI job. All ranks must construct it together."""

    def __init__(self) -> None:
        self._comm = MPI.COMM_WORLD
        self.rank = self._comm.rank
        self.size = self._comm.size

        node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
        assert isinstance(node, MPI.Intracomm)
        self.local_rank = node.rank
        self.local_size = node.size

        # A launcher may have bound each rank to some processors already. Ranks whose sets overlap divide the cores.
        own_processors = host.allowed_processors()
        processors_by_rank = node.allgather(own_processors)
        overlapping = [processors for processors in processors_by_rank if processors & own_processors]
        self.num_cores = max(1, host.usable_cores() // len(overlapping))
        self.node_processors = own_processors.union(*processors_by_rank)  # those that any rank on this node may use
        node.Free()

    def send_to_followers(self, message: object) -> None:
        """Sends a message from rank 0 to all other ranks."""
        sends = [self._comm.isend(message, dest=rank, tag=_CONTROL_TAG) for rank in range(1, self.size)]
        MPI.Request.waitall(sends)

    def receive_from_leader(self) -> Any:
        """Waits for rank 0's next message.

        MPI's own wait would spin for ever. This spins briefly, then sleeps, for longer the longer it has waited.
        """
        started = time.perf_counter()
        while (message := self._comm.improbe(source=0, tag=_CONTROL_TAG)) is None:
            waited = time.perf_counter() - started
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited / 20, _MAX_SLEEP_SECONDS))
        return message.recv()

    def report_failure(self, failure: Exception) -> None:
        """Sends this rank's failure to rank 0, which may be waiting for this rank in a collective."""
        self._comm.send(failure, dest=0, tag=_FAILURE_TAG)

    def poll_failure(self) -> Exception | None:
        """Returns a failure that another rank has reported to rank 0, if there is one. It does not wait."""
        message = self._comm.improbe(tag=_FAILURE_TAG)
        if message is None:
            return None
        failure: Exception = message.recv()
        return failure

    def abort(self, code: int) -> NoReturn:
        """Ends every rank of the job, with `code` as the job's exit code."""
        self._comm.Abort(code)
