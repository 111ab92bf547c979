"""GGUF files for tests, which the `gguf` package writes from a checkpoint in the transformers format."""

import json
import re
import shutil
from collections import defaultdict

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "glm4_moe": gguf.MODEL_ARCH.GLM4_MOE,
    "deepseek_v3": gguf.MODEL_ARCH.DEEPSEEK2,
}
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)(\..+)")


def write_gguf(folder, path, matrix_type=Type.F32, *, twin=None, pre="gpt-2", metadata=None, edit=None, **splitting):
    """Converts a checkpoint, and returns `path`. `matrix_type` may be a function of a matrix's GGUF name and shape.

    `twin` is a folder, which gets the checkpoint with the weights that `gguf.dequantize` finds in the file.
    `metadata` replaces keys, or removes them with None. `edit` may change the `{name: (bytes, type)}` to be written.
    """
    config = AutoConfig.from_pretrained(folder)
    architecture = ARCHITECTURES[config.model_type]
    converter = _Converter(config, matrix_type if callable(matrix_type) else lambda *_: matrix_type)
    weights = {
        key: converter.add(key, each.float().numpy()) for key, each in load_file(folder / "model.safetensors").items()
    }
    tensors = converter.finish()
    if edit:
        edit(tensors)

    prefix = gguf.MODEL_ARCH_NAMES[architecture]
    values = {f"{prefix}.{key}": value for key, value in _settings(config).items()}
    if (folder / "tokenizer.json").exists():
        values |= _tokenizer_values(folder, config.vocab_size, pre)
    write_file(path, values | (metadata or {}), tensors, prefix, **splitting)

    if twin:
        shutil.copytree(folder, twin)
        save_file({key: torch.tensor(each).contiguous() for key, each in weights.items()}, twin / "model.safetensors")
    return path


def write_file(path, values, tensors=None, architecture="llama", **splitting):
    """Writes these keys, and `{name: (bytes, type)}`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (stored, stored_type) in (tensors or {}).items():
        writer.add_tensor(name, stored, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantize(weights, ggml_type):
    """Returns the rows' bytes. The package cannot write the K types, so those get plain rounding here."""
    if ggml_type is Type.Q6_K:
        blocks = _q6_k_blocks(weights.reshape(-1, 16, 16))
    elif ggml_type in (Type.Q4_K, Type.Q5_K):
        blocks = _q4_k_or_q5_k_blocks(weights.reshape(-1, 8, 32), bits=4 if ggml_type is Type.Q4_K else 5)
    else:
        return np.ascontiguousarray(gguf.quantize(np.ascontiguousarray(weights), ggml_type)).view(np.uint8)
    return np.concatenate([part.reshape(len(part), -1).view(np.uint8) for part in blocks], 1).reshape(
        *weights.shape[:-1], -1
    )


def _two_level(scales, largest):
    """Returns float16 super scales, and integers whose products with those are at least the scales."""
    super_scales = (scales.max(1, keepdims=True) / largest + 1e-7).astype(np.float16)
    return super_scales, np.ceil(scales / super_scales).clip(1, largest).astype(np.uint8)


def _pack(values, bits, run):
    """Puts successive runs of values in successive bits of one run of bytes."""
    runs = values.reshape(len(values), -1, 8 // bits, run) & (2**bits - 1)
    return (runs << np.arange(0, 8, bits)[:, None]).sum(2).astype(np.uint8)


def _q6_k_blocks(groups):
    super_scales, scales = _two_level(np.abs(groups).max(2) / 31, 127)
    codes = (groups / (super_scales.astype(np.float32) * scales)[..., None] + 32).round().clip(0, 63).astype(np.uint8)
    return _pack(codes, 4, 64), _pack(codes >> 4, 2, 32), scales, super_scales


def _q4_k_or_q5_k_blocks(groups, bits):
    super_minima, minima = _two_level(-groups.min(2).clip(max=0), 63)
    raised = groups + (super_minima.astype(np.float32) * minima)[..., None]
    super_scales, scales = _two_level(raised.max(2) / (2**bits - 1), 63)
    codes = (
        (raised / (super_scales.astype(np.float32) * scales)[..., None]).round().clip(0, 2**bits - 1).astype(np.uint8)
    )
    six_bits = [each[:, :4] | (each[:, 4:] >> 4 << 6) for each in (scales, minima)]
    nibbles = (scales[:, 4:] & 15) | (minima[:, 4:] << 4)
    fifth_bits = [_pack(codes >> 4, 1, 32)] if bits == 5 else []
    return super_scales, super_minima, *six_bits, nibbles, *fifth_bits, _pack(codes, 4, 32)


class _Converter:
    """Collects tensors under GGUF's names and in its layouts."""

    def __init__(self, config, type_of):
        self.config = config
        self.type_of = type_of
        self.architecture = ARCHITECTURES[config.model_type]
        num_layers = _settings(config)["block_count"]
        self.names = gguf.get_tensor_name_map(self.architecture, num_layers)
        mtp_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, num_layers).mapping  # it lists none for DeepSeek
        self.names.mapping |= {key: named for key, named in mtp_names.items() if ".nextn." in named[1]}
        self.tensors = {}
        self.experts = defaultdict(dict)

    def add(self, key, weights):
        """Returns the weights as they will be read back."""
        config = self.config
        if key.endswith("kv_b_proj.weight"):
            heads = weights.reshape(config.num_attention_heads, -1, config.kv_lora_rank)
            keys, values = np.split(heads, [config.qk_nope_head_dim], axis=1)
            keys = self.add(key.replace("kv_b", "k_b"), keys.swapaxes(1, 2)).swapaxes(1, 2)
            return np.concatenate([keys, self.add(key.replace("kv_b", "v_b"), values)], axis=1).reshape(weights.shape)

        expert = _EXPERT.fullmatch(key)
        mapped_key = expert[1] + expert[3] if expert else key.replace("correction_bias", "correction.bias")
        name = self.names.get_name(mapped_key, try_suffixes=(".weight", ".bias"))
        is_matrix = weights.ndim > 1 and "ffn_gate_inp" not in name
        ggml_type = self.type_of(name, weights.shape) if is_matrix else Type.F32
        stored = quantize(weights, ggml_type)
        read_back = gguf.dequantize(stored, ggml_type)

        if self.architecture is gguf.MODEL_ARCH.LLAMA and re.search(r"attn_[qk]\.", name):
            halves = stored.reshape(len(weights) // config.head_dim, 2, config.head_dim // 2, -1)
            stored = halves.swapaxes(1, 2).reshape(stored.shape)
        if expert:
            self.experts[name, ggml_type][int(expert[2])] = stored
        else:
            self.tensors[name] = stored, ggml_type
        return read_back

    def finish(self):
        for (name, ggml_type), experts in self.experts.items():
            self.tensors[name] = np.stack([experts[index] for index in range(len(experts))]), ggml_type
        rope = self.config.rope_parameters
        if rope["rope_type"] == "llama3":
            unscaled = rope["rope_theta"] ** -(torch.arange(0, self.config.head_dim, 2) / self.config.head_dim)
            scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](self.config)
            self.tensors["rope_freqs.weight"] = quantize((unscaled / scaled).numpy(), Type.F32), Type.F32
        return self.tensors


def _settings(config):
    """Returns the keys that go under the architecture's name."""
    rope = config.rope_parameters
    num_mtp_layers = config.to_dict().get("num_nextn_predict_layers") or 0
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    settings = {
        "block_count": config.num_hidden_layers + num_mtp_layers,
        "nextn_predict_layers": num_mtp_layers or None,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_dim * rope.get("partial_rotary_factor", 1)),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
            "rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
            "rope.scaling.yarn_log_multiplier": 0.1 * rope.get("mscale_all_dim", 0) or None,
        }
    if hasattr(config, "moe_intermediate_size"):
        settings |= {
            "expert_count": getattr(config, "n_routed_experts", None) or config.num_experts,
            "expert_used_count": config.num_experts_per_tok,
            "expert_feed_forward_length": config.moe_intermediate_size,
        }
    if hasattr(config, "n_group"):
        settings |= {
            "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID.value,
            "expert_group_count": config.n_group,
            "expert_group_used_count": config.topk_group,
            "expert_shared_count": config.n_shared_experts,
            "expert_weights_norm": config.norm_topk_prob or None,
            "expert_weights_scale": config.routed_scaling_factor,
            "leading_dense_block_count": config.first_k_dense_replace,
        }
    if hasattr(config, "kv_lora_rank"):
        settings |= {
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": config.q_lora_rank,
            "attention.kv_lora_rank": config.kv_lora_rank,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_head_dim,
            "attention.value_length_mla": config.v_head_dim,
        }
    return settings


def _tokenizer_values(folder, vocab_size, pre):
    """Returns the keys of a byte-level tokenizer. Ids that it does not use get fillers."""
    described = json.loads((folder / "tokenizer.json").read_text())
    tokens = [(f"[PAD{token}]", TokenType.UNUSED) for token in range(vocab_size)]
    for piece, token in described["model"]["vocab"].items():
        tokens[token] = piece, TokenType.NORMAL
    for added in described["added_tokens"]:
        tokens[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED

    special = gguf.SpecialVocab(folder, load_merges=True)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [piece for piece, _ in tokens],
        "tokenizer.ggml.token_type": [token_type.value for _, token_type in tokens],
        "tokenizer.ggml.merges": list(special.merges),
        "tokenizer.ggml.bos_token_id": special.special_token_ids.get("bos"),
        "tokenizer.ggml.eos_token_id": special.special_token_ids.get("eos"),
        "tokenizer.chat_template": special.chat_template,
    }
