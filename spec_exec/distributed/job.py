"""The ranks, as the driver sees them: those that `spec-exec-launch` handed over, or else some that it starts."""

import importlib.util
import os
import pickle
import shutil
import socket
import struct
import subprocess
import sys
import sysconfig
import tempfile
import time
import weakref
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NoReturn

import psutil

from spec_exec.distributed import environment
from spec_exec.distributed.group import Group
from spec_exec.distributed.launch import INSTALL_MPI
from spec_exec.distributed.link import Handover, Link, encode
from spec_exec.errors import ConfigError, RankError

_RETRY_SECONDS = 0.02  # between attempts to connect to ranks that are still starting
_EXIT_SECONDS = 10  # for mpiexec to end by itself, before it is killed
_QUOTED_CHARACTERS = 2000  # of mpiexec's output, in an error
# Ranks that the driver starts are all on its node. They need no network, and may outnumber its cores.
_ONE_NODE_DEFAULTS = {"UCX_TLS": "self,sm", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}


def check_ranks(size: int) -> None:
    """Raises `ConfigError` unless this process has been handed `size` ranks, or can start that many."""
    handover = Handover.inherited()
    if handover is not None:
        if handover.size != size:
            raise ConfigError(
                f"tensor_parallel_size is {size}, but spec-exec-launch runs on {handover.size} rank(s). "
                f"Set it to {handover.size}, or launch {size}."
            )
    elif size > 1:
        _check_can_start(size)


def planned_group(size: int) -> Group:
    """Returns a group of `size` ranks, for planning their shards and memory before they run.

    Ranks that this process starts share its node. Where a launcher has put its own is known only to them.
    """
    return Group(size=size, local_size=size if Handover.inherited() is None else 1)


def _check_can_start(size: int) -> None:
    copies = environment.launched_size()
    if copies > 1:
        raise ConfigError(
            f"tensor_parallel_size: this program was launched {copies} times, and each copy would start {size} ranks. "
            f"Put spec-exec-launch before it: mpiexec -n {size} spec-exec-launch COMMAND"
        )
    if _find_mpiexec() is None:
        missing = "mpiexec"
    elif importlib.util.find_spec("mpi4py") is None:
        missing = "mpi4py"
    else:
        return
    raise ConfigError(f"tensor_parallel_size: several ranks need MPI, and {missing} is missing. {INSTALL_MPI}")


class Job(ExitStack):
    """The driver's end of one session with the ranks. A failure there is raised here, and is final.

    Closing it ends the session, and also the ranks if it started them.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self._mpiexec: subprocess.Popen[bytes] | None = None  # stays `None` if the ranks were handed over
        self._folder: str | None = None  # likewise
        try:
            handover = Handover.inherited()
            if handover is None:
                handover = self._start_ranks(size)
            self._link = self.enter_context(self._connect(handover))
        except BaseException:
            self.close()
            raise
        os.register_at_fork(after_in_child=partial(_close_in_forked_child, weakref.ref(self)))

    @property
    def owns_ranks(self) -> bool:
        """Whether this job started the ranks, which then serve no other."""
        return self._mpiexec is not None

    def send(self, message: object) -> None:
        """Sends a message to all ranks."""
        data = encode(message)
        try:
            self._link.send_bytes(data)
        except OSError:
            # The ranks are gone. Skip the replies that they left, until `receive` raises the reason.
            while True:
                self.receive()

    def receive(self) -> Any:
        """Waits for rank 0's next reply, and raises it if it is an exception."""
        try:
            message = pickle.loads(self._link.recv_bytes())
        except (EOFError, OSError):
            self._raise_lost("A rank has died")
        if isinstance(message, Exception):
            raise message
        return message

    def check(self) -> None:
        """Raises the ranks' failure, if there has been one, without waiting. Call it only when no reply is due."""
        if self._link.poll():
            self.receive()

    def abandon(self, *, ends_launch: bool) -> None:
        """Kills the ranks that this job started, and wakes a thread that waits for a reply. Any thread may call it.

        Ranks that were handed over end with the command, which rank 0 sees to. Since that may be the one that hangs,
        `ends_launch` kills it, and the launcher then ends the others.
        """
        if self._mpiexec is not None and self._folder is not None:
            _kill_mpiexec(self._mpiexec)
            shutil.rmtree(self._folder, ignore_errors=True)
        # The link may have been closed by now, and rank 0 may have ended.
        with suppress(OSError, psutil.Error), socket.socket(fileno=os.dup(self._link.fileno())) as link:
            if ends_launch and not self.owns_ranks:
                _kill_peer(link)
            link.shutdown(socket.SHUT_RDWR)

    def _start_ranks(self, size: int) -> Handover:
        """Starts `size` ranks on this node under mpiexec, and returns how to reach them."""
        handover = Handover.fresh(size)
        self._folder = handover.folder
        self.callback(shutil.rmtree, handover.folder, ignore_errors=True)

        # Their output is kept for `_raise_lost`, unless the user has asked to see NCCL's.
        self._output = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        output = None if "NCCL_DEBUG" in os.environ else self._output

        rank_command = [sys.executable, "-P", "-m", "spec_exec.distributed.launch"]
        self._mpiexec = subprocess.Popen(
            [str(_find_mpiexec()), "-n", str(size), "--bind-to", "none", *rank_command],
            env=_ONE_NODE_DEFAULTS | environment.outside_the_job() | handover.environment,
            stdin=subprocess.PIPE,  # the ranks end when this closes
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C is for the driver, which may want to finish its requests
        )
        self.callback(_stop_mpiexec, self._mpiexec)
        return handover

    def _connect(self, handover: Handover) -> Link:
        """Connects to rank 0. Ranks that this job started may not be listening yet, so it waits for those."""
        while True:
            with suppress(EOFError, OSError):
                return handover.connect()
            if self._mpiexec is None:
                self._raise_lost("The ranks have ended")
            if self._mpiexec.poll() is not None:
                self._raise_lost("The ranks did not start")
            time.sleep(_RETRY_SECONDS)

    def _raise_lost(self, what: str) -> NoReturn:
        """Raises `RankError` for ranks that are gone, and quotes their last output if this job has it."""
        if self._mpiexec is None:
            raise RankError(f"{what}. See the launcher's output for the cause.") from None
        _stop_mpiexec(self._mpiexec)
        self._output.seek(0)
        output = self._output.read().decode(errors="replace").strip()
        tail = output[-_QUOTED_CHARACTERS:]
        raise RankError(f"{what}. mpiexec exited with {self._mpiexec.returncode}, and said:\n{tail}") from None


def _stop_mpiexec(mpiexec: "subprocess.Popen[bytes]") -> None:
    """Ends the ranks by closing their input, and kills mpiexec if that takes too long."""
    assert mpiexec.stdin is not None
    mpiexec.stdin.close()
    try:
        mpiexec.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        _kill_mpiexec(mpiexec)


def _kill_mpiexec(mpiexec: "subprocess.Popen[bytes]") -> None:
    """Kills mpiexec and every process below it, as a rank that hangs or is stopped might outlive it."""
    if mpiexec.poll() is not None:
        return
    with suppress(psutil.Error):
        for process in psutil.Process(mpiexec.pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
    mpiexec.kill()
    mpiexec.wait()


def _kill_peer(link: socket.socket) -> None:
    """Kills the process at the other end of a local socket, on a system that can name it."""
    if sys.platform == "linux":
        credentials = struct.Struct("iII")  # process, user and group
        pid, _, _ = credentials.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))
        if pid > 0:  # it is 0 if the process is outside this one's namespace
            psutil.Process(pid).kill()


def _close_in_forked_child(reference: "weakref.ref[Job]") -> None:
    """Closes a forked child's copies of the link and of the ranks' input, which would keep the ranks alive."""
    job = reference()
    if job is None:
        return
    job._link.close()
    if job._mpiexec is not None and job._mpiexec.stdin is not None:
        job._mpiexec.stdin.close()


def _find_mpiexec() -> str | None:
    """Returns the path of mpiexec. This Python environment's own comes first, whether it is activated or not."""
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    return shutil.which("mpiexec", path=os.pathsep.join(folders))
