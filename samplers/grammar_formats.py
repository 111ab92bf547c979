"""The formats of which a structural tag is made, under the names that TensorRT-LLM and xgrammar give them."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, field_validator, model_validator

_Marker = Annotated[str, Field(min_length=1)]
_MAX_PROBLEMS = 3  # in one error message


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ConstString(_Model):
    """Exactly this text."""

    type: Literal["const_string"]
    value: str


class JsonSchema(_Model):
    """A value that follows a schema: as JSON, or as the parameters of a call in Qwen's XML."""

    type: Literal["json_schema", "qwen_xml_parameter"]
    json_schema: dict[str, Any] | bool
    style: Literal["json", "qwen_xml"] = "json"
    strict: bool | None = None  # overrides `GuidedDecodingParams.strict`


class AnyText(_Model):
    """Any text that holds none of `excludes`, nor the end of the tag around it, nor the fixed text that follows it."""

    type: Literal["any_text"]
    excludes: list[_Marker] = []


class RawString(_Model):
    """Text that follows the schema of a string, without quotes or escapes. xgrammar has no such type."""

    type: Literal["raw_string"]
    json_schema: dict[str, Any] = {}
    excludes: list[_Marker] = []
    excluded_patterns: list[str] = []  # each is searched for, as a schema's `pattern` is
    strict: bool | None = None


class Regex(_Model):
    """Text that a regular expression matches in full."""

    type: Literal["regex"]
    pattern: str


class Ebnf(_Model):
    """Text that follows a grammar in GBNF or Lark."""

    type: Literal["grammar"]
    grammar: str


class Concatenation(_Model):
    """Each of the elements, in order."""

    type: Literal["sequence"]
    elements: list["Format"]


class Choice(_Model):
    """One of the elements."""

    type: Literal["or"]
    elements: list["Format"] = Field(min_length=1)


class Repetition(_Model):
    """The content at most once, at least once, or any number of times."""

    type: Literal["optional", "plus", "star"]
    content: "Format"


class CountedRepetition(_Model):
    """The content from `min` to `max` times. A `max` of -1 sets no limit."""

    type: Literal["repeat"]
    content: "Format"
    min: NonNegativeInt
    max: int

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max != -1 and self.max < self.min:
            raise ValueError("max should be at least min, or -1 for no limit")
        return self


class Tag(_Model):
    """The content, between `begin` and one of the texts in `end`."""

    type: Literal["tag"] = "tag"
    begin: str
    content: "Format"
    end: list[str] = Field(min_length=1)

    @field_validator("end", mode="before")
    @classmethod
    def _as_list(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value


class TriggeredTags(_Model):
    """Free text, in which each trigger must go on as a tag that begins with it."""

    type: Literal["triggered_tags"]
    triggers: list[_Marker] = Field(min_length=1)
    tags: list[Tag] = Field(min_length=1)
    at_least_one: bool = False  # whether a tag must come first, before any text
    stop_after_first: bool = False
    excludes: list[_Marker] = []  # from the free text

    @model_validator(mode="after")
    def _check_triggers(self) -> Self:
        for tag in self.tags:
            if not tag.begin.startswith(tuple(self.triggers)):
                raise ValueError(f"{tag.begin!r:.80} begins with none of the triggers")
        return self


class TagsWithSeparator(_Model):
    """Any number of the tags, with the separator between them and no other text."""

    type: Literal["tags_with_separator"]
    tags: list[Tag] = Field(min_length=1)
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


Format = Annotated[
    ConstString
    | JsonSchema
    | AnyText
    | RawString
    | Regex
    | Ebnf
    | Concatenation
    | Choice
    | Repetition
    | CountedRepetition
    | Tag
    | TriggeredTags
    | TagsWithSeparator,
    Field(discriminator="type"),
]


class _StructuralTag(_Model):
    type: Literal["structural_tag"] = "structural_tag"
    format: Format


class _Structure(BaseModel):
    begin: str
    json_schema: dict[str, Any] | bool = Field(alias="schema")
    end: str


class _Structures(BaseModel):
    """The older form of a structural tag, which is triggered tags around JSON."""

    structures: list[_Structure] = Field(min_length=1)
    triggers: list[_Marker] = Field(min_length=1)

    def as_format(self) -> TriggeredTags:
        tags = []
        for structure in self.structures:
            content = JsonSchema(type="json_schema", json_schema=structure.json_schema)
            tags.append(Tag(begin=structure.begin, content=content, end=[structure.end]))
        return TriggeredTags(type="triggered_tags", triggers=self.triggers, tags=tags)


def read_structural_tag(given: dict[str, Any] | str) -> Format:
    """Returns the format of a structural tag in either of its forms, or raises a `ValueError` that says its faults."""
    tag = json.loads(given) if isinstance(given, str) else given
    if not isinstance(tag, dict) or not tag.keys() & {"format", "structures", "triggers"}:
        raise ValueError("a structural tag needs a format, or else structures and triggers")
    try:
        if "format" in tag:
            return _StructuralTag.model_validate(tag).format
        return _Structures.model_validate(tag).as_format()
    except ValidationError as error:
        problems = []
        for problem in error.errors()[:_MAX_PROBLEMS]:
            path = ".".join(map(str, ("structural_tag", *problem["loc"])))
            problems.append(f"{path}: {problem['msg'].removeprefix('Value error, ')}")
        raise ValueError("; ".join(problems)) from None
