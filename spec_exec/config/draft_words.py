"""The words that `speculative_model` takes in place of a checkpoint, to draft with no second model."""

import enum
from pathlib import Path


class DraftWord(enum.StrEnum):
    """A way of drafting that needs only the target."""

    SELF = "self"  # a quantised copy of the target
    LOOKUP = "lookup"  # repeats in the text
    AUTO = "auto"  # the drafter that the target ships with, or else lookup


def draft_word(speculative_model: object) -> DraftWord | None:
    """Returns the word that a `speculative_model` is, or None if it names a checkpoint.

    A checkpoint's folder in the working directory outranks the word that it is called by.
    """
    if not isinstance(speculative_model, str) or speculative_model.lower() not in list(DraftWord):
        return None
    if Path(speculative_model, "config.json").is_file():
        return None
    return DraftWord(speculative_model.lower())
