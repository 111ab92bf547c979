"""The layers of drafters that follow a family without native code: Gemma 4, Qwen3-Next, DeepSeek-V4 and Kimi K3."""

from dataclasses import replace
from typing import Any

import torch

from spec_exec.checkpoints.decoder_spec import DecoderSpec, ExpertSpec, GemmaSpec, StreamSpec, read_rope
from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.target_spec import MODEL_DTYPES
from spec_exec.checkpoints.transformers_config import parse_config, reading_config
from spec_exec.kernels import Router

GATED_FAMILIES = ("qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_GEMMA_SHARED_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("rms_norm_eps", "attention_bias", "dtype", "torch_dtype"),
)
_K3_REFUSED = ("mla_use_nope", "mla_use_output_gate", "mla_use_qk_norm", "dspark_bonus_anchor")


def gemma_layers(config: DrafterConfig) -> DecoderSpec:
    """All are of Gemma's global kind, whatever `layer_types` and `sliding_window` say."""
    for key in ("enable_moe_block", "hidden_size_per_layer_input"):
        if config.raw.get(key):
            raise config.refusal(f"{key} is {config.raw[key]}, which a drafter cannot have. Use a dense one.")
    if (activation := config.get("hidden_activation", str, "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise config.refusal(f"hidden_activation is {activation}, and only gelu_pytorch_tanh is supported.")
    rope = config.get("rope_parameters.full_attention", dict)
    value_is_key = config.get("attention_k_eq_v", bool, False)
    if rope is None or rope.get("rope_type") not in ("default", "proportional"):
        raise config.refusal(f"rope_parameters.full_attention should be default or proportional RoPE, but is {rope}.")
    kv_heads = config.get("num_global_key_value_heads", int) if value_is_key else None
    plain = {key: config.raw[key] for key in _GEMMA_SHARED_KEYS if key in config.raw} | {
        "head_dim": config.get("global_head_dim", int, 512),
        "num_key_value_heads": kv_heads or config.get("num_key_value_heads", int),
        "rope_theta": rope.get("rope_theta"),
    }
    spec = DrafterConfig(plain, config.name).layers("qwen3")
    with reading_config(config.name):
        inv_freq = spec.rope_inv_freq / rope.get("factor", 1)
        cap = config.raw.get("final_logit_softcapping")
        inv_freq[int(rope.get("partial_rotary_factor", 1) * len(inv_freq)) :] = 0  # those pairs stay still
        gemma = GemmaSpec(value_is_key, None if cap is None else float(cap))
    return replace(spec, rope_inv_freq=inv_freq, attention_scale=1.0, gemma=gemma)


def k3_layers(config: DrafterConfig) -> DecoderSpec:
    """DeepSeek-V3's, all dense."""
    if refused := [key for key in _K3_REFUSED if config.get(key, bool)]:
        raise config.refusal(f"{refused[0]} is true, which is not supported for a K3 drafter.")
    dense = {"first_k_dense_replace": config.raw.get("num_hidden_layers"), "num_nextn_predict_layers": 0}
    raw = {"rope_theta": 50000.0} | config.raw | dense | {"num_key_value_heads": config.raw.get("num_attention_heads")}
    spec = DrafterConfig(raw, config.name).layers("deepseek_v3")
    assert spec.latent is not None
    return replace(spec, latent=replace(spec.latent, norm_eps=spec.norm_eps), rope_interleaved=True, experts=None)


def gated_layers(drafter: DrafterConfig) -> DecoderSpec:
    """The full-attention layer of Qwen3-Next and Qwen3.5."""
    with reading_config(drafter.name):
        config = parse_config(drafter.raw).get_text_config()
        experts = None
        if getattr(config, "num_experts", 0):
            normalise = getattr(config, "norm_topk_prob", True)
            router = Router(config.num_experts_per_tok, 1, 1, sigmoid=False, bias=None, normalise=normalise, scale=1.0)
            sizes = config.moe_intermediate_size, config.shared_expert_intermediate_size
            experts = ExpertSpec(config.num_experts, *sizes, frozenset(), router)
        inv_freq, rope_scale, _ = read_rope(config, config.head_dim, may_be_partial=True)
        spec = _spec(config, (None,) * config.num_hidden_layers, inv_freq.float(), experts)
        return replace(spec, rope_scale=rope_scale, is_gated=True)


def stream_layers(drafter: DrafterConfig, count: int) -> DecoderSpec:
    """DeepSeek-V4's sliding layer with learned routing, which has no compressor."""
    with reading_config(drafter.name):
        config = parse_config(drafter.raw | {"model_type": "deepseek_v4"})
        if config.scoring_func != "sqrtsoftplus":
            raise ValueError(f"scoring_func is {config.scoring_func}, and a drafter supports only sqrtsoftplus.")
        scale = config.routed_scaling_factor
        size = config.moe_intermediate_size
        turned = config.qk_rope_head_dim
        router = Router(config.num_experts_per_tok, 1, 1, sigmoid=False, bias=None, normalise=True, scale=scale)
        inv_freq = config.rope_parameters["main"]["rope_theta"] ** -(torch.arange(0, turned, 2).float() / turned)
        experts = ExpertSpec(config.n_routed_experts, size, size, frozenset(), router)
        mixing = StreamSpec(
            query_rank=config.q_lora_rank,
            output_groups=config.o_groups,
            output_rank=config.o_lora_rank,
            mixing_rounds=config.hc_sinkhorn_iters,
            mixing_eps=config.hc_eps,
            activation_limit=config.swiglu_limit,
        )
        spec = _spec(config, (config.sliding_window,) * count, inv_freq, experts)
        return replace(spec, streams=config.hc_mult, mixing=mixing)


def _spec(
    config: Any, windows: tuple[int | None, ...], inv_freq: torch.Tensor, experts: ExpertSpec | None
) -> DecoderSpec:
    if config.hidden_act != "silu":
        raise ValueError(f"hidden_act is {config.hidden_act}, and a drafter supports only silu.")
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=experts.size if experts else config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        windows=windows,
        norm_eps=config.rms_norm_eps,
        qk_norm=True,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=False,
        tied_embeddings=False,
        rope_inv_freq=inv_freq,
        rope_scale=1.0,
        attention_scale=config.head_dim**-0.5,
        max_positions=config.max_position_embeddings,
        dtype=config.dtype if config.dtype in MODEL_DTYPES else torch.bfloat16,
        experts=experts,
    )
