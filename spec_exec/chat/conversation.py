"""The one form of a conversation, into which every API's request is translated."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

UNPARSED_KEY = "unparsed_arguments"

_MAX_ARGUMENT_DEPTH = 64  # templates recurse into arguments, and a model that loops can nest them without end


@dataclass(frozen=True)
class Function:
    """A function that the model may call. `parameters` is the JSON schema of its arguments."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False  # whether a grammar must hold its arguments to the schema

    @property
    def definition(self) -> dict[str, Any]:
        """What the model is shown of the function."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {key: value for key, value in fields.items() if value is not None}


@dataclass(frozen=True)
class Call:
    """A call that the assistant made, with its arguments as JSON text."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Message:
    """One message. The assistant's may have a thought and calls; a *result* has the role `tool` and its call's id."""

    role: str
    text: str = ""
    thought: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    extra: Mapping[str, Any] = field(default_factory=dict)  # further keys, which go to the template as they are


@dataclass(frozen=True)
class ToolChoice:
    """Which calls the reply may make, and whether it must make one."""

    names: frozenset[str] | None = None  # of the functions that may be called; `None` allows all
    is_required: bool = False
    allows_several: bool = True

    @classmethod
    def of_mode(cls, mode: Literal["none", "auto", "required"], allows_several: bool) -> Self:
        """Returns the choice that forbids calls, leaves them to the model, or requires one."""
        names: frozenset[str] | None = frozenset() if mode == "none" else None
        return cls(names, is_required=mode == "required", allows_several=allows_several)

    @classmethod
    def of_function(cls, name: str) -> Self:
        """Returns the choice that requires exactly one call, of one function."""
        return cls(frozenset({name}), is_required=True, allows_several=False)


@dataclass(frozen=True)
class Conversation:
    """All that a model is shown before its reply, and what the reply may do."""

    messages: Sequence[Message]
    functions: Sequence[Function] = ()  # the model is shown all of them, even those that `tool_choice` rules out
    tool_choice: ToolChoice = ToolChoice()
    continues_last_message: bool = False  # whether the reply goes on with the assistant's unfinished message
    thinks: bool | None = None  # switches reasoning on or off, if the template has a switch
    reasoning_effort: str | None = None
    template_inputs: Mapping[str, Any] = field(default_factory=dict)  # further variables of the template

    @property
    def callable_functions(self) -> list[Function]:
        """The functions that `tool_choice` lets the model call."""
        names = self.tool_choice.names
        return [function for function in self.functions if names is None or function.name in names]


def join_texts(*texts: str) -> str:
    """Returns the texts that are not empty, as paragraphs of one."""
    return "\n\n".join(text for text in texts if text)


def arguments_object(arguments: str) -> dict[str, Any]:
    """Returns a call's arguments as an object.

    A model can write broken JSON, or be cut short. Such text is kept whole, under `UNPARSED_KEY`.
    """
    if arguments.strip() in ("", "null"):
        return {}
    try:
        value = json.loads(arguments)
        json.dumps(value, allow_nan=False)  # Python reads NaN, which is not JSON
    except (ValueError, RecursionError):
        return {UNPARSED_KEY: arguments}
    is_usable = isinstance(value, dict) and not _nests_deeper_than(value, _MAX_ARGUMENT_DEPTH)
    return value if is_usable else {UNPARSED_KEY: arguments}


def _nests_deeper_than(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_nests_deeper_than(item, depth - 1) for item in items)
