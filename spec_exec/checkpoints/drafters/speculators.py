"""Flattens the nested config.json that the speculators library exports into the form that other drafters have."""

import copy
from typing import Any

from spec_exec.checkpoints.drafters.block_keys import declared_anchor_first, find_setting, spellings
from spec_exec.checkpoints.drafters.config import DrafterConfig

_DECODER = "transformer_layer_config"  # the nested object that describes the drafter's layers
# Keys that describe only the level that they are on, and so are not lifted out of that object.
_LEVEL_KEYS = ("architectures", "model_type", "auto_map", "_name_or_path", "transformers_version")
_ALGORITHM_KEYS = ("speculators_model_type", "speculators_config.algorithm")
_FAMILIES_BY_ALGORITHM = {
    "dspark": ("qwen3",),
    "dflash": ("qwen3", "llama"),
    "dflash2": ("qwen3", "llama"),
    "eagle3": ("llama", "qwen3"),
}
_BLOCK_FLAGS = ("enable_confidence_head", "confidence_head_with_markov", "sliding_window_non_causal")


def algorithm(config: DrafterConfig) -> str | None:
    """Returns speculators' name for the kind of drafter, or None for a config that speculators did not write."""
    name = config.agreed({key: config.get(key, str) for key in _ALGORITHM_KEYS})
    if name is not None and name not in _FAMILIES_BY_ALGORITHM:
        supported = ", ".join(_FAMILIES_BY_ALGORITHM)
        raise config.refusal(f"its speculators_model_type is {name}. Use a drafter of type {supported}.")
    return name


def flatten(config: DrafterConfig) -> DrafterConfig:
    """Returns a flat copy of a speculators config. Any other config, or one flattened before, comes back unchanged.

    It also writes out the defaults that differ from a flat config's, so that they survive saving.
    """
    name = algorithm(config)
    if name is None:
        return config
    merged = _merge_decoder(config, _FAMILIES_BY_ALGORITHM[name])
    flat = DrafterConfig(copy.deepcopy(merged), config.name)

    if name == "eagle3":
        flat.raw["norm_before_residual"] = flat.get("norm_before_residual", bool, default=True)
        return flat

    layer_ids = _target_layer_ids(flat)
    _check_spellings_agree(flat)
    non_causal = find_setting(flat, spellings("sliding_window_non_causal"), bool, default=name == "dflash2")
    flat.raw.update(
        model_type="qwen3",
        target_layer_ids=layer_ids,
        # Exports that lack this key predate the layout in which the anchor's row drafts.
        sample_from_anchor=bool(declared_anchor_first(flat)),
        sliding_window_non_causal=non_causal,
    )
    return flat


def _merge_decoder(config: DrafterConfig, families: tuple[str, ...]) -> dict[str, Any]:
    """Returns the config's keys, with those that describe its layers lifted to the top level."""
    decoder = config.get(_DECODER, dict)
    if decoder is None:
        return config.raw
    if config.raw.get("text_config") is not None:
        raise config.refusal(f"text_config conflicts with {_DECODER}. Remove the wrong one.")
    family = decoder.get("model_type")
    if family not in families:
        raise config.refusal(f"{_DECODER}.model_type is {family}, but must be {' or '.join(families)}.")

    merged = {key: value for key, value in config.raw.items() if key != _DECODER}
    merged["model_type"] = family
    for key, value in decoder.items():
        if key not in _LEVEL_KEYS:
            merged[key] = config.agreed({key: config.raw.get(key), f"{_DECODER}.{key}": value})
    return merged


def _target_layer_ids(flat: DrafterConfig) -> list[int] | None:
    """Returns the target layers whose outputs a block drafter reads.

    speculators lists the layers whose inputs it reads, so each of its ids is one higher.
    """
    stated: dict[str, list[int] | None] = {}
    input_ids = flat.layer_ids("aux_hidden_state_layer_ids")
    if input_ids is not None:
        stated["aux_hidden_state_layer_ids"] = [layer - 1 for layer in input_ids]
    for key in spellings("target_layer_ids"):
        stated[key] = flat.layer_ids(key)
    return flat.agreed(stated)


def _check_spellings_agree(flat: DrafterConfig) -> None:
    """Refuses a block drafter's config that gives one setting different values under two spellings."""
    for setting in ("mask_token_id", "markov_rank"):
        flat.agreed({key: flat.get(key, int) for key in spellings(setting)})

    head_types = {key: flat.get(key, str) for key in spellings("markov_head_type")}
    flat.agreed({key: name.lower() for key, name in head_types.items() if name is not None})

    # `dspark_block_size` counts the block's drafts, which may be fewer than its rows.
    flat.agreed({key: flat.get(key, int) for key in spellings("block_size") if key != "dspark_block_size"})

    for flag in _BLOCK_FLAGS:
        flat.agreed({key: flat.get(key, bool) for key in spellings(flag)})
