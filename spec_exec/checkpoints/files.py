"""`ModelFiles`: the files of a model, in a folder or on the hub, which are fetched only when they are asked for."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from spec_exec.errors import CheckpointError


class ModelFiles:
    """The files in a local folder, or in a repository on the Hugging Face hub. It knows nothing of what they hold.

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

    def find(self, filename: str) -> Path | None:
        """Returns the local path of one file, which is downloaded if need be, or None if there is no such file."""
        if self.folder is not None:
            path = self.folder / filename
            return path if path.is_file() else None
        try:
            return Path(hub.hf_hub_download(self.name, filename, revision=self.revision))
        except hub_errors.EntryNotFoundError:
            return None
        except (OSError, ValueError, hub_errors.HfHubHTTPError) as error:
            raise CheckpointError(self._explain_hub_error(error, filename)) from None

    def sizes(self) -> dict[str, int]:
        """Returns the size in bytes of every file, by name, without downloading any."""
        if self.folder is not None:
            paths = [path for path in sorted(self.folder.rglob("*")) if path.is_file()]
            return {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in paths}
        try:
            entries = list(hub.list_repo_tree(self.name, recursive=True, revision=self.revision))
        except (OSError, ValueError, hub_errors.HfHubHTTPError) as error:
            raise CheckpointError(self._explain_hub_error(error, "the list of files")) from None
        return {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}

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
        if self.folder is not None:
            return CheckpointError(f"{self.name} has no {filename}. {remedy}")
        if hub.is_offline_mode():
            return CheckpointError(
                f"{filename} of {self.name} is not in the local cache, and HF_HUB_OFFLINE is set. "
                "Unset it for one run, or name a folder."
            )
        return CheckpointError(
            f"{filename} of {self.name} could not be fetched: the hub has no such file, or cannot be reached. "
            f"Check the name and the connection. {remedy}"
        )

    def _explain_hub_error(self, error: Exception, filename: str) -> str:
        """Returns the cause and the remedy of a failed download."""
        if isinstance(error, hub_errors.GatedRepoError):
            return (
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision}. Name one of its branches, tags or commits."
        if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
            return (
                f"{self.name} is neither a folder nor a model on the hub. "
                "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
            )
        reason = str(error).strip().partition("\n")[0]
        return f"Cannot fetch {filename} of {self.name}: {reason} Check the name, the connection and the disk."
