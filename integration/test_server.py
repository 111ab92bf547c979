"""`spec-exec serve` on SmolLM2-135M, through the official client."""

import json
import re

import openai
import pydantic
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from serving import serve_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = """
dtype: float32
enable_iter_perf_stats: true
return_perf_metrics: true
perf_metrics_max_requests: 4
speculative_config: {decoding_type: SA, max_draft_len: 8}
"""
PROMPT = "Red, green, blue. Red, green, blue. Red,"
GREEDY = {"model": "m", "max_tokens": 16, "temperature": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serve")
    (folder / "options.yaml").write_text(OPTIONS)
    (folder / "hooks.py").write_text("def no_commas(request_id, logits, *_):\n    logits[..., 28] = -1e9\n")
    flags = ["--config", folder / "options.yaml", "--api_key", "k", "--reasoning_parser", "auto"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder))
        with serve_command(folder, MODEL, *flags, "--logits_processor", "plain=hooks:no_commas", api_key="k") as own:
            yield own


def user(text):
    return [{"role": "user", "content": text}]


def test_every_other_route(server):
    client = server.openai.with_options(base_url=server.url)
    server.openai.completions.create(prompt=PROMPT, **GREEDY)
    assert [model.id for model in server.openai.models.list()] == [MODEL]
    assert (client.get("/health", cast_to=str), client.get("/health_generate", cast_to=str)) == (
        "",
        "Generation works.",
    )
    assert "version" in client.get("/version", cast_to=object)
    assert any(step["specDecodingStats"]["numAcceptedTokens"] for step in client.get("/metrics", cast_to=object))
    assert "timing_metrics" in client.get("/perf_metrics", cast_to=object)[0]["perf_metrics"]
    assert re.search(
        r"trtllm_spec_decode_num_accepted_tokens_total\S+ [1-9]", client.get("/prometheus/metrics", cast_to=str)
    )
    with pytest.raises(openai.AuthenticationError):
        server.openai.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize(
    "fields",
    [
        *({"temperature": 3.0, "seed": 1} | own for own in ({}, {"top_k": 9}, {"top_p": 0.9}, {"min_p": 0.01})),
        *({"repetition_penalty": 2}, {"presence_penalty": 9}, {"frequency_penalty": 2}, {"no_repeat_ngram_size": 3}),
        *({"logit_bias": {"28": -100}}, {"bad": "blue"}, {"bad_token_ids": [28]}, {"logits_processors": ["plain"]}),
        *({"stop": "blue"}, {"stop": "blue", "include_stop_str_in_output": True}, {"stop_token_ids": [30]}),
        *({"stop_token_ids": [30], "min_tokens": 8}, {"echo": True}, {"truncate_prompt_tokens": 2}),
        {"logit_bias": {"2": 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"response_format": {"type": "regex", "regex": " [0-9]{4}"}},
        {"response_format": {"type": "ebnf", "ebnf": 'root ::= " pink" | " grey"'}},
    ],
    ids="-".join,
)
def test_an_option_changes_the_reply_and_drafts_do_not(server, fields):
    def text(**own):
        return server.openai.completions.create(prompt=PROMPT, **GREEDY, extra_body=own).choices[0].text

    streamed = server.openai.completions.create(prompt=PROMPT, **GREEDY, stream=True, extra_body=fields)
    assert (
        "".join(chunk.choices[0].text for chunk in streamed)
        == text(**fields)
        == text(**fields, max_draft_len=0)
        != text()
    )


def test_n_and_best_of(server):
    ask = GREEDY | {"prompt": "Once", "temperature": 1, "seed": 0, "logprobs": 0, "max_tokens": 8}
    every = server.openai.completions.create(n=3, **ask).choices
    (best,) = server.openai.completions.create(best_of=3, **ask).choices
    assert best.text == max(every, key=lambda choice: sum(choice.logprobs.token_logprobs)).text


def test_streams_break_no_character(server):
    ask = GREEDY | {"messages": user("寿司🍣é " * 4), "max_tokens": 60, "logprobs": True}
    ask["extra_body"] = {"response_format": {"type": "regex", "regex": "(寿司🍣é ){4}"}}
    whole = server.openai.chat.completions.create(**ask).choices[0]
    parts = [chunk.choices[0] for chunk in server.openai.chat.completions.create(**ask, stream=True)]
    assert "".join(part.delta.content or "" for part in parts) == whole.message.content == "寿司🍣é " * 4
    assert [entry for part in parts[1:] for entry in part.logprobs.content] == whole.logprobs.content
    assert (
        bytes(byte for entry in whole.logprobs.content[:-1] for byte in entry.bytes).decode() == whole.message.content
    )
    assert whole.speculative_decoding["total_accepted_draft_tokens"] > 8


def test_logprobs_match_transformers(server):
    ask = GREEDY | {"prompt": PROMPT, "echo": True, "logprobs": 1, "extra_body": {"detokenize": False}}
    (choice,) = server.openai.completions.create(**ask).choices
    tokens = torch.tensor(choice.token_ids)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(tokens[None]).logits[0, :-1]
    expected = logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-3)


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    is_capital: bool


def test_structured_output_and_tools(server):
    ask = GREEDY | {"messages": user("What is the weather in Paris?"), "max_tokens": 150}
    assert isinstance(server.openai.chat.completions.parse(**ask, response_format=City).choices[0].message.parsed, City)
    as_object = server.openai.chat.completions.create(
        **ask | {"messages": user("Give a short JSON object with a name.")}, response_format={"type": "json_object"}
    )
    assert isinstance(json.loads(as_object.choices[0].message.content), dict)

    tools = [openai.pydantic_function_tool(City, name="weather")]
    with server.openai.chat.completions.stream(
        **ask, tools=tools, tool_choice="required", parallel_tool_calls=False
    ) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", City)
    history = [*ask["messages"], choice.message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    assert server.openai.chat.completions.create(**GREEDY, messages=history, tools=tools).usage.completion_tokens > 0


def test_reasoning_is_split_off(server):
    template = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(user("Hi"), add_generation_prompt=True)
    extra = {
        "prompt_token_ids": template["input_ids"],
        "response_format": {"type": "regex", "regex": "<think>hm</think>hello"},
    }
    message = server.openai.chat.completions.create(**GREEDY, messages=[], extra_body=extra).choices[0].message
    assert (message.reasoning_content, message.content) == ("hm", "hello")


def test_a_prediction_with_one_word_changed(server):
    ask = GREEDY | {"messages": user("Explain why the sky is blue."), "max_tokens": 80}
    plain = server.openai.chat.completions.create(**ask, extra_body={"max_draft_len": 0}).choices[0]
    words = plain.message.content.split(" ")
    words[25] = "banana"
    reply = server.openai.chat.completions.create(**ask, prediction={"type": "content", "content": " ".join(words)})
    assert reply.choices[0].message.content == plain.message.content
    assert reply.choices[0].avg_decoded_tokens_per_iter > 5
    assert reply.usage.completion_tokens_details.rejected_prediction_tokens > 0
