"""Turns the metadata of a GGUF model into the config.json and the generation_config.json of transformers.

Every key under the architecture's name describes the model's maths. So each is honoured here, or else refused.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gguf import ExpertGatingFuncType, GGMLQuantizationType, TokenType

from spec_exec.checkpoints.families import NATIVE_FAMILIES
from spec_exec.checkpoints.gguf.header import Header
from spec_exec.checkpoints.gguf.metadata import Metadata, StringArray
from spec_exec.checkpoints.gguf.tokenizer import read_token_types
from spec_exec.errors import CheckpointError

Config = dict[str, Any]

# A key that nothing reads is refused, unless it has one of these values, which change nothing.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "nextn_predict_layers": (0,),
    "pooling_type": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.finetuned": (False, True),
    "rope.scaling.yarn_ext_factor": (1,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
}
_YARN_KEYS = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_attn_factor": "attention_factor"}
_SAMPLING_KEYS = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
# A file has keys for at most three tokens that end a text, and often fills only one. The others go by their spelling.
_END_TOKENS = frozenset(
    {
        "</s>",
        "<|end|>",
        "<|end_of_text|>",
        "<|endoftext|>",
        "<|eom_id|>",
        "<|eot_id|>",
        "<|im_end|>",
    }
)


def read_config(header: Header) -> Config:
    """Returns the config.json of the model, and refuses an architecture or a setting that cannot run."""
    metadata = header.metadata
    if metadata.get("general.type", str) == "adapter":
        raise CheckpointError(
            f"{metadata.model_name} is a GGUF adapter, which cannot be read. Use its PEFT checkpoint."
        )
    architecture = metadata.require("general.architecture", str)
    if architecture not in _ARCHITECTURES:
        raise CheckpointError(
            f"{metadata.model_name} has the GGUF architecture {architecture}, and only {', '.join(_ARCHITECTURES)} "
            "can run from GGUF. Use the model's safetensors checkpoint."
        )

    settings = metadata.under(architecture)
    config = _read_decoder(settings, header) | _ARCHITECTURES[architecture](settings, header)
    config["architectures"] = [NATIVE_FAMILIES[config["model_type"]].architecture]
    for key, value in settings.unasked().items():
        if isinstance(value, np.ndarray) or value not in _NEUTRAL_VALUES.get(key, ()):
            raise settings.unsupported(key)
    if metadata.get("tokenizer.ggml.suppress_tokens", object) is not None:
        raise metadata.unsupported("tokenizer.ggml.suppress_tokens")
    return config


def read_generation_config(metadata: Metadata) -> Config:
    """Returns the generation_config.json of the model: the tokens that end a text, and its advice on sampling."""
    vocabulary = metadata.under("tokenizer.ggml")
    end_ids = {vocabulary.get(f"{role}_token_id", int) for role in ("eos", "eot", "eom")}
    pieces = vocabulary.get("tokens", StringArray)
    if pieces is not None:
        token_types = read_token_types(vocabulary, pieces.count)
        named = (token for token, piece in enumerate(pieces) if piece in _END_TOKENS)
        end_ids.update(token for token in named if token_types[token] == TokenType.CONTROL)

    sampling = metadata.under("general.sampling")
    config: Config = {name: sampling.get(key, float) for key, name in _SAMPLING_KEYS.items()}
    config["top_k"] = sampling.get("top_k", int)
    config["eos_token_id"] = sorted(token for token in end_ids if token is not None)
    return {name: value for name, value in config.items() if value is not None}


def _read_decoder(settings: Metadata, header: Header) -> Config:
    """Returns what all architectures state alike."""
    embedding = header.tensors.get("token_embd.weight")
    if embedding is None:
        raise CheckpointError(f"{settings.model_name} lacks the tensor token_embd.weight. Name a whole model's file.")
    num_layers = settings.require("block_count", int)
    last_norm = f"blk.{num_layers - 1}.attn_norm.weight"
    if last_norm not in header.tensors:
        raise CheckpointError(
            f"{settings.model_name} should have {num_layers} layers, but lacks the tensor {last_norm}. "
            "Convert the model again."
        )
    return {
        "vocab_size": settings.get("vocab_size", int, embedding.shape[0]),
        "hidden_size": settings.require("embedding_length", int),
        "intermediate_size": settings.require("feed_forward_length", int),
        "num_hidden_layers": num_layers,
        "max_position_embeddings": settings.require("context_length", int),
        "rms_norm_eps": settings.require("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "dtype": _float_dtype(header),
        "bos_token_id": None,  # in place of the defaults of transformers, which are one model's
        "eos_token_id": None,
    }


def _float_dtype(header: Header) -> str:
    """Returns the dtype of the matrices that are not quantised. Norms and routers are float32 in every file."""
    types = {entry.type for entry in header.tensors.values()}
    if types == {GGMLQuantizationType.F32}:
        return "float32"
    is_half = GGMLQuantizationType.F16 in types and GGMLQuantizationType.BF16 not in types
    return "float16" if is_half else "bfloat16"


def _read_llama(settings: Metadata, header: Header) -> Config:
    """Reads Llama, and Mistral, which has the same name in GGUF."""
    if settings.get("expert_count", int):
        raise settings.unsupported("expert_count", "Mixtral cannot run from GGUF: use its safetensors checkpoint.")
    config = _read_gqa(settings, header)
    window = settings.get("attention.sliding_window", int)
    if window:
        return config | {"model_type": "mistral", "sliding_window": window}
    return config | {"model_type": "llama", "mlp_bias": _has_tensor(header, "ffn_up.bias")}


def _read_qwen2(settings: Metadata, header: Header) -> Config:
    return _read_gqa(settings, header) | {"model_type": "qwen2"}


def _read_qwen3(settings: Metadata, header: Header) -> Config:
    return _read_gqa(settings, header) | {"model_type": "qwen3"}


def _read_qwen3_moe(settings: Metadata, header: Header) -> Config:
    return _read_gqa(settings, header) | {
        "model_type": "qwen3_moe",
        "num_experts": settings.require("expert_count", int),
        "num_experts_per_tok": settings.require("expert_used_count", int),
        "moe_intermediate_size": settings.require("expert_feed_forward_length", int),
        "norm_topk_prob": settings.get("expert_weights_norm", bool, True),
    }


def _read_glm4_moe(settings: Metadata, header: Header) -> Config:
    attention = _read_gqa(settings, header, partial_rope=True)
    experts = _read_grouped_experts(settings, default_gating=ExpertGatingFuncType.SIGMOID)
    return attention | experts | {"model_type": "glm4_moe", "use_qk_norm": _has_tensor(header, "attn_q_norm.weight")}


def _read_deepseek2(settings: Metadata, header: Header) -> Config:
    """Reads DeepSeek-V3. V2 has the same name in GGUF, and is refused for its softmax router."""
    num_heads = settings.require("attention.head_count", int)
    rope_dim = settings.require("rope.dimension_count", int)
    # Where the `_mla` keys are there, the other three describe the cached latent, and follow from them.
    settings.get("attention.head_count_kv", int)
    key_dim = settings.get("attention.key_length_mla", int, settings.require("attention.key_length", int))
    value_dim = settings.get("attention.value_length_mla", int, settings.require("attention.value_length", int))

    rope = _read_rope(settings, header, rope_dim)
    log_multiplier = settings.get("rope.scaling.yarn_log_multiplier", float)
    if log_multiplier and rope["rope_type"] == "yarn":
        mscale = round(10 * log_multiplier, ndigits=6)  # the file holds a tenth of it
        rope |= {"mscale": mscale, "mscale_all_dim": mscale}
    return _read_grouped_experts(settings, default_gating=ExpertGatingFuncType.SOFTMAX) | {
        "model_type": "deepseek_v3",
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_heads,
        "q_lora_rank": settings.get("attention.q_lora_rank", int) or None,
        "kv_lora_rank": settings.require("attention.kv_lora_rank", int),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": value_dim,
        "attention_bias": _has_tensor(header, "attn_kv_a_mqa.bias"),
        "rope_interleave": True,
        "rope_parameters": rope,
    }


_ARCHITECTURES: dict[str, Callable[[Metadata, Header], Config]] = {
    "llama": _read_llama,
    "qwen2": _read_qwen2,
    "qwen3": _read_qwen3,
    "qwen3moe": _read_qwen3_moe,
    "glm4moe": _read_glm4_moe,
    "deepseek2": _read_deepseek2,
}


def _read_gqa(settings: Metadata, header: Header, *, partial_rope: bool = False) -> Config:
    """Returns the settings of grouped-query attention. With `partial_rope`, RoPE may rotate a part of each head."""
    num_heads = settings.require("attention.head_count", int)
    if num_heads <= 0:
        raise settings.unsupported("attention.head_count")
    head_dim = settings.get("attention.key_length", int, settings.require("embedding_length", int) // num_heads)
    if settings.get("attention.value_length", int, head_dim) != head_dim:
        raise settings.unsupported("attention.value_length")

    rope_dim = settings.get("rope.dimension_count", int, head_dim)
    rope = _read_rope(settings, header, rope_dim)
    if partial_rope and 0 < rope_dim <= head_dim:
        rope["partial_rotary_factor"] = rope_dim / head_dim
    elif rope_dim != head_dim:
        raise settings.unsupported("rope.dimension_count")
    return {
        "num_attention_heads": num_heads,
        "num_key_value_heads": settings.get("attention.head_count_kv", int, num_heads),
        "head_dim": head_dim,
        "attention_bias": _has_tensor(header, "attn_q.bias") or _has_tensor(header, "attn_qkv.bias"),
        "rope_parameters": rope,
    }


def _read_rope(settings: Metadata, header: Header, rope_dim: int) -> Config:
    """Returns the `rope_parameters`."""
    rope: Config = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base", float, 10000.0)}
    scaling = settings.get("rope.scaling.type", str, "linear")
    if scaling not in ("none", "linear", "yarn"):
        raise settings.unsupported("rope.scaling.type")
    older_factor = settings.get("rope.scale_linear", float, 1.0)
    factor = settings.get("rope.scaling.factor", float, older_factor) or 1.0  # zero also stands for none
    original_length = settings.get("rope.scaling.original_context_length", int, settings.require("context_length", int))

    if scaling == "linear" and factor != 1:
        rope |= {"rope_type": "linear", "factor": factor}
    if scaling == "yarn":
        rope |= {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_length}
        rope["truncate"] = settings.get("rope.scaling.yarn_truncate", bool, True)
        for key, name in _YARN_KEYS.items():
            value = settings.get(f"rope.scaling.{key}", float)
            if value is not None:
                rope[name] = value
    if header.rope_divisors is None:
        return rope

    divisors = header.rope_divisors
    if rope["rope_type"] != "default":
        raise settings.unsupported("rope.scaling.factor", "The tensor rope_freqs.weight scales RoPE already.")
    if 2 * len(divisors) != rope_dim or not all(divisor > 0 for divisor in divisors):
        raise CheckpointError(
            f"{settings.model_name} should hold {rope_dim // 2} positive numbers in rope_freqs.weight. "
            "Convert the model again."
        )
    # Only LongRoPE lists divisors in transformers. With two equal lists, it does not depend on the length.
    return rope | {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "original_max_position_embeddings": original_length,
    }


def _read_grouped_experts(settings: Metadata, default_gating: ExpertGatingFuncType) -> Config:
    """Returns the experts and the MTP layers of DeepSeek-V3 or GLM-4.5. GGUF counts the MTP layers among the blocks."""
    if settings.get("expert_gating_func", int, default_gating.value) != ExpertGatingFuncType.SIGMOID:
        raise settings.unsupported(
            "expert_gating_func", "Only a sigmoid router (2) runs: use the safetensors checkpoint."
        )
    expert_size = settings.require("expert_feed_forward_length", int)
    num_shared = settings.get("expert_shared_count", int, 0)
    settings.get("expert_shared_feed_forward_length", int)  # it follows from those two, as the tensors' shapes must
    num_mtp_layers = settings.get("nextn_predict_layers", int, 0)
    return {
        "num_hidden_layers": settings.require("block_count", int) - num_mtp_layers,
        "num_nextn_predict_layers": num_mtp_layers,
        "first_k_dense_replace": settings.get("leading_dense_block_count", int, 0),
        "n_routed_experts": settings.require("expert_count", int),
        "n_shared_experts": num_shared,
        "num_experts_per_tok": settings.require("expert_used_count", int),
        "moe_intermediate_size": expert_size,
        "n_group": settings.get("expert_group_count", int) or 1,
        "topk_group": settings.get("expert_group_used_count", int) or 1,
        "norm_topk_prob": settings.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": settings.get("expert_weights_scale", float) or 1.0,
    }


def _has_tensor(header: Header, name: str) -> bool:
    """Returns whether the first layer has this tensor. GGUF has no keys for biases and optional norms."""
    return f"blk.0.{name}" in header.tensors
