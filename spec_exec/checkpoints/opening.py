"""`open_checkpoint`: finds out what kind of checkpoint a name leads to, and opens it."""

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.errors import CheckpointError


def open_checkpoint(name: str, revision: str | None = None, lora: str | None = None) -> Checkpoint:
    """Opens the model that a user named, without fetching its weights. `lora` names an adapter to merge into it."""
    if lora is not None:
        raise CheckpointError(f"The adapter {lora} cannot be merged. Merge it with peft, and name the result.")
    return _open_whole_model(name, revision)


def _open_whole_model(name: str, revision: str | None) -> Checkpoint:
    """Opens a checkpoint that has all of a model's weights, as an adapter does not."""
    return Checkpoint(name, revision)
