import json

import pytest

from replies import scripted
from tiny_models import CHATML, byte_tokenizer, copy_model, with_chat_template

SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "$defs": {"city": {"enum": ["寿司", "Oslo"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]


@pytest.fixture(scope="module", params=["spelt out", "added", "special"])
def model(request, chat_model, tmp_path_factory):
    """Markers as plain text, or as tokens of their own."""
    folder, tokenizer = copy_model(chat_model, tmp_path_factory.mktemp("tools") / "model"), byte_tokenizer()
    if request.param != "spelt out":
        tokenizer.add_tokens(
            ["<tool_call>", "</tool_call>", "<think>", "</think>"], special_tokens=request.param == "special"
        )
    tokenizer.save_pretrained(folder)
    return with_chat_template(folder, CHATML)


def both_ways(server, **fields):
    """The whole reply's choice, once it is known that the stream adds up to it."""
    ask = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "max_tokens": 150, "seed": 1} | fields
    whole = server.openai.chat.completions.create(**ask)
    choice, deltas = (
        whole.choices[0],
        [chunk.choices[0] for chunk in server.openai.chat.completions.create(**ask, stream=True)],
    )
    for key in "content", "reasoning_content":
        assert "".join(getattr(part.delta, key, "") or "" for part in deltas) == (
            getattr(choice.message, key, "") or ""
        )
    streamed = {}
    for call in (call for part in deltas for call in part.delta.tool_calls or ()):
        assert (call.id is None) == (call.function.name is None) == (call.index in streamed)
        name, arguments = streamed.get(call.index, (call.function.name, ""))
        streamed[call.index] = name, arguments + call.function.arguments
    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
    assert streamed == dict(enumerate(calls))
    assert deltas[-1].finish_reason == choice.finish_reason
    choice.usage = whole.usage
    return choice


def allow_only(name, mode):
    tools = [tool for tool in TOOLS if tool["function"]["name"] == name]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
@pytest.mark.sampled(3)
def test_tool_choice_is_enforced(make_server, model, parser):
    server = make_server(
        {"tool_parser": parser}, model, speculative_config={"speculative_model": model, "max_draft_len": 8}
    )
    named = both_ways(server, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}})
    (call,) = named.message.tool_calls
    assert (call.function.name, named.message.content) == ("weather", None)
    assert json.loads(call.function.arguments) in ({"city": "寿司"}, {"city": "Oslo"})
    required = both_ways(server, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False)
    assert (required.finish_reason, [json.loads(call.function.arguments) for call in required.message.tool_calls]) == (
        "tool_calls",
        [{}],
    )
    subset = both_ways(server, tools=TOOLS, tool_choice=allow_only("now", "required"), parallel_tool_calls=False)
    assert [call.function.name for call in subset.message.tool_calls] == ["now"]


@pytest.mark.sampled(3)
def test_calls_that_the_model_chooses_to_make(make_server, model):
    server = make_server({}, model, speculative_config={"speculative_model": model, "max_draft_len": 8})
    text = 'ok\n<tool_call>\n{"name": "weather", "arguments": {"city": "Pisa"}}\n</tool_call>\n'
    text += '<tool_call>{"name": "now"}</tool_call>'
    ask = {"tools": TOOLS, "extra_body": scripted(server, text)}
    choice = both_ways(server, **ask)
    assert (choice.message.content, [call.function.name for call in choice.message.tool_calls]) == (
        "ok",
        ["weather", "now"],
    )
    assert len(both_ways(server, **ask, parallel_tool_calls=False).message.tool_calls) == 1
    assert both_ways(server, **ask, tool_choice="none").message.content == text
    subset = both_ways(server, **ask, tool_choice=allow_only("now", "auto")).message
    assert [call.function.name for call in subset.tool_calls] == ["now"]
    assert '"city": "Pisa"' in subset.content

    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    loose = {"properties": {"a": {"type": "array", "uniqueItems": True}}}  # which no grammar can enforce
    strict.append({"type": "function", "function": {"name": "other", "parameters": loose}})
    call = both_ways(server, **ask | {"tools": strict}).message.tool_calls[0]
    assert json.loads(call.function.arguments)["city"] in ("寿司", "Oslo")
    answer = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": 5}}}
    assert (
        both_ways(server, tools=TOOLS, response_format=answer, extra_body=scripted(server, "5")).message.content == "5"
    )


@pytest.mark.parametrize("knows_tools", [False, True])
def test_tools_and_earlier_calls_reach_the_prompt(make_server, knows_tools):
    template = "-{{ tools[1].function.name }} {{ messages[1].tool_calls[0].function.arguments.city }} "
    template += "{{ messages[2].content }}"
    server = make_server({"chat_template": template if knows_tools else CHATML})
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Pisa"}'}}
    messages = [
        {"role": "user", "content": "hi"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
    ]
    listed = server.chat(messages, tools=[TOOLS[1]] * 2, prompt_logprobs=0, max_tokens=1).json()["choices"][0][
        "prompt_logprobs"
    ]
    prompt = "".join(each["decoded_token"] for entry in listed[1:] for each in entry.values())
    assert prompt.index("now") < prompt.index("Pisa") < prompt.index("rain")


def test_a_grammar_waits_for_the_end_of_a_thought(make_server, model):
    server = make_server(
        {}, model, reasoning_parser="qwen3", speculative_config={"speculative_model": model, "max_draft_len": 8}
    )
    tokenizer, digits = server._executor.tokenizer, {"response_format": {"type": "regex", "regex": "[0-9]{6}"}}

    def ask(opening, text, **fields):
        return both_ways(
            server,
            extra_body=digits | scripted(server, text) | {"chat_template_kwargs": {"opening": opening}},
            **fields,
        )

    choice = ask("<think>\n", "so é</think>words")
    assert (choice.message.reasoning_content, choice.message.content.isdigit()) == ("so é", True)
    assert choice.usage.completion_tokens_details.reasoning_tokens == len(tokenizer.encode("so é</think>"))
    assert ask("<think>", "a long thought", max_tokens=5).usage.completion_tokens_details.reasoning_tokens == 5
    assert ask("<think>", "and then an EOS", max_tokens=30).finish_reason == "length"
    assert ask("<think></think>", "<think>words").message.content.isdigit()
    assert ask("", "words").message.content.isdigit()
    if "<think>" in tokenizer.get_added_vocab():  # the model may open a thought by itself
        assert ask("", "<think>so</think>words").message.reasoning_content == "so"


def test_a_budget_closes_a_thought(make_server, model):
    speculation = {"speculative_model": model, "max_draft_len": 8}
    server = make_server({}, model, reasoning_parser="auto", speculative_config=speculation)

    def ask(opening, text, budget, **fields):
        own = {"chat_template_kwargs": {"opening": opening}, "thinking_token_budget": budget, **fields}
        return both_ways(server, max_tokens=30, extra_body=scripted(server, text) | own).message

    digits = {"response_format": {"type": "regex", "regex": "[0-9]{3}"}}
    cut = ask("<think>", "123456789", 4, **digits)
    assert (cut.reasoning_content, len(cut.content)) == ("1234", 3)
    assert ask("", "<think>123456789", 2).reasoning_content == "12"
    assert not hasattr(ask("<think>", "123456789", 0), "reasoning_content")
    assert ask("<think>", "12</think>3456789", 12).content == "3456789"
    assert ask("", "123456789", 2).content == "123456789"


def test_framed_messages_are_split_and_constrained_without_any_flag(make_server, chat_model, tmp_path):
    folder = copy_model(chat_model, tmp_path / "model")
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<|{name}|>" for name in ("start", "channel", "message", "end")], special_tokens=True)
    tokenizer.save_pretrained(folder)
    template = "{% for m in messages %}{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}{% endif %}"
    template += (
        "{{ m.content }}{% for c in m.tool_calls %} to=functions.{{ c.function.name }}<|channel|>commentary json"
    )
    template += "<|message|>{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}<|start|>assistant"
    server = make_server({}, with_chat_template(folder, template))
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    answering = scripted(server, thought + "<|channel|>final<|message|>Yes.")

    free = both_ways(server, extra_body=answering).message
    assert (free.reasoning_content, free.content) == ("Hm.", "Yes.")
    chosen = both_ways(server, extra_body=answering | {"structured_outputs": {"choice": ["a+b", "c d"]}}).message
    assert (chosen.reasoning_content, chosen.content in ("a+b", "c d")) == ("Hm.", True)
    forced = both_ways(server, tools=TOOLS[1:], tool_choice="required", extra_body=answering).message
    assert (forced.reasoning_content, forced.tool_calls[0].function.name, forced.content) == ("Hm.", "now", None)
