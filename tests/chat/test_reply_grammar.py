"""The grammar of calls, followed token by token, in a vocabulary that has each family's tags as special tokens."""

import re
from functools import cache

import pytest

from spec_exec.chat.call_formats import CALL_FORMATS
from spec_exec.chat.conversation import Call, Function, ToolChoice
from spec_exec.chat.reply_grammar import ReplyGrammar
from spec_exec.chat.thought_formats import THOUGHT_FORMATS
from spec_exec.samplers.grammar_compiler import GrammarCompiler

from grammar_walks import Walker

PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
FUNCTIONS = [Function("f", parameters=PARAMETERS, strict=True), Function("g")]
GOOD = Call("call00000", "f", '{"city": "Oslo"}')
OFF_SCHEMA = Call("call00000", "f", '{"city": "Pisa"}')
UNKNOWN = Call("call00000", "h", "{}")
SECOND = Call("call00001", "g", "{}")
FRAMED = {each.name: each for each in THOUGHT_FORMATS if each.frames}


@cache
def walker():
    markers = [marker for each in (*CALL_FORMATS, *FRAMED.values()) for marker in each.markers]
    own = Walker()
    own.tokenizer.add_tokens(
        sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>|<｜[\w▁]+｜>", "\n".join(markers)))), special_tokens=True
    )
    own.compiler = GrammarCompiler(own.tokenizer, len(own.tokenizer), [own.eos])
    return own


def allows(call_format, text, answer=None, **choice):
    grammar = ReplyGrammar(call_format, FUNCTIONS, ToolChoice(**choice))
    thought_format = FRAMED.get(call_format.name)
    if thought_format is None:
        return walker().allows(text, structural_tag={"format": grammar.plain(answer)})
    whole = grammar.framed(answer, thought_format, thought_format.frames, prompt="")
    thought = f"{thought_format.opening}Hm.{thought_format.closing}{thought_format.frames.next_message}"
    return walker().allows(thought + text, structural_tag={"format": whole})


def answering(call_format, text):
    return FRAMED[call_format.name].frames.answer_label + text if call_format.name in FRAMED else text


@pytest.mark.parametrize("call_format", CALL_FORMATS, ids=lambda each: each.name)
def test_a_required_call_is_forced_in_the_familys_own_format(call_format):
    write = call_format.write
    assert allows(call_format, write([GOOD]), is_required=True)
    assert allows(call_format, write([GOOD, SECOND]), is_required=True) == call_format.allows_several
    assert not allows(call_format, write([GOOD, SECOND]), is_required=True, allows_several=False)
    for text in write([OFF_SCHEMA]), write([UNKNOWN]), answering(call_format, "No."):
        assert not allows(call_format, text, is_required=True)


@pytest.mark.parametrize("call_format", CALL_FORMATS, ids=lambda each: each.name)
def test_a_model_that_is_free_to_call_may_answer_but_not_call_wrongly(call_format):
    assert allows(call_format, answering(call_format, "No, 1 < 2."))
    assert allows(call_format, call_format.write([GOOD]))
    assert not allows(call_format, call_format.write([OFF_SCHEMA]))
    if call_format.trigger and call_format.name not in FRAMED:
        assert allows(call_format, "Wait. " + call_format.write([GOOD, SECOND]))

    number = {"type": "json_schema", "json_schema": {"type": "integer"}}
    assert allows(call_format, answering(call_format, "12"), number)
    assert allows(call_format, call_format.write([GOOD]), number)
    assert not allows(call_format, answering(call_format, "No."), number)
