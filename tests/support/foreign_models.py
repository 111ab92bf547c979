"""Tiny random models of the families that run on transformers, and their drafters, under the published tensor names."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from random_drafters import HIDDEN, noise
from tiny_models import DEEPSEEK, EXPERTS, TINY

VOCAB, RANK = TINY["vocab_size"], 8
MARKOV = {"markov_head.markov_w1.weight": (VOCAB, RANK), "markov_head.markov_w2.weight": (VOCAB, RANK)}
HEADS = MARKOV | {"confidence_head.proj.weight": (1, HIDDEN + RANK)}
BLOCK = {"block_size": 3, "mask_token_id": 4, "target_layer_ids": [0, 1], "markov_rank": RANK}

V4 = {
    **{key: value for key, value in TINY.items() if key != "intermediate_size"},
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "qk_rope_head_dim": 4,
    "q_lora_rank": 24,
    "o_groups": 2,
    "o_lora_rank": 8,
    "sliding_window": 6,
    "swiglu_limit": 1.0,
    "hc_sinkhorn_iters": 3,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "num_hash_layers": 1,
    "index_n_heads": 12,
    "index_head_dim": 8,
    "index_topk": 3,
    "compress_ratios": [0, 4, 128],
    "compress_rate_hca": 8,
}
GEMMA = TINY | {
    "head_dim": 8,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 6,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": VOCAB,
    "tie_word_embeddings": False,
}
QWEN = TINY | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN_MOE = QWEN | EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 20}
CONFIGS = {
    "deepseek_v4": V4,
    "glm_moe_dsa": TINY | DEEPSEEK | {"index_topk": 8, "index_head_dim": 16, "index_n_heads": 16},
    "deepseek_v32": TINY | DEEPSEEK | {"index_topk": 8, "index_head_dim": 16, "index_n_heads": 16},
    "gemma4_text": GEMMA,
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN_MOE,
    "qwen3_next": QWEN_MOE,
    "gpt2": {"vocab_size": VOCAB, "n_embd": HIDDEN, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0},
}
# transformers' names to DeepSeek's own, in order.
V4_NAMES = {
    r"^model\.": "",
    r"^embed_tokens": "embed",
    r"^lm_head": "head",
    r"^hc_head\.hc_": "hc_head_",
    r"\.(attn|ffn)_hc\.": r".hc_\1_",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn": "attn",
    r"\.mlp\.": ".ffn.",
    r"compressor\.indexer\.(scorer\.)?(weights_proj|q_b_proj)": r"indexer.\2",
    r"compressor\.indexer\.": "indexer.compressor.",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "q_a_proj": "wq_a",
    "q_b_proj": "wq_b",
    "q_a_norm": "q_norm",
    "kv_proj": "wkv",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
    "sinks": "attn_sink",
    "e_score_correction_bias": "bias",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def randomised(module, seed):
    """Every value is one that bfloat16 has."""
    torch.manual_seed(seed)
    for name, value in module.state_dict().items():
        if name.endswith("tid2eid"):
            value.copy_(torch.rand(len(value), 4).argsort()[:, :2])
        else:
            value.copy_((torch.randn(value.shape) * 0.15 + ("norm" in name or "scal" in name)).bfloat16())
    return module.eval().requires_grad_(False)


def build(family, seed=0, **changes):
    config = AutoConfig.for_model(family, **json.loads(json.dumps(CONFIGS.get(family, TINY) | changes)))
    return randomised(AutoModelForCausalLM.from_config(config, attn_implementation="eager"), seed)


def split_experts(tensors):
    """One tensor for each expert's matrix, as published."""
    result = {name: value for name, value in tensors.items() if not re.search(r"experts\.\w+_proj$", name)}
    for name in tensors.keys() - result.keys():
        stem, _, kind = name.rpartition(".")
        for index, matrix in enumerate(tensors[name]):
            parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            result |= {
                f"{stem}.{index}.{part}.weight": own for part, own in zip(parts, matrix.chunk(len(parts)), strict=True)
            }
    return result


def v4_name(name):
    for pattern, replacement in V4_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def as_v4(tensors):
    return {v4_name(name): value for name, value in split_experts(tensors).items()}


def layers_of(model, prefix, skip=0):
    """The tensors of its layers, under another prefix."""
    return {f"{prefix}{name}": value for name, value in model.model.layers[skip:].state_dict().items()}


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: value.contiguous().clone() for name, value in tensors.items()}, folder / "model.safetensors")
    return folder


def extend(folder, tensors, **config):
    stored = json.loads((folder / "config.json").read_text())
    return write(
        folder,
        stored | config,
        {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()} | tensors,
    )


def write_target(folder, family, **changes):
    """Returns the model itself, which has been through no file."""
    model = build(family, **changes)
    if family == "deepseek_v4":
        write(
            folder,
            V4 | changes | {"model_type": family, "architectures": ["DeepseekV4ForCausalLM"]},
            as_v4(model.state_dict()),
        )
    else:
        model.save_pretrained(folder)
    return model


def write_multimodal(folder, family):
    """The form in which Qwen3.5 and Gemma 4 are published: the language model is a part."""
    towers = {
        "qwen3_5": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": HIDDEN},
        "gemma4": None,
        "mistral3": {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2},
    }
    config = AutoConfig.for_model(
        family, text_config=CONFIGS.get(f"{family}_text", TINY) | {"pad_token_id": 0}, vision_config=towers[family]
    )
    model = randomised(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"), 0)
    model.save_pretrained(folder)
    return model


def ending(prefix):
    return {f"{prefix}hc_head_fn": (4, 4 * HIDDEN), f"{prefix}hc_head_base": (4,), f"{prefix}hc_head_scale": (1,)}


def v4_stages(count):
    return build("deepseek_v4", 1, num_hidden_layers=count, compress_ratios=[0] * count, num_hash_layers=0)


def add_v4_dspark(folder):
    """Returns a model that has the stages as its layers, as the next two do."""
    stages, keys = (
        v4_stages(3),
        {"block_size": 3, "noise_token_id": 4, "target_layer_ids": [0, 1, 2], "markov_rank": RANK},
    )
    shapes = {
        "mtp.0.main_proj.weight": (HIDDEN, 3 * HIDDEN),
        "mtp.0.main_norm.weight": (HIDDEN,),
        "mtp.2.norm.weight": (HIDDEN,),
    }
    shapes |= ending("mtp.2.") | {f"mtp.2.{name}": shape for name, shape in HEADS.items()}
    config = {f"dspark_{key}": value for key, value in keys.items()}
    extend(folder, as_v4(layers_of(stages, "mtp.")) | noise(shapes), num_nextn_predict_layers=1, **config)
    return stages


def add_v4_mtp(folder):
    stages, shapes = v4_stages(1), {f"mtp.0.{name}.weight": (HIDDEN,) for name in ("enorm", "hnorm", "norm")}
    shapes |= ending("mtp.0.") | {f"mtp.0.{name}_proj.weight": (HIDDEN, HIDDEN) for name in "eh"}
    extend(folder, as_v4(layers_of(stages, "mtp.")) | noise(shapes), num_nextn_predict_layers=1)
    return stages


def add_qwen_mtp(folder, family, fused=False):
    donor = build(family, 1, num_hidden_layers=1, layer_types=["full_attention"])
    shapes = {f"mtp.{name}.weight": (HIDDEN,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    layer, config = layers_of(donor, "mtp.layers."), json.loads((folder / "config.json").read_text())
    count = {} if family == "qwen3_next" else {"mtp_num_hidden_layers": 1}
    count = {"text_config": config["text_config"] | count} if "text_config" in config else count
    extend(
        folder,
        (layer if fused else split_experts(layer)) | noise(shapes | {"mtp.fc.weight": (HIDDEN, 2 * HIDDEN)}),
        **count,
    )
    return donor


def write_gemma_drafter(folder, kind, **changes):
    depth = 1 if kind == "Eagle3" else 2
    changes |= {"num_hidden_layers": depth, "layer_types": ["full_attention"] * depth}
    donor, shapes = build("gemma4_text", 1, **changes), {"fc.weight": (HIDDEN, 2 * HIDDEN)}
    if kind == "Eagle3":
        for name in "q_proj", "k_proj":
            attention = donor.model.layers[0].self_attn
            setattr(attention, name, torch.nn.Linear(2 * HIDDEN, getattr(attention, name).out_features, bias=False))
        shapes["layers.0.hidden_norm.weight"], keys = (HIDDEN,), {"target_layer_ids": [0, 1], "ttt_length": 3}
    else:
        shapes |= {"hidden_norm.weight": (HIDDEN,)} | (HEADS if kind == "DSpark" else {})
        keys = BLOCK | {"markov_rank": RANK * (kind == "DSpark")}
    tensors = {name.removeprefix("model."): value for name, value in randomised(donor, 1).state_dict().items()}
    architecture = "Gemma4Eagle3Model" if kind == "Eagle3" else "Gemma4DSparkModel"
    stated = {
        "model_type": "gemma4_text",
        "architectures": [architecture],
        "rope_parameters": donor.config.rope_parameters,
    }
    write(folder, GEMMA | changes | keys | stated | {"rope_theta": None, "rms_norm_eps": 1e-6}, tensors | noise(shapes))
    return donor


def write_k3_drafter(folder):
    layers = TINY | DEEPSEEK | {"first_k_dense_replace": 2}
    donor = build("deepseek_v3", 1, **layers, rope_theta=50000.0)
    shapes = {
        "context_proj.weight": (HIDDEN, 2 * HIDDEN),
        "context_norm.weight": (HIDDEN,),
        "final_norm.weight": (HIDDEN,),
    }
    config = {
        key: value
        for key, value in layers.items()
        if key not in EXPERTS and not key.startswith(("n_", "first", "topk"))
    }
    config |= BLOCK | {
        "model_type": "k3_dspark",
        "architectures": ["K3DSparkModel"],
        "num_target_layers": 2,
        "rms_norm_eps": 1e-6,
    }
    write(folder, config, layers_of(donor, "layers.") | noise(shapes | HEADS))
    return donor
