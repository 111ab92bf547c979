"""Writes checkpoints of random weights, in the shape of a Qwen3 model and of its five-layer, block-7 DSpark drafter."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

WeightShapes = dict[str, tuple[int, ...]]  # by the module's name

BLOCK_SIZE = 7
ROWS_PER_ROUND = 1 + BLOCK_SIZE  # the target verifies the anchor and a block of drafts


class Sizes(NamedTuple):
    """The dimensions of a target and its drafter, under the names of their config files."""

    hidden_size: int
    intermediate_size: int
    tie_word_embeddings: bool
    num_hidden_layers: int = 36
    vocab_size: int = 151936
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128

    # The drafter's own.
    num_draft_layers: int = 5
    markov_rank: int = 256
    target_layer_ids: tuple[int, ...] = (1, 9, 17, 25, 33)


QWEN3_4B = Sizes(hidden_size=2560, intermediate_size=9728, tie_word_embeddings=True)
QWEN3_8B = Sizes(hidden_size=4096, intermediate_size=12288, tie_word_embeddings=False)
TOY = Sizes(
    hidden_size=64,
    intermediate_size=96,
    tie_word_embeddings=False,
    num_hidden_layers=2,
    vocab_size=500,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    num_draft_layers=1,
    markov_rank=8,
    target_layer_ids=(0,),
)


def write_pair(folder: Path, sizes: Sizes) -> tuple[Path, Path]:
    """Writes a target and its drafter under `folder`, and returns their two folders in that order."""
    target = folder / "target"
    drafter = folder / "drafter"
    _write_checkpoint(target, _target_config(sizes), _target_shapes(sizes), _layer_shapes(sizes))
    _write_checkpoint(drafter, _drafter_config(sizes), _drafter_shapes(sizes), _layer_shapes(sizes))
    return target, drafter


def _target_config(sizes: Sizes) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": sizes.hidden_size,
        "intermediate_size": sizes.intermediate_size,
        "vocab_size": sizes.vocab_size,
        "num_hidden_layers": sizes.num_hidden_layers,
        "num_attention_heads": sizes.num_attention_heads,
        "num_key_value_heads": sizes.num_key_value_heads,
        "head_dim": sizes.head_dim,
        "rope_theta": 1e6,
        "tie_word_embeddings": sizes.tie_word_embeddings,
    }


def _drafter_config(sizes: Sizes) -> dict[str, Any]:
    return _target_config(sizes) | {
        "architectures": ["Qwen3DSparkModel"],
        "num_hidden_layers": sizes.num_draft_layers,
        "tie_word_embeddings": False,
        "block_size": BLOCK_SIZE,
        "mask_token_id": sizes.vocab_size - 1,
        "target_layer_ids": sizes.target_layer_ids,
        "markov_rank": sizes.markov_rank,
    }


def _target_shapes(sizes: Sizes) -> WeightShapes:
    """Returns the shapes of the target's weights outside its layers."""
    shapes: WeightShapes = {
        "embed_tokens": (sizes.vocab_size, sizes.hidden_size),
        "norm": (sizes.hidden_size,),
    }
    if not sizes.tie_word_embeddings:
        shapes["lm_head"] = (sizes.vocab_size, sizes.hidden_size)
    return shapes


def _drafter_shapes(sizes: Sizes) -> WeightShapes:
    """Returns the shapes of the drafter's weights outside its layers."""
    hidden_size = sizes.hidden_size
    return {
        "embed_tokens": (sizes.vocab_size, hidden_size),
        "norm": (hidden_size,),
        "lm_head": (sizes.vocab_size, hidden_size),
        "fc": (hidden_size, len(sizes.target_layer_ids) * hidden_size),
        "hidden_norm": (hidden_size,),
        "confidence_head.proj": (1, hidden_size + sizes.markov_rank),
        "markov_head.markov_w1": (sizes.vocab_size, sizes.markov_rank),
        "markov_head.markov_w2": (sizes.vocab_size, sizes.markov_rank),
    }


def _layer_shapes(sizes: Sizes) -> WeightShapes:
    """Returns the shapes of one decoder layer's weights, which are the same in the target and the drafter."""
    hidden_size = sizes.hidden_size
    q_size = sizes.num_attention_heads * sizes.head_dim
    kv_size = sizes.num_key_value_heads * sizes.head_dim
    return {
        "self_attn.q_proj": (q_size, hidden_size),
        "self_attn.o_proj": (hidden_size, q_size),
        "mlp.down_proj": (hidden_size, sizes.intermediate_size),
        "self_attn.k_proj": (kv_size, hidden_size),
        "self_attn.v_proj": (kv_size, hidden_size),
        "mlp.gate_proj": (sizes.intermediate_size, hidden_size),
        "mlp.up_proj": (sizes.intermediate_size, hidden_size),
        "self_attn.q_norm": (sizes.head_dim,),
        "self_attn.k_norm": (sizes.head_dim,),
        "input_layernorm": (hidden_size,),
        "post_attention_layernorm": (hidden_size,),
    }


def _write_checkpoint(
    folder: Path, config: dict[str, Any], outer_shapes: WeightShapes, layer_shapes: WeightShapes
) -> None:
    """Writes config.json and the weights.

    All layers have the same weights, and the file holds them once. Loading gives each layer its own memory.
    """
    tensors = {f"{name}.weight": _random_weight(shape) for name, shape in outer_shapes.items()}
    layer = {name: _random_weight(shape) for name, shape in layer_shapes.items()}
    for index in range(config["num_hidden_layers"]):
        for name, tensor in layer.items():
            tensors[f"layers.{index}.{name}.weight"] = tensor
    folder.mkdir()
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config))


def _random_weight(shape: tuple[int, ...]) -> torch.Tensor:
    """Returns a matrix of small random values, or a norm's vector of ones. A GPU draws them if there is one."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
    if len(shape) > 1:
        tensor.uniform_(-0.03, 0.03)
    else:
        tensor.fill_(1)
    return tensor.cpu()
