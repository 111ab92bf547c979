"""Gemma 3: mostly window layers, a norm on both sides of attention and of the MLP, and a scaled embedding."""

from dataclasses import replace

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import Config, read_decoder, read_gqa, read_head_dim, read_rope, read_windows
from spec_exec.checkpoints.layer_spec import GqaSpec, LayerNames, LayerSpec, MlpSpec


def read_gemma3(config: Config) -> DecoderSpec:
    if config.use_bidirectional_attention:
        raise ValueError("use_bidirectional_attention is set, and only a causal model can generate.")
    layers = []
    for layer_type, window in zip(config.layer_types, read_windows(config), strict=True):
        rope = read_rope(config, read_head_dim(config), layer_type=layer_type)
        bias = config.attention_bias
        attention = read_gqa(config, qkv_bias=bias, output_bias=bias, qk_norm=True, rope=rope)
        attention = replace(attention, scale=config.query_pre_attn_scalar**-0.5, window=window)
        layers.append(gemma_layer(attention, config.intermediate_size))
    return replace(read_gemma_decoder(config, layers), norm_offset=1.0)


def gemma_layer(attention: GqaSpec, intermediate_size: int) -> LayerSpec:
    """Returns the layer that Gemma 3 and 4 share."""
    return LayerSpec(
        attention=attention,
        mlp=MlpSpec(intermediate_size, activation="gelu_pytorch_tanh"),
        output_norms=True,
        names=LayerNames(mlp_norm="pre_feedforward_layernorm"),
    )


def read_gemma_decoder(config: Config, layers: list[LayerSpec]) -> DecoderSpec:
    """Returns the Gemma that has these layers."""
    if config.hidden_activation != "gelu_pytorch_tanh":
        raise ValueError(f"hidden_activation is {config.hidden_activation}, and only gelu_pytorch_tanh is supported.")
    decoder = read_decoder(config, layers)
    return replace(decoder, embedding_scale=config.hidden_size**0.5, logit_cap=config.final_logit_softcapping)
