"""Real MPI jobs for tests. Each has a mark in its environment, by which its processes are found."""

import os
import subprocess
import sys
import sysconfig
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from spec_exec import LLM

from serving import wait_until
from tiny_models import unplanned

SCRIPTS = Path(sysconfig.get_path("scripts"))
MPIEXEC, LAUNCH = os.environ.get("TEST_MPIEXEC", SCRIPTS / "mpiexec"), SCRIPTS / "spec-exec-launch"
MARK = "SPEC_EXEC_TEST_JOB"
SHARED_MEMORY = {"UCX_TLS": "self,sm"}
# Every rank is then a node of its own.
LOOPBACK_TCP = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def launcher(size):
    return [MPIEXEC, "-n", str(size), LAUNCH]


def altered_second_rank(code, *command):
    """A job of two, whose second rank first runs `code`."""
    altered = f"{code}\nfrom spec_exec.distributed.launch import main\nmain()"
    return [*launcher(1), *command, ":", "-n", "1", sys.executable, "-c", altered, *command]


def processes(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * (process.pid != os.getpid() and process.environ().get(MARK) == mark)
    return found


def ranks(mark):
    """In order."""
    numbered = {}
    for process in processes(mark):
        with suppress(psutil.Error):
            variables = process.environ()
            if (
                rank := variables.get("PMI_RANK") or variables.get("OMPI_COMM_WORLD_RANK")
            ) and "-c" not in process.cmdline()[:2]:
                numbered[int(rank)] = process
    return [numbered[rank] for rank in sorted(numbered)]


def assert_gone(mark, seconds=30):
    wait_until(lambda: not processes(mark), seconds)


HOLD = "sh", "-c", 'echo "$SPEC_EXEC_RANKS"; cat'


@contextmanager
def standing_ranks(command, **variables):
    """Yields a function that makes `LLM`s in this process on the ranks of a job that runs `HOLD`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | SHARED_MEMORY | variables, **pipes) as job:
        handover = job.stdout.readline().strip()

        def make(model, **options):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("SPEC_EXEC_RANKS", handover)
                return LLM(model, tensor_parallel_size=int(handover.partition(":")[0]), **unplanned(options))

        yield make
    assert job.returncode == 0
