"""Finds out what a template demands and which formats it teaches, by rendering small conversations: *probes*."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from spec_exec.chat import rewrites
from spec_exec.chat.call_formats import CALL_FORMATS
from spec_exec.chat.call_syntax import CallFormat, JsonArguments
from spec_exec.chat.conversation import Call, Function, Message
from spec_exec.chat.dialect import NINE_CHARACTER_ID, Dialect
from spec_exec.chat.rewrites import Messages, Rewrite
from spec_exec.chat.thought_formats import THOUGHT_FORMATS, ThoughtFormat
from spec_exec.errors import ConfigError

_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_FUNCTION = Function("probe_function", "A function.", _PARAMETERS)
_CALL = Call("call_of_the_probe", _FUNCTION.name, '{"key": "probe_value"}')
_THOUGHT = "probe_thought"

_SYSTEM = Message("system", "instruction")
_USER = Message("user", "question")
_ANSWER = Message("assistant", "answer")
_CALLING = Message("assistant", calls=(_CALL,))
_RESULT = Message("tool", "result", call_id=_CALL.id)
_TOOL_TURN = [_USER, _CALLING, _RESULT]

_CALLING_TWICE = Message("assistant", calls=(_CALL, replace(_CALL, id="second_call")))
_SECOND_RESULT = replace(_RESULT, call_id="second_call")
_TALKING_AND_CALLING = replace(_CALLING, text="remark", thought=_THOUGHT)


class _Demand(NamedTuple):
    """A probe that some templates fail, and the rewrites that may mend that, the gentlest first."""

    probe: Messages
    remedies: tuple[Rewrite, ...]


# A rewrite applies before those that were found earlier, so it may leave work to them: an instruction that becomes
# the user's is then joined with the user's next message.
_DEMANDS_OF_TURNS = (
    _Demand([_ANSWER, _USER], (rewrites.user_speaks_first,)),
    _Demand([_USER, _USER, _ANSWER, _ANSWER, _USER], (rewrites.join_same_roles,)),
)
_DEMANDS_OF_CALLS = (
    _Demand([*_TOOL_TURN, _USER], (rewrites.acknowledge_results,)),
    _Demand(
        [_USER, _TALKING_AND_CALLING, _RESULT, _ANSWER, _USER], (rewrites.text_before_calls, rewrites.text_into_result)
    ),
    _Demand([_USER, _CALLING_TWICE, _RESULT, _SECOND_RESULT], (rewrites.one_call_per_turn,)),
)
_DEMANDS_OF_INSTRUCTIONS = (
    _Demand([_SYSTEM, _USER], (rewrites.instructions_as_user,)),
    _Demand([_SYSTEM, _USER, _ANSWER, _SYSTEM, _USER], (rewrites.later_instructions_as_user,)),
    _Demand([_SYSTEM, _SYSTEM, _USER], (rewrites.join_opening_instructions,)),
)


def find_spelling(source: str, special_tokens: Mapping[str, Any]) -> Dialect:
    """Returns the dialect in which a template takes texts, functions, calls and thoughts. It has no rewrites yet."""
    dialect = Dialect(source, special_tokens)
    with_tools = replace(dialect, always_has_tools=True)
    if not _text(dialect, [_USER]) and _text(with_tools, [_USER]):
        dialect = with_tools
    with_parts = replace(dialect, content_as_parts=True)
    if not _shows_all(dialect, [_USER]) and _shows_all(with_parts, [_USER]):
        dialect = with_parts
    if shows_functions(dialect) and not _text(dialect, [_USER], [Function("bare_function")]):
        dialect = replace(dialect, completes_functions=True)

    dialect = _find_spelling_of_calls(dialect)

    with_thought_part = replace(dialect, thought_as_part=True)
    thought_text = _text_with_thoughts(with_thought_part)
    is_printed_raw = f"'{_THOUGHT}'" in thought_text or f'"{_THOUGHT}"' in thought_text
    if _THOUGHT not in _text_with_thoughts(dialect) and _THOUGHT in thought_text and not is_printed_raw:
        return with_thought_part
    return dialect


def _find_spelling_of_calls(dialect: Dialect) -> Dialect:
    """Returns the first spelling under which a call shows in a known format, or else shows at all."""
    id_spellings = [None, NINE_CHARACTER_ID, *(each.id_spelling for each in CALL_FORMATS if each.id_spelling)]
    showing = []
    for id_spelling, is_null, is_text in itertools.product(id_spellings, (False, True), (False, True)):
        candidate = replace(dialect, id_spelling=id_spelling, null_beside_calls=is_null, arguments_as_text=is_text)
        text = _text(candidate, _TOOL_TURN, [_FUNCTION])
        is_printed_by_python = "{'key': " in text
        if "probe_value" in text and not is_printed_by_python:
            if find_call_format(candidate, CALL_FORMATS):
                return candidate
            showing.append(candidate)
    return showing[0] if showing else dialect


def with_rewrites(dialect: Dialect, call_format: CallFormat) -> Dialect:
    """Returns the dialect with the rewrites that its template needs. Calls that it cannot show go in `call_format`."""
    for demand in _DEMANDS_OF_TURNS:
        dialect = _meeting(dialect, demand)

    as_text = partial(rewrites.calls_as_text, call_format)
    for remedies in (), (as_text,), (rewrites.results_as_user,), (as_text, rewrites.results_as_user):
        candidate = replace(dialect, rewrites=(*remedies, *dialect.rewrites))
        if _shows_all(candidate, [*_TOOL_TURN, _ANSWER, _USER]):
            dialect = candidate
            break

    for demand in (*_DEMANDS_OF_CALLS, *_DEMANDS_OF_INSTRUCTIONS):
        dialect = _meeting(dialect, demand)
    if not _knows_developer(dialect):
        dialect = replace(dialect, rewrites=(rewrites.developer_as_system, *dialect.rewrites))
    return dialect


def _meeting(dialect: Dialect, demand: _Demand) -> Dialect:
    """Returns the dialect with the first remedy that makes it pass the probe, if it needs one."""
    candidates = [replace(dialect, rewrites=(remedy, *dialect.rewrites)) for remedy in demand.remedies]
    return next((each for each in (dialect, *candidates) if _shows_all(each, demand.probe)), dialect)


def _knows_developer(dialect: Dialect) -> bool:
    """Returns whether the role `developer` means something to the template, beyond a name that it prints."""
    as_developer = [replace(_SYSTEM, role="developer"), _USER]
    as_stranger = [replace(_SYSTEM, role="delegator"), _USER]
    printed = _text(dialect, as_stranger).lower().replace("delegator", "developer")
    is_only_printed = _text(dialect, as_developer).lower() == printed
    return _shows_all(dialect, as_developer) and not is_only_printed


def shows_functions(dialect: Dialect) -> bool:
    """Returns whether the template has a place for the functions that may be called."""
    return _FUNCTION.name in _text(dialect, [_USER], [_FUNCTION])


def uses_input(dialect: Dialect, name: str, values: Sequence[Any]) -> bool:
    """Returns whether a variable of the template changes the prompt, at any of `values`."""
    without = _text(dialect, [_USER])
    return any(_text(dialect, [_USER], **{name: value}) != without for value in values)


def find_call_format(dialect: Dialect, candidates: Sequence[CallFormat]) -> CallFormat | None:
    """Returns the format in which the template writes a call, if that is one of `candidates`.

    Whitespace and the kind of quotes count only in a tie. The longest match wins, since one format may hold another.
    """
    text = _text(dialect, _TOOL_TURN, [_FUNCTION])
    ranked = []
    for candidate in candidates:
        # Some families number their calls from 1, and Mistral's write the id.
        for index, call_id in itertools.product((0, 1), (_CALL.id, "call00000")):
            written = candidate.opening + candidate.write_start(replace(_CALL, id=call_id), index)
            if isinstance(candidate.arguments, JsonArguments) and candidate.arguments.envelope:
                written = written.removesuffix("}")  # the envelope may go on, with an id
            if _loosely(written) in _loosely(text):
                ranked.append((len(_loosely(written)), written in text, candidate))
    return max(ranked, key=lambda entry: entry[:2])[2] if ranked else None


def guess_call_format(dialect: Dialect, added_tokens: Collection[str]) -> CallFormat | None:
    """Returns the format of a template that shows functions but writes no calls, going by the tag that begins a call.

    The template's instructions may quote that tag, or the vocabulary may have it as a token.
    """
    if not shows_functions(dialect) or "probe_value" in _text(dialect, _TOOL_TURN, [_FUNCTION]):
        return None
    instructions = _text(dialect, [_USER], [_FUNCTION])
    marked = [each for each in CALL_FORMATS if each.trigger]
    return next((each for each in marked if each.trigger in instructions or each.trigger in added_tokens), None)


def find_thought_format(dialect: Dialect) -> ThoughtFormat | None:
    """Returns the format whose markers the template writes, or else cuts out of an earlier answer."""
    texts = [_text_with_thoughts(dialect)]
    texts += [_text(dialect, [_USER], enable_thinking=thinks, thinking=thinks) for thinks in (True, False)]
    written = [each for text in texts for each in THOUGHT_FORMATS if each.opening.strip() in text]
    cut_out = [each for each in THOUGHT_FORMATS if _cuts_out(dialect, each)]
    return next(iter(written + cut_out), None)


def _cuts_out(dialect: Dialect, thought_format: ThoughtFormat) -> bool:
    reply = thought_format.opening + _THOUGHT + thought_format.closing + "probe_answer"
    text = _text(dialect, [_USER, Message("assistant", reply), _USER])
    return "probe_answer" in text and _THOUGHT not in text


def _text_with_thoughts(dialect: Dialect) -> str:
    """Returns the renderings of a thought in the two places where templates keep one: before a call, and at the end."""
    before_call = [_USER, replace(_CALLING, thought=_THOUGHT), _RESULT]
    at_end = [_USER, replace(_ANSWER, thought=_THOUGHT)]
    inputs: dict[str, Any] = {"enable_thinking": True, "thinking": True}
    text_before_call = _text(dialect, before_call, [_FUNCTION], **inputs)
    text_at_end = _text(dialect, at_end, add_generation_prompt=False, **inputs)
    return text_before_call + text_at_end


def _shows_all(dialect: Dialect, messages: Messages) -> bool:
    has_calls = any(message.calls for message in messages)
    return dialect.shows_all(messages, [_FUNCTION] if has_calls else [], inputs={})


def _text(dialect: Dialect, messages: Messages, functions: Sequence[Function] = (), **inputs: Any) -> str:
    """Returns a probe's rendering, which is empty if the template refuses it."""
    try:
        return dialect.render(messages, functions, inputs)
    except ConfigError:
        return ""


def _loosely(text: str) -> str:
    return "".join(text.split()).replace("'", '"')
