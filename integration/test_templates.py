"""Real chat templates: those that trl ships, and those in the folder that `CHAT_TEMPLATES` names.

A template's own rendering of a reply must parse back, and what was parsed must render into the next prompt.
"""

import json
import logging
import os
import re
from importlib.metadata import distribution
from pathlib import Path

import pytest

from spec_exec.chat.conversation import Call, Conversation, Function, Message
from spec_exec.chat.notices import notice_once
from spec_exec.chat.template import ChatTemplate

from replies import read_however_cut
from tiny_models import byte_tokenizer

FOLDERS = [distribution("trl").locate_file("trl/chat_templates"), os.environ.get("CHAT_TEMPLATES")]
PATHS = [path for folder in FOLDERS if folder for path in sorted(Path(folder).glob("*.jinja"))]

PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "code": {"type": "string", "description": "A postal code."},
    "days": {"type": "integer", "description": "How many."},
    "metric": {"type": "boolean", "description": "Which units."},
    "where": {"type": "object", "description": "A place.", "properties": {"tags": {"type": "array"}}},
}
FUNCTIONS = [
    Function("get_weather", "The weather.", {"type": "object", "properties": PROPERTIES, "required": ["city"]}),
    Function("read_clock"),
]
ARGUMENTS = {"city": "São <b>Paulo</b>", "code": "01310", "days": 3, "metric": True, "where": {"tags": ["x y", 1.5]}}
CALLS = (Call("call_1", "get_weather", json.dumps(ARGUMENTS)), Call("call_2", "read_clock", "{}"))
QUESTION = Message("user", "Will it rain?")
THOUGHT = "I should look that up."

# The tokens at which these models stop, and which a reply therefore never holds.
END_OF_TURN = re.compile(
    r"</s>|<\|(im_end|eot_id|eom_id|eot|call|return|end_of_text|endoftext|role_end|content_model_end_sampling)\|>"
    r"|<｜end▁of▁sentence｜>|<turn\|>|<\|tool_response>|</assistant>|<seed:eos>|<SPECIAL_12>|\[e~\[|<\|end_of_msg\|>"
    r"|<sep>|<end_of_(turn|utterance)>|<\|(END_OF_TURN_TOKEN|END_RESPONSE|user|observation)\|>|<\|end\|>(?!<\|start\|>)"
)


@pytest.fixture(scope="module", params=PATHS, ids=lambda path: path.stem)
def template(request):
    tokenizer = byte_tokenizer()
    tokenizer.bos_token = "<s>"
    tokenizer.eos_token = "</s>"
    return ChatTemplate(request.param.read_text(encoding="utf-8"), tokenizer)


def render(template, *messages, thinks=True, **inputs):
    return template.render(Conversation(messages, FUNCTIONS, thinks=thinks, template_inputs=inputs))


def own_reply(template, message):
    """Returns the parts that are read from the template's rendering of a reply, and that rendering."""
    thinks = THOUGHT in render(template, QUESTION, message, add_generation_prompt=False)
    prompt = render(template, QUESTION, thinks=thinks)
    whole = render(template, QUESTION, message, thinks=thinks, add_generation_prompt=False)
    # The two can differ in their instructions, and in the thought that a prompt opens.
    prompt_end = prompt.rpartition(QUESTION.text)[2]
    reply = whole.rpartition(QUESTION.text)[2]
    shared = re.sub(r"<[^<>]*$", "", os.path.commonprefix([prompt_end, reply]))  # noqa: RUF071 (these are not paths)
    reply = END_OF_TURN.split(reply.removeprefix(shared))[0]

    thought_format = template.thought_format
    start = "thought" if thought_format.is_opened_by(shared) else "reply"
    parts = read_however_cut(reply, template.call_format, FUNCTIONS, thought_format, start)
    return [(label, text.strip()) for label, text in parts if text.strip()], reply


def test_its_own_calls_parse_back(template):
    calls = CALLS if template.call_format.name not in ("llama3_json", "gpt_oss") else CALLS[:1]
    parts, reply = own_reply(template, Message("assistant", thought=THOUGHT, calls=calls))
    expected_thought = [("thought", THOUGHT)] if THOUGHT in reply else []
    parsed = [(label, text if label in ("thought", "text") else json.loads(text)) for label, text in parts]
    assert parsed == [*expected_thought, *((call.name, json.loads(call.arguments)) for call in calls)], reply


def test_its_own_thought_parses_back(template):
    parts, reply = own_reply(template, Message("assistant", "It will.", thought=THOUGHT))
    assert parts[:-1] == ([("thought", THOUGHT)] if THOUGHT in reply else []), reply
    assert re.fullmatch(r"It will\.\s*(<[^<>]+>\s*)*", parts[-1][1]), reply  # with an end of turn that is not listed


def test_the_next_prompt_misses_nothing(template, caplog):
    messages = [
        Message("system", "Rule alpha."),
        Message("developer", "Rule beta."),
        QUESTION,
        Message("assistant", "Let me see.", thought=THOUGHT, calls=CALLS),
        Message("tool", "high noon", call_id="call_2"),
        Message("tool", "heavy rain", call_id="call_1"),
        Message("user", "Be brief."),
        Message("assistant", calls=(Call("call_1", "get_weather", '{"city": "Quito'),)),
        Message("tool", "broken JSON", call_id="call_1"),
        Message("assistant", "It will."),
        Message("system", "Rule gamma."),
        Message("user", "And tomorrow?"),
        Message("user", "Please."),
    ]
    notice_once.cache_clear()
    for count in 6, 7, 9, len(messages):
        with caplog.at_level(logging.WARNING):
            prompt = render(template, *messages[:count])
        expected = [message.text for message in messages[:count]] + ["get_weather", "read_clock", "01310", "x y"]
        assert [text for text in expected if text not in prompt] == [], prompt
        assert prompt.index("heavy rain") < prompt.index("high noon")
    assert "Quito" in prompt
    assert "leaves a message" not in caplog.text
