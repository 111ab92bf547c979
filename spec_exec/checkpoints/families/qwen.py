"""Qwen2, whose QKV projection has a bias, and Qwen3 and Qwen3-MoE, which normalise their queries and keys.

Qwen3-VL's language models are the latter two. Their RoPE has three axes, which for text are all the token's position.
"""

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import (
    Config,
    check_router,
    read_decoder,
    read_gqa,
    read_windows,
    ungrouped_router,
)
from spec_exec.checkpoints.layer_spec import GqaSpec, LayerSpec, MlpSpec, MoeSpec


def read_qwen2(config: Config) -> DecoderSpec:
    layer = LayerSpec(attention=read_gqa(config, qkv_bias=True), mlp=MlpSpec(config.intermediate_size))
    return read_decoder(config, [layer.with_attention(window=window) for window in read_windows(config)])


def read_qwen3(config: Config) -> DecoderSpec:
    layer = LayerSpec(attention=_read_qwen3_attention(config), mlp=MlpSpec(config.intermediate_size))
    return read_decoder(config, [layer.with_attention(window=window) for window in read_windows(config)])


def read_qwen3_moe(config: Config) -> DecoderSpec:
    attention = _read_qwen3_attention(config)
    normalises = config.model_type == "qwen3_vl_moe_text" or bool(config.norm_topk_prob)
    router = ungrouped_router(config.num_experts_per_tok, normalise=normalises)
    check_router(router, config.num_experts)
    moe = MoeSpec(num_experts=config.num_experts, moe_intermediate_size=config.moe_intermediate_size, router=router)
    dense = MlpSpec(config.intermediate_size)

    layers = []
    for index, window in enumerate(read_windows(config)):
        is_sparse = (index + 1) % config.decoder_sparse_step == 0 and index not in config.mlp_only_layers
        layer = LayerSpec(attention=attention, mlp=moe if is_sparse else dense)
        layers.append(layer.with_attention(window=window))
    return read_decoder(config, layers)


def _read_qwen3_attention(config: Config) -> GqaSpec:
    return read_gqa(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias, qk_norm=True)
