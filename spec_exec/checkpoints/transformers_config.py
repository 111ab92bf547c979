"""Parses a config.json with transformers' own config classes, which supply each family's defaults."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from spec_exec.errors import CheckpointError, SpecExecError

# A key that contains one of these is hidden from transformers.
_WITHHELD = (
    "quantization_config",  # weights are dequantised before it sees them
    "attn_implementation",  # these two could name code for it to fetch and run
    "experts_implementation",
)
# The families that transformers knows only under another's name.
_KNOWN_AS = {"deepseek_ref": "deepseek_v4", "kimi_k2": "deepseek_v3"}


def parse_config(raw: dict[str, Any]) -> Any:
    """Returns transformers' config object for the contents of a config.json."""
    from transformers import AutoConfig  # slow to import, so only once a model is loaded

    cleaned = _cleaned(raw)
    model_type = cleaned.pop("model_type")
    return AutoConfig.for_model(known_as(model_type), **cleaned)


def known_as(model_type: str) -> str:
    """Returns the `model_type` under which transformers has a family."""
    return _KNOWN_AS.get(model_type, model_type)


@contextmanager
def reading_config(name: str) -> Iterator[None]:
    """Turns the errors of its block into a `CheckpointError`, as transformers refuses a bad config with many kinds."""
    try:
        yield
    except SpecExecError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())
        if isinstance(error, KeyError):  # its message is only the key
            reason = f"{reason} is a key that it lacks, or a value that its family does not know."
        raise CheckpointError(f"The config.json of {name} cannot be used: {reason}") from None


def _cleaned(value: Any) -> Any:
    """Returns a JSON value without the withheld keys. It is a deep copy, since transformers edits what it is given."""
    if isinstance(value, list):
        return [_cleaned(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # how transformers saves infinities
        return float(value["__float__"])
    return {key: _cleaned(item) for key, item in value.items() if not _is_withheld(key)}


def _is_withheld(key: str) -> bool:
    return any(word in key for word in _WITHHELD)
