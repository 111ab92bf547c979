"""Splits a reply into its thought, its text and its calls. The result is the same however the reply is chunked."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import regex

from spec_exec.chat.argument_readers import read_json, read_literal, read_tagged
from spec_exec.chat.call_syntax import CallFormat, JsonArguments, TaggedArguments
from spec_exec.chat.conversation import Function
from spec_exec.chat.cursor import SPACE, Cursor, Reading, marker_pattern, with_slots
from spec_exec.chat.thought_formats import ThoughtFormat

Kind = Literal["thought", "text", "call"]
Start = Literal["reply", "thought", "answer"]  # where the prompt leaves off: before the reply, or inside a part of it

_ARGUMENTS_KEYS = ("arguments", "parameters", "args")
_ENVELOPE_KEY = SPACE + r",?" + SPACE + r'"(?P<key>\w{1,32})"' + SPACE + ":"


@dataclass
class Part:
    """A stretch of a reply: a thought, some text, or one call, whose `text` is its arguments in JSON."""

    index: int  # among the reply's parts
    kind: Kind
    text: str = ""
    name: str = ""  # of a call's function


class ReplyParser:
    """An incremental parser of one reply, in any of the formats.

    A call is given out as soon as it names one of the `functions`, and its arguments follow as they arrive. What
    names none stays text. Whitespace before a call, and after the last one, is dropped.
    """

    def __init__(
        self,
        call_format: CallFormat,
        functions: Sequence[Function],
        thought_format: ThoughtFormat | None = None,
        start: Start = "reply",
    ) -> None:
        self.has_thought = start == "thought"
        self._format = call_format
        self._functions = {function.name: function for function in functions}
        self._thought_format = thought_format
        self._cursor = Cursor()

        self._current: Part | None = None  # the latest part, without its text
        self._deltas: list[Part] = []
        self._reading = self._read_reply(start)

    def feed(self, text: str, is_last: bool) -> list[Part]:
        """Takes the next piece of the reply, and returns what is new of each part that it adds to."""
        self._cursor.text += text
        self._cursor.is_complete = is_last
        self._deltas = []
        next(self._reading, None)
        return self._deltas

    # The reply as a whole.

    def _read_reply(self, start: Start) -> Reading[None]:
        cursor = self._cursor
        thought_format = self._thought_format
        if thought_format is not None and start != "answer":
            has_opened = yield from cursor.match(_opening_pattern(thought_format))
            if has_opened or start == "thought":
                yield from self._read_thought(thought_format)
        if self._functions and self._format.is_unmarked and start != "answer":
            yield from self._read_calls()

        while marker := (yield from cursor.read_until(self._next_marker_pattern(), self._add_text)):
            if marker.lastgroup == "thought" and thought_format is not None:
                yield from self._read_thought(thought_format)
            elif marker.lastgroup == "calls":
                cursor.position = marker.start()
                if not (yield from self._read_calls()):
                    cursor.position = marker.end()
                    self._add_text(marker[0])
            # Any other marker is a frame, and is left out.

    def _next_marker_pattern(self) -> str | None:
        """Returns the pattern of whatever can interrupt the text, or `None` if nothing can."""
        patterns = []
        if self._functions and not self._format.is_unmarked:
            patterns.append(f"(?P<calls>{marker_pattern(self._format.opening)}{self._head_pattern()})")
        thought_format = self._thought_format
        if thought_format is not None and thought_format.frames is not None:
            patterns.append(f"(?P<thought>{_opening_pattern(thought_format)})")
            patterns.append(thought_format.frames.pattern)
        return "|".join(patterns) or None

    def _read_thought(self, thought_format: ThoughtFormat) -> Reading[None]:
        self.has_thought = True
        yield from self._cursor.read_until(regex.escape(thought_format.closing), self._add_thought)
        yield from self._cursor.match(r"\n{0,64}")

    # Calls.

    def _read_calls(self) -> Reading[bool]:
        """Reads a run of calls and returns true, or else reads nothing."""
        cursor = self._cursor
        if not (yield from self._read_call(marker_pattern(self._format.opening))):
            return False
        while (yield from self._read_call(f"(?:{marker_pattern(self._format.separator)})?")):
            pass
        yield from cursor.match(marker_pattern(self._format.closing))
        if (yield from cursor.is_at_end()):
            yield from cursor.match(SPACE)
        return True

    def _read_call(self, lead_pattern: str) -> Reading[bool]:
        """Reads `lead_pattern` and a call, and returns true, or else reads nothing."""
        cursor = self._cursor
        start = cursor.position
        head = yield from cursor.match(lead_pattern + self._head_pattern())

        syntax = self._format.arguments
        is_call = False
        if head and isinstance(syntax, JsonArguments) and syntax.envelope:
            is_call = yield from self._read_envelope()
        elif head and head["name"] in self._functions:
            is_call = True
            yield from self._read_arguments(self._functions[head["name"]])

        if is_call:
            yield from self._read_tail()
        else:
            cursor.position = start
        return is_call

    def _head_pattern(self) -> str:
        if self._format.head_pattern is None:
            return marker_pattern(self._format.head)
        return SPACE + with_slots(self._format.head_pattern)

    def _read_arguments(self, function: Function) -> Reading[None]:
        syntax = self._format.arguments
        self._start_call(function.name)
        if isinstance(syntax, JsonArguments):
            yield from self._read_json_arguments()
        elif isinstance(syntax, TaggedArguments):
            parameters = function.parameters or {}
            yield from read_tagged(self._cursor, self._add_arguments, syntax, self._format.tail, parameters)
        else:
            yield from read_literal(self._cursor, self._add_arguments, syntax)

    def _read_json_arguments(self) -> Reading[None]:
        if (yield from self._cursor.is_at(SPACE + r"\{")):
            yield from read_json(self._cursor, self._add_arguments)
        else:
            self._add_arguments(_as_arguments((yield from self._read_whole_json())))

    def _read_envelope(self) -> Reading[bool]:
        """Reads a JSON object with a name and arguments, in any order. Returns whether it was a call."""
        cursor = self._cursor
        if not (yield from cursor.match(SPACE + r"\{")):
            return False
        name = ""
        arguments = ""  # those that came before the name
        has_started = False
        while member := (yield from cursor.match(_ENVELOPE_KEY)):
            is_arguments = member["key"] in _ARGUMENTS_KEYS
            if is_arguments and name and not has_started:
                has_started = True
                self._start_call(name)
                yield from self._read_json_arguments()
                continue
            value = yield from self._read_whole_json()
            if is_arguments:
                arguments = value
            elif member["key"] == "name" and not has_started:
                name = _unquoted(value)
                if name not in self._functions:
                    return False

        is_closed = yield from cursor.match(SPACE + r"\}")
        if name and is_closed and not has_started:
            has_started = True
            self._start_call(name)
            self._add_arguments(_as_arguments(arguments))
        return has_started

    def _read_whole_json(self) -> Reading[str]:
        pieces: list[str] = []
        yield from read_json(self._cursor, pieces.append)
        return "".join(pieces)

    def _read_tail(self) -> Reading[None]:
        """Reads what the model wrote of a call's tail. It may leave out a line, or be cut off within one."""
        cursor = self._cursor
        for line in self._format.tail.splitlines():
            is_read = yield from cursor.match(marker_pattern(line))
            if not is_read and cursor.is_complete and line.startswith(cursor.text[cursor.position :].strip()):
                cursor.position = len(cursor.text)

    # What the parser gives out.

    def _add_thought(self, text: str) -> None:
        self._add("thought", text)

    def _add_text(self, text: str) -> None:
        self._add("text", text)

    def _add_arguments(self, text: str) -> None:
        self._add("call", text)

    def _start_call(self, name: str) -> None:
        self._deltas.append(self._start_part("call", name))

    def _start_part(self, kind: Kind, name: str = "") -> Part:
        index = 0 if self._current is None else self._current.index + 1
        self._current = Part(index, kind, name=name)
        return Part(index, kind, name=name)

    def _add(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if self._current is None or self._current.kind != kind:
            self._deltas.append(self._start_part(kind))
        elif not self._deltas:
            self._deltas.append(Part(self._current.index, kind, name=self._current.name))
        self._deltas[-1].text += text


def _opening_pattern(thought_format: ThoughtFormat) -> str:
    """Returns the pattern of a thought's opening, which takes in a line break only if the marker ends with one."""
    line_break = r"\n?" if thought_format.opening.endswith("\n") else ""
    return SPACE + regex.escape(thought_format.opening.strip()) + line_break


def _as_arguments(json_text: str) -> str:
    """Returns the arguments that a JSON value stands for. Models also leave them out, or write them in a string."""
    arguments = _unquoted(json_text)
    return "{}" if arguments in ("", "null") else arguments


def _unquoted(json_text: str) -> str:
    """Returns the string that a JSON text spells, or else the text itself."""
    try:
        return str(json.loads(json_text)) if json_text.startswith('"') else json_text
    except ValueError:
        return json_text
