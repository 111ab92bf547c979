"""gpt-oss: attention with sinks, in which window layers and full ones alternate, and experts with biases."""

from dataclasses import replace

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import (
    Config,
    check_router,
    read_decoder,
    read_gqa,
    read_windows,
    ungrouped_router,
)
from spec_exec.checkpoints.layer_spec import LayerSpec, MoeSpec
from spec_exec.kernels.combinations import GPT_OSS_SHARPNESS, Combination, Formula


def read_gpt_oss(config: Config) -> DecoderSpec:
    if getattr(config, "swiglu_alpha", GPT_OSS_SHARPNESS) != GPT_OSS_SHARPNESS:
        raise ValueError(f"swiglu_alpha is {config.swiglu_alpha}, and only {GPT_OSS_SHARPNESS} is supported.")
    router = ungrouped_router(config.num_experts_per_tok, normalise=True)
    check_router(router, config.num_local_experts)
    moe = MoeSpec(
        num_experts=config.num_local_experts,
        moe_intermediate_size=config.intermediate_size,
        router=router,
        activation=Combination(Formula.SHIFTED_SWIGLU, getattr(config, "swiglu_limit", 7.0)),
        bias=True,
        interleaves_gate_up=True,
        router_name="router",
    )
    attention = read_gqa(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
    layer = LayerSpec(attention=replace(attention, sinks=True), mlp=moe)
    return read_decoder(config, [layer.with_attention(window=window) for window in read_windows(config)])
