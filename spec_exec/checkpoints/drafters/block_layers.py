"""Reads the layers of a DSpark or DFlash drafter in Qwen3's style, with the settings that change what they compute."""

from dataclasses import replace

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters.block_keys import (
    LOGIT_SCALE_KEYS,
    SINK_KEYS,
    find,
    find_factor,
    find_setting,
    spellings,
)
from spec_exec.checkpoints.drafters.config import DrafterConfig


def qwen3_block_layers(config: DrafterConfig) -> DecoderSpec:
    """Returns the drafter's layers, with the scale of its embedding, and the scale and the cap of its logits."""
    _check_rotary_base(config)
    all_slide = find_setting(config, spellings("use_swa"), bool, default=False)
    window = find_setting(config, spellings("swa_window_size"), int, default=0)
    decoder = config.layers("qwen3", all_slide=all_slide, window=window or None)

    has_sinks = find_setting(config, SINK_KEYS, bool, default=False)
    value_scale = find_factor(config, spellings("attention_value_scale"))
    decoder = decoder.with_layers(
        layer.with_attention(sinks=has_sinks, sinks_name="attention_sink_bias", value_scale=value_scale)
        for layer in decoder.layers
    )

    embedding_scale = find_factor(config, spellings("input_embedding_scale"))
    logit_scale = find_factor(config, LOGIT_SCALE_KEYS)
    logit_cap = find_setting(config, spellings("final_logit_softcapping"), float, default=0.0)
    return replace(
        decoder,
        embedding_scale=None if embedding_scale == 1 else embedding_scale,
        logit_scale=None if logit_scale == 1 else logit_scale,
        logit_cap=logit_cap if logit_cap > 0 else None,
    )


def _check_rotary_base(config: DrafterConfig) -> None:
    """Refuses a second base for RoPE. Engines apply it to the context's keys, to all queries and keys, or to none."""
    second_base = find(config, spellings("backbone_rotary_base"), float)
    own_base = config.look_up("rope_parameters.rope_theta") or config.look_up("rope_theta")
    if second_base is not None and second_base.value != own_base:
        raise config.refusal(
            f"{second_base.key} is {second_base.value}, but rope_theta is {own_base}, and engines disagree on where "
            "each applies. Remove the former to draft as vLLM does, or make the two equal."
        )
