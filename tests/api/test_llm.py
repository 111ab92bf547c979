import numpy as np
import pytest

import spec_exec
from spec_exec import ConfigError, SamplingParams, llmapi

from probes import Gate, before_each_step, ids
from tiny_models import CASES, PROMPTS, TARGET, self_drafting

RECORD = "write a note : quito rosa bell friday six white"


def test_a_tensorrt_llm_script_runs_with_its_import_changed(caplog):
    from spec_exec import LLM, SamplingParams
    from spec_exec.llmapi import CudaGraphConfig, KvCacheConfig, NGramDecodingConfig

    llm = LLM(
        model=str(TARGET),
        speculative_config=NGramDecodingConfig(max_draft_len=3, max_matching_ngram_size=3, is_keep_all=True),
        kv_cache_config=KvCacheConfig(enable_block_reuse=False, free_gpu_memory_fraction=0.7),
        cuda_graph_config=CudaGraphConfig(enable_padding=True),
        disable_overlap_scheduler=True,
        backend="pytorch",
    )
    prompts = ["this is about", "the white bell"]
    outputs = llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95))
    assert [output.prompt for output in outputs] == prompts
    assert all(0 < output.outputs[0].length <= 32 for output in outputs)
    assert "cuda_graph_config has no effect on a CPU" in caplog.text


def test_both_import_paths_give_the_same_names():
    assert all(getattr(spec_exec, name) is getattr(llmapi, name) for name in llmapi.__all__)
    assert not hasattr(spec_exec, "Nonsense")


def test_every_form_of_a_prompt(plain):
    tokens = plain.tokenizer.encode(RECORD)
    forms = [RECORD, tokens, tuple(tokens), np.array(tokens), {"prompt": RECORD}, {"prompt_token_ids": tokens}]
    outputs = plain.generate(forms)
    assert [output.prompt for output in outputs] == [RECORD, None, None, None, RECORD, None]
    assert all(output.prompt_token_ids == tokens for output in outputs)
    assert ids(outputs) == ids(map(plain.generate, forms)) == ids(outputs[:1]) * 6
    assert plain.generate([]) == []


def test_chat_applies_the_template(plain):
    conversation = [{"role": "user", "content": plain.tokenizer.decode(PROMPTS[0][2:-3])}]
    output = plain.chat(conversation, SamplingParams(max_tokens=64))
    sample = output.outputs[0]
    assert (output.prompt_token_ids, sample.token_ids) == (PROMPTS[0], CASES[0]["continuation"])
    assert (sample.finish_reason, sample.stop_reason) == ("stop", None)
    assert sample.text == plain.tokenizer.decode(sample.token_ids[:-1])
    custom = plain.chat([conversation] * 2, chat_template="{{ word }}", chat_template_kwargs={"word": "bell"})
    assert [output.prompt for output in custom] == ["bell", "bell"]


def test_chat_takes_tools_text_parts_and_a_call_without_content(plain):
    conversation = [
        {"role": "user", "content": [{"type": "text", "text": "bell"}]},
        {"role": "assistant", "tool_calls": [{"function": {"name": "six"}}]},
    ]
    template = "{{ tools[0].name }} {{ messages[0].content[0].text }} {{ messages[1].tool_calls[0].function.name }}"
    prompt = plain.chat_prompt(conversation, chat_template=template, chat_template_kwargs={"tools": [{"name": "rosa"}]})
    assert prompt["prompt"] == "rosa bell six"


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ({"role": "user"}, {}, "Conversation at index 1: A conversation should be"),
        ({"role": "user", "content": [{"type": "image"}]}, {}, "only text. Remove the part of type image"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, {}, "of type image_url"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, {}, "of type input_audio"),
        ({"role": "user", "content": "a"}, {"tools": []}, "tools: .* put it in chat_template_kwargs"),
        ({"role": "user", "content": "a"}, {"chat_template_kwargs": "{}"}, "chat_template_kwargs: should be a dict"),
    ],
)
def test_bad_conversations_are_refused(plain, second, options, message):
    with pytest.raises(ConfigError, match=message):
        plain.chat([[{"role": "user", "content": "a"}], [second]], chat_template="bell", **options)


def test_options_that_shape_the_output(plain):
    def sample(**options):
        return plain.generate(PROMPTS[0], SamplingParams(max_tokens=50, **options)).outputs[0]

    assert sample().length == 47
    assert sample(ignore_eos=True).length == sample(end_id=-1).length == 50
    assert "<|im_end|>" in sample(ignore_eos=True, skip_special_tokens=False).text
    assert "<|im_end|>" not in sample(ignore_eos=True).text
    words = sample().text.split()[:3]
    without_text = sample(detokenize=False, stop=words[2])
    assert (without_text.text, without_text.length) == ("", 3)
    assert sample(stop_token_ids=sample().token_ids[2:3], include_stop_str_in_output=True).text.split() == words
    assert (
        sample(truncate_prompt_tokens=5).token_ids
        == ids([plain.generate(PROMPTS[0][-5:], SamplingParams(max_tokens=50))])[0]
    )


@pytest.mark.parametrize("option", [{"top_k": 2}, {"top_p": 0.3}, {"min_p": 0.5}, {"temperature": 0.05}])
def test_each_filter_narrows_the_first_token(make_llm, random_model, option):
    def variety(**options):
        params = SamplingParams(**{"temperature": 1, "max_tokens": 1, "n": 200, "seed": 0} | options)
        return len({tokens[0] for tokens in ids([llm.generate("the tea", params)])})

    llm = make_llm(random_model)
    assert 1 <= variety(**option) < variety() / 3


def test_sample_zero_of_n_is_the_single_sample(plain):
    one, three = (plain.generate([1, 2], SamplingParams(temperature=2, seed=5, n=n)) for n in (1, 3))
    assert [sample.index for sample in three.outputs] == [0, 1, 2]
    assert three.outputs[0].token_ids == one.outputs[0].token_ids != three.outputs[1].token_ids


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ([1] * 512, {}, r"512 tokens.*max_seq_len \(512\)"),
        ([1, 256], {}, "token id 256.*0 to 255"),
        ([-1], {}, "token id -1"),
        ([1.5], {}, "list of integers"),
        (None, {}, "should be a string"),
        ("\ud800", {}, "not valid Unicode"),
        ({"text": "a"}, {}, "prompt dict"),
        (["a", "b", ""], {}, "Prompt at index 2"),
        ([[1], [999]], {}, "Prompt at index 1"),
        (["a", "b"], {"sampling_params": [SamplingParams()]}, "1 entries for 2"),
        ("a", {"sampling_params": SamplingParams(stop_token_ids=[300])}, "stop_token_ids: 300"),
        ("a", {"priority": 2}, "priority"),
        ("a", {"cache_salt": ""}, "cache_salt"),
        ("a", {"lora_request": object()}, "lora_request"),
        ("a", {"max_tokens": 4}, "set it in SamplingParams"),
        ("a", {"streaming": True}, "use generate_async"),
    ],
)
def test_bad_requests_are_refused_at_once(plain, prompt, options, message):
    with pytest.raises(ConfigError, match=message):
        plain.generate(prompt, **options)
    assert plain.generate([1]).finished


def test_what_needs_a_tokenizer_or_a_template_says_so(make_llm, random_model):
    llm = make_llm(skip_tokenizer_init=True)
    assert llm.generate(PROMPTS[0], SamplingParams(max_tokens=64)).outputs[0].token_ids == CASES[0]["continuation"]
    for prompt, params in ("text", None), ([1], SamplingParams(stop="a")):
        with pytest.raises(ConfigError, match="tokenizer"):
            llm.generate(prompt, params)
    with pytest.raises(ConfigError, match="no chat template"):
        make_llm(random_model).chat([{"role": "user", "content": "hi"}])


def test_limits_that_depend_on_the_llm(make_llm, caplog):
    llm = make_llm(enable_chunked_prefill=False, max_num_tokens=8, max_seq_len=20)
    with pytest.raises(ConfigError, match="Set enable_chunked_prefill"):
        llm.generate([1] * 9)
    assert llm.generate([1] * 8, SamplingParams(max_tokens=99, ignore_eos=True)).outputs[0].length == 12
    assert "max_tokens (99) was cut to 12" in caplog.text
    with pytest.raises(ConfigError, match="supports 512 positions"):
        make_llm(max_seq_len=513)


def test_cache_salt_separates_the_prefix_cache(make_llm):
    llm = make_llm()
    assert [llm.generate([1] * 70, cache_salt=salt).cached_tokens for salt in ("a", "b", None, "a")] == [0, 0, 0, 64]


def test_priority_and_a_later_change_to_the_params(make_llm):
    llm, params, order = make_llm(max_batch_size=1), SamplingParams(max_tokens=2), []
    gate = Gate(llm)
    before_each_step(llm, lambda _, batch: order.append(batch.entries[0].request.id))
    outputs = [llm.generate_async([1], params)]
    assert gate.reached.wait(10)
    outputs += [llm.generate_async([1], params, priority=priority) for priority in (0.2, 0.8)]
    params.max_tokens = 9
    gate.open()
    assert [output.result().outputs[0].length for output in outputs] == [2, 2, 2]
    assert order == [1, 1, 3, 3, 2, 2]


def test_stream_interval_counts_steps(make_llm):
    llm = make_llm(stream_interval=3, speculative_config=self_drafting(1))
    request = llm.generate_async(PROMPTS[0], SamplingParams(max_tokens=15), streaming=True)
    assert [len(update.outputs[0].token_ids_diff) for update in request] == [1, 6, 6, 2]


def test_draft_spans_mark_the_text_of_accepted_drafts(make_llm):
    sample = make_llm(speculative_config=self_drafting(2)).generate(PROMPTS[0], SamplingParams(max_tokens=7)).outputs[0]
    words = sample.text.split()
    assert [sample.text[start:end].strip() for start, end in sample.draft_spans] == words[1:3] + words[4:6]


def test_statistics_are_emptied_by_reading(make_llm, capsys):
    llm = make_llm(
        enable_iter_perf_stats=True, max_stats_len=2, print_iter_log=True, speculative_config=self_drafting()
    )
    llm.generate(PROMPTS[0], SamplingParams(max_tokens=11))
    steps = llm.get_stats()
    assert [(step["iter"], step["numCompletedRequests"]) for step in steps] == [(2, 0), (3, 1)]
    drafts = {"numDraftTokens": 4, "numAcceptedTokens": 4, "numRequestsWithDraftTokens": 1, "acceptanceLength": 5}
    assert drafts.items() < steps[0]["specDecodingStats"].items()
    assert 0 < steps[0]["specDecodingStats"]["draftOverhead"] < 1
    assert [step["kvCacheStats"]["usedNumBlocks"] for step in steps] == [1, 0]
    assert llm.get_stats(timeout=None) == []
    assert "4/4 drafts accepted" in capsys.readouterr().err


def test_a_batch_shows_a_progress_bar(plain, capsys):
    plain.generate(PROMPTS[:3], use_tqdm=False)
    assert capsys.readouterr().err == ""
    plain.generate(PROMPTS[:3])
    assert "3/3" in capsys.readouterr().err
