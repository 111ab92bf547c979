"""What the request bodies of all APIs are made of: strict JSON objects, hints, and texts in parts."""

import difflib
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    StrictInt,
    ValidationInfo,
    model_validator,
)

from spec_exec.chat.notices import notice_once

T = TypeVar("T")

_MEDIA_PARTS = ("image", "document", "input_image", "input_audio", "input_file")  # of Messages, and then of Responses
_LENGTH_FIELDS = ("max_tokens", "max_output_tokens", "max_completion_tokens", "max_new_tokens")  # all mean the same

Name = Annotated[str, Field(min_length=1)]
ModelName = Annotated[str, Field(max_length=1024)]  # every chunk of a stream repeats it
FunctionName = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
# With `fail_fast`, a long list of wrong items costs one validation error, and not one for each.
Items: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
TokenIds = Items[StrictInt]


def _tool_choice_tag(choice: object) -> str | None:
    """Returns the form of a `tool_choice`. It is spelt like a class, so that errors leave it out of their paths."""
    if isinstance(choice, str):
        return "Mode"
    kind = choice.get("type") if isinstance(choice, dict) else getattr(choice, "type", "")
    if kind == "allowed_tools":
        return "AllowedTools"
    return "Function" if kind in ("function", None) else None


# It picks one member of the union, so that a wrong value gets that member's errors, and not those of all.
BY_TOOL_CHOICE_FORM = Discriminator(
    _tool_choice_tag,
    custom_error_type="tool_choice_form",
    custom_error_message="should be none, auto, required, or an object whose type is function or allowed_tools",
)


def note_hint(name: str) -> None:
    """Logs, once, that requests have a *hint*: a field that is accepted because it cannot change the reply."""
    notice_once(f"Requests set {name}, which has no effect on this server.")


def _note_hint_field(value: object, info: ValidationInfo) -> object:
    note_hint(str(info.field_name))
    return value


Hint: TypeAlias = Annotated[T | None, AfterValidator(_note_hint_field)]


class Body(BaseModel):
    """A JSON object in a request. An unknown field is refused, and `null` asks for the default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    declared_names: ClassVar[set[str]] = set()  # of the fields of all subclasses

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        Body.declared_names.update(cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        values = {}
        for key, value in given.items():
            if value is None:
                continue
            if key in known:
                values[key] = value
            elif key == "cache_control":  # clients put these hints on any object; prefixes are cached without them
                note_hint(key)
            elif key.startswith("prompt_cache_"):
                note_hint("prompt_cache_*")
            else:
                shown = key[:80].encode(errors="backslashreplace").decode()  # pydantic fails on a lone surrogate
                raise ValueError(f"{shown} {_advice_on_unknown_key(shown, known)}")
        return values


class Echo(BaseModel):
    """A JSON object that the server has sent, and the client sends back.

    Unknown fields are ignored: it comes with whatever the client's library has added.
    """


def _advice_on_unknown_key(key: str, known: list[str]) -> str:
    """Returns the rest of an error message that starts with the key."""
    if key.startswith("guided_"):
        return "is not supported; write it as a response_format, or under structured_outputs"
    if key in ("functions", "function_call"):
        return "is not supported; use tools and tool_choice"
    own_length_fields = [name for name in _LENGTH_FIELDS if name in known]
    if key in _LENGTH_FIELDS and own_length_fields:
        return f"is not supported on this route; use {own_length_fields[0]}"
    similar = difflib.get_close_matches(key, known, n=1, cutoff=0.75)
    is_misplaced = key in Body.declared_names  # then it is no typo, and a like name may mean the opposite
    if similar and not is_misplaced:
        return f"is an unknown field; did you mean {similar[0]}?"
    return "is not supported; remove it"


class TextPart(Body):
    """One part of a content that is given as a list."""

    type: Literal["text"]
    text: str


def refuse_media(content: object) -> object:
    """Refuses a content that holds an image, a sound or a file, in plainer words than a failed union would."""
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type") in _MEDIA_PARTS:
            raise ValueError(f"this server takes text only; remove the {part['type']}")
    return content


def text_of(content: str | Sequence[TextPart] | None, separator: str) -> str:
    """Returns a content as one text, with `separator` between its parts."""
    if isinstance(content, str):
        return content
    return separator.join(part.text for part in content or ())
