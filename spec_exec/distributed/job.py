"""The ranks, as a program sees them: those that `spec-exec-launch` handed over, or else some that it starts."""

import importlib.util
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import weakref
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from spec_exec.distributed import environment
from spec_exec.distributed.launch import INSTALL_MPI
from spec_exec.distributed.link import Handover, encode
from spec_exec.errors import ConfigError, RankError

_EXIT_SECONDS = 10
_QUOTED_CHARACTERS = 2000
# For ranks on one node: they need no network, and may be more than its cores.
_DEFAULTS = {"UCX_TLS": "self,sm", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}


def check_ranks(size: int) -> None:
    """Refuses a number of ranks that cannot be had."""
    if (handover := Handover.inherited()) is not None:
        if handover.size != size:
            raise ConfigError(
                f"tensor_parallel_size is {size}, but spec-exec-launch runs on {handover.size} rank(s). "
                f"Set it to {handover.size}, or launch {size}."
            )
    elif size > 1 and (copies := environment.launched_size()) > 1:
        raise ConfigError(
            f"tensor_parallel_size: this program was launched {copies} times, and each copy would start {size} ranks. "
            f"Put spec-exec-launch before it: mpiexec -n {size} spec-exec-launch COMMAND"
        )
    elif size > 1 and not (importlib.util.find_spec("mpi4py") and _find_mpiexec()):
        missing = "mpi4py" if _find_mpiexec() else "mpiexec"
        raise ConfigError(f"tensor_parallel_size: several ranks need MPI, and {missing} is missing. {INSTALL_MPI}")


class Job(ExitStack):
    """One session with the ranks. A failure there is raised here, and is final."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._mpiexec: subprocess.Popen[bytes] | None = None
        try:
            self._link = self.enter_context(self._connect(Handover.inherited() or self._start(size)))
        except BaseException:
            self.close()
            raise
        os.register_at_fork(after_in_child=partial(_let_go, weakref.ref(self)))

    def send(self, message: object) -> None:
        data = encode(message)
        try:
            self._link.send_bytes(data)
        except OSError:
            while True:  # until the reason
                self.receive()

    def receive(self) -> Any:
        try:
            message = pickle.loads(self._link.recv_bytes())
        except (EOFError, OSError):
            self._lost("A rank has died")
        if isinstance(message, Exception):
            raise message
        return message

    def check(self) -> None:
        """For when no reply is due."""
        if self._link.poll():
            self.receive()

    def _start(self, size: int) -> Handover:
        handover = Handover.fresh(size)
        self.callback(shutil.rmtree, handover.folder, ignore_errors=True)
        self._output = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        output = None if "NCCL_DEBUG" in os.environ else self._output
        rank = [sys.executable, "-P", "-m", "spec_exec.distributed.launch"]
        self._mpiexec = subprocess.Popen(
            [str(_find_mpiexec()), "-n", str(size), "--bind-to", "none", *rank],
            env=_DEFAULTS | environment.outside_the_job() | handover.environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is for this program, which may want to finish its requests
        )
        self.callback(self._stop, self._mpiexec)
        return handover

    def _connect(self, handover: Handover) -> "Connection[Any, Any]":
        while True:
            with suppress(EOFError, OSError):
                return handover.connect()
            if self._mpiexec is None or self._mpiexec.poll() is not None:
                self._lost("The ranks did not start" if self._mpiexec else "The ranks have ended")
            time.sleep(0.02)

    def _lost(self, what: str) -> NoReturn:
        if self._mpiexec is None:
            raise RankError(f"{what}. See the launcher's output for the cause.") from None
        self._stop(self._mpiexec)
        self._output.seek(0)
        said = self._output.read().decode(errors="replace").strip()[-_QUOTED_CHARACTERS:]
        raise RankError(f"{what}. mpiexec exited with {self._mpiexec.returncode}, and said:\n{said}") from None

    @staticmethod
    def _stop(mpiexec: "subprocess.Popen[bytes]") -> None:
        assert mpiexec.stdin is not None
        mpiexec.stdin.close()
        try:
            mpiexec.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            mpiexec.kill()  # its ranks do not outlive it
            mpiexec.wait()


def _let_go(reference: "weakref.ref[Job]") -> None:
    """A forked child must not keep the ranks alive."""
    if (job := reference()) is not None:
        job._link.close()
        if job._mpiexec is not None and job._mpiexec.stdin is not None:
            job._mpiexec.stdin.close()


def _find_mpiexec() -> str | None:
    """This environment's own comes first, activated or not."""
    return shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]))
