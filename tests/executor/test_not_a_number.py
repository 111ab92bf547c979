"""A token whose embedding is NaN fails the requests that hold it, and no others."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from spec_exec import LLM, RequestError, SamplingParams

from conformance import EVERY_MODE
from foreign_models import write_target
from probes import ids
from tiny_models import DEEPSEEK, PROMPTS, copy_model, self_drafting, write_model

BROKEN = 255
PARAMS = SamplingParams(max_tokens=12, ignore_eos=True)
FAMILIES = {
    "llama": {},
    "deepseek_v3": DEEPSEEK,
    "cohere": {"tie_word_embeddings": False},
}  # the last runs on transformers


def with_broken_embedding(source, folder, features=slice(None)):
    return with_nan(source, folder, "model.embed_tokens.weight", (BROKEN, features))


def with_nan(source, folder, name, index):
    copy_model(source, folder)
    weights = load_file(folder / "model.safetensors")
    weights[name][index] = torch.nan
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {
        family: with_broken_embedding(write_model(folder / family, family, **config), folder / f"broken-{family}", 3)
        for family, config in FAMILIES.items()
    }


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"backend_kernels": "reference"}),
        ("llama", {"quantization": "int8"}),
        ("llama", {"quantization": "int4"}),
        ("llama", {"quantization": "int4", "backend_kernels": "reference"}),
        ("deepseek_v3", {}),
        ("deepseek_v3", {"backend_kernels": "reference"}),
        ("cohere", {}),
    ],
    ids=str,
)
def test_only_a_request_that_holds_the_token_fails(make_llm, models, family, options):
    llm = make_llm(
        models[family], dtype="float32", max_num_tokens=8, kv_cache_config={"tokens_per_block": 2}, **options
    )
    prompt = list(range(10, 17))
    (expected,) = ids([llm.generate(prompt, PARAMS, cache_salt="apart")])

    # The prompt's first chunk ends with the token, and its pages are published before the request fails.
    with pytest.raises(RequestError, match="NaN"):
        llm.generate([*prompt, BROKEN, 1, 2], PARAMS)
    for place in 2, 3, 4:  # so that the token shares a tile of the attention with the row before it
        prediction = [*expected[:place], BROKEN, *expected[place + 1 :]]
        output = llm.generate(prompt, PARAMS.model_copy(update={"prediction": prediction}))
        assert ids([output]) == [expected]
        assert output.outputs[0].speculative_decoding.rejected_prediction_tokens > 0
        assert output.cached_tokens == (0 if family == "cohere" else 6)

    with pytest.raises(RequestError, match="NaN"):
        llm.generate(prompt, SamplingParams(logit_bias={BROKEN: 100}, prediction=[BROKEN] * 4, max_tokens=2))


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "deepseek_v4"])
@pytest.mark.sampled(3)
def test_a_recurrent_or_windowed_cache_forgets_a_rejected_draft_of_the_token(make_llm, tmp_path, family):
    write_target(tmp_path / "whole", family, tie_word_embeddings=False)
    (name,) = [key for key in load_file(tmp_path / "whole/model.safetensors") if "embed" in key]
    folder = with_nan(tmp_path / "whole", tmp_path / "broken", name, BROKEN)
    llm = make_llm(folder, dtype="float32", skip_tokenizer_init=True)
    (expected,) = ids([llm.generate([10, 11, 12], PARAMS)])
    prediction = [*expected[:3], BROKEN, *expected[4:]]
    assert ids([llm.generate([10, 11, 12], PARAMS.model_copy(update={"prediction": prediction}))]) == [expected]


def test_rejection_sampling_passes_over_a_rejected_draft_of_the_token(make_llm, models):
    speculation = self_drafting(2, models["llama"], use_rejection_sampling=True)
    llm = make_llm(models["llama"], speculative_config=speculation)
    params = SamplingParams(temperature=1, seed=1, max_tokens=6, bad_token_ids=[BROKEN], ignore_eos=True)
    (first,) = llm.generate([1, 2], params).outputs[0].token_ids[:1]
    output = llm.generate([1, 2], params.model_copy(update={"prediction": [first, BROKEN, 5]})).outputs[0]
    assert output.speculative_decoding.rejected_prediction_tokens > 0
    assert output.finish_reason == "length"


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_weight_that_is_nan_is_an_error_in_any_format(make_llm, random_model, tmp_path, backend, quantization):
    folder = with_nan(random_model, tmp_path / "model", "model.layers.1.self_attn.v_proj.weight", (2, 3))
    with pytest.raises(RequestError, match="NaN"):
        make_llm(folder, quantization=quantization, backend_kernels=backend).generate([1, 2])


@pytest.mark.parametrize("mode", EVERY_MODE)
@pytest.mark.sampled(4)
def test_a_drafter_that_reads_the_token_spoils_nothing_for_later_requests(tmp_path, mode):
    target, speculation = EVERY_MODE[mode]
    folder = with_broken_embedding(target, tmp_path / "model")
    with LLM(folder) as llm:
        expected = ids(llm.generate(PROMPTS[:2], PARAMS))
    with LLM(folder, speculative_config=speculation) as llm:  # with the planner, which learns from every step
        with pytest.raises(RequestError, match="NaN"):
            llm.generate([*PROMPTS[0], BROKEN], PARAMS)
        assert ids(llm.generate(PROMPTS[:2], PARAMS)) == expected
