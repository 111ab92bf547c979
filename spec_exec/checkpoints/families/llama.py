"""Llama, and two families that change little of it: SmolLM3 has layers without RoPE, and Granite four constants."""

from dataclasses import replace

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import Config, read_decoder, read_gqa, read_windows
from spec_exec.checkpoints.layer_spec import NO_ROPE, LayerSpec, MlpSpec


def read_llama(config: Config) -> DecoderSpec:
    return read_decoder(config, [_read_layer(config)] * config.num_hidden_layers)


def read_smollm3(config: Config) -> DecoderSpec:
    layer = _read_layer(config)
    layers = []
    for index, window in enumerate(read_windows(config)):
        rope = layer.attention.rope if config.no_rope_layers[index] else NO_ROPE  # despite its name, 1 means RoPE
        layers.append(layer.with_attention(rope=rope, window=window))
    return read_decoder(config, layers)


def read_granite(config: Config) -> DecoderSpec:
    layer = _read_layer(config).with_attention(scale=config.attention_multiplier)
    layer = replace(layer, residual_scale=config.residual_multiplier)
    decoder = read_decoder(config, [layer] * config.num_hidden_layers)
    return replace(decoder, embedding_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling)


def _read_layer(config: Config) -> LayerSpec:
    return LayerSpec(
        attention=read_gqa(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias),
        mlp=MlpSpec(config.intermediate_size, bias=config.mlp_bias),
    )
