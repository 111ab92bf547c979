"""Turns a `speculative_config` into a mode. Built-in modes are found the same way as a third party's."""

from importlib.metadata import EntryPoint, entry_points
from typing import Any

from spec_exec.config.options import as_mapping
from spec_exec.config.speculative import AutoDecodingConfig, DecodingBaseConfig
from spec_exec.errors import ConfigError
from spec_exec.modes.interface import Mode

ENTRY_POINT_GROUP = "spec_exec.modes"


def resolve_mode(given: object) -> tuple[type[Mode], DecodingBaseConfig]:
    """Accepts a config object, one of `tensorrt_llm`'s, or a dict with the YAML's keys."""
    if isinstance(given, DecodingBaseConfig) and not isinstance(given, AutoDecodingConfig):
        mode = _find(given.decoding_type).load()
        if isinstance(given, mode.config_class):
            return mode, given
    if isinstance(given, DecodingBaseConfig):
        given = given.model_dump(include={"decoding_type", *given.model_fields_set})
    values = as_mapping(given, "speculative_config")
    if _fold(values.get("decoding_type") or "AUTO") == "auto":
        values = _choose(values)
    entry = _find(values["decoding_type"])
    mode = entry.load()
    try:
        return mode, mode.config_class(**values | {"decoding_type": entry.name})
    except ConfigError as error:
        raise ConfigError("\n".join(f"speculative_config.{line}" for line in str(error).splitlines())) from None


def _choose(values: dict[str, Any]) -> dict[str, Any]:
    if any(values.get(key) is not None for key in ("speculative_model", "speculative_model_dir")):
        return values | {"decoding_type": "Draft_Target"}
    limit = {} if values.get("draft_len_schedule") else {"max_concurrency": 32}  # as in TensorRT-LLM
    return {"enable_global_pool": True} | limit | values | {"decoding_type": "SA"}


def _find(decoding_type: object) -> EntryPoint:
    entries = entry_points(group=ENTRY_POINT_GROUP)
    for entry in entries:
        if _fold(entry.name) == _fold(decoding_type):
            return entry
    raise ConfigError(
        f"speculative_config.decoding_type: no installed mode is called {decoding_type}; "
        f"choose from {', '.join(['AUTO', *sorted(entries.names)])}"
    )


def _fold(name: object) -> str:
    return str(name).strip().replace("_", "").lower()
