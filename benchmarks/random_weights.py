"""Checkpoints of random weights in the shape of a Qwen3 model and of its five-layer, block-7 DSpark drafter."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

Shapes = dict[str, tuple[int, ...]]


class Sizes(NamedTuple):
    hidden: int
    mlp: int
    tied: bool
    layers: int = 36
    vocab: int = 151936
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    draft_layers: int = 5
    markov_rank: int = 256
    taps: tuple[int, ...] = (1, 9, 17, 25, 33)


QWEN3_4B = Sizes(2560, 9728, tied=True)
QWEN3_8B = Sizes(4096, 12288, tied=False)
TOY = Sizes(
    64, 96, False, layers=2, vocab=500, heads=4, kv_heads=2, head_dim=16, draft_layers=1, markov_rank=8, taps=(0,)
)


def write_pair(folder: Path, sizes: Sizes) -> tuple[Path, Path]:
    """The target's folder, and the drafter's."""
    hidden = sizes.hidden
    rank = sizes.markov_rank
    table = (sizes.vocab, sizes.hidden)
    target = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": sizes.mlp,
        "vocab_size": sizes.vocab,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
        "rope_theta": 1e6,
        "tie_word_embeddings": sizes.tied,
    }
    drafter = target | {
        "architectures": ["Qwen3DSparkModel"],
        "num_hidden_layers": sizes.draft_layers,
        "tie_word_embeddings": False,
        "block_size": 7,
        "mask_token_id": sizes.vocab - 1,
        "target_layer_ids": sizes.taps,
        "markov_rank": rank,
    }
    ends: Shapes = {"embed_tokens": table, "norm": (hidden,)}
    head: Shapes = {"lm_head": table}
    own: Shapes = {
        "fc": (hidden, len(sizes.taps) * hidden),
        "hidden_norm": (hidden,),
        "confidence_head.proj": (1, hidden + rank),
        **dict.fromkeys(("markov_head.markov_w1", "markov_head.markov_w2"), (sizes.vocab, rank)),
    }
    return (
        _write(folder / "target", target, ends | ({} if sizes.tied else head), _layer(sizes)),
        _write(folder / "drafter", drafter, ends | head | own, _layer(sizes)),
    )


def _layer(sizes: Sizes) -> Shapes:
    hidden = sizes.hidden
    queries = sizes.heads * sizes.head_dim
    keys = sizes.kv_heads * sizes.head_dim
    return {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.down_proj": (hidden, sizes.mlp),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (keys, hidden)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (sizes.mlp, hidden)),
        **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (sizes.head_dim,)),
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,)),
    }


def _write(folder: Path, config: dict[str, Any], ends: Shapes, layer: Shapes) -> Path:
    """All layers are alike, and the file holds them once. Loading gives each its own memory."""
    tensors = {f"{name}.weight": _random(shape) for name, shape in ends.items()}
    shared = {name: _random(shape) for name, shape in layer.items()}
    for index in range(config["num_hidden_layers"]):
        tensors |= {f"layers.{index}.{name}.weight": tensor for name, tensor in shared.items()}
    folder.mkdir()
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _random(shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
    return (tensor.uniform_(-0.03, 0.03) if len(shape) > 1 else tensor.fill_(1)).cpu()
