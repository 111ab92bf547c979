"""The user's command, as rank 0 runs it."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from spec_exec.errors import ConfigError

# It leads the command's process group, and ends that group once its input closes: that is, if rank 0 dies in any way.
_GUARD = 'trap "" INT TERM; read _; rm -f "$0"; rmdir "${0%/*}"; sleep 2; kill -TERM 0; sleep 3; kill -KILL 0'


class Command:
    """In a process group of its own, so that it gets each signal once, and can still report a rank's death."""

    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], socket: str, processors: set[int]
    ) -> None:
        """It may use `processors`, however few rank 0 is bound to. The guard also removes `socket`, and its folder."""
        quiet = subprocess.DEVNULL
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, socket], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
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
        """As a shell would give it; `None` if it is still running after `timeout` seconds."""
        try:
            code = self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        return code if code >= 0 else 128 - code

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._guard.pid, number)

    def close(self) -> None:
        """Ends the command, and whatever it left running."""
        if self._guard.returncode is None:
            self.send_signal(signal.SIGKILL)
            self._guard.wait()
