"""`spec-exec-launch`: the entry point of each rank of an MPI job. Rank 0 also starts the user's command."""

import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from spec_exec.distributed import environment
from spec_exec.distributed.command import Command
from spec_exec.distributed.link import Handover
from spec_exec.errors import ConfigError

USAGE = """Usage: mpiexec -n N --bind-to none spec-exec-launch COMMAND [ARGUMENT ...]

Runs COMMAND once, beside rank 0. A model that it loads with tensor_parallel_size N is sharded over the N ranks.
COMMAND may be `spec-exec serve`, `spec-exec bench`, or any script. The job's exit code is the command's."""
INSTALL_MPI = "Install it: pip install 'spec-exec[mpi]', or only mpi4py beside the system's MPI."
_TEARDOWN_SECONDS = 25


def main() -> None:
    arguments = sys.argv[1:]
    if arguments and arguments[0] == "--":
        arguments = arguments[1:]
    if not arguments:
        print(USAGE, file=sys.stderr)
        sys.exit(2)
    if arguments[0] in ("-h", "--help"):
        print(USAGE)
        sys.exit(0)
    _exit(run(arguments))


def run(arguments: Sequence[str], handover: Handover | None = None) -> int | str:
    """Runs this rank until the command `arguments` ends. Returns an exit code, or an error message to exit with."""
    command_environment = environment.outside_the_job()

    # A rank does not end on a signal: the command does, and the ranks end with it. Until it runs, signals are kept.
    early_signals: list[int] = []
    _on_stop_signal(early_signals.append)

    try:
        from spec_exec.distributed import ranks
        from spec_exec.distributed.world import World
    except (ImportError, RuntimeError) as error:
        return f"error: MPI cannot be used ({str(error).splitlines()[0]}). {INSTALL_MPI}"

    world = World()
    num_launched = environment.launched_size()
    if world.size < num_launched:
        return (
            f"error: {num_launched} ranks were launched, but MPI joins only {world.size}. Use the mpiexec of the "
            "library that mpi4py loads; under Slurm, choose its plug-in, as in srun --mpi=pmix or --mpi=pmi2."
        )
    if world.rank != 0:
        return ranks.follow(world)

    try:
        if handover is None:
            handover = Handover.fresh(world.size)
        listener = handover.listen()
        command = Command(
            arguments,
            environment=command_environment | handover.environment,
            socket_path=handover.address,
            processors=world.node_processors,
        )
    except (ConfigError, OSError) as error:
        world.send_to_followers(None)  # which ends them
        if handover is not None:
            shutil.rmtree(handover.folder, ignore_errors=True)
        return f"error: {error}"

    _on_stop_signal(command.send_signal)
    for number in early_signals:
        command.send_signal(number)
    return ranks.Leader(world, handover, listener, command).run()


def _on_stop_signal(handler: Callable[[int], None]) -> None:
    """Has SIGINT and SIGTERM call `handler` with their number, and do nothing else."""
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda number, _frame: handler(number))


def _exit(result: int | str) -> NoReturn:
    signal.alarm(_TEARDOWN_SECONDS)  # a library that hangs on its way out must not hold the job
    sys.exit(result)


if __name__ == "__main__":
    # A driver that starts its own ranks runs this module. `cat` stands in for the command, so the ranks last for as
    # long as the driver keeps their input open.
    _exit(run(["cat"], Handover.inherited()))
