"""Reads `spec-exec bench --variant`, which adds a contender whose options differ from those of the command line."""

from typing import Any, NamedTuple

import yaml

from spec_exec.config.llm_args import LlmArgs
from spec_exec.errors import ConfigError


class Variant(NamedTuple):
    """A contender's name, and all of its options for `LLM`."""

    name: str
    options: dict[str, Any]


def parse_variant(flag_value: str, base_options: dict[str, Any]) -> Variant:
    """Returns the contender for a `NAME=YAML`, whose mapping is laid over `base_options`."""
    name, _, text = flag_value.partition("=")
    try:
        changes = yaml.safe_load(text)
    except yaml.YAMLError:
        changes = None
    if not name.strip() or not isinstance(changes, dict):
        raise ConfigError(
            f"--variant takes NAME=YAML, such as 'small={{quantization: int4}}', with a space after each colon, "
            f"not {flag_value}"
        )
    if changes.get("model", base_options.get("model")) != base_options.get("model"):
        changes.setdefault("revision", None)  # the command line's belongs to its own model
    options = _merged(base_options, changes)
    try:
        LlmArgs.coerce(options)  # so that a misspelt key does not wait for the other contenders to load
    except ConfigError as error:
        raise ConfigError(f"--variant {name} cannot run. {error}") from None
    return Variant(name.strip(), options)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Returns `base` with `changes` laid over it. A section that both have keeps the keys that are not changed."""
    merged = dict(base)
    for key, value in changes.items():
        is_section = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if is_section and key != "draft_len_schedule" else value
    return merged
