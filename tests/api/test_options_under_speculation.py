"""Each request option gives, in every mode, what it gives in plain decoding."""

import pytest
import torch

from spec_exec import LLM, GuidedDecodingParams, SamplingParams

from conformance import EVERY_MODE, Pair
from probes import assert_all_pages_free
from tiny_models import PROMPTS, TARGET, self_drafting

MODES = EVERY_MODE | {
    "draft-target": Pair(TARGET, self_drafting()),
    "sa": Pair(TARGET, {"decoding_type": "SA"}),
    "ngram": Pair(TARGET, {"decoding_type": "NGram"}),
    "tree-with-sa": Pair(TARGET, EVERY_MODE["eagle3-tree"].speculation | {"sa_config": {"threshold": 1}}),
}
BASE = SamplingParams(max_tokens=80, logprobs=2)


def by_history(request_id, logits, token_ids, stream_ptr, client_id):
    """Depends on the whole of its row's history."""
    if sum(token_ids[0]) % 5 == 0:
        logits[..., logits.argmax()] = -torch.inf


def editing_options(llm, baseline):
    words = llm.tokenizer.convert_ids_to_tokens(baseline)
    return {
        "repetition_penalty": {"repetition_penalty": 5.0},
        "presence_penalty": {"presence_penalty": 15.0},
        "frequency_penalty": {"frequency_penalty": 6.0},
        "prompt_ignore_length": {"presence_penalty": 15.0, "prompt_ignore_length": 100},
        "logit_bias": {"logit_bias": {baseline[2]: -100}},
        "embedding_bias": {"embedding_bias": torch.zeros(256).index_fill(0, torch.tensor(baseline[4]), -torch.inf)},
        "bad": {"bad": [" ".join(words[2:5])]},
        "bad_token_ids": {"bad_token_ids": [baseline[5]]},
        "no_repeat_ngram_size": {"no_repeat_ngram_size": 2},
        "min_tokens": {"min_tokens": 75},
        "logits_processor": {"logits_processor": by_history},
        "regex": {"guided_decoding": GuidedDecodingParams(regex=f" {' '.join(words[:4])}( [a-m][a-z]*){{12}}")},
        "grammar": {"guided_decoding": {"grammar": f'root ::= " {words[0]} {words[1]}" (" the" | " bell")+ " ."'}},
        "after": {"guided_decoding": {"regex": "( [n-z][a-z]*){6}", "after": baseline[2]}},
        "best_of": {"best_of": 3, "temperature": 3.0, "seed": 0},
        "min_p": {"min_p": 0.001, "temperature": 5.0, "seed": 1, "repetition_penalty": 1.05},
    }


def results(llm, options):
    params = [SamplingParams(**BASE.model_dump(exclude_unset=True) | own) for own in options.values()]
    outputs = llm.generate([PROMPTS[0]] * len(params), params, use_tqdm=False)
    return {name: output.outputs[0] for name, output in zip(options, outputs, strict=True)}


@pytest.fixture(scope="module")
def expected():
    """By target: the options, and what plain decoding makes of each."""
    found = {}
    for target in {models.target for models in MODES.values()}:
        with LLM(target) as llm:
            baseline = llm.generate(PROMPTS[0], BASE).outputs[0].token_ids
            passive = {
                "none": {},
                "prompt_logprobs": {"prompt_logprobs": 1},
                "max_draft_len": {"max_draft_len": 1},
                "prediction": {"prediction": [*baseline[:20], 7, *baseline[21:]]},
            }
            options = editing_options(llm, baseline) | passive
            found[target] = options, results(llm, options), passive
    return found


def test_each_option_changes_the_tokens_unless_it_only_reports_or_drafts(expected):
    for _, plain, passive in expected.values():
        assert {name for name, output in plain.items() if output.token_ids == plain["none"].token_ids} == passive.keys()
        assert plain["prompt_ignore_length"].token_ids != plain["presence_penalty"].token_ids


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.sampled(2)
def test_every_option_equals_plain_decoding(make_llm, expected, mode):
    target, speculation = MODES[mode]
    options, plain, _ = expected[target]
    llm = make_llm(target, speculative_config=speculation, kv_cache_config={"tokens_per_block": 4})
    found = results(llm, options)
    for name, output in found.items():
        for field in ("token_ids", "text", "finish_reason", "logprobs", "prompt_logprobs", "cumulative_logprob"):
            assert getattr(output, field) == getattr(plain[name], field), (name, field)
    assert sum(output.speculative_decoding.total_accepted_draft_tokens > 0 for output in found.values()) >= 8
    assert found["prediction"].speculative_decoding.accepted_prediction_tokens > 20
    assert len(found["prediction"].speculative_decoding.acceptance_histogram) > 9  # beyond any mode's own length
    assert_all_pages_free(llm)
