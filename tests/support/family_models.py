"""Tiny random models of the families with windows, states, sinks or towers, under the published tensor names."""

import copy
import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from foreign_models import QWEN, QWEN_MOE, randomised, split_experts, write
from tiny_models import DEEPSEEK, EXPERTS, TINY, byte_tokenizer

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
HYBRID = {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR], "linear_value_head_dim": 12}
WINDOWS = {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING], "sliding_window": 9, "head_dim": 16}
GEMMA3 = WINDOWS | {
    "query_pre_attn_scalar": 20,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
    },
}
GEMMA4 = WINDOWS | {
    "layer_types": [SLIDING, SLIDING, FULL],
    "head_dim": 8,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 3.0,
}
GEMMA4_DENSE = GEMMA4 | {"hidden_size_per_layer_input": 0}
GEMMA4_MOE = GEMMA4_DENSE | {
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 20,
}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": TINY["vocab_size"],
}
GPT_OSS = WINDOWS | {"hidden_size": 64, "intermediate_size": 64, "num_local_experts": 5, "num_experts_per_tok": 2}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0, 1.5, 2.0], "long_factor": [4.0] * 3}
MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "llama_4_scaling_beta": 0.5}
MROPE = {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2}

QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}

# Each is the `model_type` of the language model, its config, and the multimodal family around it with its tower.
FAMILIES = {
    "qwen3.5": ("qwen3_5_text", QWEN | HYBRID, None),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN_MOE | HYBRID, ("qwen3_5_moe", QWEN_TOWER)),
    "qwen3-next": ("qwen3_next", QWEN_MOE | HYBRID | {"mlp_only_layers": [1]}, None),
    "gemma3": ("gemma3_text", GEMMA3, None),
    "gemma3-vision": ("gemma3_text", GEMMA3, ("gemma3", TOWER)),
    "gemma4": ("gemma4_text", GEMMA4_DENSE, None),
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE | {"pad_token_id": 0}, ("gemma4", None)),
    "gemma4-small": ("gemma4_text", GEMMA4_SMALL, None),
    "gemma4-unified": ("gemma4_unified_text", GEMMA4, None),
    "gpt-oss": ("gpt_oss", GPT_OSS | {"swiglu_limit": 1.5}, None),
    "mixtral": ("mixtral", {"num_local_experts": 5, "sliding_window": 9}, None),
    "phi3": ("phi3", {"sliding_window": 9}, None),
    "phi4-mini": (
        "phi3",
        {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}, "original_max_position_embeddings": 128},
        None,
    ),
    "granite": ("granite", GRANITE, None),
    "olmo2": ("olmo2", {}, None),
    "olmo3": ("olmo3", WINDOWS, None),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}, None),
    "ministral": ("ministral", WINDOWS, None),
    "ministral3": (
        "ministral3",
        {"head_dim": 16, "rope_parameters": MINISTRAL_ROPE | {"original_max_position_embeddings": 16}},
        ("mistral3", TOWER),
    ),
    "mistral3": ("mistral", {"sliding_window": None}, ("mistral3", TOWER)),
    "qwen3-vl": ("qwen3_vl_text", MROPE, ("qwen3_vl", QWEN_TOWER)),
    "qwen3-vl-moe": ("qwen3_vl_moe_text", MROPE | EXPERTS | {"num_experts": 5}, ("qwen3_vl_moe", QWEN_TOWER)),
    "kimi-k2": ("deepseek_v3", DEEPSEEK, None),
    "kimi-k2.5": ("deepseek_v3", DEEPSEEK, None),
}


def write_family(folder, name, seed=0, **changes):
    """Writes one of `FAMILIES` with a tokenizer, and returns the model itself, which has been through no file."""
    model_type, text, wrapper = FAMILIES[name]
    text = copy.deepcopy(TINY | text | changes)
    if wrapper is None:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **text), attn_implementation="eager")
    else:
        family, tower = wrapper
        config = AutoConfig.for_model(family, text_config=text | {"model_type": model_type}, vision_config=tower)
        model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    randomised(model, seed).save_pretrained(folder)
    if name.startswith("kimi"):
        _as_kimi(folder, model, has_tower=name == "kimi-k2.5")
    byte_tokenizer().save_pretrained(folder)
    return model


def _as_kimi(folder, model, has_tower):
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2"}
    tensors = split_experts(model.state_dict())
    if has_tower:
        config = {"model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"], "text_config": config}
        tensors = {f"language_model.{key}": value for key, value in tensors.items()}
        tensors |= {"vision_tower.patch_embed.proj.weight": torch.ones(2), "mm_projector.proj.0.weight": torch.ones(2)}
    write(folder, config, tensors)
