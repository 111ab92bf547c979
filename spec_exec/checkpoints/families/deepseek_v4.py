"""DeepSeek-V4: window and compressed attention, experts that clamp their SwiGLU, and hyper-connections around both."""

from dataclasses import replace

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.families.common import (
    Config,
    check_router,
    check_sizes,
    read_decoder,
    read_indexer,
    read_rope,
    ungrouped_router,
)
from spec_exec.checkpoints.layer_spec import HyperConnectionSpec, LayerNames, LayerSpec, MoeSpec
from spec_exec.checkpoints.sparse_spec import CompressorSpec, SharedKvSpec
from spec_exec.kernels.combinations import Combination, Formula

MODEL_TYPES = ("deepseek_v4", "deepseek_ref")  # the second is what SGLang's copies say

_NAMES = LayerNames(attention_norm="attn_norm", attention="attn", mlp_norm="ffn_norm", mlp="ffn")
# From transformers' names for tensors to DeepSeek's own. What it saves has some or all of the former.
RESPELLINGS = (
    (r"^embed_tokens\.", "embed."),
    (r"^lm_head\.", "head."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn", "attn"),
    (r"\.mlp\.", ".ffn."),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    (r"compressor\.indexer\.(scorer\.)?(weights_proj|q_b_proj)", r"indexer.\2"),
    (r"compressor\.indexer\.", "indexer.compressor."),
    (r"compressor\.kv_norm", "compressor.norm"),
    (r"compressor\.gate_proj", "compressor.wgate"),
    ("position_bias", "ape"),
    (r"\.([qo]_[ab]|kv)_proj", r".w\1"),
    ("q_a_norm", "q_norm"),
    ("sinks", "attn_sink"),
    ("e_score_correction_bias", "bias"),
    (r"gate_proj\.", "w1."),
    (r"down_proj\.", "w2."),
    (r"\.up_proj\.", ".w3."),
)
_SLIDING = "sliding_attention"
_INDEXED = "compressed_sparse_attention"


def read_deepseek_v4(config: Config) -> DecoderSpec:
    kinds = zip(config.layer_types, config.mlp_layer_types, strict=True)
    layers = [_read_layer(config, layer_type, is_hashed=mlp_type == "hash_moe") for layer_type, mlp_type in kinds]
    return replace(
        read_decoder(config, layers),
        embedding_name="embed",
        head_name="head",
        respellings=RESPELLINGS,
        num_mtp_layers=0,  # none is numbered after the model's own layers, as in DeepSeek-V3
        other_parts=("mtp.",),
    )


def read_sliding_layers(config: Config, num_layers: int) -> DecoderSpec:
    """Returns a decoder of layers with learned routing and no compressor, which both its drafters have."""
    return read_decoder(config, [_read_layer(config, _SLIDING, is_hashed=False)] * num_layers)


def _read_layer(config: Config, layer_type: str, *, is_hashed: bool) -> LayerSpec:
    check_sizes(config, "sliding_window", "q_lora_rank", "o_groups", "o_lora_rank", "hc_mult", "hc_sinkhorn_iters")
    return LayerSpec(
        attention=_read_attention(config, layer_type),
        mlp=_read_moe(config, is_hashed=is_hashed),
        hyper_connections=HyperConnectionSpec(
            hc_mult=config.hc_mult, hc_sinkhorn_iters=config.hc_sinkhorn_iters, hc_eps=config.hc_eps
        ),
        names=_NAMES,
    )


def _read_attention(config: Config, layer_type: str) -> SharedKvSpec:
    rope_name = "main" if layer_type == _SLIDING else "compress"
    rope = replace(read_rope(config, config.head_dim, may_be_partial=True, layer_type=rope_name), interleaved=True)
    compressor = None
    if layer_type != _SLIDING:
        ratio = config.compress_rates[layer_type]
        if ratio < 1:
            raise ValueError(f"compress_rates should be at least 1, but is {ratio} for {layer_type}.")
        compressor = CompressorSpec(ratio=ratio, overlaps=layer_type == _INDEXED)
    indexer = read_indexer(config, rope) if layer_type == _INDEXED else None
    return SharedKvSpec(
        num_attention_heads=config.num_attention_heads,
        num_key_value_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        scale=config.head_dim**-0.5,
        rope=rope,
        window=config.sliding_window,
        q_lora_rank=config.q_lora_rank,
        o_groups=config.o_groups,
        o_lora_rank=config.o_lora_rank,
        compressor=compressor,
        indexer=indexer,
    )


def _read_moe(config: Config, *, is_hashed: bool) -> MoeSpec:
    if config.scoring_func != "sqrtsoftplus":
        raise ValueError(f"scoring_func is {config.scoring_func}, and only sqrtsoftplus is supported.")
    if config.mlp_bias:
        raise ValueError("mlp_bias is set, which is not supported.")
    router = ungrouped_router(config.num_experts_per_tok, normalise=True, scale=config.routed_scaling_factor)
    check_router(router, config.n_routed_experts)
    return MoeSpec(
        num_experts=config.n_routed_experts,
        moe_intermediate_size=config.moe_intermediate_size,
        router=replace(router, sqrt_softplus=True),
        is_hashed=is_hashed,
        shared_expert_intermediate_size=config.moe_intermediate_size,
        activation=Combination(Formula.SWIGLU, config.swiglu_limit),
        score_bias_name="gate.bias",
        projections=("w1", "w3", "w2"),
    )
