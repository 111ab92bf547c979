"""Flattens the nested config of the speculators library. A flattened config passes through again unchanged."""

import copy
from typing import Any

from spec_exec.checkpoints.drafters.block_keys import declared_anchor_first, spellings
from spec_exec.checkpoints.drafters.config import DrafterConfig

_DECODER = "transformer_layer_config"
_DESCRIBES_ITS_OWN_LEVEL = ("architectures", "model_type", "auto_map", "_name_or_path", "transformers_version")
_FAMILIES = {"dspark": ("qwen3",), "dflash": ("qwen3", "llama"), "eagle3": ("llama", "qwen3")}
_BLOCK_FLAGS = ("enable_confidence_head", "confidence_head_with_markov", "sliding_window_non_causal")


def algorithm(config: DrafterConfig) -> str | None:
    """`None` for a config that is not speculators'."""
    name = config.agreed(
        {key: config.get(key, str) for key in ("speculators_model_type", "speculators_config.algorithm")}
    )
    if name is not None and name not in _FAMILIES:
        raise config.refusal(f"its speculators_model_type is {name}. Use a drafter of type {', '.join(_FAMILIES)}.")
    return name


def flatten(config: DrafterConfig) -> DrafterConfig:
    """Also writes out the defaults that differ from a flat config's, so that they survive saving."""
    if (name := algorithm(config)) is None:
        return config
    flat = DrafterConfig(copy.deepcopy(_merge_decoder(config, _FAMILIES[name])), config.name)
    if name == "eagle3":
        flat.raw["norm_before_residual"] = flat.get("norm_before_residual", bool, True)
        return flat

    taps = flat.layer_ids("aux_hidden_state_layer_ids")
    outputs = {"aux_hidden_state_layer_ids": taps and [tap - 1 for tap in taps]}
    ids = flat.agreed(outputs | {key: flat.layer_ids(key) for key in spellings("target_layer_ids")})
    for key, kind in {"mask_token_id": int, "markov_rank": int, "markov_head_type": str}.items():
        claims = {spelling: flat.get(spelling, kind) for spelling in spellings(key)}
        flat.agreed(
            {spelling: value.lower() if isinstance(value, str) else value for spelling, value in claims.items()}
        )
    flat.agreed({key: flat.get(key, int) for key in spellings("block_size") if key != "dspark_block_size"})
    for flag in _BLOCK_FLAGS:
        flat.agreed({key: flat.get(key, bool) for key in spellings(flag)})
    flat.raw.update(
        model_type="qwen3",
        target_layer_ids=ids,
        sample_from_anchor=bool(declared_anchor_first(flat)),  # exports without the key predate the other layout
        sliding_window_non_causal=flat.get("sliding_window_non_causal", bool, False),
    )
    return flat


def _merge_decoder(config: DrafterConfig, families: tuple[str, ...]) -> dict[str, Any]:
    if (decoder := config.get(_DECODER, dict)) is None:
        return config.raw
    if config.raw.get("text_config") is not None:
        raise config.refusal(f"text_config conflicts with {_DECODER}. Remove the wrong one.")
    if (family := decoder.get("model_type")) not in families:
        raise config.refusal(f"{_DECODER}.model_type is {family}, but must be {' or '.join(families)}.")
    merged = {key: value for key, value in config.raw.items() if key != _DECODER} | {"model_type": family}
    for key, value in decoder.items():
        if key not in _DESCRIBES_ITS_OWN_LEVEL:
            merged[key] = config.agreed({key: config.raw.get(key), f"{_DECODER}.{key}": value})
    return merged
