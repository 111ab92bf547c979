"""`ModelFiles`: the files of a model, in a folder or on the hub, which are fetched only when they are asked for."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from spec_exec.checkpoints.hub import HubRepository, file_sizes, open_repository
from spec_exec.errors import CheckpointError


class ModelFiles:
    """The files in a local folder, or in one commit of a repository on the hub. It knows nothing of what they hold.

    Files are named by their paths within the folder or the repository, with forward slashes.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        path = Path(name).expanduser()
        self.folder = path if path.is_dir() else None  # None for a repository on the hub

        if path.is_file():
            raise CheckpointError(f"{name} is a file. Name the folder that holds config.json and the weights.")
        looks_like_path = name.startswith((".", "/", "~")) or name.count("/") > 1
        if self.folder is None and looks_like_path:
            raise CheckpointError(f"The folder {name} does not exist. Give a checkpoint folder, or a hub id.")
        if self.folder is not None and revision is not None:
            raise CheckpointError(f"{name} is a folder, so it has no revision {revision}. Remove the revision.")

        self._source = open_repository(name, revision) if self.folder is None else _Folder(name, self.folder)

    @property
    def commit(self) -> str | None:
        """The commit from which every file comes, or None for a folder."""
        return self._source.commit if isinstance(self._source, HubRepository) else None

    @property
    def local_folder(self) -> Path:
        """The folder in which `find` leaves the files."""
        return self._source.snapshot if isinstance(self._source, HubRepository) else self._source.path

    def find(self, filename: str) -> Path | None:
        """Returns the local path of one file, which is downloaded if need be, or None if there is no such file."""
        return self._source.find(filename)

    def fetch_weights(self, filenames: Iterable[str], remedy: str) -> list[Path]:
        """Returns the local paths of all a model's weight files, after which the cache can stand in for the hub."""
        paths = []
        for filename in filenames:
            path = self.find(filename)
            if path is None:
                raise self.missing_error(filename, remedy)
            paths.append(path)
        if isinstance(self._source, HubRepository):
            self._source.remember_commit()
        return paths

    def has(self, filename: str) -> bool:
        """Returns whether `find` can supply a file, without downloading it."""
        if self.folder is not None:
            return self.find(filename) is not None
        return filename in self.names()

    def names(self) -> list[str]:
        """Returns the name of every file. Without the hub, that is every file in its cache."""
        return self._source.names()

    def sizes(self) -> dict[str, int]:
        """Returns the size in bytes of each of those files, without downloading any."""
        return self._source.sizes()

    def size(self, filename: str) -> int | None:
        """Returns the size in bytes of one file, without downloading it, or None if there is no such file."""
        if isinstance(self._source, HubRepository) and self._source.needs_download(filename):
            return self._source.fetch_size(filename)
        path = self.find(filename)
        return None if path is None else path.stat().st_size

    def read_range(self, filename: str, start: int, stop: int) -> bytes:
        """Returns bytes `start` to `stop` of a file, without downloading the rest of it."""
        if isinstance(self._source, HubRepository) and self._source.needs_download(filename):
            return self._source.fetch_range(filename, start, stop)
        path = self.find(filename)
        if path is None:
            raise self.missing_error(filename, "Download the model again.")
        with path.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def read_json(self, filename: str) -> dict[str, Any] | None:
        """Returns the object in a JSON file, or None if there is no such file."""
        path = self.find(filename)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"Cannot read {path}: {error}. Repair it, or download it again.") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{path} should hold a JSON object. Repair it, or download it again.")
        return content

    def missing_error(self, filename: str, remedy: str) -> CheckpointError:
        """Returns the error for a file that `find` did not find, which depends on where it was looked for."""
        return self._source.missing_error(filename, remedy)


class _Folder:
    """The files of a local folder, behind the methods that `HubRepository` has."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path

    def find(self, filename: str) -> Path | None:
        path = self.path / filename
        return path if path.is_file() else None

    def names(self) -> list[str]:
        return list(self.sizes())

    def sizes(self) -> dict[str, int]:
        return file_sizes(self.path)

    def missing_error(self, filename: str, remedy: str) -> CheckpointError:
        return CheckpointError(f"{self.name} has no {filename}. {remedy}")
