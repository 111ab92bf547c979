"""The user's command, which rank 0 runs as its child under `spec-exec-launch`."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from spec_exec.errors import ConfigError

# The guard is a shell that leads the command's process group, and ends that group if rank 0 dies in any way.
# Its input is a pipe from rank 0, and its $0 is the path of rank 0's socket.
_GUARD_SCRIPT = "; ".join(
    [
        'trap "" INT TERM',  # these signals are meant for the command
        "read _",  # returns once the pipe closes: that is, when rank 0 is gone
        'rm -f "$0"',
        'rmdir "${0%/*}"',
        "sleep 2",  # time for the command to report the failure
        "kill -TERM 0",
        "sleep 3",
        "kill -KILL 0",
    ]
)


class Command:
    """The running command, and a guard process that ends it if rank 0 dies.

    The two have a process group of their own, so that the command gets each signal once, and can still report a
    rank's death.
    """

    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], socket_path: str, processors: set[int]
    ) -> None:
        """Starts the command. It may use all of `processors`, however few rank 0 is bound to.

        If rank 0 dies, the guard also removes `socket_path` and its folder.
        """
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD_SCRIPT, socket_path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,  # a new group, which it leads
        )
        try:
            self._process = subprocess.Popen(arguments, env=environment, process_group=self._guard.pid)
        except OSError as error:
            self.close()
            raise ConfigError(f"Cannot run {arguments[0]}: {error.strerror}. Check its name and PATH.") from None
        if hasattr(os, "sched_setaffinity"):
            with suppress(OSError):
                os.sched_setaffinity(self._process.pid, processors)

    def exit_code(self, timeout: float = 0) -> int | None:
        """Returns the exit code as a shell would give it, or `None` if the command outlasts `timeout` seconds."""
        try:
            code = self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        if code < 0:  # it was killed by the signal `-code`
            return 128 - code
        return code

    def send_signal(self, number: int) -> None:
        """Sends a signal to the command's whole process group."""
        with suppress(ProcessLookupError):
            os.killpg(self._guard.pid, number)

    def close(self) -> None:
        """Ends the command, and whatever it left running."""
        if self._guard.returncode is None:
            self.send_signal(signal.SIGKILL)
            self._guard.wait()
