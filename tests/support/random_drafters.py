"""Drafters with random weights, under the real tensor names."""

import json

import torch
from safetensors.torch import load_file, save_file

from conformance import altered
from tiny_models import TINY, write_model

HIDDEN = TINY["hidden_size"]


def noise(shapes):
    return {name: (torch.randn(shape) * 0.15 + ("norm" in name)).bfloat16() for name, shape in shapes.items()}


def _rewrite(folder, shapes, **config):
    tensors = {
        name.removeprefix("model."): value.clone() for name, value in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors | noise(shapes), folder / "model.safetensors")
    _update_config(folder, config)
    return folder


def _update_config(folder, changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_block_drafter(folder, vocab_size, markov_rank):
    write_model(folder, "qwen3", seed=5, tokenizer=False, vocab_size=vocab_size, head_dim=16)
    shapes = {"fc.weight": (HIDDEN, 2 * HIDDEN), "hidden_norm.weight": (HIDDEN,)}
    shapes |= {f"markov_head.markov_w{index}.weight": (vocab_size, markov_rank) for index in (1, 2) if markov_rank}
    keys = {"block_size": 3, "mask_token_id": 0, "target_layer_ids": [0, 1], "markov_rank": markov_rank}
    return _rewrite(folder, shapes, architectures=["Qwen3DSparkModel"], **keys)


def write_dflash2(folder, name="dflash-deepspec", *, suffix="", nested=(), **config):
    """A trained block drafter, with random convolutions and a selector that leave some of its drafts right."""
    torch.manual_seed(2)
    sizes = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 12, "selector_top_k": 5}
    convolutions = [f"layers.{index}.{part}_conv" for index in (0, 1) for part in ("attention", "mlp")]
    added = noise({f"candidate_selector.{role}_codebook{suffix}": (256, 12) for role in ("predecessor", "successor")})
    added["candidate_selector.hidden_projection.weight"] = torch.randn(12, 64)
    for module in convolutions:
        added[f"{module}.base_kernel"] = torch.randn(2, 3, 64) * 0.05 + torch.tensor([1, 0, 0])[:, None]
        added[f"{module}.kernel_projection.weight"] = torch.randn(2 * 3 * 4, 64) * 0.005
    added = {key: value.bfloat16() for key, value in added.items()}

    def tensors(own):
        return {key: value for key, value in own.items() if not key.startswith(("markov", "confidence"))} | added

    if "speculators" in name:
        keys = sizes | {"speculators_model_type": "dflash2", "speculators_config": {"algorithm": "dflash2"}}
    else:
        keys = {"dflash_config": sizes | dict(nested)}
    keys |= {"architectures": ["DFlash2DraftModel"]} | config
    without = ["markov_rank", "enable_confidence_head", "sliding_window_non_causal"]
    return altered(name, folder, without=without, tensors=tensors, **keys)


def write_eagle3(folder, vocab_size, layers=1, shapes=(), **config):
    write_model(folder, seed=6, tokenizer=False, vocab_size=vocab_size, num_hidden_layers=layers)
    own = {"fc.weight": (HIDDEN, 2 * HIDDEN), "layers.0.hidden_norm.weight": (HIDDEN,)}
    own |= {f"layers.0.self_attn.{x}_proj.weight": (HIDDEN // (1 if x == "q" else 2), 2 * HIDDEN) for x in "qkv"}
    keys = {"architectures": ["LlamaForCausalLMEagle3"], "eagle_aux_hidden_state_layer_ids": [0, 2]} | config
    return _rewrite(folder, own | dict(shapes), **keys)


def write_mtp_model(folder, family, modules, **config):
    """Two layers, and then the MTP modules."""
    write_model(folder, family, num_hidden_layers=2 + modules, **config)
    parts = {"enorm": (HIDDEN,), "hnorm": (HIDDEN,), "shared_head.norm": (HIDDEN,), "eh_proj": (HIDDEN, 2 * HIDDEN)}
    added = noise(
        {f"model.layers.{2 + i}.{part}.weight": shape for i in range(modules) for part, shape in parts.items()}
    )
    tensors = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    save_file(tensors | added, folder / "model.safetensors", {"format": "pt"})
    _update_config(folder, {"num_hidden_layers": 2, "num_nextn_predict_layers": modules})
    return folder
