"""Small templates that each make one demand. `integration/test_templates.py` has the real ones."""

import pytest

from spec_exec.chat.conversation import Call, Conversation, Function, Message
from spec_exec.chat.notices import notice_once
from spec_exec.chat.template import ChatTemplate
from spec_exec.errors import ConfigError

from tiny_models import byte_tokenizer

TOKENIZER = byte_tokenizer()
FUNCTIONS = [Function("f"), Function("g")]
USER = Message("user", "q")
CALLING = Message("assistant", calls=(Call("id_f", "f", '{"k":"é"}'),))
RESULT = Message("tool", "r", call_id="id_f")
CALLING_TWICE = Message("assistant", "say", calls=(*CALLING.calls, Call("id_g", "g", "")))
BOTH_RESULTS = [Message("tool", "s", call_id="id_g"), RESULT]
CALL = "{{ c.function.name }}{{ c.function.arguments | tojson }}"


@pytest.fixture(autouse=True)
def _forget_notices():
    notice_once.cache_clear()


def template(refuses="false", call=CALL, content="{{ m.content }}", tools="", **parsers):
    source = (
        tools + "{% for m in messages %}{% if " + refuses + " %}{{ raise_exception('no') }}{% endif %}"
        "{{ m.role[0] }}:" + content + "{% for c in m.tool_calls or [] %}(" + call + "){% endfor %} {% endfor %}"
    )
    return ChatTemplate(source, TOKENIZER, **parsers)


@pytest.mark.parametrize(
    ("demand", "messages", "expected"),
    [
        ({}, [USER, CALLING_TWICE, *BOTH_RESULTS], 'u:q a:say(f{"k": "é"})(g{}) t:r t:s '),
        ({}, [Message("developer", "d"), USER], "s:d u:q "),
        (
            {},
            [USER, Message("assistant", calls=(Call("", "f", '{"k'),)), Message("tool", "r")],
            'u:q a:(f{"unparsed_arguments": "{\\"k"}) t:r ',
        ),
        ({"call": "{{ c.function.name + c.function.arguments }}"}, [USER, CALLING, RESULT], 'u:q a:(f{"k": "é"}) t:r '),
        ({"call": "{{ c.function.name }}{{ c.function.arguments }}"}, [USER, CALLING], 'u:q a:(f{"k": "é"}) '),
        ({"refuses": "m.tool_calls and m.content is not none"}, [USER, CALLING], 'u:q a:None(f{"k": "é"}) '),
        (
            {
                "refuses": "m.role == 'tool' and m.tool_call_id | length != 9",
                "content": "{{ m.tool_call_id }}{{ m.content }}",
            },
            [USER, CALLING, RESULT],
            'u:q a:(f{"k": "é"}) t:call00000r ',
        ),
        (
            {"refuses": "m.tool_calls | length > 1"},
            [USER, CALLING_TWICE, *BOTH_RESULTS],
            'u:q a:say(f{"k": "é"}) t:r a:(g{}) t:s ',
        ),
        (
            {"content": "{{ '' if m.tool_calls else m.content }}"},
            [USER, CALLING_TWICE, *BOTH_RESULTS],
            'u:q a:say a:(f{"k": "é"})(g{}) t:r t:s ',
        ),
        (
            {"refuses": "m.role == 'user' and not loop.first and loop.previtem.role == 'tool'"},
            [USER, CALLING, RESULT, USER],
            'u:q a:(f{"k": "é"}) t:r a:OK. u:q ',
        ),
        (
            {"refuses": "m.role == 'system' and not loop.first"},
            [Message("system", "a"), Message("system", "b"), USER, Message("system", "c")],
            "s:a\n\nb u:q u:c ",
        ),
        (
            {"refuses": "m.role != loop.cycle('user', 'assistant')", "call": ""},
            [Message("system", "a"), USER, CALLING, RESULT, USER],
            'u:a\n\nq a:<tool_call>\n{"name": "f", "arguments": {"k": "é"}}\n</tool_call> '
            "u:<tool_response>\nr\n</tool_response>\n\nq ",
        ),
        ({"content": "{% for part in m.content %}{{ part.text }}{% endfor %}"}, [USER], "u:q "),
        ({"content": "{{ m.content if m.role != 'critic' }}"}, [USER, Message("critic", "c")], "u:q\n\nc "),
    ],
)
def test_a_conversation_is_fitted_to_what_the_template_demands(demand, messages, expected):
    assert template(**demand).render(Conversation(messages)) == expected


def test_the_id_is_spelt_as_the_call_where_the_template_writes_it_for_the_name():
    call = "<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
    kimi = template(call=call + "{{ c.function.arguments | tojson }}", content="{{ m.tool_call_id }}{{ m.content }}")
    text = kimi.render(Conversation([USER, CALLING, RESULT, CALLING, RESULT]))
    assert (kimi.call_format.name, text.count("functions.f:0"), text.count("functions.f:1")) == ("kimi_k2", 2, 2)


def test_functions_are_described_where_the_template_has_no_place_for_them_or_fails_on_one():
    lists_keys = (
        "{% for t in tools or [] %}{{ t.function.name }}{% for v in t.function.parameters.properties.values() %}"
    )
    picky = template(tools=lists_keys + "{{ '-' + v.type }}{% endfor %}{% endfor %}")
    union = Function("h", parameters={"properties": {"k": {"type": ["string", "null"]}}})
    assert picky.render(Conversation([USER], FUNCTIONS)) == "fgu:q "
    assert picky.render(Conversation([USER], [union])).startswith('s:You can call these functions:\n{"name": "h"')
    assert '{"name": "g"}' in template().render(Conversation([USER], FUNCTIONS))


def test_the_format_is_found_by_rendering_and_not_in_the_source(caplog):
    unknown = template(tools="{# ipython <tool_call> [TOOL_CALLS] #}")
    unknown.render(Conversation([USER]))
    assert (unknown.found_call_format, caplog.text) == (None, "")
    for _ in range(2):
        unknown.render(Conversation([USER], FUNCTIONS))
    assert caplog.text.count("--tool_parser") == 1

    assembled = "{{ '[TOOL' ~ '_CALLS]' }}{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
    assert template(call=assembled).call_format.name == "mistral"
    assert template(call=assembled, tool_parser="qwen3_xml").call_format.name == "qwen3_coder"


def test_what_cannot_be_shown_is_not_dropped_silently(caplog):
    only_last = template(content="{{ m.content if loop.last }}")
    assert only_last.render(Conversation([USER, Message("assistant", "a"), USER])) == "u: a: u:q "
    assert "leaves a message or a call out" in caplog.text
    with pytest.raises(ConfigError, match="refused the conversation: no"):
        template(refuses="'q' in m.content").render(Conversation([USER]))


@pytest.mark.parametrize(
    ("request_fields", "expected"),
    [
        ({}, "/ "),
        ({"thinks": True}, "True/ "),
        ({"reasoning_effort": "high"}, "/high "),
        ({"reasoning_effort": "none"}, "False/none "),
        ({"thinks": True, "template_inputs": {"enable_thinking": False}}, "False/ "),
    ],
)
def test_reasoning_is_switched_by_the_templates_own_variables(request_fields, expected):
    switched = template(tools="{{ enable_thinking }}/{{ reasoning_effort }} ")
    assert switched.render(Conversation([USER], **request_fields)) == expected + "u:q "


def test_a_template_that_counts_its_tools_gets_a_list_even_without_any():
    counting = template(tools="{{ tools | length }} ", call="{{ c.id if c.id | length == 9 else raise_exception('') }}")
    assert counting.render(Conversation([USER])) == "0 u:q "
    prompt = counting.render(Conversation([USER, CALLING, RESULT], FUNCTIONS))
    assert '"name": "f", "arguments": {"k": "é"}' in prompt
    assert prompt.endswith("t:r ")
