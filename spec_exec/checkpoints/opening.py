"""`open_checkpoint`: finds out what kind of checkpoint a name leads to, and opens it."""

import logging
from pathlib import Path

from spec_exec.checkpoints.files import ModelFiles
from spec_exec.checkpoints.gguf.file_names import list_models, names_gguf
from spec_exec.checkpoints.hub import pinned_commits
from spec_exec.checkpoints.lora.merged import MergedCheckpoint
from spec_exec.checkpoints.lora.settings import ADAPTER_CONFIG, LoraSettings
from spec_exec.checkpoints.source import Checkpoint, has_whole_weights
from spec_exec.errors import CheckpointError

logger = logging.getLogger(__name__)


@pinned_commits()
def open_checkpoint(name: str, revision: str | None = None, lora: str | None = None) -> Checkpoint:
    """Opens the model that a user named, without fetching its weights. `lora` names an adapter to merge into it.

    If `name` is an adapter's, the result is its base model with that adapter merged in.
    """
    checkpoint = _open_adapter(name, revision) or _open_whole_model(name, revision)
    if lora is None:
        return checkpoint
    if isinstance(checkpoint, MergedCheckpoint) and checkpoint.is_named(lora):
        raise CheckpointError(f"{name} is both the model and `lora`, and would be merged twice. Remove `lora`.")
    if Path(lora).expanduser().is_file():
        raise CheckpointError(f"`lora` is the file {lora}. Name the folder that peft saved, with its {ADAPTER_CONFIG}.")
    adapter_files = ModelFiles(lora)
    return MergedCheckpoint(checkpoint, adapter_files, LoraSettings.read(adapter_files))


def _open_adapter(name: str, revision: str | None) -> MergedCheckpoint | None:
    """Opens an adapter on the base model that its config names. The result is None if `name` is not an adapter's."""
    if names_gguf(name):
        return None
    files = ModelFiles(name, revision)
    if not files.has(ADAPTER_CONFIG):
        return None
    if has_whole_weights(files):  # the adapter is usually a leftover, which has been merged into those
        logger.warning("%s holds a whole model, so the adapter beside it is merged only if `lora` names it.", name)
        return None

    settings = LoraSettings.read(files)
    base_name = settings.base_model_name_or_path
    remedy = "Name its base model as the model, and the adapter with --lora, or `lora`."
    if not base_name:
        raise CheckpointError(f"{name} is an adapter whose {ADAPTER_CONFIG} names no base model. {remedy}")
    base_revision = None if Path(base_name).expanduser().exists() else settings.revision
    try:
        base = _open_whole_model(base_name, base_revision)
    except CheckpointError as error:
        raise CheckpointError(f"{name} is an adapter whose base model cannot be opened. {error} {remedy}") from None
    return MergedCheckpoint(base, files, settings)


def _open_whole_model(name: str, revision: str | None) -> Checkpoint:
    """Opens a checkpoint that has all of a model's weights, as an adapter does not."""
    if not names_gguf(name) and not _holds_only_gguf(ModelFiles(name, revision)):
        return Checkpoint(name, revision)
    from spec_exec.checkpoints.gguf.checkpoint import GgufCheckpoint  # so that only a GGUF model imports `gguf`

    return GgufCheckpoint(name, revision)


def _holds_only_gguf(files: ModelFiles) -> bool:
    """Returns whether the only weights among these files are GGUF. A config.json often lies beside such files."""
    return not has_whole_weights(files) and bool(list_models(files))
