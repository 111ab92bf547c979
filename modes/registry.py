"""Turns a `speculative_config` into a mode. Built-in modes are found the same way as a third party's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from spec_exec.checkpoints.drafters.routing import DrafterKind, Route, route
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.config.options import as_mapping
from spec_exec.config.speculative import AutoDecodingConfig, DecodingBaseConfig
from spec_exec.errors import ConfigError
from spec_exec.modes.interface import Mode

ENTRY_POINT_GROUP = "spec_exec.modes"


@dataclass(frozen=True)
class ModeChoice:
    mode_class: type[Mode]
    config: DecodingBaseConfig
    route: Route | None


def choose_mode(given: object, target: Checkpoint) -> ModeChoice | None:
    """Accepts a config object, one of `tensorrt_llm`'s, or a dict with the YAML's keys. Reads only config files."""
    if given is None:
        return None
    choice = check_config(given, lambda: target)
    if choice.route is None and (kind := choice.mode_class.checkpoint_kind) is not None:
        return replace(choice, route=_route(choice.config, target, kind))
    return choice


def check_config(given: object, open_target: Callable[[], Checkpoint]) -> ModeChoice:
    """Finds the mode and validates its fields. It looks at checkpoints only if the mode is not named."""
    if isinstance(given, DecodingBaseConfig):
        values = given.model_dump(include={"decoding_type", *given.model_fields_set})
    else:
        values = as_mapping(given, "speculative_config")
    found = None
    if _fold(values.get("decoding_type") or "AUTO") == "auto":
        named: dict[str, Any] = {
            key: values[key] for key in ("speculative_model", "speculative_model_dir") if key in values
        }
        found = _route(_validate(AutoDecodingConfig, named), open_target(), None)
        values = values | {"decoding_type": found.kind} if found else _without_drafter(values)

    entry = _find(values["decoding_type"])
    mode = entry.load()
    return ModeChoice(mode, _validate(mode.config_class, values | {"decoding_type": entry.name}), found)


def _route(config: DecodingBaseConfig, target: Checkpoint, requested: DrafterKind | None) -> Route | None:
    name = getattr(config, "speculative_model", None)
    return route(target, None if name is None else target.open_partner(name), requested)


def _validate(config_class: type[DecodingBaseConfig], values: dict[str, Any]) -> DecodingBaseConfig:
    try:
        return config_class(**values)
    except ConfigError as error:
        raise ConfigError("\n".join(f"speculative_config.{line}" for line in str(error).splitlines())) from None


def _without_drafter(values: dict[str, Any]) -> dict[str, Any]:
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
