"""The limits on the size of a request's grammar, which are checked before any work that grows with that size.

Compiling cannot be interrupted, and takes time that grows with the square of an object's optional properties.
"""

import json
from contextlib import suppress
from typing import Any

from spec_exec.chat.schemas import Schema, properties, required_keys
from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.errors import ConfigError

MAX_CHARACTERS = 1_000_000  # of a schema or a structural tag, as JSON
MAX_EXPRESSION_CHARACTERS = 200_000  # of all regular expressions and context-free grammars together
MAX_PROPERTIES = 5_000  # of all objects together
MAX_OPTIONAL_PROPERTIES = 500  # of one object

_EXPRESSION_KEYS = ("pattern", "grammar")
_PUNCTUATION = 2  # the least that JSON adds to a string, a list or an object, and the least that any other value takes


def check_grammar_size(guided: GuidedDecodingParams) -> None:
    """Raises `ConfigError` if a constraint is beyond a limit. It reads no further than it takes to find that out."""
    _check_expressions(len(guided.regex or "") + len(guided.grammar or ""))
    for document in (guided.json_schema, guided.structural_tag):
        if isinstance(document, str):
            _check_characters(len(document))
            with suppress(ValueError, RecursionError):  # compiling it reports those
                document = json.loads(document)
        check_schema_size(document)


def check_schema_size(document: Any) -> None:
    """Raises `ConfigError` if a JSON value that holds schemas, at any depth, is beyond a limit."""
    num_characters = 0
    num_expression_characters = 0
    num_properties = 0
    pending = [document]
    while pending:
        value = pending.pop()
        num_characters += _PUNCTUATION + (len(value) if isinstance(value, str) else 0)
        _check_characters(num_characters + len(pending))
        if isinstance(value, list | tuple):
            pending += value
        elif isinstance(value, dict):
            pending += [*value, *value.values()]
            expressions = [value.get(key) for key in _EXPRESSION_KEYS]
            num_expression_characters += sum(len(each) for each in expressions if isinstance(each, str))
            _check_expressions(num_expression_characters)

            num_properties += max(len(properties(value)), len(required_keys(value)))
            _check(num_properties, MAX_PROPERTIES, "properties")
            _check(_count_optional_properties(value), MAX_OPTIONAL_PROPERTIES, "optional properties in one object")


def check_written_size(num_characters: int) -> None:
    """Raises `ConfigError` if a structural tag's grammar, which can grow with the square of the tag, is too long."""
    _check(num_characters, MAX_CHARACTERS, "characters once it is written as a grammar", "Send a smaller one.")


def _count_optional_properties(schema: Schema) -> int:
    """Returns the number of an object's optional properties, with those that its `allOf` lists."""
    merged = schema.get("allOf")
    parts = [schema, *merged] if isinstance(merged, list) else [schema]
    listed = {key for part in parts if isinstance(part, dict) for key in properties(part)}
    required = {key for part in parts if isinstance(part, dict) for key in required_keys(part)}
    return len(listed - required)


def _check_characters(count: int) -> None:
    _check(count, MAX_CHARACTERS, "characters")


def _check_expressions(count: int) -> None:
    _check(count, MAX_EXPRESSION_CHARACTERS, "characters of regular expressions and grammars")


def _check(count: int, limit: int, what: str, remedy: str = "Send a smaller one, or set allow_large_grammars.") -> None:
    if count > limit:
        raise ConfigError(f"guided_decoding: is too large, as it has more than {limit:,} {what}. {remedy}")
