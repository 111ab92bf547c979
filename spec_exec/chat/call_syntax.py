"""The terms in which a format of calls is described, and how a call is written in one.

A *marker* is fixed text around the parts of a call. It may have slots: `$name` for the function's name, `$key` and
`$type` for an argument's, `$id` for the call's id and `$index` for its number.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from string import Template
from typing import Any

from spec_exec.chat.conversation import Call, arguments_object
from spec_exec.chat.schemas import type_of_value


@dataclass(frozen=True)
class JsonArguments:
    """Arguments that are one JSON object. With an `envelope`, that stands in another object, beside the name."""

    envelope: str = ""  # the outer object, up to the arguments

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        text = _to_json(arguments)
        return fill(self.envelope, name=name) + text + "}" if self.envelope else text


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments that each stand between two tags: a string as it is, and any other value as JSON."""

    start_tag: str
    end_tag: str
    padding: str = ""  # on each side of a value, and no part of it
    after: str = ""  # the whitespace after an end tag
    type_labels: Mapping[str, str] = field(default_factory=dict, hash=False)  # what `$type` is, by JSON type

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        written = []
        for key, value in arguments.items():
            start_tag = fill(self.start_tag, key=key, type=self.type_labels.get(type_of_value(value), ""))
            text = value if isinstance(value, str) else _to_json(value)
            written.append(start_tag + self.padding + text + self.padding + self.end_tag + self.after)
        return "".join(written)


@dataclass(frozen=True)
class LiteralArguments:
    """Arguments that are a bracketed list of bare keys and values, as in a programming language."""

    brackets: str  # the opening one and the closing one
    assignment: str
    comma: str
    # With a `raw_quote`, strings stand between two of those without escapes, keys are sorted, and nested ones are bare.
    raw_quote: str = ""

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        members = [key + self.assignment + self._write_value(value) for key, value in arguments.items()]
        return self.brackets[0] + self.comma.join(members) + self.brackets[1]

    def _write_value(self, value: Any) -> str:
        if self.raw_quote:
            if isinstance(value, str):
                return self.raw_quote + value + self.raw_quote
            if isinstance(value, dict):
                return self.write("", value)
            if isinstance(value, list):
                return "[" + self.comma.join(map(self._write_value, value)) + "]"
        return _to_json(value)


ArgumentSyntax = JsonArguments | TaggedArguments | LiteralArguments


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """How one family of models writes its calls, which is: `opening head ARGUMENTS tail separator head ... closing`.

    The markers are spelt as the family's template spells them. In a reply, their whitespace may differ.
    """

    name: str
    opening: str = ""
    head: str = ""
    arguments: ArgumentSyntax
    tail: str = ""
    separator: str = ""
    closing: str = ""

    head_pattern: str | None = None  # a regular expression to read in place of `head`, where models vary it
    other_heads: tuple[str, ...] = ()  # what a grammar allows beside `head`, where models prefer those
    id_spelling: str | None = None  # what a call's id must be, where the template writes the id for the name
    allows_several: bool = True  # false where a call ends the reply

    @property
    def is_unmarked(self) -> bool:
        """Whether nothing marks a call, which can then stand only at the start of the answer."""
        return not self.opening and not self.head

    @property
    def trigger(self) -> str:
        """The tag with which the first call begins. It is empty if calls begin with none."""
        tag = re.match(r"<[^<>]+>|\[[A-Z_]+\]", self.opening + self.head)
        return tag[0] if tag else ""

    @property
    def markers(self) -> list[str]:
        """All the fixed text that calls in this format may hold."""
        arguments = self.arguments.write("", {"key": "value"})
        head_pattern = (self.head_pattern or "").replace("\\", "")
        return [self.opening, self.head, head_pattern, arguments, self.tail, self.separator, self.closing]

    def write(self, calls: Sequence[Call]) -> str:
        """Returns calls as the model would write them."""
        written = [self.write_start(call, index) + self.tail for index, call in enumerate(calls)]
        return self.opening + self.separator.join(written) + self.closing

    def write_start(self, call: Call, index: int) -> str:
        """Returns the head and the arguments of one call."""
        head = fill(self.head, name=call.name, id=call.id, index=str(index))
        return head + self.arguments.write(call.name, arguments_object(call.arguments))


def fill(marker: str, **slots: str) -> str:
    """Returns a marker with the given slots filled. The others stay."""
    return Template(marker).safe_substitute(slots)


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
