"""A constraint that is too large is refused when it is queued, and one at the limit is followed."""

import json

import pytest

from spec_exec import ConfigError, GuidedDecodingParams, SamplingParams
from spec_exec.samplers.grammar_compiler import GrammarCompiler
from spec_exec.samplers.grammar_limits import MAX_OPTIONAL_PROPERTIES

from grammar_walks import Walker


def optional(count, prefix="p"):
    return {"type": "object", "properties": {f"{prefix}{index}": {"type": "string"} for index in range(count)}}


TOO_LARGE = {
    "wide": (lambda: {"json": optional(501)}, "500 optional properties in one object"),
    "huge": (lambda: {"json": optional(10_000)}, "5,000 properties"),
    "as text": (lambda: {"json": json.dumps({"items": optional(501)})}, "500 optional"),
    "merged": (lambda: {"json": {"allOf": [optional(300), optional(300, "q")]}}, "500 optional"),
    "many objects": (lambda: {"json": {"anyOf": [optional(500)] * 11}}, "5,000 properties"),
    "required": (lambda: {"json": {"required": [str(key) for key in range(5001)]}}, "5,000 properties"),
    "in a tag": (lambda: {"structural_tag": {"format": {"json_schema": optional(501)}}}, "500 optional"),
    "long": (lambda: {"json": {"enum": ["a" * 1000] * 1000}}, "1,000,000 characters"),
    "long text": (lambda: {"json": " " * 1_000_001}, "1,000,000 characters"),
    "regex": (lambda: {"regex": "a" * 200_001}, "200,000 characters"),
    "patterns": (lambda: {"json": {"anyOf": [{"pattern": "a" * 100_001}] * 2}}, "200,000 characters"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_constraint_beyond_a_limit_is_refused_without_being_compiled(plain, monkeypatch, name):
    make_constraint, limit = TOO_LARGE[name]
    monkeypatch.delattr(GrammarCompiler, "compile")
    with pytest.raises(ConfigError, match=f"too large.* more than {limit}"):
        plain.generate_async([1], SamplingParams(guided_decoding=GuidedDecodingParams(**make_constraint())))


def test_a_tag_whose_grammar_grows_with_its_square_is_refused():
    parts = [{"type": "optional", "content": {"type": "const_string", "value": str(index)}} for index in range(2000)]
    with pytest.raises(ConfigError, match="1,000,000 characters once it is written"):
        Walker().grammar(structural_tag={"format": {"type": "sequence", "elements": parts}})


def test_an_object_at_the_limit_is_followed():
    assert Walker().allows('{"p0": "", "p499": ""}', json=optional(MAX_OPTIONAL_PROPERTIES))


def test_an_operator_can_lift_the_limits(make_llm, random_model):
    params = SamplingParams(guided_decoding=GuidedDecodingParams(json=optional(501)), max_tokens=3)
    assert make_llm(random_model, allow_large_grammars=True).generate([1], params).outputs[0].text.startswith("{")
