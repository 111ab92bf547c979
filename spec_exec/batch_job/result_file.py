"""The output of a batch: a result on each line, in OpenAI's shape. It is also the only record of the progress.

Each result has one more field, `spec_exec`, with this format's version, the number of its line in the input, and the
`JobIdentity`. Results are only ever appended, so whatever ends a run, only the last line can be incomplete.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from io import FileIO
from pathlib import Path
from typing import Any

from spec_exec.batch_job.identity import JobIdentity
from spec_exec.errors import ConfigError, SpecExecError
from spec_exec.request_file import Line

FORMAT_VERSION = 1
_OTHER_JOBS = {
    "input": "another input, or of this one before it was edited",
    "model": "another model, or of this one with another revision, adapter, precision or parser",
    "settings": "a run with other sampling or prompt flags",
}


@dataclass(frozen=True)
class Result:
    """The outcome of one line. A bad line has only an `error`; a request that was refused or failed has both parts."""

    response: dict[str, Any] | None = None  # `status_code`, `request_id` and `body`
    error: dict[str, Any] | None = None  # `code` and `message`


class ResultFile:
    """An open output that belongs to one job. `open_results` makes it."""

    def __init__(self, path: Path, file: FileIO, identity: JobIdentity) -> None:
        self.done_lines: set[int] = set()  # the numbers of the input's lines that have a result
        self.num_failed = 0
        self.first_error: str | None = None
        self._path = path
        self._file = file
        self._identity = identity
        self._id_prefix = f"batch_req_{identity.digest}_"
        self._resume()

    def append(self, line: Line, result: Result) -> None:
        """Writes a result. It is unbuffered, and so outlives the process as soon as this returns."""
        stamp = {"version": FORMAT_VERSION, "line": line.number, **asdict(self._identity)}
        record = {
            "id": f"{self._id_prefix}{line.number}",
            "custom_id": line.custom_id,
            "response": result.response,
            "error": result.error,
            "spec_exec": stamp,
        }
        unwritten = json.dumps(record).encode() + b"\n"
        try:
            while unwritten:  # a disk that is filling up takes a part, and refuses the rest on the next call
                num_written = self._file.write(unwritten)
                unwritten = unwritten[num_written:]
        except OSError as error:
            raise SpecExecError(
                f"Cannot write {self._path}: {error.strerror}. Make room, and run the same command to resume."
            ) from None
        self._count(record)

    def _resume(self) -> None:
        """Takes in the results that the file holds. It cuts off a torn last line, once all others have proved ours."""
        num_whole_bytes = 0
        with self._path.open("rb") as file:
            for number, row in enumerate(file, start=1):
                if not row.endswith(b"\n") and self._is_torn_result(row):
                    self._file.truncate(num_whole_bytes)
                    return
                if row.strip():
                    self._take_in(row, number)
                num_whole_bytes += len(row)

    def _is_torn_result(self, row: bytes) -> bool:
        """Returns whether a last line, which lacks its newline, may be dropped as an unfinished result of this job."""
        if self.done_lines:
            return True
        opening = f'{{"id": "{self._id_prefix}'.encode()
        written = row.rstrip(b"\0")  # after a power cut, a file may end in zeros
        return written.startswith(opening) or opening.startswith(written)

    def _take_in(self, row: bytes, number: int) -> None:
        """Counts one result of an earlier run, or raises `ConfigError` if the line is anything else."""
        remedy = "Name another output file, or delete this one to start again."
        try:
            record = json.loads(row)
            stamp = record["spec_exec"]
            if stamp["version"] == FORMAT_VERSION:
                differences = [part for part, digest in asdict(self._identity).items() if stamp[part] != digest]
                if not differences:
                    self._count(record)
                    return
                problem = f"holds the results of {_OTHER_JOBS[differences[0]]}. {remedy}"
            else:
                problem = f"is in format {stamp['version']!r:.20}, which this spec-exec cannot resume. {remedy}"
        except (ValueError, LookupError, TypeError, RecursionError):
            problem = "exists, and is not the output of spec-exec batch. Name another output file."
            if self.done_lines:
                problem = f"is damaged at line {number}. Delete that line, and its request will run again."
        raise ConfigError(f"{self._path} {problem}")

    def _count(self, record: dict[str, Any]) -> None:
        self.done_lines.add(record["spec_exec"]["line"])
        error = record["error"]
        if error is not None:
            self.num_failed += 1
            self.first_error = self.first_error or error["message"]


@contextmanager
def open_results(path: Path, identity: JobIdentity) -> Iterator[ResultFile]:
    """Opens or creates a job's output, and locks it. A file that holds anything else is refused and left as it is."""
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} is not a plain file, which a batch needs in order to resume. Name a file.")
    try:
        file = FileIO(path, "a+")
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Name a file in a folder that exists.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the system releases it when the process dies
        except BlockingIOError:
            raise ConfigError(f"Another run is writing {path}. Wait for it, or name another output file.") from None
        yield ResultFile(path, file, identity)
        os.fsync(file.fileno())
