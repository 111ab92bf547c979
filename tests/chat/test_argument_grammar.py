"""The grammar of a call's arguments allows what the schema does, and whatever it allows reads back as valid."""

import json
import random

import jsonschema
import pytest

from spec_exec.chat.argument_grammar import arguments_format
from spec_exec.chat.call_formats import CALL_FORMATS
from spec_exec.chat.call_syntax import fill
from spec_exec.chat.conversation import Function
from spec_exec.chat.reply_parser import ReplyParser
from spec_exec.errors import ConfigError

from grammar_walks import Walker

NAMES = ("mistral", "qwen3_coder", "glm47", "deepseek_v32", "kimi_k3", "lfm2", "gemma4")
FORMATS = {each.name: each for each in CALL_FORMATS if each.name in NAMES}
STRING = {"type": "string"}
SMALL = {"type": "integer", "minimum": 5, "maximum": 20}
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "v": SMALL}, "required": ["v"]}


def requiring(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


# Each case is a schema, and arguments that follow it, with their keys in the schema's order, which is also sorted.
CASES = {
    "none": (None, [{}]),
    "optional": (
        {"properties": {"a": STRING, "b": {"type": "boolean"}, "c": {"type": "number"}}},
        [{}, {"c": -1.5}, {"a": '\n<b> "é" \\\n', "c": 1e-7}, {"a": "", "b": True}, {"a": "12"}],
    ),
    "strings": (
        requiring(
            a={"type": "string", "pattern": "^[a-c]+$|1", "minLength": 2, "maxLength": 4},
            b={"enum": ["1", 2, None, "x y", [1], {"k": "v"}]},
            c={"type": "string", "format": "date"},
        ),
        [{"a": "x1é", "b": "1", "c": "2024-02-29"}, {"a": "ab", "b": {"k": "v"}, "c": "1999-12-31"}],
    ),
    "long strings": (
        requiring(a=STRING | {"maxLength": 2**31}, b={"maxLength": 5000, "maxItems": 0}),
        [{"a": "</p>", "b": "1 a"}, {"a": "", "b": 12}],
    ),
    "unions": (
        requiring(a={"anyOf": [STRING, SMALL]}, b={"type": ["string", "null"]}, c={"minimum": 3, "maxItems": 0}),
        [{"a": "3 pears", "b": None, "c": "x"}, {"a": 7, "b": "nullable", "c": 4}],
    ),
    "arrays": (
        requiring(
            a={"type": "array", "items": SMALL, "minItems": 2, "maxItems": 3},
            b={"type": "array", "prefixItems": [STRING, {"const": 1}], "items": False, "minItems": 1},
        ),
        [{"a": [5, 6], "b": ["x"]}, {"a": [5, 6, 20], "b": ["]", 1]}],
    ),
    "references": (
        {"$defs": {"node": NODE}} | requiring(a={"$ref": "#/$defs/node"}, b={"$ref": "#/$defs/node/properties/v"}),
        [{"a": {"next": {"next": {"v": 5}, "v": 6}, "v": 7}, "b": 9}],
    ),
    "open": ({"type": "object"}, [{}, {"k": "v", "é_2": {"a": [1, {"b": None}]}}]),
    "unlisted required": ({"properties": {"a": SMALL}, "required": ["b"]}, [{"b": "x"}, {"a": 5, "b": 1}]),
    "all of": (
        {"properties": {"a": SMALL}, "allOf": [requiring(b=STRING), {"properties": {"a": {"maximum": 9}}}]},
        [{"a": 9, "b": "1"}],
    ),
    "any of": (
        {"anyOf": [requiring(a=SMALL, k={"const": "n"}), requiring(a=STRING, k={"const": "s"})]},
        [{"a": 5, "k": "n"}, {"a": "x", "k": "s"}],
    ),
    "patterns": (
        {"properties": {"a": SMALL}, "patternProperties": {"^x": STRING}, "additionalProperties": {"type": "null"}},
        [{"a": 5, "x1": "1", "y": None}],
    ),
}
FAVOURITES = [*'"}]),\n 1a{[', "null", "True", "3", "1e999", "\\u00e9", '\\"', "x", "é", '<|"|>', "'"]


@pytest.fixture(scope="module")
def walker():
    return Walker()


def guide(schema, call_format, strict=True):
    return {"structural_tag": {"format": arguments_format(schema, call_format.arguments, strict)}}


def read_back(written, schema, call_format):
    head = fill(call_format.head, name="f", index="0")
    reply = call_format.opening + head + written + call_format.tail + call_format.closing
    [call] = ReplyParser(call_format, [Function(name="f", parameters=schema)]).feed(reply, is_last=True)
    return json.loads(call.text)


@pytest.mark.parametrize("name", NAMES)
def test_valid_arguments_are_allowed_and_read_back(walker, name):
    call_format = FORMATS[name]
    for schema, examples in CASES.values():
        for arguments in examples:
            written = call_format.arguments.write("f", arguments)
            assert walker.allows(written, **guide(schema, call_format)), written
            assert read_back(written, schema, call_format) == arguments


def escapes_its_pattern(written, schema, call_format):
    """Returns whether a text may meet a limit of llguidance, which matches no pattern to a JSON key with escapes."""
    return call_format.name == "mistral" and "patternProperties" in (schema or {}) and "\\u" in written


@pytest.mark.parametrize("count", [2, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NAMES)
def test_whatever_is_allowed_reads_back_as_valid_arguments(walker, name, count):
    call_format = FORMATS[name]
    syntax = call_format.arguments
    ending = [syntax.padding + syntax.end_tag] * 4 if hasattr(syntax, "end_tag") else []
    favourites = [walker.encode(text) for text in [*FAVOURITES, *ending, "</s>", "</s>"]]
    generator = random.Random(0)
    finished = 0
    for schema, _ in CASES.values():
        guided = guide(schema, call_format)
        for _ in range(count):
            written = walker.walk(walker.grammar(**guided), generator, favourites)
            if written is not None and not escapes_its_pattern(written, schema, call_format):
                finished += 1
                arguments = read_back(written, schema, call_format)
                assert jsonschema.Draft202012Validator(schema or {}).is_valid(arguments), (written, schema)
    assert finished > count * len(CASES) / 2


@pytest.mark.parametrize("name", NAMES)
def test_a_model_invents_no_keys(walker, name):
    call_format = FORMATS[name]
    written = call_format.arguments.write("f", {"a": 5, "b": 1})
    assert not walker.allows(written, **guide(requiring(a=SMALL), call_format))
    assert not walker.allows(written, **guide(None, call_format))
    assert walker.allows(written, **guide(requiring(a=SMALL) | {"additionalProperties": True}, call_format))


def test_python_words_are_allowed(walker):
    schema = requiring(a={"type": "boolean"}, b={"type": ["string", "null"]})
    assert walker.allows("(a=True, b=None)", **guide(schema, FORMATS["lfm2"]))
    assert not walker.allows("(a=None, b=None)", **guide(schema, FORMATS["lfm2"]))


@pytest.mark.parametrize("name", ["mistral", "qwen3_coder", "lfm2", "gemma4"])
@pytest.mark.parametrize(
    ("part", "value"), [(STRING | {"pattern": "^(?!-)"}, "-"), ({"type": "array", "uniqueItems": True}, [1, 1])]
)
def test_only_a_strict_function_refuses_what_cannot_be_enforced(walker, name, part, value):
    call_format = FORMATS[name]
    schema = requiring(a=part)
    assert walker.allows(call_format.arguments.write("f", {"a": value}), **guide(schema, call_format, strict=False))
    with pytest.raises(ConfigError, match="cannot be enforced"):
        walker.grammar(**guide(schema, call_format))


@pytest.mark.parametrize("part", [False, {"type": "array", "minItems": "two"}, {"type": 5}])
def test_parameters_that_nothing_follows_are_refused(part):
    with pytest.raises(ConfigError, match="a function's parameters"):
        arguments_format(requiring(a=part), FORMATS["gemma4"].arguments, strict=False)
