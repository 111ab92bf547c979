"""Reads the layers of the drafters that have a config of their own kind: Gemma 4, Kimi K3, Qwen3-Next and DeepSeek-V4.

This file picks and checks the keys of a drafter's config.json. What the layers do is stated in `families/`.
"""

from dataclasses import replace

from spec_exec.checkpoints.decoder_spec import DecoderSpec
from spec_exec.checkpoints.drafters.config import DrafterConfig
from spec_exec.checkpoints.families import deepseek_v4, gemma4, qwen3_next
from spec_exec.checkpoints.families.common import Config
from spec_exec.checkpoints.transformers_config import parse_config, reading_config

# The keys that mean the same in a Gemma 4 config as in a Qwen3 one.
_GEMMA4_SHARED_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "rms_norm_eps",
    "attention_bias",
    "dtype",
    "torch_dtype",
)
_GEMMA4_GLOBAL_HEAD_DIM = 512
_K3_ROPE_THETA = 50000.0
_K3_REFUSED_FLAGS = ("mla_use_nope", "mla_use_output_gate", "mla_use_qk_norm", "dspark_bonus_anchor")


def gemma4_layers(config: DrafterConfig) -> DecoderSpec:
    """Returns a Gemma 4 drafter's layers. All are global ones, whatever `layer_types` and `sliding_window` say."""
    for key in ("enable_moe_block", "hidden_size_per_layer_input"):
        if config.raw.get(key):
            raise config.refusal(f"{key} is {config.raw[key]}, which a drafter cannot have. Use a dense one.")
    activation = config.get("hidden_activation", str, "gelu_pytorch_tanh")
    if activation != "gelu_pytorch_tanh":
        raise config.refusal(f"hidden_activation is {activation}, and only gelu_pytorch_tanh is supported.")
    rope = config.get("rope_parameters.full_attention", dict)
    if rope is None or rope.get("rope_type") not in ("default", "proportional"):
        raise config.refusal(f"rope_parameters.full_attention should be default or proportional RoPE, but is {rope}.")

    value_is_key = config.get("attention_k_eq_v", bool, False)
    global_kv_heads = config.get("num_global_key_value_heads", int) if value_is_key else None
    as_qwen3 = {key: config.raw[key] for key in _GEMMA4_SHARED_KEYS if key in config.raw}
    as_qwen3["head_dim"] = config.get("global_head_dim", int, _GEMMA4_GLOBAL_HEAD_DIM)
    as_qwen3["num_key_value_heads"] = global_kv_heads or config.get("num_key_value_heads", int)
    as_qwen3["rope_theta"] = rope.get("rope_theta")
    qwen3 = DrafterConfig(as_qwen3, config.name).layers("qwen3")

    with reading_config(config.name):
        softcapping = config.raw.get("final_logit_softcapping")
        logit_cap = None if softcapping is None else float(softcapping)
        return gemma4.from_qwen3(qwen3, rope, value_is_key=value_is_key, logit_cap=logit_cap)


def k3_layers(config: DrafterConfig) -> DecoderSpec:
    """Returns a Kimi K3 drafter's layers: DeepSeek-V3's, all dense, whose latent norms follow `rms_norm_eps`."""
    for key in _K3_REFUSED_FLAGS:
        if config.get(key, bool):
            raise config.refusal(f"{key} is true, which is not supported for a K3 drafter.")
    as_deepseek = {
        "rope_theta": _K3_ROPE_THETA,
        **config.raw,
        "first_k_dense_replace": config.raw.get("num_hidden_layers"),
        "num_nextn_predict_layers": 0,
        "num_key_value_heads": config.raw.get("num_attention_heads"),
    }
    spec = DrafterConfig(as_deepseek, config.name).layers("deepseek_v3")
    rope = replace(spec.layers[0].attention.rope, interleaved=True)
    return spec.with_layers(
        layer.with_attention(rope=rope, window=None, norm_eps=spec.norm_eps) for layer in spec.layers
    )


def qwen3_next_layer(config: DrafterConfig) -> DecoderSpec:
    """Returns the one layer of a Qwen3-Next or Qwen3.5 MTP module."""
    with reading_config(config.name):
        parsed = parse_config(config.raw).get_text_config()
        _check_activation(parsed)
        return qwen3_next.read_full_attention_layer(parsed)


def deepseek_v4_layers(config: DrafterConfig, num_layers: int) -> DecoderSpec:
    """Returns the layers of DeepSeek-V4's DSpark drafter or MTP module."""
    with reading_config(config.name):
        parsed = parse_config(config.raw | {"model_type": "deepseek_v4"})
        _check_activation(parsed)
        return deepseek_v4.read_sliding_layers(parsed, num_layers)


def _check_activation(config: Config) -> None:
    if config.hidden_act != "silu":
        raise ValueError(f"hidden_act is {config.hidden_act}, and a drafter supports only silu.")
