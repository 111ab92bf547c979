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


def write_random(folder: Path, raw_config: dict[str, Any]) -> Path:
    """Writes the checkpoint in bfloat16. Tensors of one shape are the same, and the file holds them once."""
    config = AutoConfig.for_model(**raw_config, dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    by_shape: dict[torch.Size, torch.Tensor] = {}
    tensors = {}
    for name, parameter in model.named_parameters():
        if parameter.shape not in by_shape:
            spread = 0.03 if parameter.dim() > 1 else 0.5
            by_shape[parameter.shape] = torch.empty(parameter.shape, dtype=torch.bfloat16).uniform_(-spread, spread)
        tensors[name] = by_shape[parameter.shape]
    config.save_pretrained(folder)
    torch.save(tensors, folder / "pytorch_model.bin")
    return folder
