"""The errors that spec_exec raises on purpose. Each message names a cause and a remedy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


class SpecExecError(Exception):
    """The base class of every error that spec_exec raises on purpose."""


class ConfigError(SpecExecError, ValueError):
    """An option or a prompt is invalid."""


class CheckpointError(SpecExecError, ValueError):
    """A checkpoint is missing, damaged, unsupported, or does not suit its partner."""


class InsufficientMemoryError(SpecExecError, MemoryError):
    """The weights or the KV cache do not fit."""


class RequestError(SpecExecError, RuntimeError):
    """A request failed while it ran, or the executor no longer takes requests."""


class RankError(SpecExecError, RuntimeError):
    """A rank of a tensor-parallel model failed or died, which ends all of them."""


class StorageError(SpecExecError, RuntimeError):
    """A file of a training run cannot be written, or cannot be read back."""


class TrainingError(SpecExecError, RuntimeError):
    """The training of a drafter has diverged."""


def request_error(what: str, cause: BaseException) -> RequestError:
    """Returns a `RequestError` that says `what` went wrong, quotes the cause and is chained to it."""
    error = RequestError(f"{what}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def check_same_process(owner_pid: int) -> None:
    """Raises `RequestError` in a forked child of the process that runs the executor, as a fork copies no thread."""
    if os.getpid() != owner_pid:
        raise RequestError(
            f"This LLM belongs to process {owner_pid}, and cannot be used in a forked child. "
            "Create the LLM in the child, or share one between threads."
        )


@contextmanager
def naming_item(noun: str, index: int, count: int) -> Iterator[None]:
    """Prefixes a `ConfigError` from the block with the input that it is about, as in "Prompt at index 2: ...".

    If there is only one input (`count`), the message stays as it is.
    """
    try:
        yield
    except ConfigError as error:
        if count <= 1:
            raise
        raise ConfigError(f"{noun} at index {index}: {error}") from None
