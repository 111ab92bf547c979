"""GGUF files of the families in `family_models.py`, under the names that the `gguf` package gives their tensors."""

import json
import re

import gguf
import numpy as np
from gguf import MODEL_ARCH
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file
from transformers import AutoConfig

from gguf_files import quantize, write_file

ARCHITECTURES = {
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "gemma4_text": MODEL_ARCH.GEMMA4,
    "gpt_oss": MODEL_ARCH.GPT_OSS,
    "granite": MODEL_ARCH.GRANITE,
    "ministral3": MODEL_ARCH.MISTRAL3,
    "mistral": MODEL_ARCH.MISTRAL3,
    "mixtral": MODEL_ARCH.LLAMA,
    "olmo2": MODEL_ARCH.OLMO2,
    "olmo3": MODEL_ARCH.OLMO2,
    "phi3": MODEL_ARCH.PHI3,
    "qwen3_5_moe_text": MODEL_ARCH.QWEN35MOE,
    "qwen3_5_text": MODEL_ARCH.QWEN35,
    "qwen3_next": MODEL_ARCH.QWEN3NEXT,
    "qwen3_vl_moe_text": MODEL_ARCH.QWEN3VLMOE,
    "qwen3_vl_text": MODEL_ARCH.QWEN3VL,
    "smollm3": MODEL_ARCH.SMOLLM3,
}
_LIKE_LLAMA = ("granite", "ministral3", "mistral", "mixtral", "smollm3")
_HYBRIDS = ("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next")
_TOWER = re.compile(r"visual\.|vision|multi_modal")
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)(\..+)")
_MTP_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}
# The tensors that the package's map does not know under their own names.
_OWN_NAMES = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.qkv": "attn_qkv.weight",
    "linear_attn.z": "attn_gate.weight",
}
# Config keys, and the keys under the architecture's name that hold the same values.
_PLAIN_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_YARN_KEYS = {
    "rope_type": "type",
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "mscale_all_dim": "yarn_log_multiplier",
}


def write_family_gguf(folder, path, type_of=None, *, dequantised=False, metadata=None, edit=None):
    """Converts a checkpoint without its tokenizer, and returns `path`.

    `type_of(name, shape)` gives a matrix's type. With `dequantised`, the file holds in F32 what `gguf` finds in that.
    `metadata` replaces keys under the architecture's name. `edit` may change the `{name: floats}` to be written.
    """
    config = AutoConfig.from_pretrained(folder).get_text_config()
    raw = json.loads((folder / "config.json").read_text())
    raw = raw.get("text_config", raw)
    weights = {key: each.float().numpy() for key, each in load_file(folder / "model.safetensors").items()}
    num_blocks = config.num_hidden_layers + ("mtp.fc.weight" in weights)

    tensors = _named(_converted(weights, config), config, num_blocks) | _rope_tensors(config)
    if edit:
        edit(tensors)
    stored = {}
    for name, floats in tensors.items():
        is_matrix = floats.ndim > 1 and name.endswith(".weight") and not re.search("gate_inp|conv1d", name)
        ggml_type = type_of(name, floats.shape) if type_of and is_matrix else Type.F32
        stored[name] = quantize(floats, ggml_type), ggml_type
        if dequantised:
            stored[name] = quantize(gguf.dequantize(*stored[name]), Type.F32), Type.F32

    prefix = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]]
    settings = _settings(config, raw, num_blocks) | (metadata or {})
    return write_file(path, {f"{prefix}.{key}": value for key, value in settings.items()}, stored, prefix)


def _converted(weights, config):
    """Yields the language model's tensors in GGUF's layouts, but still under the keys of transformers."""
    family = config.model_type
    for stored_key, tensor in weights.items():
        if _TOWER.search(stored_key):
            continue
        key = stored_key.replace("language_model.", "").replace("mtp.layers.0", "mtp")
        if key.startswith("mtp."):
            module, _, kind = key.removeprefix("mtp.").rpartition(".")
            key = f"model.layers.{config.num_hidden_layers}.{_MTP_NAMES.get(module, module)}.{kind}"

        if family in (*_HYBRIDS, "gemma3_text") and key.endswith("norm.weight") and "linear_attn" not in key:
            yield key, tensor + 1
        elif "linear_attn" in key:
            yield from _delta_net(key, tensor, config)
        elif family in _LIKE_LLAMA and re.search(r"[qk]_proj", key):
            halves = tensor.reshape(-1, 2, _head_dim(config) // 2, config.hidden_size)
            yield key, halves.swapaxes(1, 2).reshape(tensor.shape)
        elif re.search(r"experts\.(gate_up|down)_proj(_bias)?$", key):
            yield from _stacked_experts(key, tensor, config)
        else:
            yield key, tensor


def _stacked_experts(key, stack, config):
    kind = "bias" if key.endswith("_bias") else "weight"
    key = f"{key.removesuffix('_bias')}.{kind}"
    if kind == "weight" and config.model_type == "gpt_oss":  # its inputs come first
        stack = stack.swapaxes(1, 2)
    if "down" in key or config.model_type == "gemma4_text":
        yield key, stack
        return
    gate, up = (stack[:, ::2], stack[:, 1::2]) if config.model_type == "gpt_oss" else np.split(stack, 2, axis=1)
    yield key.replace("gate_up", "gate"), gate
    yield key.replace("gate_up", "up"), up


def _delta_net(key, tensor, config):
    num_key_heads = config.linear_num_key_heads
    num_value_heads = config.linear_num_value_heads
    key_size = num_key_heads * config.linear_key_head_dim

    def tiled(values):
        """Deals the rows of the value heads out, one to each key head in turn."""
        if config.model_type == "qwen3_next":
            return values
        return values.reshape(num_key_heads, num_value_heads // num_key_heads, -1).swapaxes(0, 1).reshape(values.shape)

    if "in_proj_qkvz" in key:
        by_head = tensor.reshape(num_key_heads, -1, config.hidden_size)
        cuts = np.cumsum([key_size, key_size, num_value_heads * config.linear_value_head_dim]) // num_key_heads
        *channels, gates = (part.reshape(-1, config.hidden_size) for part in np.split(by_head, cuts, axis=1))
        yield key.replace("in_proj_qkvz.weight", "qkv"), np.concatenate(channels)
        yield key.replace("in_proj_qkvz.weight", "z"), gates
    elif "in_proj_qkv" in key or "conv1d" in key:
        queries_and_keys, values = np.split(tensor.squeeze(), [2 * key_size])
        yield key, np.concatenate([queries_and_keys, tiled(values)])
    elif "out_proj" in key:
        yield key, tiled(tensor.T).T
    elif "A_log" in key:
        yield key, -np.exp(tiled(tensor))
    else:
        yield key, tensor if "norm" in key else tiled(tensor)


def _named(converted, config, num_blocks):
    """Returns the tensors by GGUF's names, with the matrices of all experts stacked."""
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], num_blocks).mapping
    mtp_names = gguf.get_tensor_name_map(MODEL_ARCH.GLM4_MOE, num_blocks).mapping  # it lists none for Qwen
    names |= {key: named for key, named in mtp_names.items() if ".nextn." in named[1]}
    for layer in range(num_blocks):
        names |= {f"model.layers.{layer}.{key}": (None, f"blk.{layer}.{name}") for key, name in _OWN_NAMES.items()}

    tensors = {}
    experts = {}
    for key, tensor in converted:
        expert = _EXPERT.fullmatch(key)
        module = expert[1] + expert[3] if expert else key
        module = re.sub(r"model\.(.+)block_sparse_moe\.experts", r"\1feed_forward.experts", module)
        module, _, kind = (module, "", "") if module in names else module.rpartition(".")
        name = f"{names[module][1]}.{kind}".removesuffix(".")
        if expert:
            experts.setdefault(name, {})[int(expert[2])] = tensor
        else:
            tensors[name] = tensor
    return tensors | {name: np.stack([own[index] for index in sorted(own)]) for name, own in experts.items()}


def _rope_tensors(config):
    rope = config.rope_parameters
    if config.model_type == "gemma4_text":
        num_pairs = config.per_layer_config[config.num_hidden_layers - 1].head_dim // 2
        is_rotated = np.arange(num_pairs) < num_pairs * rope["full_attention"]["partial_rotary_factor"]
        return {"rope_freqs.weight": np.where(is_rotated, 1, 1e30).astype("f4")}
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{each}.weight": np.array(rope[f"{each}_factor"], "f4") for each in ("short", "long")}
    return {}


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _settings(config, raw, num_blocks):
    """Returns the keys that go under the architecture's name."""
    family = config.model_type
    settings = {name: raw[key] for key, name in _PLAIN_KEYS.items() if raw.get(key) is not None}
    settings["block_count"] = num_blocks
    settings["nextn_predict_layers"] = num_blocks - config.num_hidden_layers or None

    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    settings["rope.freq_base"] = float(rope["rope_theta"])
    settings["rope.freq_base_swa"] = config.rope_parameters.get("sliding_attention", {}).get("rope_theta")
    settings["rope.dimension_sections"] = [*rope["mrope_section"], 0] if "mrope_section" in rope else None
    settings["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {f"rope.scaling.{name}": rope.get(key) for key, name in _YARN_KEYS.items()}
    if family in ("gemma4_text", "olmo3"):  # the others' files rely on a period that llama.cpp knows
        settings["attention.sliding_window_pattern"] = [each == "sliding_attention" for each in config.layer_types]
    if family == "gemma4_text":
        return settings | _gemma4_settings(config)

    head_dim = _head_dim(config)
    settings["attention.key_length"] = head_dim
    settings["rope.dimension_count"] = int(head_dim * rope.get("partial_rotary_factor", 1))
    if family in _HYBRIDS:
        settings["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        settings["full_attention_interval"] = config.layer_types.index("full_attention") + 1
    if family == "gpt_oss":
        settings["expert_feed_forward_length"] = config.intermediate_size
    if rope["rope_type"] == "longrope":
        original_length = config.original_max_position_embeddings
        growth = np.log(config.max_position_embeddings / original_length) / np.log(original_length)
        settings["rope.scaling.original_context_length"] = original_length
        settings["rope.scaling.attn_factor"] = float(np.sqrt(1 + growth))
    return settings


def _gemma4_settings(config):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    num_owners = len(layers) - config.num_kv_shared_layers
    is_wide = [config.use_double_wide_mlp and index >= num_owners for index in range(len(layers))]
    return {
        "feed_forward_length": [config.intermediate_size * (2 if flag else 1) for flag in is_wide],
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.key_length": layers[-1].head_dim,
        "attention.key_length_swa": layers[0].head_dim,
    }
