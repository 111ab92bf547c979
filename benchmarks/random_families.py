"""Writes a checkpoint of random weights for any config, under the tensor names that transformers gives it."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SMOLLM2_1_7B = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "tie_word_embeddings": True,
}
QWEN3_5_0_8B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
QWEN3_5_2B = QWEN3_5_0_8B | {"hidden_size": 2048, "intermediate_size": 6144}
GEMMA_3_1B = {
    "model_type": "gemma3_text",
    "vocab_size": 262144,
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_hidden_layers": 26,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "sliding_window": 512,
    "max_position_embeddings": 32768,
}

# The attention of these two is transformers' default or the real model's. They have few layers, experts and tokens.
_FEW_EXPERTS = {"vocab_size": 4096, "n_routed_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 65536}
GLM_5_2_LAYERS = _FEW_EXPERTS | {
    "model_type": "glm_moe_dsa",
    "hidden_size": 6144,
    "num_hidden_layers": 4,
    "indexer_types": ["full", "shared", "shared", "shared"],
    "first_k_dense_replace": 0,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "index_n_heads": 32,
    "index_topk": 2048,
}
DEEPSEEK_V4_FLASH_LAYERS = _FEW_EXPERTS | {
    "model_type": "deepseek_v4",
    "hidden_size": 4096,
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 0,
    "num_attention_heads": 64,
    "q_lora_rank": 1024,
    "index_n_heads": 64,
    "index_topk": 512,
}


def write_random(folder: Path, raw_config: dict[str, Any]) -> Path:
    """Writes the checkpoint in bfloat16. Tensors of one shape are the same, and the file holds them once."""
    config = AutoConfig.for_model(**raw_config, dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    by_shape: dict[torch.Size, torch.Tensor] = {}
    tensors = {}
    for name, parameter in model.state_dict().items():
        if parameter.shape not in by_shape:
            spread = 0.03 if parameter.dim() > 1 else 0.5
            by_shape[parameter.shape] = torch.empty(parameter.shape, dtype=torch.bfloat16).uniform_(-spread, spread)
        tensors[name] = by_shape[parameter.shape]
    if config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    config.save_pretrained(folder)
    torch.save(tensors, folder / "pytorch_model.bin")
    return folder
