"""Gemma 3 and Gemma 4."""

from collections.abc import Mapping

from spec_exec.checkpoints.gguf.architectures.common import (
    FULL,
    SLIDING,
    Config,
    fraction,
    has_tensor,
    read_count,
    read_dense_layer,
    read_for_each_layer,
    read_window_rope,
    read_windows,
    take_rope_divisors,
)
from spec_exec.checkpoints.gguf.header import Header, TensorEntry
from spec_exec.checkpoints.gguf.metadata import Metadata
from spec_exec.checkpoints.gguf.sources import PlainTensor, TensorSource, WideTable, without_one
from spec_exec.checkpoints.gguf.tensors import TensorMapper, qkv_rows
from spec_exec.errors import CheckpointError

_GEMMA3_27B_LAYERS = 62
_WINDOW_THETA = 10_000.0
_STOPPING_DIVISOR = 1e20  # with this or more, a pair turns by no angle that float32 can show
_NORMS = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}


def read_gemma3(settings: Metadata, header: Header) -> Config:
    """Reads Gemma 3. No key has the scale of its scores, so that goes by the model's size, as in llama.cpp."""
    config = read_dense_layer(settings, header) | read_windows(settings, default_period=6)
    scalar = config["head_dim"]
    if settings.require("block_count", int) == _GEMMA3_27B_LAYERS:
        scalar = settings.require("embedding_length", int) // config["num_attention_heads"]
    return config | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": settings.get("final_logit_softcapping", float) or None,
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: read_window_rope(settings, _WINDOW_THETA)},
    }


def read_gemma4(settings: Metadata, header: Header) -> Config:
    """Reads Gemma 4. The keys that end in `_swa` are those of the layers with a window."""
    settings.require("attention.sliding_window_pattern", object)
    read_count(settings, "attention.sliding_window")
    config = read_windows(settings, default_period=6)
    layer_types = config["layer_types"]
    if layer_types[-1] != FULL:  # transformers would take that layer's window away
        raise settings.unsupported("attention.sliding_window_pattern")

    head_dims = {FULL: _read_head_dim(settings, suffix=""), SLIDING: _read_head_dim(settings, suffix="_swa")}
    kv_heads = read_for_each_layer(settings, "attention.head_count_kv")
    own_settings = [
        {"head_dim": head_dims[layer_type], "num_key_value_heads": count}
        for layer_type, count in zip(layer_types, kv_heads, strict=True)
    ]
    first_full = layer_types.index(FULL)
    has_values = any(has_tensor(header, f"{module}.weight", first_full) for module in ("attn_v", "attn_qkv"))
    num_shared = settings.get("attention.shared_kv_layers", int, 0)
    config |= own_settings[0] | _read_gemma4_mlp(settings, num_shared)
    return config | {
        "model_type": "gemma4_text",
        "num_attention_heads": read_count(settings, "attention.head_count"),
        "per_layer_config": {str(layer): own for layer, own in enumerate(own_settings) if own != own_settings[0]},
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": num_shared,
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": header.tensors["token_embd.weight"].shape[0],
        "final_logit_softcapping": settings.get("final_logit_softcapping", float) or None,
        "rope_parameters": {
            FULL: _read_proportional_rope(settings, header, head_dims[FULL]),
            SLIDING: read_window_rope(settings, _WINDOW_THETA),
        },
    }


def _read_head_dim(settings: Metadata, suffix: str) -> int:
    """Returns the width of the keys of one type of layer, which its values and its RoPE must have too."""
    head_dim = read_count(settings, f"attention.key_length{suffix}")
    for key in (f"attention.value_length{suffix}", f"rope.dimension_count{suffix}"):
        if settings.get(key, int, head_dim) != head_dim:
            raise settings.unsupported(key)
    return head_dim


def _read_proportional_rope(settings: Metadata, header: Header, head_dim: int) -> Config:
    """Returns a RoPE in which only the leading pairs rotate. The file divides the others' frequencies by 1e30."""
    divisors = take_rope_divisors(header, "rope_freqs.weight", head_dim)
    num_rotated = divisors.count(1.0)
    if any(divisor < _STOPPING_DIVISOR for divisor in divisors[num_rotated:]):
        raise CheckpointError(
            f"{settings.model_name} scales RoPE in rope_freqs.weight, which Gemma 4 cannot. "
            "Use the model's safetensors checkpoint."
        )
    return {
        "rope_type": "proportional",
        "rope_theta": settings.require("rope.freq_base", float),
        "partial_rotary_factor": fraction(num_rotated, len(divisors)),
    }


def _read_gemma4_mlp(settings: Metadata, num_shared: int) -> Config:
    """Returns the experts, if there are any, and the MLP. It may be twice as wide in the last `num_shared` layers."""
    widths = read_for_each_layer(settings, "feed_forward_length")
    if not 0 <= num_shared < len(widths):
        raise settings.unsupported("attention.shared_kv_layers")
    is_double_wide = len(set(widths)) > 1
    if is_double_wide and widths != [widths[0]] * (len(widths) - num_shared) + [2 * widths[0]] * num_shared:
        raise settings.unsupported("feed_forward_length")
    config: Config = {"intermediate_size": widths[0], "use_double_wide_mlp": is_double_wide}

    num_experts = settings.get("expert_count", int)
    if not num_experts:
        return config
    return config | {
        "enable_moe_block": True,
        "num_experts": num_experts,
        "top_k_experts": settings.require("expert_used_count", int),
        "moe_intermediate_size": settings.require("expert_feed_forward_length", int),
    }


class Gemma3Mapper(TensorMapper):
    """Takes away the 1 that the converter has added to every norm."""

    modules: Mapping[str, str] = {**TensorMapper.modules, **_NORMS}

    def convert(self, layer: int | None, module: str, entry: TensorEntry) -> TensorSource:
        return without_one(entry) if module.endswith("_norm") else PlainTensor(entry)


class Gemma4Mapper(TensorMapper):
    """Names the tensors of the experts, and of the embedding that each layer has for itself."""

    outer_keys: Mapping[str, str] = {
        **TensorMapper.outer_keys,
        "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
        "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
        "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
    }
    modules: Mapping[str, str] = {
        **TensorMapper.modules,
        **_NORMS,
        "ffn_gate_inp": "router.proj",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    }
    parameters: Mapping[str, str] = {
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "layer_output_scale.weight": "layer_scalar",
    }
    experts_module = "experts"

    def fused_parts(self, layer: int) -> dict[str, dict[str, int]]:
        own = self.config | self.config["per_layer_config"].get(str(layer), {})
        return {"attn_qkv": qkv_rows(own)}

    def convert(self, layer: int | None, module: str, entry: TensorEntry) -> TensorSource:
        return WideTable(entry) if module == "per_layer_token_embd" else PlainTensor(entry)
