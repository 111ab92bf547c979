"""The constraint that a request may put on its output: a schema, a regular expression, a grammar or tags."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, NonNegativeInt, field_validator, model_validator

from spec_exec.config.options import Options
from spec_exec.errors import ConfigError


class GuidedDecodingParams(Options):
    """A constraint that the output must match.

    Give exactly one of `json`, `regex`, `grammar`, `json_object` and `structural_tag`.
    """

    json_schema: dict[str, Any] | str | None = None  # given as `json`; a pydantic model stands for its schema
    regex: str | None = None
    grammar: str | None = None  # EBNF as in GBNF, or llguidance's Lark
    json_object: bool = False
    structural_tag: dict[str, Any] | str | None = None
    strict: bool = False  # whether a keyword of the schema that cannot be enforced is an error, and not a notice
    after: str | NonNegativeInt | None = None  # the output is free until it holds this text or token

    aliases: ClassVar[Mapping[str, str]] = {"json": "json_schema"}

    @field_validator("json_schema", mode="before")
    @classmethod
    def _schema_of_model(cls, value: object) -> object:
        if isinstance(value, BaseModel):
            value = type(value)
        if isinstance(value, type) and issubclass(value, BaseModel):
            return value.model_json_schema()
        return value

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        kinds = (self.json_schema, self.regex, self.grammar, self.structural_tag)
        count = len([kind for kind in kinds if kind is not None])
        if self.json_object:
            count += 1
        if count != 1:
            raise ConfigError(f"json, regex, grammar, json_object, structural_tag: give one of them, not {count}")
        return self
