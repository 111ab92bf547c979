"""The families with windows, states, sinks or towers, against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForImageTextToText

from spec_exec import ConfigError, SamplingParams
from spec_exec.checkpoints.families import read_decoder_spec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.models.causal_lm import CausalLM

from family_models import FAMILIES, TOWER, write_family
from foreign_models import extend, randomised, write
from native_logits import TOKENS, our_logits
from probes import ids, step_of
from random_drafters import write_eagle3
from thread_ranks import on_ranks
from tiny_models import DEEPSEEK, TINY, copy_model


def assert_matches(logits, model):
    assert_close(logits, model(input_ids=TOKENS[None]).logits[0], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers_beyond_the_window_and_across_chunks(tmp_path, name):
    model = write_family(tmp_path, name)
    logits = our_logits(tmp_path)
    assert_matches(logits, model)
    assert_matches(our_logits(tmp_path, "reference"), model)
    assert torch.equal(our_logits(tmp_path, chunks=(1, 2, 3, 64)), logits)
    first, second = on_ranks(2, lambda group: our_logits(tmp_path, group=group))
    assert_matches(first, model)
    assert torch.equal(first, second)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "gemma3", "gemma4-small", "gpt-oss", "phi3"])
@pytest.mark.sampled(3)
def test_the_plan_counts_every_matrix(tmp_path, name):
    matrices = [value for key, value in write_family(tmp_path, name).named_parameters() if value.dim() > 1]
    small = sum(
        value.numel() for key, value in load_file(tmp_path / "model.safetensors").items() if _is_small(key, value)
    )
    assert read_decoder_spec(Checkpoint(str(tmp_path))).num_parameters == sum(map(torch.numel, matrices)) - small


@pytest.mark.parametrize("save_original_format", [True, False])
def test_kimi_runs_natively_as_transformers_saves_it(tmp_path, make_llm, caplog, save_original_format):
    config = AutoConfig.for_model(
        "kimi_k25", text_config=TINY | DEEPSEEK, vision_config=TOWER, projection_hidden_size=16
    )
    model = randomised(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"), seed=0)
    model.save_pretrained(tmp_path, save_original_format=save_original_format)
    assert isinstance(step_of(make_llm(tmp_path, skip_tokenizer_init=True)).target, CausalLM)
    assert_matches(our_logits(tmp_path), model)
    assert "not used" not in caplog.text


def test_a_value_head_gets_a_warning_as_it_did_on_transformers(tmp_path, caplog):
    model = write_family(tmp_path, "olmo2")
    extend(tmp_path, {"v_head.summary.weight": torch.zeros(1, 48)})
    assert_matches(our_logits(tmp_path), model)
    assert "does not explain (v_head.summary.weight). They are not used" in caplog.text


def _is_small(key, value):
    return "conv1d" in key or "shared_expert_gate" in key or (key.endswith("bias") and value.dim() > 1)


def test_mxfp4_experts_stay_as_they_are_stored(tmp_path, make_llm):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = write_family(tmp_path / "floats", "gpt-oss")
    tensors = load_file(tmp_path / "floats/model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(key).shape
        blocks = tensors[f"{key}_blocks"] = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{key}_scales"] = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        model.get_parameter(key).copy_(convert_moe_packed_tensors(blocks, scales))
    config = json.loads((tmp_path / "floats/config.json").read_text())
    folder = write(tmp_path / "mxfp4", config | {"quantization_config": {"quant_method": "mxfp4"}}, tensors)

    exact = our_logits(folder, "reference")
    assert_matches(exact, model)
    assert_matches(on_ranks(2, lambda group: our_logits(folder, "reference", group))[0], model)
    assert (our_logits(folder) - exact).abs().median() < 0.02  # the C++ kernels round the inputs to int8
    target = step_of(make_llm(folder, skip_tokenizer_init=True, backend_kernels="reference")).target
    experts = target._run_layers._layers[0].mlp.experts
    assert {each.weight_format.name for each in (experts.gate_up_proj, experts.up_proj, experts.down_proj)} == {"fp4"}


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {"model_impl": "transformers"}, "model_impl asks for that"),
        ({}, {"device_map": "auto"}, "device_map is set"),
        ({"hidden_activation": "relu"}, {}, "hidden_activation is relu"),
    ],
)
def test_what_native_code_cannot_do_is_left_to_transformers(tmp_path, make_llm, caplog, changes, options, reason):
    write_family(tmp_path / "model", "gemma3")
    folder = copy_model(tmp_path / "model", tmp_path / "changed", **changes)
    llm = make_llm(folder, **options)
    assert not isinstance(step_of(llm).target, CausalLM)
    assert reason in caplog.text
    assert len(ids([llm.generate([1, 2], SamplingParams(max_tokens=2, ignore_eos=True))])[0]) == 2


def test_longrope_stops_at_its_original_length(tmp_path):
    write_family(tmp_path, "phi4-mini")
    assert read_decoder_spec(Checkpoint(str(tmp_path))).max_positions == 128


def test_a_tree_is_refused_on_a_recurrent_model(tmp_path, make_llm):
    write_family(tmp_path / "model", "qwen3.5")
    tree = {"speculative_model": write_eagle3(tmp_path / "eagle3", 300), "use_dynamic_tree": True, "max_draft_len": 2}
    with pytest.raises(ConfigError, match="recurrent layers, which cannot verify a tree"):
        make_llm(tmp_path / "model", speculative_config=tree | {"dynamic_tree_max_topK": 2})
