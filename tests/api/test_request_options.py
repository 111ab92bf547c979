"""What each option means, against transformers or a count by hand. The target drafts for itself throughout."""

import json
import re
import uuid
from collections import Counter

import pydantic
import pytest
import torch
from transformers import NoBadWordsLogitsProcessor, NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor

from spec_exec import LLM, ConfigError, GuidedDecodingParams, RequestError, SamplingParams

from probes import assert_all_pages_free, before_each_step, ids
from tiny_models import PROMPTS, TARGET, copy_model, oracle, self_drafting

PROMPT = "the tea and the café"


@pytest.fixture(scope="module")
def llm(random_model):
    options = {"dtype": "float32", "max_num_tokens": 7, "kv_cache_config": {"tokens_per_block": 2}}
    with LLM(random_model, speculative_config=self_drafting(4, random_model), **options) as llm:
        yield llm


def run(llm, prompt=PROMPT, **options):
    return llm.generate(prompt, SamplingParams(**{"max_tokens": 40} | options)).outputs[0]


def openai_penalties(start):
    def process(history, logits):
        for token, count in Counter(history[0, start:].tolist()).items():
            logits[0, token] -= 0.7 * count + 0.4
        return logits

    return process


@pytest.mark.parametrize(
    ("options", "process"),
    [
        ({"repetition_penalty": 1.7}, RepetitionPenaltyLogitsProcessor(1.7)),
        ({"no_repeat_ngram_size": 1}, NoRepeatNGramLogitsProcessor(1)),
        ({"no_repeat_ngram_size": 2}, NoRepeatNGramLogitsProcessor(2)),
        ({"frequency_penalty": 0.7, "presence_penalty": 0.4}, openai_penalties(0)),
        ({"frequency_penalty": 0.7, "presence_penalty": 0.4, "prompt_ignore_length": 99}, openai_penalties(8)),
    ],
)
def test_edits_match_their_definitions(llm, random_model, options, process):
    model, text = oracle(random_model).requires_grad_(False), llm.tokenizer.encode(PROMPT)
    assert len(text) == 8
    for _ in range(60):
        history = torch.tensor([text])
        text.append(int(process(history, model(history).logits[:, -1]).argmax()))
    assert run(llm, max_tokens=60, ignore_eos=True, **options).token_ids == text[8:]
    assert run(llm, max_tokens=60, ignore_eos=True).token_ids != text[8:]


def test_a_bad_word_is_banned_at_its_last_token(make_llm):
    llm, model, text = make_llm(dtype="float32", speculative_config=self_drafting()), oracle(TARGET), list(PROMPTS[0])
    word = run(llm, PROMPTS[0]).token_ids[1:4]
    for _ in range(20):
        history = torch.tensor([text])
        text.append(int(NoBadWordsLogitsProcessor([word])(history, model(history).logits[:, -1]).argmax()))
    assert run(llm, PROMPTS[0], bad=llm.tokenizer.decode(word), max_tokens=20, ignore_eos=True).token_ids == text[-20:]


def test_a_bias_reaches_every_row(llm):
    token = Counter(run(llm, "the the the the").token_ids).most_common(1)[0][0]
    assert token not in run(llm, "the the the the", logit_bias={token: -100}).token_ids
    assert run(llm, logit_bias={9: 100}, max_tokens=30).token_ids == [9] * 30


def test_min_tokens_holds_back_every_kind_of_stop(llm):
    baseline = run(llm)
    for stop in (
        {"end_id": baseline.token_ids[3]},
        {"stop_token_ids": [baseline.token_ids[3]]},
        {"stop": baseline.text[2]},
    ):
        assert run(llm, **stop).length < 12 <= run(llm, min_tokens=12, **stop).length


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.5, "top_k": 5, "repetition_penalty": 2.0, "seed": 0}])
def test_logprobs_are_those_of_transformers(llm, random_model, settings):
    prompt = llm.tokenizer.encode(PROMPT * 4)
    run(llm, prompt)  # a cached prefix must not leave a gap
    output = run(llm, prompt, logprobs=3, prompt_logprobs=3, max_tokens=20, **settings)
    text, entries = prompt + output.token_ids, output.prompt_logprobs + output.logprobs
    expected = oracle(random_model)(torch.tensor([text])).logits[0].detach().log_softmax(-1)
    assert (len(entries), entries[0]) == (len(text), {})
    for row, token, entry in zip(expected, text[1:], entries[1:], strict=False):
        assert entry.keys() == {token, *row.topk(3).indices.tolist()}
        for other, found in entry.items():
            assert found.logprob == pytest.approx(float(row[other]), abs=1e-4)
            assert found.rank == (row > row[other]).sum() + 1
    total = sum(entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True))
    assert output.cumulative_logprob == pytest.approx(total)


def test_prompt_logprobs_survive_preemption(make_llm, plain):
    cache = {"max_tokens": 64, "tokens_per_block": 4}
    llm = make_llm(
        speculative_config=self_drafting(), max_num_tokens=6, kv_cache_config=cache, enable_iter_perf_stats=True
    )
    params = SamplingParams(prompt_logprobs=1, logprobs=0, max_tokens=30)
    for ours, theirs in zip(llm.generate(PROMPTS[:5], params), plain.generate(PROMPTS[:5], params), strict=True):
        assert ours.outputs[0].prompt_logprobs == theirs.outputs[0].prompt_logprobs
        assert ours.outputs[0].logprobs == theirs.outputs[0].logprobs
    assert sum(step["inflightBatchingStats"]["numPausedRequests"] for step in llm.get_stats()) > 0


def test_logprobs_stop_where_the_tokens_stop(make_llm, plain):
    llm = make_llm(speculative_config=self_drafting())
    params = SamplingParams(stop=plain.tokenizer.decode(run(plain, PROMPTS[0]).token_ids[2]), logprobs=2)
    chunks = [
        (len(update.outputs[0].token_ids_diff), update.outputs[0].logprobs_diff)
        for update in llm.generate_async(PROMPTS[0], params, streaming=True)
    ]
    assert [(count, len(entries)) for count, entries in chunks] == [(1, 1), (2, 2)]
    assert chunks[0][1] + chunks[1][1] == plain.generate(PROMPTS[0], params).outputs[0].logprobs


def test_best_of_returns_the_likeliest(llm):
    settings = {"temperature": 1.0, "seed": 4, "max_tokens": 10}
    every = llm.generate(PROMPT, SamplingParams(n=5, logprobs=0, **settings)).outputs
    best = llm.generate(PROMPT, SamplingParams(n=2, best_of=5, **settings)).outputs
    every.sort(key=lambda output: -output.cumulative_logprob)
    assert [(each.index, each.token_ids, each.logprobs) for each in best] == [
        (i, every[i].token_ids, None) for i in (0, 1)
    ]
    with pytest.raises(ConfigError, match="cannot be streamed"):
        llm.generate_async(PROMPT, SamplingParams(best_of=2, **settings), streaming=True)


def test_a_failing_processor_fails_only_its_request_and_only_on_the_path_taken(make_llm, plain, drafter):
    text = PROMPTS[0] + run(plain, PROMPTS[0]).token_ids
    off_path = []

    def fails_off_path(request_id, logits, token_ids, *_):
        if token_ids[0] != text[: len(token_ids[0])]:
            off_path.append(token_ids)
            raise KeyError("plain decoding never comes here")

    def fails_late(request_id, logits, token_ids, *_):
        assert len(token_ids[0]) < len(PROMPTS[0]) + 8, "too long"

    llm = make_llm(speculative_config={"speculative_model": drafter})
    wrong = {"prediction": [*text[len(PROMPTS[0]) :][:3], 1, 2, 3]}
    good, bad = (
        llm.generate_async(PROMPTS[0], SamplingParams(max_tokens=40, logits_processor=processor, **wrong))
        for processor in (fails_off_path, fails_late)
    )
    with pytest.raises(RequestError, match="logits processor failed: AssertionError: too long"):
        bad.result()
    assert PROMPTS[0] + good.result().outputs[0].token_ids == text
    assert off_path


def test_a_processor_may_return_its_result(llm):
    assert (
        run(llm, logits_processor=lambda _, logits, *rest: logits.index_fill(2, torch.tensor(9), 99)).token_ids
        == [9] * 40
    )
    with pytest.raises(RequestError, match=r"<lambda>.* left NaN or \+inf"):
        run(llm, logits_processor=lambda _, logits, *rest: logits + torch.inf)


class Answer(pydantic.BaseModel, extra="forbid"):
    a: int = pydantic.Field(ge=0, le=999)
    ok: bool


@pytest.mark.parametrize("seed", range(3))
def test_each_kind_of_grammar_is_obeyed(llm, seed):
    def text(**guided):
        output = run(llm, guided_decoding=GuidedDecodingParams(**guided), temperature=1.0, seed=seed, max_tokens=400)
        assert output.finish_reason == "stop"
        return output.text

    Answer.model_validate_json(text(json=Answer))
    assert uuid.UUID(json.loads(text(json={"type": "string", "format": "uuid4"})))
    assert (
        len(json.loads(text(json={"oneOf": [{"type": "string", "format": "path", "maxLength": 2}, {"const": "a"}]})))
        <= 2
    )
    assert json.loads(text(json='{"enum": ["寿司", 7]}')) in ("寿司", 7)
    assert re.fullmatch(r"\d{3}-[é寿]{2}", text(regex=r"[0-9]{3}-[é寿]{2}"))
    assert text(grammar='root ::= ("yes" | "no") "!"') in ("yes!", "no!")
    assert text(grammar='start: "a" ("b" | "c")') in ("ab", "ac")
    assert run(llm, guided_decoding={"json_object": True}).text.startswith("{")


def test_a_structural_tag_binds_only_after_its_trigger(llm):
    tags = {"triggers": ["<f"], "structures": [{"begin": "<f=add>", "schema": {"enum": [1, 2]}, "end": "</f>"}]}
    forced = llm.tokenizer.encode("hi <f")

    def type_the_trigger(request_id, logits, token_ids, *_):
        if (count := len(token_ids[0]) - 8) < len(forced):
            logits[..., forced[count]] = 100

    assert re.match(
        r"hi <f=add>[12]</f>.",
        run(llm, guided_decoding={"structural_tag": tags}, logits_processor=type_the_trigger).text,
        re.S,
    )


def test_a_grammar_begins_after_a_marker_in_the_middle_of_a_block(llm):
    baseline = run(llm).token_ids
    assert baseline[2] not in baseline[:2]
    output = run(llm, guided_decoding={"regex": "[0-9]{6}", "after": baseline[2]})
    assert output.token_ids[:3] == baseline[:3]
    assert re.fullmatch("[0-9]{6}", llm.tokenizer.decode(output.token_ids[3:-1]))


def test_a_finished_grammar_outranks_min_tokens_and_survives_ignore_eos(llm):
    assert run(llm, guided_decoding={"regex": "ab"}, min_tokens=9).text == "ab"
    output = run(llm, guided_decoding={"regex": "ab"}, ignore_eos=True)
    assert (output.text, output.length) == ("ab", 40)


def test_ngram_drafts_that_break_the_schema(make_llm, llm, random_model):
    options = {"prompt": '{"a": null} ' * 3, "guided_decoding": {"json": Answer}, "max_tokens": 300}
    output = run(make_llm(random_model, dtype="float32", speculative_config={"decoding_type": "NGram"}), **options)
    Answer.model_validate_json(output.text)
    assert output.token_ids == run(llm, max_draft_len=0, **options).token_ids
    assert output.speculative_decoding.total_draft_tokens > 0


def test_a_grammar_while_the_schedule_stops_drafting(make_llm, llm, random_model):
    params = [SamplingParams(max_tokens=count, guided_decoding={"regex": "[ -~]{60}"}) for count in (50, 6)]
    speculation = self_drafting(4, random_model, draft_len_schedule={1: 4, 2: 0})
    scheduled, joined = make_llm(random_model, dtype="float32", speculative_config=speculation), []
    before_each_step(scheduled, lambda index, _: index == 3 and joined.append(scheduled.generate_async("a", params[1])))
    first = scheduled.generate(PROMPT, params[0])
    assert ids([first, joined[0].result()]) == ids(llm.generate([PROMPT, "a"], params))


def test_preempted_and_aborted_requests_with_grammars(make_llm, plain):
    guided = GuidedDecodingParams(regex="( [a-z.:,]+){64}")
    params = [
        SamplingParams(max_tokens=64, ignore_eos=True, guided_decoding=guided if i % 2 else None) for i in range(8)
    ]
    cache = {"max_tokens": 256, "tokens_per_block": 8}
    llm, outputs = make_llm(speculative_config=self_drafting(), kv_cache_config=cache, enable_iter_perf_stats=True), []
    before_each_step(llm, lambda index, _: index == 9 and [output.abort() for output in outputs[:2]])
    outputs += [llm.generate_async(prompt, own) for prompt, own in zip(PROMPTS, params, strict=False)]
    assert ids(output.result() for output in outputs)[2:] == ids(plain.generate(PROMPTS[2:8], params[2:]))
    assert all(output.outputs[0].speculative_decoding.acceptance_length > 2.5 for output in outputs[2:])
    assert sum(step["inflightBatchingStats"]["numPausedRequests"] for step in llm.get_stats()) > 0
    assert_all_pages_free(llm)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guided_decoding": {"regex": "("}}, "cannot be compiled"),
        ({"guided_decoding": {"json": {"type": "wide"}}}, "cannot be compiled"),
        ({"guided_decoding": {"json": "{"}}, "cannot be read"),
        ({"guided_decoding": {"grammar": "root ::= ("}}, "cannot be"),
        ({"guided_decoding": {"structural_tag": {}}}, "cannot be read"),
        ({"guided_decoding": {"regex": "a", "after": 300}}, "300 is not a token id"),
        ({"logit_bias": {300: 1}}, "logit_bias: 300 is not a token id"),
        ({"prediction": [-1]}, "prediction: -1 is not a token id"),
        ({"embedding_bias": [0.0]}, "has 1 entries"),
        ({"bad": [""]}, "should be from 1 to 64"),
        ({"bad_token_ids": list(range(300))}, "leave no token"),
    ],
)
def test_options_that_cannot_be_served(llm, options, message):
    with pytest.raises(ConfigError, match=message):
        run(llm, **options)
    assert run(llm).length > 0


@pytest.mark.parametrize("edit", ["none", "replace", "insert", "delete", "other start"])
def test_a_prediction_finds_its_place_again(make_llm, random_model, edit):
    llm, settings = make_llm(random_model), {"max_tokens": 200, "ignore_eos": True, "temperature": 1.0, "seed": 0}
    text = run(llm, **settings).token_ids
    predicted = {
        "none": text,
        "replace": [*text[:90], 1, *text[91:]],
        "insert": text[:90] + text[100:],
        "delete": text[:90] + [1, 2, 3] * 9 + text[90:],
        "other start": [5, 5, *text[3:]],
    }[edit]
    output = llm.generate(PROMPT, SamplingParams(prediction=predicted, **settings))
    stats = output.outputs[0].speculative_decoding
    assert output.outputs[0].token_ids == text
    assert output.decoding_iter <= (9 if edit == "none" else 24)
    assert (stats.rejected_prediction_tokens > 0) == (edit != "none")
    assert stats.accepted_prediction_tokens == 200 - output.decoding_iter
    assert run(llm, prediction=predicted, max_draft_len=0, **settings).speculative_decoding.total_draft_tokens == 0
    assert (
        len(run(llm, prediction=predicted, max_draft_len=3, **settings).speculative_decoding.acceptance_histogram) == 4
    )


def test_drafting_is_off_for_one_request_of_a_batch(make_llm, plain):
    llm = make_llm(speculative_config=self_drafting())
    outputs = llm.generate(PROMPTS[:2], [SamplingParams(max_draft_len=0), SamplingParams()])
    assert [output.outputs[0].speculative_decoding.total_draft_tokens > 0 for output in outputs] == [False, True]
    assert ids(outputs) == ids(plain.generate(PROMPTS[:2]))


def test_the_checkpoints_sampling_defaults_are_opt_in(make_llm, random_model, tmp_path):
    model = copy_model(random_model, tmp_path / "model")
    (model / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.7, "repetition_penalty": 1.3}')
    ignoring, following = make_llm(model), make_llm(model, generation_config="auto")
    assert run(following, seed=1).text == run(ignoring, seed=1, temperature=0.7, repetition_penalty=1.3).text
    assert run(following, temperature=0, repetition_penalty=1).text == run(ignoring, seed=1).text


def test_a_huge_min_tokens_harms_no_other_request(make_llm):
    params = [SamplingParams(min_tokens=2**63, max_tokens=None), SamplingParams(max_tokens=3, ignore_eos=True)]
    outputs = make_llm(max_seq_len=8).generate([[1, 2], [3]], params)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [6, 3]
