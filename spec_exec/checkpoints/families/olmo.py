"""OLMo 2 and 3, which normalise the outputs of attention and of the MLP, and not their inputs."""

from dataclasses import replace

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import Config, read_decoder, read_gqa, read_head_dim, read_rope, read_windows
from spec_exec.checkpoints.layer_spec import LayerSpec, MlpSpec


def read_olmo2(config: Config) -> DecoderSpec:
    layers = []
    for window in read_windows(config):
        rope = read_rope(config, read_head_dim(config), layer_type="sliding_attention" if window else "full_attention")
        attention = read_gqa(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias, rope=rope)
        layer = LayerSpec(
            attention=replace(attention, whole_qk_norm=True, window=window),
            mlp=MlpSpec(config.intermediate_size),
            input_norms=False,
            output_norms=True,
        )
        layers.append(layer)
    return read_decoder(config, layers)
