"""Tiny models in the forms in which Kimi-K2.5, DeepSeek-V4's NVFP4, gpt-oss and mixtures of experts are published."""

import json
import re

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from spec_exec.checkpoints.source import Checkpoint
from spec_exec.cli.inspect import inspect

from foreign_models import build, randomised, write, write_target
from quantised_models import (
    FIXTURES,
    logit_error,
    read_checkpoint,
    read_with_transformers,
)
from tiny_models import DEEPSEEK, TINY, oracle

FLOAT32 = {"dtype": "float32", "skip_tokenizer_init": True}
BOUND = 1e-5  # on `logit_error`, when both sides multiply in float32
INT4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}
KIMI_SETTINGS = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj"],
}
V4_SETTINGS = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [8, 16]}
V4_MODELOPT = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        f"layers.{index}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16} for index in range(3)
    },
    "exclude_modules": ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"],
}


def inspected(folder, capsys, **flags):
    inspect(str(folder), as_json=True, dtype="float32", **flags)
    return json.loads(capsys.readouterr().out)


def formats(folder, *modules):
    checkpoint = Checkpoint(str(folder))
    return [(each.name, each.group_size) for each in map(checkpoint.stored_format, modules)]


def pack_experts(tensors):
    """Returns the tensors with random int4 experts that compressed-tensors has packed, and with their values."""
    from compressed_tensors.compressors import pack_to_int32

    stored = dict(tensors)
    floats = dict(tensors)
    for key in [key for key in tensors if re.search(r"\.experts\.\d+\.", key)]:
        rows, columns = stored.pop(key).shape
        codes = torch.randint(-8, 8, (rows, columns), dtype=torch.int8)
        scales = (torch.rand(rows, columns // 32) / 16).bfloat16()
        stored[f"{key}_packed"] = pack_to_int32(codes, 4)
        stored[f"{key}_scale"] = scales
        stored[f"{key}_shape"] = torch.tensor([rows, columns], dtype=torch.int32)
        floats[key] = codes * scales.float().repeat_interleave(32, 1)
    return stored, floats


@pytest.mark.slow
def test_kimi_has_its_settings_under_text_config(make_llm, tmp_path, capsys):
    text = TINY | DEEPSEEK | {"hidden_size": 64, "moe_intermediate_size": 32, "n_routed_experts": 6}
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    options = {"projection_hidden_size": 16, "tie_word_embeddings": False}
    config = AutoConfig.for_model("kimi_k25", text_config=text, vision_config=vision, **options)
    randomised(AutoModelForImageTextToText.from_config(config), seed=0).save_pretrained(tmp_path / "twin")
    config, tensors = read_checkpoint(tmp_path / "twin")
    tensors = {key.replace(".model.blocks.", ".model.layers."): each for key, each in tensors.items()}  # as published
    stored, floats = pack_experts(tensors)
    assert "language_model.model.layers.1.mlp.experts.5.up_proj.weight_packed" in stored
    twin = AutoModelForImageTextToText.from_pretrained(write(tmp_path / "twin", config, floats), dtype=torch.float32)

    config["text_config"]["quantization_config"] = KIMI_SETTINGS
    folder = write(tmp_path / "kimi", config, stored)
    assert logit_error(make_llm(folder, backend_kernels="reference", **FLOAT32), twin) < BOUND
    assert inspected(folder, capsys)["weights_format"] == "compressed-tensors int4"

    assert logit_error(make_llm(folder, model_impl="transformers", **FLOAT32), twin) < BOUND
    (tmp_path / "options.yaml").write_text("model_impl: transformers")
    report = inspected(folder, capsys, config=tmp_path / "options.yaml")
    assert report["weights_format"] == "compressed-tensors int4 (widened to float32)"
    assert report["memory"]["target_bytes"] == 4 * twin.num_parameters()


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_a_multimodal_models_exclusions_apply_to_its_language_model(tmp_path, prefix):
    settings = {"quant_algo": "NVFP4", "ignore": ["language_model.lm_head", f"{prefix}layers.1.self_attn*"]}
    write(tmp_path, {"quantization_config": settings}, {})
    modules = "lm_head", "layers.1.self_attn.o_proj", "layers.11.self_attn.o_proj"
    assert formats(tmp_path, *modules) == [("none", None), ("none", None), ("fp4", 16)]


@pytest.mark.parametrize("where", ["config.json", "hf_quant_config.json"])
def test_v4_with_nvfp4_experts_keeps_its_other_formats(tmp_path, where):
    settings = V4_SETTINGS | V4_MODELOPT if where == "config.json" else V4_SETTINGS
    write(tmp_path, {"quantization_config": settings, "expert_dtype": "fp4"}, {})
    if where == "hf_quant_config.json":
        (tmp_path / where).write_text(json.dumps({"quantization": V4_MODELOPT}))
    modules = "layers.2.ffn.experts.1.w1", "mtp.0.ffn.experts.1.w1", "layers.2.attn.wq_a", "head"
    assert formats(tmp_path, *modules) == [("fp4", 16), ("fp4", 32), ("fp8", 16), ("none", None)]


def test_expert_dtype_may_be_among_the_settings(tmp_path):
    write(tmp_path, {"quantization_config": V4_SETTINGS | {"expert_dtype": "fp4"}}, {})
    assert formats(tmp_path, "layers.2.ffn.experts.1.w1", "layers.2.attn.wq_a") == [("fp4", 32), ("fp8", 16)]


@pytest.mark.slow
def test_v4_with_nvfp4_experts_runs(make_llm, tmp_path, capsys):
    """Its experts are pieces of a matrix that ModelOpt wrote. The twin is dequantised by transformers."""
    write_target(tmp_path / "twin", "deepseek_v4")
    config, floats = read_checkpoint(tmp_path / "twin")
    stored = dict(floats)
    _, donor = read_checkpoint(FIXTURES / "modelopt-nvfp4")
    source = "model.layers.0.mlp.up_proj.weight"
    for key, (rows, columns) in [(key, tensor.shape) for key, tensor in floats.items() if tensor.dim() == 2]:
        if ".experts." in key:
            picked = torch.randperm(96)[:rows]
            stored[key] = donor[source][picked, : columns // 2]
            stored[f"{key}_scale"] = donor[f"{source}_scale"][picked, : columns // 16]
            stored[f"{key}_scale_2"] = donor[f"{source}_scale_2"]
            stored[key.replace(".weight", ".input_scale")] = torch.tensor(1.0)
            scales = stored[f"{key}_scale"].float() * stored[f"{key}_scale_2"]
            floats[key] = read_with_transformers(stored[key].view(torch.int8), scales)
        elif ".shared_experts." in key or key.endswith("wq_a.weight"):
            scales = (2.0 ** torch.randint(-5, -2, (rows // 8, columns // 16))).to(torch.float8_e8m0fnu)
            stored[key] = (16 * floats[key]).to(torch.float8_e4m3fn)
            stored[key.replace(".weight", ".scale")] = scales
            floats[key] = read_with_transformers(stored[key], scales)
    twin = oracle(write(tmp_path / "twin", config, floats))

    quantised = config | {"quantization_config": V4_SETTINGS | V4_MODELOPT, "expert_dtype": "fp4"}
    folder = write(tmp_path / "v4", quantised, stored)
    assert logit_error(make_llm(folder, backend_kernels="reference", **FLOAT32), twin) < BOUND
    assert inspected(folder, capsys)["weights_format"] == "ModelOpt MIXED_PRECISION"


def test_gpt_oss_experts_equal_what_transformers_reads(make_llm, tmp_path):
    """transformers needs a GPU to write MXFP4, so the bytes are random."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "num_local_experts": 3}
    model = build("gpt_oss", num_hidden_layers=1, num_experts_per_tok=2, **sizes)
    stored = model.state_dict()
    stacks = [key for key in stored if re.search(r"experts\.\w+_proj$", key)]
    for key in stacks:
        weights = stored.pop(key)
        experts, inputs, outputs = weights.shape
        stored[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{key}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
        weights.copy_(convert_moe_packed_tensors(stored[f"{key}_blocks"], stored[f"{key}_scales"]))
    config = json.loads(model.config.to_json_string()) | {"quantization_config": {"quant_method": "mxfp4"}}
    write(tmp_path, config, stored)

    tensors = Checkpoint(str(tmp_path)).tensors()
    assert len(stacks) == 2
    for key in stacks:
        assert torch.equal(tensors[key].read().float(), model.state_dict()[key])
    assert formats(tmp_path, "layers.0.mlp.experts.down_proj", "layers.0.self_attn.q_proj") == [
        ("fp4", 32),
        ("none", None),
    ]
    for options in {"backend_kernels": "reference"}, {"model_impl": "transformers"}:
        assert logit_error(make_llm(tmp_path, **FLOAT32 | options), model) < BOUND


def test_a_native_mixture_of_experts(make_llm, tmp_path):
    model = build("qwen3_moe", hidden_size=64, moe_intermediate_size=32, num_experts=4, num_experts_per_tok=4)
    model.save_pretrained(tmp_path / "twin")
    config, tensors = read_checkpoint(tmp_path / "twin")
    stored, floats = pack_experts(tensors)
    twin = oracle(write(tmp_path / "twin", config, floats))
    folder = write(tmp_path / "packed", config | {"quantization_config": KIMI_SETTINGS}, stored)
    assert formats(folder, "layers.0.mlp.experts.0.up_proj", "layers.0.mlp.gate") == [("int4", 32), ("none", None)]
    assert logit_error(make_llm(folder, backend_kernels="reference", **FLOAT32), twin) < BOUND
