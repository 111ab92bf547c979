"""DeepSeek-V4's sliding layer with learned routing and no compressor, which is the layer of both its drafters."""

import torch

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import Config, read_decoder, ungrouped_router
from spec_exec.checkpoints.layer_spec import (
    ClampedMoeSpec,
    HyperConnectionSpec,
    LayerNames,
    LayerSpec,
    RopeSpec,
    SharedKvSpec,
)

_NAMES = LayerNames(attention_norm="attn_norm", attention="attn", mlp_norm="ffn_norm", mlp="ffn")


def read_sliding_layers(config: Config, num_layers: int) -> DecoderSpec:
    """Returns a decoder that has this many of those layers."""
    hyper_connections = HyperConnectionSpec(
        hc_mult=config.hc_mult, hc_sinkhorn_iters=config.hc_sinkhorn_iters, hc_eps=config.hc_eps
    )
    layer = LayerSpec(
        attention=_read_attention(config), mlp=_read_moe(config), hyper_connections=hyper_connections, names=_NAMES
    )
    return read_decoder(config, [layer] * num_layers)


def _read_attention(config: Config) -> SharedKvSpec:
    rotary_dim = config.qk_rope_head_dim
    exponents = torch.arange(0, rotary_dim, 2).float() / rotary_dim
    inv_freq = config.rope_parameters["main"]["rope_theta"] ** -exponents
    return SharedKvSpec(
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        scale=config.head_dim**-0.5,
        rope=RopeSpec(tuple(inv_freq.tolist()), interleaved=True),
        window=config.sliding_window,
        q_lora_rank=config.q_lora_rank,
        o_groups=config.o_groups,
        o_lora_rank=config.o_lora_rank,
    )


def _read_moe(config: Config) -> ClampedMoeSpec:
    if config.scoring_func != "sqrtsoftplus":
        raise ValueError(f"scoring_func is {config.scoring_func}, and a drafter supports only sqrtsoftplus.")
    return ClampedMoeSpec(
        num_experts=config.n_routed_experts,
        moe_intermediate_size=config.moe_intermediate_size,
        router=ungrouped_router(config.num_experts_per_tok, normalise=True, scale=config.routed_scaling_factor),
        shared_expert_intermediate_size=config.moe_intermediate_size,
        swiglu_limit=config.swiglu_limit,
    )
