"""The grammar that forces or checks calls in a family's own format. It is written as a structural tag's `format`."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from spec_exec.chat.argument_grammar import arguments_format
from spec_exec.chat.call_syntax import CallFormat, JsonArguments, fill
from spec_exec.chat.conversation import Function, ToolChoice
from spec_exec.chat.thought_formats import Frames, ThoughtFormat

Format: TypeAlias = dict[str, Any]

_ANY_TEXT = {"type": "any_text"}
_BLANK_LINES = {"type": "regex", "pattern": r"\n{0,2}"}  # which models write after a thought
_PROSE = {"type": "regex", "pattern": r"\s{0,2}[^{\s](?s:.*)"}  # any text that does not start like a JSON object
_SLOT_PATTERNS = {"$id": "[a-zA-Z0-9]{9}", "$index": "[0-9]{1,4}"}


class ReplyGrammar:
    """The builder of the grammar for one reply, in which `functions` may be called."""

    def __init__(self, call_format: CallFormat, functions: Sequence[Function], tool_choice: ToolChoice) -> None:
        self._format = call_format
        self._functions = functions
        self._must_call = tool_choice.is_required
        self._may_call_several = tool_choice.allows_several and call_format.allows_several

    def plain(self, answer: Format | None) -> Format:
        """Returns the format of what follows the thought. Without calls, that is `answer`, or else any text."""
        calls = _sequence(_BLANK_LINES, self._calls())
        if self._must_call:
            return calls
        if answer is not None:
            return _either(calls, answer)
        trigger = self._format.trigger
        if not trigger:
            return _either(calls, _PROSE)
        tag = {"type": "tag", "begin": trigger, "content": self._calls(skipped=len(trigger)), "end": ""}
        return {"type": "triggered_tags", "triggers": [trigger], "tags": [tag], "stop_after_first": True}

    def framed(self, answer: Format | None, thought_format: ThoughtFormat, frames: Frames, prompt: str) -> Format:
        """Returns the format of a whole reply whose thought, answer and calls are each a labelled message."""
        calls = self._calls()
        after_answer = _sequence(_text(frames.answer_closing), calls)
        if self._must_call:
            after_label = after_answer
        elif answer is not None:
            after_label = _either(after_answer, answer)
        else:
            after_label = _sequence(_ANY_TEXT, _optional(after_answer))
        if thought_format.is_skipped_by(prompt):
            return after_label

        body = calls if self._must_call else _either(calls, _sequence(_text(frames.answer_label), after_label))
        rest_of_thought = _sequence(_ANY_TEXT, _text(thought_format.closing + frames.next_message))
        if thought_format.is_opened_by(prompt):
            return _sequence(rest_of_thought, body)
        return _sequence(_optional(_sequence(_text(thought_format.opening), rest_of_thought)), body)

    def _calls(self, skipped: int = 0) -> Format:
        """Returns the format of a run of calls, less its first `skipped` characters."""
        call_format = self._format
        elements = [self._call(call_format.opening, skipped)]
        if self._may_call_several:
            elements.append({"type": "star", "content": self._call(call_format.separator)})
        return _sequence(*elements, _text(call_format.closing))

    def _call(self, lead: str, skipped: int = 0) -> Format:
        """Returns the format of the text `lead` and a call of any function, less the first `skipped` characters."""
        call_format = self._format
        syntax = call_format.arguments
        envelope = syntax.envelope if isinstance(syntax, JsonArguments) else ""
        ending = ("}" if envelope else "") + call_format.tail

        options = []
        for function in self._functions:
            heads = [lead + head + envelope for head in (call_format.head, *call_format.other_heads)]
            beginning = _either(*(_marker(fill(head[skipped:], name=function.name)) for head in heads))
            arguments = arguments_format(function.parameters, syntax, function.strict)
            options.append(_sequence(beginning, arguments, _text(ending)))
        return _either(*options)


def _marker(marker: str) -> Format:
    """Returns the format of a marker whose remaining slots the model fills."""
    pieces = re.split(r"(\$id|\$index)", marker)
    return _sequence(
        *({"type": "regex", "pattern": _SLOT_PATTERNS[piece]} if piece[:1] == "$" else _text(piece) for piece in pieces)
    )


def _text(text: str) -> Format:
    return {"type": "const_string", "value": text}


def _sequence(*elements: Format) -> Format:
    return {"type": "sequence", "elements": [element for element in elements if element != _text("")]}


def _either(*elements: Format) -> Format:
    return {"type": "or", "elements": list(elements)}


def _optional(content: Format) -> Format:
    return {"type": "optional", "content": content}
