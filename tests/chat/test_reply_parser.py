import json
import random
import typing

import pytest

from spec_exec.chat.call_formats import CALL_FORMATS
from spec_exec.chat.conversation import Call, Function
from spec_exec.chat.format_names import call_formats_named, thought_format_named
from spec_exec.chat.reply_parser import ReplyParser
from spec_exec.config.parser_names import ToolParserName

from replies import read_however_cut

PROPERTIES = {"text": {"type": "string"}, "count": {"type": "integer"}, "note": {"type": ["string", "null"]}}
FUNCTIONS = [Function("f", parameters={"type": "object", "properties": PROPERTIES}), Function("g")]
ONE = '{"name": "f", "arguments": {"text": "</tool_call> é"}}'
CALL = ("f", '{"text": "</tool_call> é"}')


def parts(text, call_format="hermes", thought_format="think", start="reply"):
    formats = call_formats_named(call_format)[0], FUNCTIONS, thought_format_named(thought_format)
    return read_however_cut(text, *formats, start)


@pytest.mark.parametrize(
    ("call_format", "text", "expected"),
    [
        ("hermes", "plain <tool text \n", [("text", "plain <tool text \n")]),
        (
            "hermes",
            f"Ok. \n<tool_call>\n{ONE}\n</tool_call>\n<tool_call>{ONE}</tool_call>\n",
            [("text", "Ok."), CALL, CALL],
        ),
        ("hermes", f"<tool_call>{ONE}</tool_call> done ", [CALL, ("text", " done ")]),
        ("hermes", f"<tool_call>{ONE}", [CALL]),
        ("hermes", '<tool_call>{"arguments": {"count": 1}, "name": "f"}</tool_call>', [("f", '{"count": 1}')]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"count\\": 1}"}', [("f", '{"count": 1}')]),
        ("hermes", '<tool_call>{"name": "g"}</tool_call>', [("g", "{}")]),
        ("hermes", 'a <tool_call>{"name": "f", "argu', [("text", 'a <tool_call>{"name": "f", "argu')]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"text": "cut', [("f", '{"text": "cut')]),
        (
            "hermes",
            f'<tool_call>{{"name": "h"}}</tool_call><tool_call>{ONE}</tool_call>',
            [("text", '<tool_call>{"name": "h"}</tool_call>'), CALL],
        ),
        ("llama3_json", f"<|python_tag|>{ONE}; {ONE.replace('arguments', 'parameters')}", [CALL, CALL]),
        ("llama3_json", ' {"answer": 1}', [("text", ' {"answer": 1}')]),
        ("llama3_json", f"Try {ONE}", [("text", f"Try {ONE}")]),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=text>\n 007\n\n</parameter>\n<parameter=count>\n7\n</parameter>\n"
            "<parameter=note>\nNone\n</parameter>\n</function>\n</tool_call>",
            [("f", '{"text": " 007\\n", "count": 7, "note": null}')],
        ),
        ("qwen3_coder", "<function=f>\n<parameter=text>\ncut", [("f", '{"text": "cut')]),
        (
            "glm47",
            "<tool_call>f<arg_key>text</arg_key><arg_value>true</arg_value></tool_call><tool_call>g</tool_call>",
            [("f", '{"text": "true"}'), ("g", "{}")],
        ),
        (
            "gemma4",
            '<|tool_call>call:f{count:2,text:<|"|>a "b", {c}<|"|>}<tool_call|>',
            [("f", '{"count": 2, "text": "a \\"b\\", {c}"}')],
        ),
        (
            "mistral",
            'Ok[TOOL_CALLS]f[ARGS]{"count": 1}[TOOL_CALLS]g{}',
            [("text", "Ok"), ("f", '{"count": 1}'), ("g", "{}")],
        ),
        (
            "kimi_k2",
            '<|tool_calls_section_begin|><|tool_call_begin|> functions.f:12 <|tool_call_argument_begin|>{"count": 1}'
            "<|tool_call_end|><|tool_calls_section_end|>",
            [("f", '{"count": 1}')],
        ),
    ],
)
def test_calls_are_found_however_the_text_is_cut(call_format, text, expected):
    assert parts(text, call_format) == expected


@pytest.mark.parametrize(
    ("start", "text", "expected"),
    [
        ("reply", "\n<think>a </thin b</think>\n\nc</think>", [("thought", "a </thin b"), ("text", "c</think>")]),
        ("thought", "a</think>b", [("thought", "a"), ("text", "b")]),
        ("thought", f"<tool_call>{ONE}", [("thought", f"<tool_call>{ONE}")]),
        ("thought", "never ends </", [("thought", "never ends </")]),
        ("reply", " <thin", [("text", " <thin")]),
        ("reply", "b <think>a</think>", [("text", "b <think>a</think>")]),
        ("answer", "<think>a</think>", [("text", "<think>a</think>")]),
    ],
)
def test_a_thought_is_found_however_the_text_is_cut(start, text, expected):
    assert parts(text, start=start) == expected


def test_gpt_oss_as_the_model_writes_it_and_not_its_template():
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"count":1}'
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    answer = "<|channel|>final<|message|>Yes."
    expected = [("thought", "Hm."), ("text", "Wait."), ("f", '{"count":1}')]
    assert parts(thought + preamble + call, "gpt_oss", "gpt-oss") == expected
    assert parts(thought + answer, "openai", "openai-gptoss") == [("thought", "Hm."), ("text", "Yes.")]


@pytest.mark.parametrize("call_format", CALL_FORMATS, ids=lambda each: each.name)
def test_arguments_are_given_out_while_they_arrive(call_format):
    text = call_format.write([Call("call00000", "f", json.dumps({"text": "first half, second half"}))])
    deltas = ReplyParser(call_format, FUNCTIONS).feed(text.partition(", second")[0], is_last=False)
    assert [(delta.name, delta.text) for delta in deltas] == [("f", '{"text": "first half')]


@pytest.mark.parametrize("call_format", CALL_FORMATS, ids=lambda each: each.name)
def test_a_damaged_reply_reads_the_same_however_it_is_cut(call_format):
    rng = random.Random(call_format.name)
    arguments = json.dumps({"text": 'a "b"', "count": 3, "other": {"list": [1, None]}})
    text = "Ok " + call_format.write([Call("call00000", "f", arguments), Call("call00001", "g", "{}")])
    for _ in range(3):
        cut = rng.randrange(len(text))
        damaged = text[:cut] + text[cut + rng.randint(1, 20) :]
        labels = {label for label, _ in read_however_cut(damaged, call_format, FUNCTIONS)}
        assert labels <= {"text", "f", "g"}


def test_every_name_stands_for_a_format_and_every_format_has_a_name():
    names = set(typing.get_args(ToolParserName)) - {"auto"}
    assert {each.name for name in names for each in call_formats_named(name)} == {each.name for each in CALL_FORMATS}
