"""Llama, and Mistral, which has a sliding window and no biases."""

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import Config, read_decoder, read_gqa, read_windows
from spec_exec.checkpoints.layer_spec import LayerSpec, MlpSpec


def read_llama(config: Config) -> DecoderSpec:
    layer = LayerSpec(
        attention=read_gqa(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias),
        mlp=MlpSpec(config.intermediate_size, bias=config.mlp_bias),
    )
    return read_decoder(config, [layer] * config.num_hidden_layers)


def read_mistral(config: Config) -> DecoderSpec:
    layer = LayerSpec(attention=read_gqa(config), mlp=MlpSpec(config.intermediate_size))
    return read_decoder(config, [layer.with_attention(window=window) for window in read_windows(config)])
