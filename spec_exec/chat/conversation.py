"""The one form of a conversation, into which every API's request is translated."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

UNPARSED_KEY = "unparsed_arguments"


@dataclass(frozen=True)
class Function:
    """A function that the model may call. `parameters` is the JSON schema of its arguments."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False  # whether a grammar must hold its arguments to the schema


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
    return value if isinstance(value, dict) else {UNPARSED_KEY: arguments}
