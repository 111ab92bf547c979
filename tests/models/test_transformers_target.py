"""Families without native code, against transformers' own `generate`."""

import json
import random
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import DynamicCache
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from spec_exec import CheckpointError, ConfigError, InsufficientMemoryError, SamplingParams, host
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.checkpoints.weights import Weights
from spec_exec.models.transformers import decoder, trials

from conformance import TRACES, assert_same_rounds, pair
from family_models import write_family
from foreign_maths import generated
from foreign_models import add_v4_dspark, build, extend, write, write_multimodal, write_target
from probes import assert_all_pages_free, ids, record_proposals, script_drafts
from quantised_models import logit_error
from random_drafters import write_eagle3
from tiny_models import TARGET, copy_model

PROMPTS = [random.Random(length).choices(range(5, 290), k=length) for length in (21, 2)]  # past every window and top-k
PARAMS = SamplingParams(max_tokens=22, ignore_eos=True)
SA = {"decoding_type": "SA", "max_draft_len": 3}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [16, 32]}


@pytest.fixture
def load(make_llm):
    defaults = {"skip_tokenizer_init": True, "dtype": "float32", "model_impl": "transformers"}
    return lambda folder, **options: make_llm(folder, **defaults | options)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return folder, write_target(folder, "gemma4_text")


def test_a_family_runs_under_the_name_that_transformers_has_for_it(load, tmp_path):
    model = write_family(tmp_path, "kimi-k2")
    assert logit_error(load(tmp_path), model) < 1e-5


def assert_generates(llm, model):
    """With rounds that accept none, some and all of their drafts."""
    expected = [generated(model, prompt, PARAMS.max_tokens) for prompt in PROMPTS]
    script_drafts(llm, [prompt + answer for prompt, answer in zip(PROMPTS, expected, strict=True)])
    outputs = llm.generate(PROMPTS, PARAMS)
    assert ids(outputs) == expected
    histograms = [output.outputs[0].speculative_decoding.acceptance_histogram for output in outputs]
    assert all(map(sum, zip(*histograms, strict=True)))
    assert_all_pages_free(llm)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *(
            (family, {})
            for family in ("gpt2", "deepseek_v4", "glm_moe_dsa", "gemma4_text", "qwen3_5_text", "qwen3_next")
        ),
        (
            "gemma4_text",
            {
                "hidden_size_per_layer_input": 8,
                "num_hidden_layers": 4,
                "num_kv_shared_layers": 2,
                "layer_types": ["sliding_attention", "full_attention"] * 2,
            },
        ),
        pytest.param("granite", {"logits_scaling": 4.0}, marks=pytest.mark.slow),
        ("bamba", {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}),
        pytest.param("llama4_text", {"head_dim": 12, "intermediate_size_mlp": 40}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_speculation_gives_the_tokens_of_generate(load, tmp_path, family, changes):
    model = write_target(tmp_path, family, **changes)
    assert_generates(load(tmp_path, speculative_config=SA, max_num_tokens=9), model)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "mistral3"])
@pytest.mark.sampled(3)
def test_a_multimodal_checkpoint_serves_text(load, tmp_path, family):
    model = write_multimodal(tmp_path, family)
    assert_generates(load(tmp_path, speculative_config=SA), model)


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.sampled(2)
def test_layers_that_lose_their_state_take_a_prompts_later_chunks_token_by_token(
    load, tmp_path, monkeypatch, is_listed
):
    if not is_listed:
        monkeypatch.setattr(trials, "_FORGETFUL", ())
    model = write_target(tmp_path, "falcon_mamba", state_size=4)
    assert ids(load(tmp_path, max_num_tokens=9).generate(PROMPTS, PARAMS)) == [
        generated(model, own, 22) for own in PROMPTS
    ]
    with pytest.raises(ConfigError, match="lose their state"):
        load(tmp_path, speculative_config=SA)


def test_a_model_whose_cache_changes_its_results_is_refused(load, gemma, monkeypatch):
    inputs = decoder.Decoder.inputs
    monkeypatch.setattr(decoder.Decoder, "inputs", lambda self, tokens, start: inputs(self, tokens, 0))
    with pytest.raises(CheckpointError, match="differ from those of a whole pass"):
        load(gemma[0])


@pytest.mark.parametrize("family", ["deepseek_v4", "qwen3_5_text"])
@pytest.mark.sampled(2)
def test_a_long_prompt_goes_in_pieces(load, tmp_path, monkeypatch, family):
    monkeypatch.setattr(decoder, "_PIECE_LEN", 5)
    model = write_target(tmp_path, family)
    assert_generates(load(tmp_path, speculative_config=SA, max_num_tokens=12, device_map="auto"), model)


def test_quantised_values_are_never_read_without_their_scale(load, tmp_path):
    name = "model.layers.0.mlp.experts.down_proj"
    fused = write_target(tmp_path, "qwen3_5_moe_text").state_dict()[name].to(torch.float8_e4m3fn)
    tensors = {
        key: x
        for key, x in load_file(tmp_path / "model.safetensors").items()
        if not re.search(r"0.mlp.experts.*down", key)
    }
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": FP8}
    with pytest.raises(CheckpointError, match="quantised format float8_e4m3fn"):
        load(write(tmp_path / "fused", config, tensors | {name: fused}))


def test_layers_on_several_devices(load, gemma):
    places = {"model.embed_tokens": "cpu", "model.layers.0": "disk", "model.layers.1": "cpu"}
    places |= dict.fromkeys(("model.norm", "model.rotary_emb", "lm_head"), "disk")
    assert_generates(load(gemma[0], speculative_config=SA, device_map=places), gemma[1])


def test_options_preemption_and_overlap(load, gemma, caplog):
    folder, model = gemma
    answer = generated(model, PROMPTS[0], 12)
    params = [
        SamplingParams(max_tokens=12, ignore_eos=True, logprobs=0, prompt_logprobs=0, prediction=answer),
        SamplingParams(max_tokens=20, temperature=1.0, seed=1, repetition_penalty=1.3),
        SamplingParams(max_tokens=30, ignore_eos=True, temperature=0.1, seed=2),
    ]
    tight = {"kv_cache_config": {"tokens_per_block": 4, "max_tokens": 56}, "enable_iter_perf_stats": True}
    llm = load(folder, speculative_config=SA, disable_overlap_scheduler=False, **tight)
    assert caplog.text.count("runs on transformers, as model_impl asks for that. That gives up") == 1
    prompts = [*PROMPTS, PROMPTS[0]]
    outputs = llm.generate(prompts, params)
    assert ids(outputs) == ids(load(folder).generate(prompts, params))
    assert any(step["inflightBatchingStats"]["numPausedRequests"] for step in llm.get_stats())

    text, first = PROMPTS[0] + answer, outputs[0].outputs[0]
    expected = model(torch.tensor([text])).logits[0].log_softmax(-1)[range(len(text) - 1), text[1:]]
    scored = [*first.prompt_logprobs[1:], *first.logprobs]
    assert [own[token].logprob for own, token in zip(scored, text[1:], strict=True)] == pytest.approx(
        expected, abs=1e-4
    )
    assert first.speculative_decoding.total_accepted_draft_tokens > 8


@pytest.mark.parametrize("name", ["dspark-speculators", "eagle3-original", "pard"])
@pytest.mark.sampled(3)
def test_the_conformance_drafters_cannot_tell_the_two_kinds_of_target_apart(load, name):
    cases, (target, speculation) = TRACES[name]["cases"][:2], pair(name)
    llm = load(target, speculative_config=speculation)
    drafts, confidences = record_proposals(llm)
    outputs = llm.generate([case["prompt"] for case in cases], SamplingParams(max_tokens=100))
    assert ids(outputs) == [case["continuation"] for case in cases]
    assert_same_rounds(cases, outputs, drafts, confidences)


def test_fp8_and_fp4_weights_in_the_target_and_its_drafter(load, tmp_path):
    """The scales are powers of two, so another checkpoint can hold exactly what the blocks stand for."""
    write_target(exact := tmp_path / "exact", "deepseek_v4")
    add_v4_dspark(exact)
    tensors = {name: value.clone() for name, value in load_file(exact / "model.safetensors").items()}
    stored = dict(tensors)
    for name in (
        name for name in tensors if name.split(".")[-2:][0] in ("w1", "w2", "w3", "wq_a", "wo_a", "main_proj")
    ):
        (rows, columns), is_fp4 = tensors[name].shape, ".experts." in name
        scales = 2.0 ** torch.randint(-5, -2, (rows if is_fp4 else -(-rows // 16), -(-columns // 32)))
        each = torch.kron(scales, torch.ones(1 if is_fp4 else 16, 32))[:rows, :columns]
        if is_fp4:
            stored[name] = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
            tensors[name] = Fp8Dequantize(None)._unpack_fp4(stored[name]) * each
        else:
            stored[name] = (tensors[name] / each).to(torch.float8_e4m3fn)
            tensors[name] = stored[name].float() * each
        stored[name.replace(".weight", ".scale")] = scales.to(torch.float8_e8m0fnu)
    config = json.loads((extend(exact, tensors) / "config.json").read_text())
    quantised = write(tmp_path / "quantised", config | {"quantization_config": FP8, "expert_dtype": "fp4"}, stored)

    weights = Weights(Checkpoint(str(quantised)))
    assert weights.stored_keys().keys() == tensors.keys()
    assert all(torch.equal(weights.read_any(name).float(), value.float()) for name, value in tensors.items())
    llms = [load(folder, speculative_config={}) for folder in (exact, quantised)]
    drafts = [record_proposals(llm)[0] for llm in llms]
    assert ids(llms[0].generate(PROMPTS, PARAMS)) == ids(llms[1].generate(PROMPTS, PARAMS))
    # The drafter's matrices stay quantised, and so their inputs are rounded too, which may tip a near tie.
    same = [step for step, tokens in drafts[0].items() if drafts[1].get(step) == tokens]
    assert len(same) > 0.8 * len(drafts[0]) > 0


@pytest.mark.usefixtures("no_weights_fetched")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 2}, "runs on transformers, which has one rank.*device_map"),
        ({"quantization": "int8"}, "runs on transformers, which holds only floats"),
        ({"device_map": {"": "tpu"}}, "no device tpu"),
        ({"device": "npu"}, "Ascend"),
        ({"speculative_config": {"use_dynamic_tree": True, "dynamic_tree_max_topK": 2}}, "cannot verify a tree"),
    ],
)
def test_what_it_cannot_do_is_refused_before_any_weights(load, gemma, tmp_path, options, message):
    if speculation := options.get("speculative_config"):
        options = {"speculative_config": speculation | {"speculative_model": write_eagle3(tmp_path, 300)}}
    with pytest.raises(ConfigError, match=message):
        load(gemma[0], **options)


@pytest.mark.usefixtures("no_weights_fetched")
def test_memory_is_judged_after_dequantisation_and_before_the_download(load, tmp_path, monkeypatch):
    """transformers' defaults are the sizes of DeepSeek-V4-Flash, which has 284 billion parameters."""
    config = {"model_type": "deepseek_v4", "dtype": "bfloat16", "quantization_config": FP8, "expert_dtype": "fp4"}
    monkeypatch.setattr(host, "available_memory", lambda: 400e9)
    with pytest.raises(InsufficientMemoryError, match=r"need 56\d.\d GB, and only 400.0 GB"):
        load(write(tmp_path, config, {}), dtype="auto")


def test_device_map_is_refused_for_native_code(load):
    with pytest.raises(ConfigError, match=r"runs on native code.*tensor_parallel_size"):
        load(TARGET, device_map="auto", model_impl="auto")


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [("is_croppable", False, "cannot crop"), ("crop", lambda *_: None, "remembers rows"), ("crop", None, "fails with")],
)
@pytest.mark.sampled(3)
def test_a_cache_that_cannot_be_rolled_back_takes_no_drafts(load, gemma, monkeypatch, name, value, reason):
    expected = generated(gemma[1], PROMPTS[0], PARAMS.max_tokens)
    monkeypatch.setattr(DynamicCache, name, value)
    with pytest.raises(ConfigError, match=f"cannot forget rejected drafts, since .*{reason}"):
        load(gemma[0], speculative_config=SA)
    llm = load(gemma[0])
    with pytest.raises(ConfigError, match="prediction: this model's cache"):
        llm.generate([1], SamplingParams(prediction=[1]))
    assert ids([llm.generate(PROMPTS[0], PARAMS)]) == [expected]


def test_a_config_cannot_bring_code(load, gemma, tmp_path):
    hooks = {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "_attn_implementation": "someone/some-kernel"}
    folder = copy_model(gemma[0], tmp_path / "known", **hooks)
    (folder / "own.py").write_text("raise SystemExit")
    assert ids([load(folder, trust_remote_code=True).generate(PROMPTS[1], PARAMS)]) == [
        generated(gemma[1], PROMPTS[1], 22)
    ]
    with pytest.raises(CheckpointError, match=r"model_type own.*never run"):
        load(copy_model(folder, tmp_path / "unknown", model_type="own"), trust_remote_code=True)


@pytest.mark.parametrize("changes", [{"intermediate_size": 81}, {"attention_bias": True}])
def test_weights_that_do_not_suit_the_config_are_refused(load, gemma, tmp_path, changes):
    with pytest.raises(CheckpointError, match=r"lacks \d+ tensors in the shapes"):
        load(copy_model(gemma[0], tmp_path / "model", **changes))


def test_glms_own_mtp_layer_is_left_out_of_the_target(load, tmp_path, caplog):
    longer = build("glm_moe_dsa", num_hidden_layers=3).state_dict()
    write_target(tmp_path, "glm_moe_dsa")
    extend(
        tmp_path, {name: value for name, value in longer.items() if ".layers.2." in name}, num_nextn_predict_layers=1
    )
    load(tmp_path)
    assert "not used" not in caplog.text
    load(extend(tmp_path, {}, num_nextn_predict_layers=0))
    assert "not used (model.layers.2." in caplog.text
