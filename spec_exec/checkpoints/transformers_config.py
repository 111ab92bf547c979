"""A config.json as transformers reads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from spec_exec.errors import CheckpointError, SpecExecError

# Weights are dequantised before transformers sees them. The other two could name code for it to fetch and run.
_WITHHELD = ("quantization_config", "attn_implementation", "experts_implementation")


def parse_config(raw: dict[str, Any]) -> Any:
    from transformers import AutoConfig  # slow to import, so only once a model is loaded

    return AutoConfig.for_model(**_cleaned(raw))


@contextmanager
def reading_config(name: str) -> Iterator[None]:
    """transformers refuses a bad config with errors of many kinds."""
    try:
        yield
    except SpecExecError:
        raise
    except Exception as error:
        raise CheckpointError(f"The config.json of {name} cannot be used: {' '.join(str(error).split())}") from None


def _cleaned(value: Any) -> Any:
    """A deep copy, since transformers edits what it is given."""
    if isinstance(value, dict) and value.keys() == {"__float__"}:  # how it saves infinities
        return float(value["__float__"])
    if isinstance(value, dict):
        return {key: _cleaned(item) for key, item in value.items() if not any(word in key for word in _WITHHELD)}
    return [_cleaned(item) for item in value] if isinstance(value, list) else value
