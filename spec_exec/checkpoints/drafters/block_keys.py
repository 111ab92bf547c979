"""The keys under which a config.json may spell each setting of a block drafter (DSpark or DFlash)."""

import logging
from typing import Generic, NamedTuple, TypeVar

from spec_exec.checkpoints.drafters.config import DrafterConfig

logger = logging.getLogger(__name__)

T = TypeVar("T")

SECTIONS = ("dspark_config", "dflash_config")  # the objects within config.json that may hold the settings


class Found(NamedTuple, Generic[T]):
    """A setting, and the key under which config.json has it."""

    key: str
    value: T


def spellings(key: str) -> list[str]:
    """Returns every key that may hold the setting `key`, in the order in which TensorRT-LLM looks for them."""
    nested = [f"{section}.{key}" for section in SECTIONS]
    prefixed = "dspark_noise_token_id" if key == "mask_token_id" else f"dspark_{key}"
    return [*nested, prefixed, key]


# The settings that exporters have given more than one name.
CAUSAL_KEYS = ["is_causal", *spellings("causal"), *spellings("causal_head")]
SINK_KEYS = [*spellings("attention_sink_bias"), "add_swa_attention_sink_bias"]
CONFIDENCE_KEYS = [*spellings("enable_confidence_head"), *spellings("use_confidence_head")]
LOGIT_SCALE_KEYS = [*spellings("output_multiplier"), "logit_scale"]


def find(config: DrafterConfig, keys: list[str], kind: type[T]) -> Found[T] | None:
    """Returns the first of `keys` that is set, and warns of any later one that disagrees with it."""
    first = None
    for key in keys:
        value = config.get(key, kind)
        if value is None:
            continue
        if first is None:
            first = Found(key, value)
        elif value != first.value:
            logger.warning("In %s, %s (%s) outranks %s (%s).", config.name, first.key, first.value, key, value)
    return first


def find_setting(config: DrafterConfig, keys: list[str], kind: type[T], default: T) -> T:
    """Returns the value of the first of `keys` that is set, or else `default`."""
    found = find(config, keys, kind)
    return default if found is None else found.value


def find_factor(config: DrafterConfig, keys: list[str]) -> float:
    """Returns the positive number that the first of `keys` multiplies something by, or 1 if none is set."""
    found = find(config, keys, float)
    return 1.0 if found is None else config.factor(found.key)


def projector_type(config: DrafterConfig) -> str | None:
    """Returns the name of the head that follows the backbone, in a config that gives one."""
    found = find(config, spellings("projector_type"), str)
    return None if found is None else found.value.lower()


def declared_anchor_first(config: DrafterConfig) -> bool | None:
    """Returns whether the anchor's own row of the block yields the first draft, or None if the config does not say."""
    keys = [*spellings("sample_from_anchor"), *spellings("shift_label")]
    stated = {key: config.get(key, bool) for key in keys}
    anchor_drafts_nothing = config.get("dspark_bonus_anchor", bool)
    if anchor_drafts_nothing is not None:
        stated["dspark_bonus_anchor"] = not anchor_drafts_nothing
    return config.agreed(stated)
