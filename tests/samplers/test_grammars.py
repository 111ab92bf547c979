"""What each kind of grammar allows and forbids, token by token."""

import json
import random
import re

import llguidance
import pytest
import torch

from spec_exec.chat import enforcement
from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.errors import ConfigError

from grammar_walks import ADDED_TOKENS, DSML, SEPARATOR, SPECIAL_TOKENS, Walker


@pytest.fixture(scope="module")
def walker():
    return Walker()


def text(value):
    return {"type": "const_string", "value": value}


def sequence(*elements):
    return {"type": "sequence", "elements": elements}


def either(*elements):
    return {"type": "or", "elements": elements}


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def repeated(kind, content, **bounds):
    return {"type": kind, "content": content, **bounds}


def triggered(triggers, *tags, **options):
    return {"type": "triggered_tags", "triggers": triggers, "tags": tags, **options}


def separated(*tags, **options):
    return {"type": "tags_with_separator", "tags": tags, "separator": ",", **options}


ANY = {"type": "any_text"}
NUMBER = {"type": "json_schema", "json_schema": {"type": "integer"}}
F = tag("<f=a>", NUMBER, "</f>")
G = tag("<f=b>", ANY, "</f>")
MIXED = f"<{DSML}call>"
PERSON = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}, "required": ["name"]}
NAME = "<parameter=name>\nB<b\n</parameter>\n"

# Each case is a format, texts that it allows and texts that it forbids.
FORMATS = {
    "text": (text('a"\\/\né'), ['a"\\/\né'], ["", "a"]),
    "nothing": (sequence(text("")), [""], ["a"]),
    "regex": ({"type": "regex", "pattern": "a/[0-9]+|.b"}, ["a/12", "éb"], ["a/", "a/1b", "<|sep|>b"]),
    "gbnf": (tag("(", {"type": "grammar", "grammar": 'root ::= "a" | "[" root "]"'}, ")"), ["([[a]])"], ["([a)"]),
    "lark": (sequence({"type": "grammar", "grammar": 'start: "a"+'}, text("b")), ["aab"], ["b"]),
    "any value": ({"type": "json_schema", "json_schema": True}, ["[1]", '"<|¦sep|>"'], ["a", '"<|sep|>"']),
    "excludes": (ANY | {"excludes": ["ab", "[ARGS]"]}, ["", "ba<|sep|>"], ["cabc", "[ARGS]", "[AR¦GS]"]),
    "text up to text": (sequence(ANY, text("\n"), F), ["a\nb<\n<f=a>1</f>"], ["a\n<f=a>x\n<f=a>1</f>"]),
    "shared prefix": (sequence(either(text("a"), text("ab")), text("bc")), ["abc", "abbc"], ["ac"]),
    "separator like the end": (
        sequence(F, repeated("star", sequence(text("\n"), F)), text("\n</all>")),
        ["<f=a>1</f>\n</all>", "<f=a>1</f>\n<f=a>2</f>\n<f=a>3</f>\n</all>"],
        ["<f=a>1</f>\n"],
    ),
    "optional": (sequence(repeated("optional", NUMBER), text("x")), ["x", "1x"], ["1"]),
    "plus": (repeated("plus", either(text("a"), F)), ["a", "aa<f=a>1</f>a<f=a>1</f>"], ["", "b"]),
    "star": (repeated("star", either(ANY | {"excludes": ["="]}, F)), ["", "a<<f=a>1</f>b"], ["<f=c"]),
    "repeated text": (repeated("repeat", text("ab"), min=2, max=3), ["abab", "ababab"], ["ab", "ab" * 4]),
    "repeated tags": (repeated("repeat", F, min=0, max=2), ["", "<f=a>1</f>" * 2], ["<f=a>1</f>" * 3]),
    "long loop": (repeated("star", sequence(NUMBER, text(","))), ["1," * 1100], []),
    "many optional texts": (sequence(*(repeated("optional", text(f"{n},")) for n in range(60))), ["1,59,"], ["2,1,"]),
    "text or a value": (sequence(text("="), either(text("1st"), NUMBER)), ["=1st", "=12"], ["=1s"]),
    "several ends": (tag("<", ANY, ["!", "?>"]), ["<a?!", "<?>"], ["<a!b!", "<a"]),
    "end at EOS": (tag("<", NUMBER, "></s>"), ["<1>"], ["<1"]),
    "triggers": (
        triggered(["<f=", "<unused"], F, G),
        ["", "a<f", "a<<f=a>1</f>b<f=b><f=</</f><tool_call>"],
        ["<f=c>", "<f=a>x</f>", "<f=b>x", "<unused"],
    ),
    "at least one": (triggered(["<f"], F, at_least_one=True), ["<f=a>1</f>a<f=a>1</f>b"], ["", "a<f=a>1</f>"]),
    "stop after first": (triggered(["<f"], F, stop_after_first=True), ["a", "a<f=a>1</f>"], ["<f=a>1</f>a"]),
    "exactly one": (
        triggered(["<f"], F, at_least_one=True, stop_after_first=True),
        ["<f=a>1</f>"],
        ["", "<f=a>1</f>a"],
    ),
    "triggers in a tag": (tag("[", triggered(["<f"], F), "]"), ["[a<f=a>1</f>b]"], ["[a]b]"]),
    "separated": (separated(F, G), ["", "<f=a>1</f>,<f=b>,</f>"], ["<f=a>1</f>,", "<f=a>1</f><f=a>1</f>"]),
    "separated one": (separated(F, at_least_one=True, stop_after_first=True), ["<f=a>1</f>"], ["", "<f=a>1</f>,"]),
    "tokens": (
        text(f'[TOOL_CALLS]a{SEPARATOR}<|"|>[ARGS]\n\n'),
        [f'[TOOL_CALLS]a{SEPARATOR}<|"|>[ARGS]\n\n', f'[TOOL_CALLS]a{SEPARATOR}<|"|>[ARGS]\n¦\n'],
        [f'[TOOL¦_CALLS]a{SEPARATOR}<|"|>[ARGS]\n\n', f'[TOOL_CALLS]a{SEPARATOR}<|"|>[AR¦GS]\n\n'],
    ),
    "tokens and text": (
        triggered([MIXED], tag(MIXED + "a", ANY, f"</{DSML}call>")),
        [f"<{DSML}b {DSML}{MIXED}a</{DSML}x></</{DSML}call>b"],
        [f"{MIXED}b", f"{MIXED}a", MIXED.replace("DS", "D¦S") + "b"],
    ),
    "trigger within a token": (
        triggered(["<tool"], tag("<tool_call>", NUMBER, "</tool_call>")),
        ["a<tool_call>1</tool_call>"],
        ["a<tool_call>x", "<tools"],
    ),
    "qwen": (
        {"type": "qwen_xml_parameter", "json_schema": PERSON},
        [NAME, NAME + "<parameter=age>\n7\n</parameter>\n"],
        ["", NAME + "<parameter=age>\nx\n</parameter>\n", NAME + NAME],
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_allows_just_its_texts(walker, name):
    whole, allowed, forbidden = FORMATS[name]
    structural_tag = json.dumps({"type": "structural_tag", "format": whole})
    assert [each for each in allowed + forbidden if walker.allows(each, structural_tag=structural_tag)] == allowed


def test_the_older_form_of_a_structural_tag(walker):
    structures = [{"begin": "<tool_call>\n", "schema": {"enum": [1]}, "end": "</tool_call>"}]
    structural_tag = {"structures": structures, "triggers": ["<tool_call>"]}
    assert walker.allows("a<tool_call>\n1</tool_call>b", structural_tag=structural_tag)
    assert not walker.allows("a<tool_call>\n2</tool_call>b", structural_tag=structural_tag)


@pytest.mark.parametrize(
    ("structural_tag", "message"),
    [
        ({}, "needs a format"),
        ("[]", "needs a format"),
        ({"format": {"type": "word"}}, "'word'.*'const_string'"),
        ({"format": sequence({"type": "regex"})}, r"format\.sequence\.elements\.0\.regex\.pattern: Field required"),
        ({"format": ANY | {"exclude": ["a"]}}, "exclude: Extra inputs"),
        ({"format": triggered(["<g"], F)}, "'<f=a>' begins with none of the triggers"),
        ({"format": repeated("repeat", ANY, min=2, max=1)}, "max should be at least min"),
        ({"format": {"type": "regex", "pattern": "("}}, "cannot be compiled"),
        ({"format": {"type": "json_schema", "json_schema": False}}, "Unsatisfiable"),
        ({"structures": [{"begin": "a", "end": "b"}], "triggers": ["a"]}, r"structures\.0\.schema: Field required"),
    ],
)
def test_a_faulty_structural_tag_is_explained(walker, structural_tag, message):
    with pytest.raises(ConfigError, match=message):
        walker.grammar(structural_tag=structural_tag)


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({"type": "string"}, r'"Bogot\u00e1 \u00E9 \ud83d\ude00 \u0000"'),
        ({"type": "string", "maxLength": 2}, r'"\u00e9\ud83d\ude00"'),
        ({"type": "object"}, '{\n  "\\u00e9": [ -0.0, 1E+5 ]\r\n}'),
        ({"type": "string", "nullable": True}, "null"),
        ({"type": ["string", "integer"], "nullable": True}, "null"),
        ({"type": ["string", "null"], "nullable": True}, "null"),
        ({"properties": {"format": {"const": {"format": "x"}}}}, '{"format": {"format": "x"}}'),
    ],
)
def test_a_schema_allows_json_as_models_write_it(walker, schema, written):
    assert walker.allows(written, json=schema)
    assert walker.allows(written, structural_tag={"format": {"type": "json_schema", "json_schema": schema}})


def test_a_strict_schema_may_say_that_items_need_not_be_unique(walker):
    assert walker.allows("[1, 1]", json={"type": "array", "uniqueItems": False}, strict=True)


def test_half_a_surrogate_pair_is_forbidden(walker):
    assert not walker.allows(r'"\ud83d"', json={"type": "string"})


@pytest.mark.parametrize(
    ("part", "value", "named"),
    [
        ({"pattern": "^(?!-)[a-z-]+$"}, '"-"', "pattern"),
        ({"uniqueItems": True}, "[1, 1]", "uniqueItems"),
        ({"patternProperties": {"a": {}, "b": {}}, "additionalProperties": False}, '{"a": 1}', "patternProperties"),
        ({"type": "number", "maximum": 1.7e308}, "1", "maximum"),
        ({"properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2}, "{}", "minProperties"),
    ],
)
def test_what_cannot_be_enforced_is_passed_over_once_unless_strict(walker, caplog, part, value, named):
    enforcement._log_once.cache_clear()
    schema = {"properties": {"a": part, "b": {"pattern": "^x$"}}}
    assert walker.allows(f'{{"a": {value}, "b": "x"}}', json=schema)
    assert not walker.allows('{"b": "y"}', json=schema)
    assert [named in message for message in caplog.messages] == [True]

    as_format = {"type": "json_schema", "json_schema": schema}
    walker.grammar(structural_tag={"format": as_format | {"strict": False}}, strict=True)
    for guided in (
        {"json": schema, "strict": True},
        {"structural_tag": {"format": as_format}, "strict": True},
        {"structural_tag": {"format": as_format | {"strict": True}}},
    ):
        with pytest.raises(ConfigError, match=f"{named}.* cannot be enforced"):
            walker.grammar(**guided)


def test_a_full_lexer_fails_no_request(walker, monkeypatch):
    limits = llguidance.LLParserLimits
    monkeypatch.setattr(llguidance, "LLParserLimits", lambda **given: limits(max_lexer_states=150, **given))
    compiled = []
    matcher = llguidance.LLMatcher
    monkeypatch.setattr(llguidance, "LLMatcher", lambda *given, **more: compiled.append(1) or matcher(*given, **more))

    # Each answer fits the lexer, but not all of them together.
    pattern = "|".join(f"{letter}{{40}}" for letter in "abcdefgh")
    for letter in "abcdefgh":
        assert walker.allows(letter * 40, regex=pattern)
    assert len(compiled) > 1


def test_a_draft_that_exhausts_the_lexer_fails_only_its_own_position(walker, monkeypatch):
    monkeypatch.setattr("spec_exec.samplers.grammar._LEXER_FUEL", 2000)
    grammar = walker.grammar(regex=r"([a-z]+ ?){1,500}\.|0{9}")
    with pytest.raises(ConfigError, match="could not be followed"):
        grammar.forbidden(walker.encode("a" * 400))
    grammar.commit(walker.encode("0" * 9))
    assert not grammar.forbidden([])[walker.eos]


def test_a_long_answer_goes_on_after_another_request_has_filled_the_lexer(walker, monkeypatch):
    limits = llguidance.LLParserLimits
    monkeypatch.setattr(llguidance, "LLParserLimits", lambda **given: limits(initial_lexer_fuel=100_000, **given))
    monkeypatch.setattr("spec_exec.samplers.grammar._LEXER_FUEL", 100_000)
    guided = GuidedDecodingParams(regex=r"([a-z]+ ?){1,499}\.")
    compiled = walker.compiler.compile(guided)
    answer, other = (walker.compiler.start(compiled, end_ids=(), preamble=None) for _ in range(2))
    for token in walker.encode("some words " * 30):
        assert not answer.forbidden([])[token]
        answer.commit([token])
    expected = answer.forbidden([])

    # Both share a lexer, which these drafts run dry. The answer then has to be read again from its beginning.
    with pytest.raises(ConfigError, match="could not be followed"):
        other.forbidden(walker.encode("a" * 400))
    assert torch.equal(answer.forbidden([]), expected)


@pytest.mark.parametrize("marker", [SPECIAL_TOKENS[0], ADDED_TOKENS[0]])
def test_fixed_text_may_spell_an_added_token(marker):
    walker = Walker()
    for guided, expected in (
        ({"regex": f"a{re.escape(marker)}b"}, f"a{marker}b"),
        ({"json": {"const": marker}}, f'"{marker}"'),
    ):
        assert walker.walk(walker.grammar(**guided), random.Random(0), favourites=[]) == expected


def test_a_notice_does_not_quote_the_schema(caplog):
    enforcement._log_once.cache_clear()
    Walker().grammar(json={"type": "string", "pattern": "(?=secret)a"})
    assert "pattern" in caplog.text
    assert "secret" not in caplog.text
