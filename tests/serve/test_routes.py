"""The routes' shapes, and that each field reaches the executor. The model drafts for itself, eight at a time."""

import re

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import spec_exec
from spec_exec import LLM, SamplingParams

from serving import chunks, serving
from tiny_models import self_drafting

PROMPT = "the tea and the café"
SEEDED = {"max_tokens": 40, "temperature": 1.0, "seed": 0}
TOOL = {"type": "function", "function": {"name": "now"}}


def allowed_tools(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def ban_the_best(request_id, logits, *_):
    logits[..., logits.argmax()] = -100


@pytest.fixture(scope="module")
def server(chat_model):
    with serving(
        chat_model, {"logits_processors": {"ban": ban_the_best}}, speculative_config=self_drafting(8, chat_model)
    ) as own:
        yield own


@pytest.fixture(scope="module")
def plain(chat_model):
    with LLM(chat_model) as llm:
        yield llm


@pytest.mark.parametrize(
    ("fields", "params"),
    [
        *(
            (same, same)
            for same in (
                *({"temperature": 0}, {"top_k": 3}, {"top_p": 0.4}, {"min_p": 0.3}, {"seed": 1}, {"max_tokens": 7}),
                *({"repetition_penalty": 0.3}, {"presence_penalty": -3}, {"frequency_penalty": -2}, {"best_of": 6}),
                {"presence_penalty": -3, "prompt_ignore_length": 5},
                *({"logit_bias": {"70": 6}}, {"bad_token_ids": list(range(100))}, {"no_repeat_ngram_size": 1}),
                *({"stop": list("abcdefgh")}, {"stop": list("abcdefgh"), "include_stop_str_in_output": True}),
                *({"stop_token_ids": list(range(100))}, {"stop_token_ids": list(range(100)), "min_tokens": 9}),
                *({"truncate_prompt_tokens": 2}, {"bad": list("abcdefgh")}),
                {"logit_bias": {"280": 100}, "ignore_eos": True, "skip_special_tokens": False},
            )
        ),
        ({"bad_words": list("abcdefgh")}, {"bad": list("abcdefgh")}),
        ({"logits_processors": ["ban"]}, {"logits_processor": ban_the_best}),
        ({"response_format": {"type": "json_object"}}, {"guided_decoding": {"json_object": True}}),
        ({"response_format": {"type": "regex", "regex": "[a-c]+"}}, {"guided_decoding": {"regex": "[a-c]+"}}),
        ({"response_format": {"type": "ebnf", "ebnf": 'root ::= "ab"'}}, {"guided_decoding": {"regex": "ab"}}),
        ({"response_format": {"type": "json", "schema": {"const": 12}}}, {"guided_decoding": {"regex": "12"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 12}}}},
            {"guided_decoding": {"regex": "12"}},
        ),
    ],
    ids=lambda fields: "-".join(fields),
)
def test_a_field_does_what_it_does_in_python(server, plain, fields, params):
    messages = [{"role": "user", "content": PROMPT}]
    for prompt, ask, text_of in (
        (PROMPT, server.complete, lambda choice: choice["text"]),
        (plain.chat_prompt(messages), server.chat, lambda choice: choice["message"]["content"]),
    ):
        expected, without = (plain.generate(prompt, SamplingParams(**SEEDED | own)).outputs[0] for own in (params, {}))
        (choice,) = ask(PROMPT, **SEEDED | fields).json()["choices"]
        assert (text_of(choice), choice["finish_reason"]) == (expected.text, expected.finish_reason)
        assert expected.text != without.text or "best_of" in fields


@pytest.mark.parametrize("seed", range(4))
def test_joined_chunks_equal_the_whole_reply(server, seed):
    settings = {"model": "any name", "n": 2, "stop": "the", **SEEDED, "seed": seed}
    for create, own, text_of, logprobs_of in (
        (
            server.openai.completions.create,
            {"prompt": [PROMPT, "寿司"], "logprobs": 2, "echo": True},
            lambda choice: choice.text,
            lambda found: list(
                zip(found.tokens, found.token_logprobs, found.top_logprobs, found.text_offset, strict=True)
            ),
        ),
        (
            server.openai.chat.completions.create,
            {"messages": [{"role": "user", "content": PROMPT}], "logprobs": True, "top_logprobs": 2},
            lambda choice: (getattr(choice, "delta", None) or choice.message).content or "",
            lambda found: found.content,
        ),
    ):
        whole = create(**settings, **own)
        *streamed, last = create(**settings, **own, stream=True, stream_options={"include_usage": True})
        assert {(chunk.id, chunk.created, chunk.model) for chunk in streamed} == {(last.id, last.created, "any name")}
        assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
        for index, choice in enumerate(whole.choices):
            parts = [part for chunk in streamed for part in chunk.choices if part.index == index]
            assert "".join(map(text_of, parts)) == text_of(choice)
            assert [item for part in parts if part.logprobs for item in logprobs_of(part.logprobs)] == logprobs_of(
                choice.logprobs
            )
            assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
            assert parts[-1].speculative_decoding == choice.speculative_decoding


def test_chat_logprobs_have_one_entry_per_token_and_exact_bytes(server):
    streamed = chunks(
        server.chat(
            PROMPT,
            **SEEDED,
            logprobs=True,
            top_logprobs=3,
            stream=True,
            stream_options={"continuous_usage_stats": True},
        )
    )
    assert streamed[0]["choices"][0]["delta"]["role"] == "assistant"
    entries = []
    for chunk in streamed[1:-1]:
        entries += chunk["choices"][0]["logprobs"]["content"]
        assert chunk["usage"]["completion_tokens"] == len(entries)
    assert {len(entry["top_logprobs"]) for entry in entries} == {3}
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in streamed[:-1])
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode(errors="replace") == text
    assert all(chunk["usage"] is None for chunk in chunks(server.chat(PROMPT, max_tokens=3, stream=True)))


def test_echo_scores_a_prompt(server, plain):
    expected = plain.generate(PROMPT, SamplingParams(prompt_logprobs=0))
    scores = [
        entry[token].logprob
        for token, entry in zip(expected.prompt_token_ids, expected.outputs[0].prompt_logprobs, strict=True)
        if entry
    ]
    reply = server.complete(PROMPT, echo=True, logprobs=0, max_tokens=0).json()
    (choice,) = reply["choices"]
    assert (choice["text"], choice["logprobs"]["token_logprobs"], reply["usage"]["completion_tokens"]) == (
        PROMPT,
        [None, *scores],
        0,
    )
    assert [
        PROMPT[offset:].startswith(token)
        for token, offset in zip(*map(choice["logprobs"].get, ("tokens", "text_offset")), strict=True)
    ] == [True] * 8
    listed = server.complete(PROMPT, prompt_logprobs=0, max_tokens=1).json()["choices"][0]["prompt_logprobs"]
    assert [each["logprob"] for entry in listed[1:] for each in entry.values()] == scores


def test_prompts_and_samples_are_numbered_in_order(server, plain):
    prompts = [[5, 6], [7, 8, 9]]
    reply = server.complete(prompts, n=2, detokenize=False, **SEEDED).json()
    expected = [
        sample.token_ids
        for output in plain.generate(prompts, SamplingParams(n=2, **SEEDED))
        for sample in output.outputs
    ]
    assert [(choice["index"], choice["text"], choice["token_ids"]) for choice in reply["choices"]] == [
        (i, "", x) for i, x in enumerate(expected)
    ]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, sum(map(len, expected)))
    assert (reply["id"][:5], reply["object"]) == ("cmpl-", "text_completion")


@pytest.mark.parametrize("count", range(1, 13))
def test_usage_never_overshoots(server, count):
    streamed = chunks(
        server.complete(PROMPT, max_tokens=count, ignore_eos=True, detokenize=False, stream=True, stream_options={})
    )
    assert sum(len(choice["token_ids"]) for chunk in streamed for choice in chunk["choices"]) == count
    assert streamed[-1]["usage"]["completion_tokens"] == count


def test_without_settings_it_samples_and_fills_the_context(make_server, chat_model):
    server = make_server(max_seq_len=64, speculative_config={"decoding_type": "NGram"})
    replies = [server.complete([5, 6] * 28 + [5] * extra, ignore_eos=True).json() for extra in (0, 0, 1, 4, 7)]
    assert {(reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) for reply in replies} == {
        (64, "length")
    }
    assert replies[0]["choices"][0]["text"] != replies[1]["choices"][0]["text"]
    assert server.http.get("/health").status_code == 200


def test_a_prediction_is_counted_in_the_usage(make_server):
    ask = {"model": "m", "messages": [{"role": "user", "content": "a"}], "max_tokens": 90, "temperature": 0}
    create, guided = (
        make_server().openai.chat.completions.create,
        {"response_format": {"type": "regex", "regex": "[0-9]{90}"}},
    )
    text = create(**ask, extra_body=guided).choices[0].message.content
    reply = create(
        **ask,
        extra_body=guided,
        prediction={"type": "content", "content": [{"type": "text", "text": f"{text[:40]}x{text[41:]}"}]},
    )
    details = reply.usage.completion_tokens_details
    assert reply.choices[0].message.content == text
    assert details.accepted_prediction_tokens > 60
    assert details.rejected_prediction_tokens > 0


def test_drafting_and_the_prefix_cache_are_reported(server):
    def ask(**fields):
        reply = server.complete(PROMPT * 9, **SEEDED | fields).json()
        return reply["choices"][0]["speculative_decoding"]["num_spec_tokens"], reply["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [ask(), ask(max_draft_len=2), ask(max_draft_len=0, cache_salt="other")] == [(8, 0), (2, 64), (0, 0)]


def test_the_chat_template_and_its_inputs(make_server):
    template = "{{ messages[-1].content }}|{{ messages[0].role }}|{{ add_generation_prompt }}|"
    template += "{{ documents }}|{{ reasoning_effort }}|{{ x }}"
    server = make_server({"chat_template": template, "allow_request_chat_template": True})

    def rendered(content="hi", **fields):
        listed = server.chat(content, prompt_logprobs=0, max_tokens=1, **fields).json()["choices"][0]["prompt_logprobs"]
        return "".join(each["decoded_token"] for entry in listed[1:] for each in entry.values())

    parts = [{"role": "developer", "content": [{"type": "text", "text": "hi"}, {"type": "text", "text": "you"}]}]
    inputs = {
        "add_generation_prompt": False,
        "documents": [{"a": "b"}],
        "reasoning_effort": "low",
        "chat_template_kwargs": {"x": 1},
    }
    assert rendered(parts, **inputs) == "i\nyou|system|False|[{'a': 'b'}]|low|1"
    assert rendered(chat_template="<{{ messages[0].content }}>") == "hi>"
    assert rendered(prompt_token_ids=[64, 65, 66]) == "bc"
    echoed = server.chat(
        [{"role": "assistant", "content": "so"}], echo=True, response_format={"type": "regex", "regex": "on"}
    )
    assert echoed.json()["choices"][0]["message"]["content"] == "soon"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "fields", "message"),
    [
        ("complete", {"prompt": ""}, "empty"),
        ("complete", {"prompt": [[1], [999]]}, "Prompt at index 1: .*999"),
        ("complete", {"prompt": "x" * 600}, "max_seq_len"),
        ("complete", {"temperature": -1}, "temperature: should be greater"),
        ("complete", {"max_tokens": 0}, "max_tokens"),
        ("complete", {"temprature": 1}, "temprature is an unknown field; did you mean temperature"),
        ("complete", {"suffix": "a"}, "suffix is not supported"),
        ("complete", {"use_beam_search": True}, "use_beam_search"),
        ("complete", {"logits_processors": ["os.system"]}, "the server has no 'os.system'"),
        ("complete", {"response_format": {"type": "regex"}}, "takes the fields"),
        ("complete", {"response_format": {"type": "regex", "regex": "("}}, "cannot be compiled"),
        ("complete", {"n": 129}, "--max_choices"),
        ("complete", {"stop": list(map(str, range(33)))}, "--max_stop_strings"),
        ("complete", {"stop": "a" * 257}, "--max_stop_length"),
        ("complete", {"logprobs": 21}, "--max_logprobs"),
        ("chat", {"content": []}, "conversation"),
        ("chat", {"content": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0: .* text only"),
        ("chat", {"content": [{"role": "user", "contnet": "a"}]}, "content is required"),
        ("chat", {"prompt_token_ids": [1], "documents": []}, "bypasses the chat template"),
        ("complete", {"guided_json": {}}, "write it as a response_format"),
        ("complete", {"bad": ["a"] * 1025}, "--max_bad_words"),
        ("complete", {"prediction": {"content": "x" * 2049}}, "more than 2048 tokens"),
        ("chat", {"chat_template": "x"}, "--allow_request_chat_template"),
        ("chat", {"chat_template_kwargs": {"chat_template": "x"}}, "cannot hold a chat_template"),
        ("chat", {"top_logprobs": 2}, "needs logprobs"),
        ("chat", {"documents": [{"text": "a"}]}, "has no use for it"),
        ("chat", {"tool_choice": "required"}, "not among"),
        ("chat", {"tool_choice": allowed_tools("auto", "misspelt")}, "'misspelt', which is not among"),
        ("chat", {"tools": [TOOL], "tool_choice": allowed_tools("required")}, "allows no tool"),
        ("chat", {"tool_choice": allowed_tools("any")}, "^tool_choice.allowed_tools.mode: [^;]*'required'$"),
        ("chat", {"tool_choice": {"function": {}}}, "^tool_choice.function.name: Field required$"),
        ("chat", {"tool_choice": {"type": "custom"}}, "^tool_choice: should be none, auto, required, or an object"),
        ("chat", {"tool_choice": "any"}, "^tool_choice: Input should be 'none', 'auto' or 'required'$"),
    ],
)
def test_a_bad_request_is_refused_before_the_status_goes_out(server, route, fields, message, stream):
    first = "prompt" if route == "complete" else "content"
    response = getattr(server, route)(**{first: "a"} | fields, stream=stream)
    body = response.json()
    assert (response.status_code, body["object"], body["type"], body["code"]) == (400, "error", "BadRequestError", 400)
    assert body["error"]["message"] == body["message"]
    assert re.search(message, body["message"]), body
    assert server.service.num_admitted == 0


def test_the_openai_client_reads_errors(server):
    with pytest.raises(openai.BadRequestError, match="stream_options needs stream") as raised:
        server.openai.completions.create(model="m", prompt="a", stream_options={})
    assert raised.value.type == "BadRequestError"
    with pytest.raises(openai.NotFoundError):
        server.openai.embeddings.create(model="m", input="a")
    with pytest.raises(openai.APIError, match="leave no token"):
        list(
            server.openai.completions.create(
                model="m", prompt="a", stream=True, extra_body={"bad_token_ids": list(range(300))}
            )
        )
    assert (
        "not valid JSON"
        in server.http.post("/v1/completions", content="{", headers={"content-type": "application/json"}).text
    )
    assert "Content-Type" in server.http.post("/v1/completions", data={"a": "b"}).text


def test_the_small_routes(server):
    assert [model.id for model in server.openai.models.list()] == ["tiny-chat"]
    assert server.http.get("/version").json() == {"version": spec_exec.__version__}
    assert [server.http.get(path).status_code for path in ("/health", "/health_generate")] == [200, 200]
    assert [server.http.get(path).json() for path in ("/metrics", "/perf_metrics")] == [[], []]


def test_statistics(make_server, chat_model):
    switches = dict.fromkeys(("enable_iter_perf_stats", "enable_iter_req_stats", "return_perf_metrics"), True)
    server = make_server(
        {"served_model_name": "named"},
        speculative_config=self_drafting(4, chat_model),
        perf_metrics_max_requests=1,
        **switches,
    )
    for _ in range(2):
        server.complete(PROMPT, max_tokens=9, ignore_eos=True)  # 1, then 5, then 3 tokens

    steps = server.http.get("/metrics").json()
    assert [step["requestStats"][0]["numGeneratedTokens"] for step in steps] == [1, 6, 9] * 2
    (record,) = (item["perf_metrics"] for item in server.http.get("/perf_metrics").json())
    assert (record["first_iter"], record["last_iter"], record["speculative_decoding"]["total_draft_tokens"]) == (
        4,
        6,
        6,
    )
    assert list(record["timing_metrics"].values()) == sorted(record["timing_metrics"].values())
    assert [server.http.get(path).json() for path in ("/metrics", "/perf_metrics")] == [[], []]

    found = {}
    for family in text_string_to_metric_families(server.http.get("/prometheus/metrics").text):
        for sample in family.samples:
            assert sample.labels["model_name"] == "named"
            found.setdefault(sample.name, []).append(sample.value)
    expected = {
        "trtllm_request_success_total": [2],
        "trtllm_prompt_tokens_total": [16],
        "trtllm_generation_tokens_total": [18],
        "trtllm_time_to_first_token_seconds_count": [2],
        "trtllm_spec_decode_acceptance_length": [4],
        "trtllm_spec_decode_drafted_tokens_total": [4, 4, 2, 2],
        "vllm:spec_decode_num_accepted_tokens_per_pos_total": [4, 4, 2, 2],
        "vllm:spec_decode_num_drafts_total": [4],
    }
    assert {name: found[name] for name in expected} == expected
