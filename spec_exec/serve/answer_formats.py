"""The fields by which a request constrains its answer: OpenAI's and TensorRT-LLM's `response_format`, and vLLM's."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.serve.body import Body, Items, Name

# For each type of `response_format`, the sets of other fields that it may have.
_FIELDS_BY_FORMAT_TYPE: dict[str, list[set[str]]] = {
    "text": [set()],
    "json_object": [set()],
    "json_schema": [{"json_schema"}],
    "json": [{"schema"}, {"schema", "strict"}],
    "regex": [{"regex"}],
    "ebnf": [{"ebnf"}],
    "structural_tag": [{"format"}, {"structures", "triggers"}],
}


class NamedSchema(Body):
    """A JSON schema in OpenAI's wrapper. Unless it is `strict`, what no grammar can enforce is passed over."""

    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    """The grammar that the reply must match. Each `type` takes its own fields, and no others."""

    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf", "structural_tag"]
    json_schema: NamedSchema | None = None
    bare_schema: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None
    regex: str | None = None
    ebnf: str | None = None
    format: dict[str, Any] | None = None
    structures: Items[dict[str, Any]] | None = None
    triggers: Items[Name] | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        given = set(self.model_dump(by_alias=True, exclude_none=True)) - {"type"}
        choices = _FIELDS_BY_FORMAT_TYPE[self.type]
        if given not in choices:
            wanted = " or ".join(str(sorted(fields)) for fields in choices)
            raise ValueError(f"the type {self.type} takes the fields {wanted}, not {sorted(given)}")
        return self

    def guided_decoding(self) -> GuidedDecodingParams | None:
        """Returns this format as `SamplingParams` takes it, or `None` for free text."""
        if self.type == "text":
            return None
        if self.json_schema is not None:
            return GuidedDecodingParams(json_schema=self.json_schema.json_schema, strict=self.json_schema.strict)
        if self.type == "structural_tag":
            tags = self.model_dump(include={"format", "structures", "triggers"}, exclude_unset=True)
            return GuidedDecodingParams(structural_tag=tags)
        return GuidedDecodingParams(
            json_schema=self.bare_schema,
            json_object=self.type == "json_object",
            regex=self.regex,
            grammar=self.ebnf,
            strict=bool(self.strict),
        )


class StructuredOutputs(Body):
    """The grammar that the reply must match, in vLLM's words. It has exactly one field."""

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None

    @model_validator(mode="after")
    def _check_one_field(self) -> Self:
        given = sorted(self.model_dump(by_alias=True, exclude_defaults=True))
        if len(given) != 1:
            raise ValueError(f"takes one of json, json_object, regex, choice, grammar and structural_tag, not {given}")
        return self

    def guided_decoding(self) -> GuidedDecodingParams:
        """Returns this constraint as `SamplingParams` takes it."""
        if self.choice is not None:
            return GuidedDecodingParams(regex="|".join(map(re.escape, self.choice)))
        return GuidedDecodingParams(**self.model_dump(exclude_defaults=True))
