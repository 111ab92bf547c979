"""DeepSeek-V3: multi-head latent attention, a few dense layers and then experts, and MTP modules after the last."""

import math
from dataclasses import replace

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import Config, check_router, read_decoder, read_head_dim, read_rope
from spec_exec.checkpoints.layer_spec import AttentionSpec, LayerSpec, MlaSpec, MlpSpec, MoeSpec
from spec_exec.kernels import Router

_LATENT_NORM_EPS = 1e-6  # whatever `rms_norm_eps` says


def read_deepseek_v3(config: Config) -> DecoderSpec:
    return read_moe_decoder(config, read_mla(config, interleaved=bool(config.rope_interleave)))


def read_mla(config: Config, *, interleaved: bool) -> MlaSpec:
    qk_rope_head_dim = read_head_dim(config)
    rope = read_rope(config, qk_rope_head_dim)
    return MlaSpec(
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=config.num_key_value_heads,
        head_dim=qk_rope_head_dim,
        scale=_attention_scale(config),
        rope=replace(rope, interleaved=interleaved),
        q_lora_rank=config.q_lora_rank,
        kv_lora_rank=config.kv_lora_rank,
        qk_nope_head_dim=config.qk_nope_head_dim,
        v_head_dim=config.v_head_dim,
        norm_eps=_LATENT_NORM_EPS,
        bias=config.attention_bias,
    )


def read_moe_decoder(config: Config, attention: AttentionSpec) -> DecoderSpec:
    """Returns a decoder whose first `first_k_dense_replace` layers are dense. The rest, and MTP's, have experts."""
    dense = LayerSpec(attention=attention, mlp=MlpSpec(config.intermediate_size))
    sparse = LayerSpec(attention=attention, mlp=read_moe(config))
    num_dense = config.first_k_dense_replace or 0
    layers = [dense if index < num_dense else sparse for index in range(config.num_hidden_layers)]
    return read_decoder(config, layers, mtp_layer=sparse)


def read_moe(config: Config) -> MoeSpec:
    scoring_func = getattr(config, "scoring_func", "sigmoid")
    if scoring_func != "sigmoid":
        raise ValueError(f"scoring_func is {scoring_func}, and only sigmoid is supported.")
    router = Router(
        top_k=config.num_experts_per_tok,
        num_groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
        sigmoid=True,
        bias=None,
        normalise=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
    )
    check_router(router, config.n_routed_experts)
    return MoeSpec(
        num_experts=config.n_routed_experts,
        moe_intermediate_size=config.moe_intermediate_size,
        router=router,
        shared_expert_intermediate_size=config.moe_intermediate_size * (config.n_shared_experts or 0),
    )


def _attention_scale(config: Config) -> float:
    """Returns the scale of the scores. YaRN's correction applies to whole scores, not only to their rotary part."""
    rope = config.rope_parameters
    scale = float(config.qk_head_dim**-0.5)
    if rope.get("rope_type", "default") == "default" or rope["factor"] <= 1:
        return scale
    mscale = 1 + 0.1 * float(rope.get("mscale_all_dim") or 0) * math.log(rope["factor"])
    return scale * mscale**2
