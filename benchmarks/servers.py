"""Runs `spec-exec serve` in another process, for the benchmarks that talk to it."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Server(NamedTuple):
    """A server that is ready for requests."""

    url: str
    pid: int


@contextmanager
def running_server(model: str, *flags: str) -> Iterator[Server]:
    """Starts a server on a free port, and stops it at the end. What it prints is shown only if it fails to start."""
    with tempfile.TemporaryDirectory() as scratch:
        address_file = Path(scratch, "address")
        log_file = Path(scratch, "log")
        command = [sys.executable, "-m", "spec_exec.cli.main", "serve", model, *flags]
        command += ["--port=0", f"--report_addr={address_file}"]
        with log_file.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                while not address_file.exists():
                    if process.poll() is not None:
                        sys.exit(f"The server did not start.\n{log_file.read_text()}")
                    time.sleep(0.1)
                yield Server(f"http://{address_file.read_text()}", process.pid)
            finally:
                process.terminate()
