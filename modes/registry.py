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

_DRAFTER_NAME_KEYS = ("speculative_model", "speculative_model_dir")
_FALLBACK_MAX_CONCURRENCY = 32  # as in TensorRT-LLM


@dataclass(frozen=True)
class ModeChoice:
    """The mode that a `speculative_config` asks for, with what is needed to construct it."""

    mode_class: type[Mode]
    config: DecodingBaseConfig  # a validated instance of `mode_class.config_class`
    route: Route | None  # the drafter's checkpoint, if routing has looked for one and found it


def choose_mode(given: object, target: Checkpoint) -> ModeChoice | None:
    """Returns the mode that a `speculative_config` asks for, with its drafter's checkpoint. It reads only config files.

    `given` is a config object, one of `tensorrt_llm`'s, a dict with the YAML's keys, or None for no speculation.
    """
    if given is None:
        return None
    choice = check_config(given, lambda: target)
    kind = choice.mode_class.checkpoint_kind
    if choice.route is None and kind is not None:
        return replace(choice, route=_route_drafter(choice.config, target, kind))
    return choice


def check_config(given: object, open_target: Callable[[], Checkpoint]) -> ModeChoice:
    """Finds the mode and validates its fields. It looks at checkpoints only if the mode is not named."""
    if isinstance(given, DecodingBaseConfig):
        values = given.model_dump(include={"decoding_type", *given.model_fields_set})
    else:
        values = as_mapping(given, "speculative_config")

    detected = None
    if _normalise(values.get("decoding_type") or "AUTO") == "auto":
        detected = _detect_drafter(values, open_target)
        if detected is None:
            values = _fall_back_to_sa(values)
        else:
            values["decoding_type"] = detected.kind

    entry = _find_entry_point(values["decoding_type"])
    mode_class = entry.load()
    config = _validate(mode_class.config_class, values | {"decoding_type": entry.name})
    return ModeChoice(mode_class, config, detected)


def _detect_drafter(values: dict[str, Any], open_target: Callable[[], Checkpoint]) -> Route | None:
    """Returns the drafter that `values` name, or else the one that the target ships with, if it has one."""
    names = {key: values[key] for key in _DRAFTER_NAME_KEYS if key in values}
    config = _validate(AutoDecodingConfig, names)
    return _route_drafter(config, open_target(), requested=None)


def _route_drafter(config: DecodingBaseConfig, target: Checkpoint, requested: DrafterKind | None) -> Route | None:
    """Opens the config's `speculative_model`, if it has one, and asks routing what kind of drafter there is."""
    name = getattr(config, "speculative_model", None)
    draft = None if name is None else target.open_partner(name)
    return route(target, draft, requested)


def _fall_back_to_sa(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the SA config that AUTO stands for when there is no drafter. The user's `values` outrank its defaults."""
    defaults: dict[str, Any] = {"enable_global_pool": True}
    if not values.get("draft_len_schedule"):
        defaults["max_concurrency"] = _FALLBACK_MAX_CONCURRENCY
    return defaults | values | {"decoding_type": "SA"}


def _validate(config_class: type[DecodingBaseConfig], values: dict[str, Any]) -> DecodingBaseConfig:
    """Builds the config. Each line of an error names its key in full, as a YAML file has it."""
    try:
        return config_class(**values)
    except ConfigError as error:
        lines = [f"speculative_config.{line}" for line in str(error).splitlines()]
        raise ConfigError("\n".join(lines)) from None


def _find_entry_point(decoding_type: object) -> EntryPoint:
    entries = entry_points(group=ENTRY_POINT_GROUP)
    for entry in entries:
        if _normalise(entry.name) == _normalise(decoding_type):
            return entry
    choices = ["AUTO", *sorted(entries.names)]
    raise ConfigError(
        f"speculative_config.decoding_type: no installed mode is called {decoding_type}; "
        f"choose from {', '.join(choices)}"
    )


def _normalise(name: object) -> str:
    """Returns a mode's name in the form for comparing, in which case and underscores do not count."""
    return str(name).strip().replace("_", "").lower()
