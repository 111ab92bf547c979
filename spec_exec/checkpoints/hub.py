"""`HubRepository`: one commit of a repository on the Hugging Face hub, or as much of it as the local cache holds.

The hub is asked once for a revision's commit and its list of files. Only that list, or the cache's memory of it, can
say that a file does not exist: a failed request never does.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from http import HTTPStatus
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, validate_repo_id  # type: ignore[attr-defined]

from spec_exec.errors import CheckpointError

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 3.0  # how long the hub may stay silent, if the cache has the revision
_COMMIT = re.compile("[0-9a-f]{40}")
_OFFLINE = "HF_HUB_OFFLINE is set"

# A model runs without these optional files, but differently. The lack of any other file ends in an error of its own.
_LOST_WITHOUT = {
    "generation_config.json": "the tokens that end an answer",
    "tokenizer.json": "the exact tokenizer",
    "tokenizer_config.json": "the special tokens and the chat template",
    "chat_template.jinja": "the chat template",
    "mask_embedding.pt": "the drafter's mask embedding",
}
_TOO_COSTLY_TO_LOSE = ("generation_config.json", "tokenizer.json", "tokenizer_config.json")

Repositories = dict[tuple[str, str | None], "HubRepository"]
"""Repositories, by the name and the revision that were asked for."""

_pinned = ContextVar[Repositories | None]("pinned_repositories", default=None)


@contextmanager
def pinned_commits(repositories: Repositories | None = None) -> Iterator[Repositories]:
    """Within this block a name and a revision always lead to the same commit, even if the branch moves meanwhile.

    It yields the repositories that have been opened. Another process that is given those reads the same commits, and
    does not ask the hub again. Without `repositories`, a block within a block shares those of the outer one.
    """
    if repositories is None:
        repositories = _pinned.get()
    if repositories is None:
        repositories = {}
    token = _pinned.set(repositories)
    try:
        yield repositories
    finally:
        _pinned.reset(token)


def open_repository(name: str, revision: str | None) -> "HubRepository":
    """Returns a repository at the commit that `revision` is pinned to, or else at the one that it names at present."""
    with pinned_commits() as repositories:
        if (name, revision) not in repositories:
            repositories[name, revision] = HubRepository(name, revision)
        return repositories[name, revision]


class HubRepository:
    """The files of one commit. If the hub fails to say which commit that is, it is not asked for anything else."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self._revision = revision or "main"
        self._outage: str | None = None  # why only the cache can be used
        self._listed: set[str] | None = None  # all the commit's files, if they are known
        self._warned_of: set[str] = set()
        try:
            validate_repo_id(name)
        except hub_errors.HFValidationError as error:
            raise self._refusal(error, "the list of files") from None

        cached_commit = self._cached_commit()
        self.commit = self._ask_for_commit(cached_commit)
        if self._outage is not None:
            with suppress(hub_errors.CachedRepoTreeNotFoundError):  # `hf download` leaves such a list
                self._listed = {file.path for file in hub.get_cached_repo_tree(name, revision=self.commit)}

    @property
    def snapshot(self) -> Path:
        """The folder of the cache that holds those of the commit's files that have been fetched."""
        return self._cache / "snapshots" / self.commit

    def names(self) -> list[str]:
        """Returns the names of the files that `find` can supply."""
        if self._outage is None and self._listed is not None:
            return sorted(self._listed)
        return sorted(file_sizes(self.snapshot))

    def sizes(self) -> dict[str, int]:
        """Returns the size in bytes of each file that `find` can supply."""
        if self._outage is not None:
            return file_sizes(self.snapshot)
        try:
            entries = list(hub.list_repo_tree(self.name, recursive=True, revision=self.commit))
        except Exception as error:  # the HTTP client's own errors come through
            raise self._refusal(error, "the list of files") from None
        return {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}

    def find(self, filename: str) -> Path | None:
        """Returns the local path of a file, which is downloaded if need be, or None if there is no such file."""
        if self._listed is not None and filename not in self._listed:
            self._remember_absence(filename)
            return None
        if self._outage is not None:
            return self._find_in_cache(filename)
        try:
            path = hub.hf_hub_download(self.name, filename, revision=self.commit)
        except Exception as error:  # the HTTP client's own errors come through
            raise self._refusal(error, filename) from None
        if self._cached_commit() is None:
            self.remember_commit()
        return Path(path)

    def remember_commit(self) -> None:
        """Makes this the commit that runs without the hub will use.

        An older commit may be whole in the cache, so it keeps that place until this one's weights have arrived.
        """
        if self._cached_commit() == self.commit:
            return
        reference = self._cache / "refs" / self._revision
        unfinished = reference.with_name(f"{reference.name}.{os.getpid()}.tmp")  # others may be reading the reference
        with suppress(OSError):  # the cache may be read-only
            reference.parent.mkdir(parents=True, exist_ok=True)
            unfinished.write_text(self.commit)
            unfinished.replace(reference)

    def needs_download(self, filename: str) -> bool:
        """Returns whether `find` would download a file."""
        return filename in self.names() and not (self.snapshot / filename).is_file()

    def fetch_size(self, filename: str) -> int:
        """Asks the hub for the size in bytes of a file that it has."""
        url = hub.hf_hub_url(self.name, filename, revision=self.commit)
        try:
            size = hub.get_hf_file_metadata(url).size
            if size is None:
                raise ValueError("its answer lacks the size")
        except Exception as error:  # the HTTP client's own errors come through
            raise self._refusal(error, filename) from None
        return size

    def fetch_range(self, filename: str, start: int, stop: int) -> bytes:
        """Downloads bytes `start` to `stop` of a file that the hub has. They are not cached."""
        url = hub.hf_hub_url(self.name, filename, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            with hub.get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
                hub.hf_raise_for_status(response)
                first = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0  # a mirror may send it all
                received = bytearray()
                for chunk in response.iter_bytes():
                    received += chunk
                    if first + len(received) >= stop:
                        break
        except Exception as error:  # the HTTP client's own errors come through
            raise self._refusal(error, filename) from None
        return bytes(received[start - first : stop - first])

    def missing_error(self, filename: str, remedy: str) -> CheckpointError:
        """Returns the error for a file that is needed, and that `find` did not supply."""
        if self._outage is None:
            return CheckpointError(f"{self.name} has no {filename}. {remedy}")
        return self._uncached_error(f"{filename} of {self.name}")

    def _ask_for_commit(self, cached_commit: str | None) -> str:
        """Returns the revision's commit, and notes its files. If the hub cannot say, it notes why."""
        if hub.is_offline_mode():
            self._outage = _OFFLINE
            if cached_commit is None:
                raise self._uncached_error(f"The revision {self._revision} of {self.name}")
            return cached_commit

        timeout = hub.constants.HF_HUB_ETAG_TIMEOUT if cached_commit is None else _PATIENCE_SECONDS
        try:
            info = hub.model_info(self.name, revision=self._revision, timeout=timeout)
            if info.siblings is None or not _COMMIT.fullmatch(info.sha or ""):
                raise ValueError("its answer lacks the commit or the files")
        except Exception as error:  # the HTTP client's own errors come through
            if cached_commit is None or isinstance(error, hub_errors.RevisionNotFoundError):
                raise self._refusal(error, "the list of files") from None
            self._outage = f"the hub failed ({_describe(error)})"
            logger.warning("%s is read from the local cache, at %.7s, as %s.", self.name, cached_commit, self._outage)
            return cached_commit
        self._listed = {sibling.rfilename for sibling in info.siblings}
        return str(info.sha)

    def _find_in_cache(self, filename: str) -> Path | None:
        """Returns a cached file. If it is not cached, and yet may exist and matter, that is an error or a warning."""
        cached = hub.try_to_load_from_cache(self.name, filename, revision=self.commit)
        if isinstance(cached, str):
            return Path(cached)
        if self._listed is not None:
            doubt = f"{filename} of {self.name} is not in the local cache, and {self._outage}."
            is_costly = True
        elif cached is not hub._CACHED_NO_EXIST and filename in _LOST_WITHOUT:
            doubt = (
                f"The local cache cannot say whether {self.name} has a {filename}, "
                f"which would hold {_LOST_WITHOUT[filename]}, and {self._outage}."
            )
            is_costly = filename in _TOO_COSTLY_TO_LOSE
        else:
            return None

        if is_costly and self._outage != _OFFLINE:
            raise CheckpointError(f"{doubt} Try again later, or set HF_HUB_OFFLINE=1 to use only what is cached.")
        if filename not in self._warned_of:
            logger.warning("%s It is left out, until a run reaches the hub.", doubt)
        self._warned_of.add(filename)
        return None

    # The library notes a branch's commit and a file's absence in its cache only when it asks the hub about them itself.
    # This class reads and writes the same notes, in the layout that it documents, for runs without the hub.

    @property
    def _cache(self) -> Path:
        return Path(hub.constants.HF_HUB_CACHE).expanduser() / f"models--{self.name.replace('/', '--')}"

    def _cached_commit(self) -> str | None:
        """Returns the commit that the revision named when it was last fetched, if the cache has any of its files."""
        reference = self._cache / "refs" / self._revision
        commit = reference.read_text().strip() if reference.is_file() else self._revision
        is_cached = _COMMIT.fullmatch(commit) and (self._cache / "snapshots" / commit).is_dir()
        return commit if is_cached else None

    def _remember_absence(self, filename: str) -> None:
        if filename not in _LOST_WITHOUT:
            return
        marker = self._cache / ".no_exist" / self.commit / filename
        with suppress(OSError):  # the cache may be read-only
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def _uncached_error(self, what: str) -> CheckpointError:
        remedy = "Unset it for one run" if self._outage == _OFFLINE else "Try again later"
        return CheckpointError(f"{what} is not in the local cache, and {self._outage}. {remedy}, or name a folder.")

    def _refusal(self, error: Exception, what: str) -> CheckpointError:
        """Returns the error for a failed request, with its cause and its remedy."""
        if isinstance(error, hub_errors.GatedRepoError):
            return CheckpointError(
                f"{self.name} is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        if isinstance(error, hub_errors.RevisionNotFoundError):
            return CheckpointError(
                f"{self.name} has no revision {self._revision}. Name one of its branches, tags or commits."
            )
        if isinstance(error, hub_errors.RepositoryNotFoundError | hub_errors.HFValidationError):
            return CheckpointError(
                f"{self.name} is neither a folder nor a model on the hub. "
                "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
            )
        return CheckpointError(
            f"Cannot fetch {what} of {self.name} from the hub ({_describe(error)}). "
            "Check the name, HF_TOKEN, the connection and the disk, or try again later."
        )


def file_sizes(folder: Path) -> dict[str, int]:
    """Returns the size in bytes of every file under a folder, by its path from there."""
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}


def _describe(error: BaseException) -> str:
    """Returns in a few words why a request failed."""
    if isinstance(error, hub_errors.LocalEntryNotFoundError) and error.__cause__ is not None:
        error = error.__cause__  # the library blames its cache for whatever kept it from the hub
    if isinstance(error, hub_errors.HfHubHTTPError):
        return f"HTTP {error.response.status_code} {error.response.reason_phrase}"
    return str(error).strip().partition("\n")[0] or type(error).__name__
