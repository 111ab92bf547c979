"""The words that `speculative_model` takes in place of a checkpoint, to draft with no second model."""

import enum
import os
from pathlib import Path

_CHECKPOINT_FILES = ("config.json", "adapter_config.json", "*.gguf")  # a folder with any of these holds a checkpoint


class DraftWord(enum.StrEnum):
    """A way of drafting that needs only the target."""

    SELF = "self"  # a quantised copy of the target
    LOOKUP = "lookup"  # repeats in the text
    AUTO = "auto"  # the drafter that the target ships with, or else lookup


def draft_word(speculative_model: object) -> DraftWord | None:
    """Returns the word that a `speculative_model` is, or None if it names a checkpoint.

    A checkpoint's folder in the working directory outranks the word that it is called by.
    """
    if not isinstance(speculative_model, str | os.PathLike):
        return None
    name = str(os.fspath(speculative_model))
    if name.lower() not in list(DraftWord):
        return None
    holds_checkpoint = any(any(Path(name).glob(pattern)) for pattern in _CHECKPOINT_FILES)
    return None if holds_checkpoint else DraftWord(name.lower())
