"""`RunFolder`: the drafter that a run exports, with the run's own files in `training/` beside it."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spec_exec.errors import ConfigError, StorageError
from spec_exec.training.storage import PARTIAL_SUFFIX, read_json, write_json, write_text


class RunFolder:
    """The places of a run's files. docs/training.md says what each holds."""

    def __init__(self, name: str) -> None:
        self.path = Path(name).expanduser().absolute()
        self.config = self.path / "config.json"
        self.weights = self.path / "model.safetensors"
        self.card = self.path / "README.md"
        self.report = self.path / "report.json"
        self.curve = self.path / "curve.png"

        self._work = self.path / "training"
        self.settings = self._work / "settings.json"
        self.answers = self._work / "answers"
        self.states = self._work / "states"
        self.checkpoint = self._work / "checkpoint.safetensors"

    def check_is_for(self, settings: dict[str, Any]) -> None:
        """Raises `ConfigError` unless the folder is new, empty, or that of a run with the same settings."""
        if self.settings.exists():
            earlier = read_json(self.settings)
            for name, value in settings.items():
                if earlier.get(name) != value:
                    raise ConfigError(
                        f"{self.path} belongs to a run whose {name} was {earlier.get(name)!r:.80}, and not "
                        f"{value!r:.80}. Choose another --out; --answers-from and --init can build on this one."
                    )
        elif self.path.is_file() or any(map(_is_someones_file, self.path.rglob("*"))):
            raise ConfigError(f"{self.path} holds something other than a run of spec-exec train. Choose another --out.")

    @contextmanager
    def claimed(self, settings: dict[str, Any]) -> Iterator[None]:
        """Creates the folder, and keeps other runs out of it. The system releases the lock if the process dies."""
        try:
            self.answers.mkdir(parents=True, exist_ok=True)
            self.states.mkdir(exist_ok=True)
            if not self.settings.exists():
                write_json(self.settings, settings, indent=2)
            lock = self.settings.open("r+")
        except OSError as error:
            raise StorageError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"Another run is using {self.path}. Wait for it, or choose another --out.") from None
            for leftover in self.path.rglob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
            yield

    def copy_answers_from(self, other: "RunFolder") -> None:
        for shard in other.answers.glob("*.json"):
            write_text(self.answers / shard.name, shard.read_text())

    def free_bytes(self) -> int:
        """Returns the free space on the folder's disk. What the cache of states holds already counts as free."""
        existing = next(path for path in (self.path, *self.path.parents) if path.exists())
        return shutil.disk_usage(existing).free + sum(path.stat().st_size for path in self.states.glob("*.safetensors"))

    def remove_work(self) -> None:
        """Removes what a run has written before its first export."""
        self.config.unlink(missing_ok=True)
        shutil.rmtree(self._work, ignore_errors=True)

    def remove_states(self) -> None:
        shutil.rmtree(self.states)


def _is_someones_file(path: Path) -> bool:
    """Returns whether a path is a file, other than one that a run was killed while writing."""
    return not path.is_dir() and path.suffix != PARTIAL_SUFFIX
