"""The full-attention layer of Qwen3-Next and Qwen3.5, which is the layer of their MTP modules.

Sigmoids scale the attention's output and the shared expert's, and every norm has a gain of `1 + weight`.
"""

from dataclasses import replace

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import Config, read_decoder, read_gqa, ungrouped_router
from spec_exec.checkpoints.layer_spec import LayerSpec, MlpSpec, MoeSpec

MODEL_TYPES = ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")


def read_full_attention_layer(config: Config) -> DecoderSpec:
    """Returns a decoder of that one layer."""
    bias = config.attention_bias
    attention = read_gqa(config, qkv_bias=bias, output_bias=bias, qk_norm=True, partial_rope=True)
    layer = LayerSpec(attention=replace(attention, output_gate=True), mlp=_read_mlp(config))
    return replace(read_decoder(config, [layer]), norm_offset=1.0)


def _read_mlp(config: Config) -> MlpSpec | MoeSpec:
    if not getattr(config, "num_experts", 0):
        return MlpSpec(config.intermediate_size)
    return MoeSpec(
        num_experts=config.num_experts,
        moe_intermediate_size=config.moe_intermediate_size,
        router=ungrouped_router(config.num_experts_per_tok, normalise=getattr(config, "norm_topk_prob", True)),
        shared_expert_intermediate_size=config.shared_expert_intermediate_size,
        shared_expert_gate=True,
        shared_expert_name="shared_expert",
    )
