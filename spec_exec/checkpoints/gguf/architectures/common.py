"""Readers for the keys that most architectures spell alike. `settings` are those under the architecture's name."""

import math
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from spec_exec.checkpoints.gguf.header import Header
from spec_exec.checkpoints.gguf.metadata import Metadata
from spec_exec.errors import CheckpointError

Config = dict[str, Any]

SLIDING = "sliding_attention"
FULL = "full_attention"
_YARN_KEYS = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow", "yarn_attn_factor": "attention_factor"}


def read_decoder(settings: Metadata, header: Header) -> Config:
    """Returns what all architectures state alike."""
    embedding = header.tensors.get("token_embd.weight")
    if embedding is None:
        raise CheckpointError(f"{settings.model_name} lacks the tensor token_embd.weight. Name a whole model's file.")
    num_layers = settings.require("block_count", int)
    last_norm = f"blk.{num_layers - 1}.attn_norm.weight"
    if last_norm not in header.tensors and not has_tensor(header, "post_attention_norm.weight", num_layers - 1):
        raise CheckpointError(
            f"{settings.model_name} should have {num_layers} layers, but lacks the tensor {last_norm}. "
            "Convert the model again."
        )
    return {
        "vocab_size": settings.get("vocab_size", int, embedding.shape[0]),
        "hidden_size": settings.require("embedding_length", int),
        "num_hidden_layers": num_layers,
        "max_position_embeddings": settings.require("context_length", int),
        "rms_norm_eps": settings.require("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "dtype": _float_dtype(header),
        "bos_token_id": None,  # in place of the defaults of transformers, which are one model's
        "eos_token_id": None,
        "pad_token_id": None,
    }


def _float_dtype(header: Header) -> str:
    """Returns the dtype of the matrices that are not quantised. Norms and routers are float32 in every file."""
    types = {entry.type for entry in header.tensors.values()}
    if types == {GGMLQuantizationType.F32}:
        return "float32"
    is_half = GGMLQuantizationType.F16 in types and GGMLQuantizationType.BF16 not in types
    return "float16" if is_half else "bfloat16"


def read_dense_layer(settings: Metadata, header: Header, *, partial_rope: bool = False) -> Config:
    """Returns the settings of grouped-query attention, and the width of the MLP."""
    attention = read_gqa(settings, header, partial_rope=partial_rope)
    return attention | {"intermediate_size": settings.require("feed_forward_length", int)}


def read_gqa(settings: Metadata, header: Header, *, partial_rope: bool = False) -> Config:
    """Returns the settings of grouped-query attention. With `partial_rope`, RoPE may rotate a part of each head."""
    num_heads = read_count(settings, "attention.head_count")
    head_dim = read_count(settings, "attention.key_length", settings.require("embedding_length", int) // num_heads)
    if settings.get("attention.value_length", int, head_dim) != head_dim:
        raise settings.unsupported("attention.value_length")

    rope_dim = settings.get("rope.dimension_count", int, head_dim)
    rope = read_rope(settings, header, rope_dim)
    if partial_rope and 0 < rope_dim <= head_dim:
        rope["partial_rotary_factor"] = fraction(rope_dim, head_dim)
    elif rope_dim != head_dim:
        raise settings.unsupported("rope.dimension_count")
    return {
        "num_attention_heads": num_heads,
        "num_key_value_heads": settings.get("attention.head_count_kv", int, num_heads),
        "head_dim": head_dim,
        "attention_bias": has_tensor(header, "attn_q.bias") or has_tensor(header, "attn_qkv.bias"),
        "rope_parameters": rope,
    }


def read_rope(settings: Metadata, header: Header, rope_dim: int) -> Config:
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
    if "rope_freqs.weight" not in header.rope_tensors:
        return rope

    divisors = take_rope_divisors(header, "rope_freqs.weight", rope_dim)
    if rope["rope_type"] != "default":
        raise settings.unsupported("rope.scaling.factor", "The tensor rope_freqs.weight scales RoPE already.")
    # Only LongRoPE lists divisors in transformers. With two equal lists, it does not depend on the length.
    return rope | {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "original_max_position_embeddings": original_length,
    }


def take_rope_divisors(header: Header, name: str, rope_dim: int) -> list[float]:
    """Returns what a tensor divides each of RoPE's frequencies by."""
    divisors = header.rope_tensors.get(name, [])
    if 2 * len(divisors) != rope_dim or not all(divisor > 0 for divisor in divisors):
        raise CheckpointError(
            f"{header.metadata.model_name} should hold {rope_dim // 2} positive numbers in {name}. "
            "Convert the model again."
        )
    return divisors


def read_window_rope(settings: Metadata, default_theta: float) -> Config:
    """Returns the `rope_parameters` of the layers with a window, in a model that scales only the others' RoPE."""
    return {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", float, default_theta)}


def read_windows(settings: Metadata, default_period: int) -> Config:
    """Returns the sliding window, and which layers have it. By default, all do but the last of each period."""
    window = settings.get("attention.sliding_window", int)
    num_layers = settings.require("block_count", int)
    if not window:
        return {"sliding_window": None, "layer_types": [FULL] * num_layers}
    slides = read_layer_flags(settings, "attention.sliding_window_pattern", default_period)
    return {"sliding_window": window, "layer_types": [SLIDING if flag else FULL for flag in slides]}


def read_layer_flags(settings: Metadata, key: str, default_period: int) -> list[bool]:
    """Returns a flag for each layer. The key lists them, or gives a period in which only the last is false."""
    if isinstance(settings.get(key, object), np.ndarray):
        return [bool(flag) for flag in read_for_each_layer(settings, key)]
    period = read_count(settings, key, default_period)
    return [(layer + 1) % period != 0 for layer in range(settings.require("block_count", int))]


def read_for_each_layer(settings: Metadata, key: str) -> list[int]:
    """Returns an integer for each layer. The key lists them, or gives one for all."""
    num_layers = settings.require("block_count", int)
    values = settings.require(key, object)
    if isinstance(values, int):
        return [values] * num_layers
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biu" or len(values) != num_layers:
        raise settings.unsupported(key)
    return [int(value) for value in values]


def read_count(settings: Metadata, key: str, default: int | None = None) -> int:
    """Returns a positive integer. Without a `default`, the file must have the key."""
    count = settings.require(key, int) if default is None else settings.get(key, int, default)
    if count <= 0:
        raise settings.unsupported(key)
    return count


def fraction(part: int, whole: int) -> float:
    """Returns `part / whole`, rounded so that `int(whole * fraction)` gives the part back."""
    quotient = part / whole
    return quotient if int(whole * quotient) == part else math.nextafter(quotient, 1)


def has_tensor(header: Header, name: str, layer: int = 0) -> bool:
    """Returns whether a layer has this tensor. GGUF has no keys for biases and optional norms."""
    return f"blk.{layer}.{name}" in header.tensors
