"""What the samples of a prompt have in common is worked out once."""

from collections import Counter

import pytest

from spec_exec import ExecutorRequest, GuidedDecodingParams, SamplingParams
from spec_exec.executor import host_logits
from spec_exec.executor.requests import detokenizer, input_processor
from spec_exec.samplers.grammar_compiler import GrammarCompiler

from probes import Gate, assert_all_pages_free, ids
from tiny_models import self_drafting

PROMPT = list(range(10, 50))
SCORED = SamplingParams(n=5, temperature=1, seed=3, max_tokens=6, prompt_logprobs=2, ignore_eos=True)


@pytest.fixture
def calls(monkeypatch):
    """`calls(owner, *names)` returns a counter of the calls of those functions."""
    counts = Counter()

    def watch(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **more: counts.update([name]) or function(*args, **more))

    return lambda owner, *names: [watch(owner, name) for name in names] and counts


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_tokens": 16, "speculative_config": self_drafting(2), "disable_overlap_scheduler": False},
        {"kv_cache_config": {"tokens_per_block": 4, "max_tokens": 64}, "max_seq_len": 48},
        {"scheduler_config": {"capacity_scheduler_policy": "STATIC_BATCH"}},
    ],
    ids=["whole", "chunked", "few pages", "static"],
)
def test_a_prompt_is_scored_once_and_its_samples_share_the_list(make_llm, plain, calls, options):
    unscored = ids([plain.generate(PROMPT, SCORED.model_copy(update={"prompt_logprobs": None}))])
    counts = calls(host_logits, "_score_prompt")
    llm = make_llm(**options)
    alone = llm.generate(PROMPT, SCORED.model_copy(update={"n": 1})).outputs[0].prompt_logprobs
    num_for_one = counts.pop("_score_prompt")

    output = llm.generate(PROMPT, SCORED)
    assert counts["_score_prompt"] == num_for_one
    assert output.outputs[0].prompt_logprobs == alone
    assert all(sample.prompt_logprobs is output.outputs[0].prompt_logprobs for sample in output.outputs)
    assert ids([output]) == unscored
    assert_all_pages_free(llm)


def test_the_next_sample_goes_on_scoring_if_the_first_is_cancelled(make_llm, plain):
    llm = make_llm(max_num_tokens=16)
    gate = Gate(llm)
    executor = llm._executor
    first, second = executor.enqueue_requests([ExecutorRequest(PROMPT, SCORED, sample_index=index) for index in (0, 1)])
    assert gate.reached.wait(30)
    executor.cancel_request(first)
    gate.open()
    (finished,), (cancelled,) = executor.await_responses(second), executor.await_responses(first)
    assert finished.prompt_logprobs == plain.generate(PROMPT, SCORED).outputs[0].prompt_logprobs
    assert cancelled.prompt_logprobs == finished.prompt_logprobs[:17]


def test_a_prompt_a_grammar_a_prediction_and_bad_words_are_prepared_once(plain, calls):
    calls(input_processor.InputProcessor, "_prompt", "_bad_words", "_prediction")
    counts = calls(GrammarCompiler, "compile")
    guided = GuidedDecodingParams(regex="[a-z ]+")
    params = SamplingParams(n=6, temperature=1, max_tokens=2, bad="six", prediction="rosa", guided_decoding=guided)
    plain.generate(PROMPT, params)
    assert counts == {"_prompt": 1, "_bad_words": 1, "_prediction": 1, "compile": 1}


def test_a_prompt_that_ends_in_a_run_of_skipped_tokens_is_not_decoded_through(plain, calls):
    counts = calls(detokenizer, "is_special")
    plain.generate([10] + [plain.tokenizer.eos_token_id] * 300, SamplingParams(n=4, temperature=1, max_tokens=1))
    assert counts["is_special"] < 20
