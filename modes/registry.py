"""Turns a `speculative_config` into a mode. Built-in modes are found the same way as a third party's."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from spec_exec.checkpoints.drafters.mtp import can_read_mtp
from spec_exec.checkpoints.drafters.routing import DrafterKind, Route, route, route_to_own_copy
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.config.draft_words import DraftWord, draft_word
from spec_exec.config.drafters import NeuralDecodingConfig
from spec_exec.config.options import as_mapping
from spec_exec.config.speculative import AutoDecodingConfig, DecodingBaseConfig, NGramDecodingConfig, SADecodingConfig
from spec_exec.errors import CheckpointError, ConfigError
from spec_exec.modes.interface import Mode

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "spec_exec.modes"

_DRAFTER_NAME_KEYS = ("speculative_model", "speculative_model_dir")
_FALLBACK_MAX_CONCURRENCY = 32  # as in TensorRT-LLM
# The keys that every neural drafter has. AUTO cannot know beforehand that they will find none to apply to.
_NEURAL_KEYS = NeuralDecodingConfig.model_fields.keys() - AutoDecodingConfig.model_fields.keys()


class UnlistedModeConfig(DecodingBaseConfig):
    """The config of a mode that has no entry point, because it serves another part of spec_exec and not its users."""

    mode_class: type[Mode]


@dataclass(frozen=True)
class ModeChoice:
    """The mode that a `speculative_config` asks for, with what is needed to construct it."""

    mode_class: type[Mode]
    config: DecodingBaseConfig  # a validated instance of `mode_class.config_class`
    route: Route | None  # the drafter's checkpoint, if routing has looked for one and found it
    is_automatic: bool = False  # the user asked for whatever works, which may be nothing

    @property
    def is_whole_model(self) -> bool:
        """Whether the drafter is a language model in its own right."""
        return self.route is not None and self.route.kind is DrafterKind.LANGUAGE_MODEL

    @property
    def drafts_itself(self) -> bool:
        """Whether the drafter is a quantised copy of the target."""
        return self.is_whole_model and draft_word(getattr(self.config, "speculative_model", None)) is DraftWord.SELF

    @property
    def is_lookup(self) -> bool:
        """Whether repeats in the text are the only source of drafts."""
        return isinstance(self.config, SADecodingConfig | NGramDecodingConfig)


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
    if isinstance(given, UnlistedModeConfig):
        return ModeChoice(given.mode_class, given, route=None)
    if isinstance(given, DecodingBaseConfig):
        values = given.model_dump(include={"decoding_type", *given.model_fields_set})
    else:
        values = as_mapping(given, "speculative_config")

    word = draft_word(_drafter_name(values))
    is_automatic = _asks_for_whatever_works(values)
    if is_automatic or (word is DraftWord.LOOKUP and _requested_mode(values) in ("auto", "sa", "ngram")):
        values = _without_drafter_name(values)

    detected = None
    if _requested_mode(values) == "auto":
        if word is DraftWord.LOOKUP:
            values["decoding_type"] = "SA"
        else:
            detected = own_drafter(open_target()) if is_automatic else _detect_drafter(values, open_target)
            values = _fall_back_to_sa(values) if detected is None else values | {"decoding_type": detected.kind}

    entry = _find_entry_point(values["decoding_type"])
    mode_class = entry.load()
    config = _validate(mode_class.config_class, values | {"decoding_type": entry.name})
    return ModeChoice(mode_class, config, detected, is_automatic)


def own_drafter(target: Checkpoint) -> Route | None:
    """Returns the drafter that a target ships with, unless it has none, lacks its weights or has an unknown layout."""
    found = route(target, draft=None)
    if found is not None and found.kind is DrafterKind.MTP and not can_read_mtp(found.config):
        return None
    return found


def _asks_for_whatever_works(values: dict[str, Any]) -> bool:
    """Returns whether the config says `speculative_model: auto`, or `decoding_type: AUTO` and names no drafter."""
    name = _drafter_name(values)
    if name is None:
        return _normalise(values.get("decoding_type")) == "auto"
    return draft_word(name) is DraftWord.AUTO and _requested_mode(values) == "auto"


def _requested_mode(values: dict[str, Any]) -> str:
    return _normalise(values.get("decoding_type") or "AUTO")


def _drafter_name(values: dict[str, Any]) -> object:
    """Returns the `speculative_model`, under either spelling, or None. It has yet to be validated."""
    return next((values[key] for key in _DRAFTER_NAME_KEYS if values.get(key) is not None), None)


def _without_drafter_name(values: dict[str, Any]) -> dict[str, Any]:
    _validate_drafter_name(values)
    return {key: value for key, value in values.items() if key not in _DRAFTER_NAME_KEYS}


def _validate_drafter_name(values: dict[str, Any]) -> DecodingBaseConfig:
    """Returns a config that has only the `speculative_model` of `values`, whose two spellings must agree."""
    names = {key: values[key] for key in _DRAFTER_NAME_KEYS if key in values}
    return _validate(AutoDecodingConfig, names)


def _detect_drafter(values: dict[str, Any], open_target: Callable[[], Checkpoint]) -> Route | None:
    """Returns the drafter that `values` name, or else the one that the target ships with, if it has one."""
    config = _validate_drafter_name(values)
    return _route_drafter(config, open_target(), requested=None)


def _route_drafter(config: DecodingBaseConfig, target: Checkpoint, requested: DrafterKind | None) -> Route | None:
    """Opens the config's `speculative_model`, if it has one, and asks routing what kind of drafter there is."""
    name = getattr(config, "speculative_model", None)
    if name is None:
        return route(target, None, requested)
    word = draft_word(name)
    if word is None:
        return route(target, _open_drafter(target, name), requested)
    if word is not DraftWord.SELF:
        raise ConfigError(
            f"speculative_config.speculative_model: {word} picks the mode itself, so it contradicts "
            f"decoding_type {config.decoding_type}; remove one of the two"
        )
    if requested in (None, DrafterKind.LANGUAGE_MODEL):
        return route_to_own_copy(target)
    return route(target, None, requested)  # such as the target's own MTP layers


def _open_drafter(target: Checkpoint, name: str) -> Checkpoint:
    """Opens the drafter that a user named. A single word that leads to none may have been meant as a `DraftWord`."""
    try:
        return target.open_partner(name)
    except CheckpointError as error:
        if not str(name).isalpha() or Path(name).exists():
            raise
        raise CheckpointError(f"{error} To draft with no second model, use one of {', '.join(DraftWord)}.") from None


def _fall_back_to_sa(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the SA config that AUTO stands for when there is no drafter. The user's `values` outrank its defaults."""
    idle_keys = [key for key in values if key in _NEURAL_KEYS]
    if idle_keys:
        logger.warning("The model has no drafter of its own, so these have no effect: %s.", ", ".join(idle_keys))
    kept = {key: value for key, value in values.items() if key not in idle_keys}

    defaults: dict[str, Any] = {"enable_global_pool": True}
    if not values.get("draft_len_schedule"):
        defaults["max_concurrency"] = _FALLBACK_MAX_CONCURRENCY
    return defaults | kept | {"decoding_type": "SA"}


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
