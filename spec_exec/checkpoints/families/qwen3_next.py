"""Qwen3-Next, Qwen3.5 and Qwen3.6: three gated DeltaNet layers for each one of full attention.

Sigmoids scale the attention's output and the shared expert's, and a norm's gain is `1 + weight`. An MTP module has one
layer of full attention.
"""

from dataclasses import replace

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import (
    Config,
    check_router,
    read_decoder,
    read_gqa,
    read_partial_rope,
    ungrouped_router,
)
from spec_exec.checkpoints.layer_spec import NO_ROPE, DeltaNetSpec, LayerNames, LayerSpec, MlpSpec, MoeSpec

MODEL_TYPES = ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")


def read_qwen3_next(config: Config) -> DecoderSpec:
    layers_by_type = {"full_attention": _read_full_layer(config), "linear_attention": _read_linear_layer(config)}
    layers = []
    for index, layer_type in enumerate(config.layer_types):
        layer = layers_by_type[layer_type]
        if config.model_type == "qwen3_next" and not _is_sparse(config, index):
            layer = replace(layer, mlp=MlpSpec(config.intermediate_size))
        layers.append(layer)
    return replace(read_decoder(config, layers), norm_offset=1.0, other_parts=("mtp.",))


def read_full_attention_layer(config: Config) -> DecoderSpec:
    """Returns a decoder of the one layer that an MTP module has."""
    return replace(read_decoder(config, [_read_full_layer(config)]), norm_offset=1.0)


def _read_full_layer(config: Config) -> LayerSpec:
    bias = config.attention_bias
    attention = read_gqa(config, qkv_bias=bias, output_bias=bias, qk_norm=True, rope=read_partial_rope(config))
    return LayerSpec(attention=replace(attention, output_gate=True), mlp=_read_mlp(config))


def _read_linear_layer(config: Config) -> LayerSpec:
    gate_type = getattr(config, "output_gate_type", "silu")
    if gate_type not in ("silu", "swish"):
        raise ValueError(f"output_gate_type is {gate_type}, and only silu is supported.")
    if config.linear_num_value_heads % config.linear_num_key_heads != 0:
        raise ValueError("linear_num_key_heads must divide linear_num_value_heads.")
    delta_net = DeltaNetSpec(
        num_attention_heads=config.linear_num_value_heads,
        num_key_value_heads=config.linear_num_key_heads,
        head_dim=config.linear_key_head_dim,
        scale=config.linear_key_head_dim**-0.5,
        rope=NO_ROPE,
        value_head_dim=config.linear_value_head_dim,
        conv_kernel_size=config.linear_conv_kernel_dim,
        is_fused=config.model_type == "qwen3_next",
    )
    return LayerSpec(attention=delta_net, mlp=_read_mlp(config), names=LayerNames(attention="linear_attn"))


def _is_sparse(config: Config, index: int) -> bool:
    return (index + 1) % config.decoder_sparse_step == 0 and index not in config.mlp_only_layers


def _read_mlp(config: Config) -> MlpSpec | MoeSpec:
    if not getattr(config, "num_experts", 0):
        return MlpSpec(config.intermediate_size)
    normalises = config.model_type != "qwen3_next" or bool(config.norm_topk_prob)
    router = ungrouped_router(config.num_experts_per_tok, normalise=normalises)
    check_router(router, config.num_experts)
    return MoeSpec(
        num_experts=config.num_experts,
        moe_intermediate_size=config.moe_intermediate_size,
        router=router,
        shared_expert_intermediate_size=config.shared_expert_intermediate_size,
        shared_expert_gate=True,
        shared_expert_name="shared_expert",
    )
