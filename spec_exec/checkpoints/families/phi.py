"""Phi-3 and Phi-4: Llama with its projections stored fused, and perhaps a partial RoPE or LongRoPE."""

from dataclasses import replace

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import Config, read_decoder, read_gqa, read_head_dim, read_rope
from spec_exec.checkpoints.layer_spec import LayerSpec, MlpSpec


def read_phi3(config: Config) -> DecoderSpec:
    rope = read_rope(config, read_head_dim(config), may_be_partial=True, is_short=True)
    attention = replace(read_gqa(config, rope=rope), is_fused=True, window=config.sliding_window)
    layer = LayerSpec(attention=attention, mlp=MlpSpec(config.intermediate_size, is_fused=True))
    decoder = read_decoder(config, [layer] * config.num_hidden_layers)
    if config.rope_parameters.get("rope_type") != "longrope":
        return decoder
    # A longer text would change the rotation of all its positions, so a token would depend on what follows it.
    return replace(decoder, max_positions=config.rope_parameters["original_max_position_embeddings"])
