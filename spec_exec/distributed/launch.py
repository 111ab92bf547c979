"""`spec-exec-launch`: what each rank of an MPI job runs."""

import shutil
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from spec_exec.distributed import environment
from spec_exec.distributed.command import Command
from spec_exec.distributed.link import Handover
from spec_exec.errors import ConfigError

USAGE = """Usage: mpiexec -n N --bind-to none spec-exec-launch COMMAND [ARGUMENT ...]

Runs COMMAND once, beside rank 0. A model that it loads with tensor_parallel_size N is spread over the N ranks.
COMMAND may be `spec-exec serve`, `spec-exec bench`, or any script. The job's exit code is the command's."""
INSTALL_MPI = "Install it: pip install 'spec-exec[mpi]', or only mpi4py beside the system's MPI."
_TEARDOWN_SECONDS = 25
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main() -> None:
    arguments = sys.argv[1 + (sys.argv[1:2] == ["--"]) :]
    if not arguments or arguments[0] in ("-h", "--help"):
        print(USAGE, file=sys.stdout if arguments else sys.stderr)
        sys.exit(0 if arguments else 2)
    _exit(run(arguments))


def run(arguments: Sequence[str], handover: Handover | None = None) -> int | str:
    """Returns what to exit with."""
    child_environment = environment.outside_the_job()
    signals = list[int]()
    for number in _SIGNALS:  # it is for the command to end, and the ranks with it
        signal.signal(number, lambda number, _: signals.append(number))
    try:
        from spec_exec.distributed import ranks, world
    except (ImportError, RuntimeError) as error:
        return f"error: MPI cannot be used ({str(error).splitlines()[0]}). {INSTALL_MPI}"

    place = world.World()
    if place.size < (expected := environment.launched_size()):
        return (
            f"error: {expected} ranks were launched, but MPI joins only {place.size}. Use the mpiexec of the library "
            "that mpi4py loads; under Slurm, choose its plug-in, as in srun --mpi=pmix or --mpi=pmi2."
        )
    if place.rank:
        return ranks.follow(place)

    try:
        handover = handover or Handover.fresh(place.size)
        listener = handover.listen()
        command = Command(arguments, child_environment | handover.environment, handover.address, place.node_processors)
    except (ConfigError, OSError) as error:
        place.tell(None)
        if handover is not None:
            shutil.rmtree(handover.folder, ignore_errors=True)
        return f"error: {error}"
    for number in _SIGNALS:
        signal.signal(number, lambda number, _: command.send_signal(number))
    for early in signals:
        command.send_signal(early)
    return ranks.Leader(place, handover, listener, command).run()


def _exit(result: int | str) -> NoReturn:
    signal.alarm(_TEARDOWN_SECONDS)  # a library that hangs on its way out must not hold the job
    sys.exit(result)


if __name__ == "__main__":  # a program starts its own ranks, which last for as long as it keeps their input open
    _exit(run(["cat"], Handover.inherited()))
