"""Tensor parallelism over MPI: how the ranks are launched and reached, and their collectives.

The *driver* is the user's process, which holds the requests and the scheduler. The *ranks* hold the model's shards:

    driver (job.py) <-- local socket (link.py) --> rank 0 (ranks.py) <-- MPI (world.py) --> the other ranks

Either the driver starts the ranks (`job.py`), or the ranks run `spec-exec-launch` (`launch.py`) and rank 0 starts the
driver (`command.py`). A model's layers see only a `Group` (`group.py`, `collectives.py`).

Only the ranks import mpi4py; the driver never does.
"""
