"""Prepares a JSON schema for llguidance, and finds what that cannot enforce."""

import json
import re
import threading
from functools import partial
from typing import Any

from cachetools import LRUCache, cached
from llguidance import LLMatcher

from spec_exec.chat.enforcement import pass_over
from spec_exec.chat.schemas import KEYWORDS_BY_TYPE, Schema, properties, required_keys, rewritten

_OPTIONS = {
    # This is enough for any indentation. Without a limit, an unsure model writes spaces until it runs out of tokens.
    "whitespace_pattern": r"[ \t]?(\r?\n[ \t]{0,40})?",
    "json_allow_general_unicode_escapes": True,
    "lenient": True,  # so that it warns of the keywords that it does not know
}
_KNOWN_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# Keywords that llguidance refuses at some values, such as a pattern with a look-ahead or a bound past 64 bits.
_COUNTS = ("minProperties", "maxProperties")
_DOUBTFUL_KEYWORDS = ("pattern", "patternProperties", "$schema", *_COUNTS, *sorted(KEYWORDS_BY_TYPE["number"]))
_CACHED_CHARACTERS = 8_000_000  # of prepared schemas


def enforceable_schema(schema: Any, strict: bool) -> str:
    """Returns a schema as JSON text for llguidance. What it cannot enforce is passed over, unless `strict`."""
    if isinstance(schema, bool):
        schema = {} if schema else {"anyOf": []}
    if not isinstance(schema, dict):
        raise ValueError(f"a JSON schema should be an object, but is {schema!r:.80}")
    text, unenforced = _prepared(json.dumps(schema, ensure_ascii=False))
    is_lenient = schema.get("x-guidance", {}).get("lenient", False)
    for what in unenforced:
        pass_over(what, strict and not is_lenient)
    return text


def format_name(name: object) -> str | None:
    """Returns the name under which a string's `format` is enforced. Any other format is only an annotation."""
    name = re.sub(r"^uuid\d$", "uuid", str(name))
    return name if name in _KNOWN_FORMATS else None


@cached(LRUCache(_CACHED_CHARACTERS, getsizeof=lambda prepared: len(prepared[0])), lock=threading.Lock())
def _prepared(schema_text: str) -> tuple[str, tuple[str, ...]]:
    """Returns the text of a schema that llguidance takes, and a description of each part that it does not enforce."""
    schema = rewritten(json.loads(schema_text), _in_known_terms)
    schema["x-guidance"] = _OPTIONS | schema.get("x-guidance", {}) | {"lenient": True}
    unenforced: list[str] = []
    is_refused, messages = _validate(schema)

    # Whatever is refused after this is malformed or unsatisfiable, which compiling it reports.
    if messages:
        schema = rewritten(schema, partial(_without_refused_keywords, unenforced))
        is_refused, messages = _validate(schema)
    if not is_refused:
        unenforced += [what for warning in messages for what in _described(warning)]
    return json.dumps(schema, ensure_ascii=False), tuple(unenforced)


def _in_known_terms(schema: Schema) -> Schema:
    """Returns one subschema with only a format that llguidance knows, and with OpenAPI's `nullable` as a type."""
    if isinstance(schema.get("format"), str):
        name = format_name(schema.pop("format"))
        if name is not None:
            schema["format"] = name
    if schema.get("nullable") is True and "type" in schema:
        names = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        schema["type"] = [*names, "null"]
    if schema.get("uniqueItems") is False:  # it asks for nothing, but llguidance would say that it is not enforced
        del schema["uniqueItems"]
    return schema


def _without_refused_keywords(unenforced: list[str], schema: Schema) -> Schema:
    """Returns one subschema without the keywords that llguidance refuses, and adds those to `unenforced`."""
    for keyword in _DOUBTFUL_KEYWORDS:
        if keyword not in schema:
            continue
        value = schema[keyword]
        probe = {keyword: value}
        if keyword == "patternProperties" and isinstance(value, dict):
            value = list(value)
            probe = {keyword: dict.fromkeys(value, True)}
        elif keyword in _COUNTS:
            probe["properties"] = dict.fromkeys(properties(schema), True)
            probe["required"] = required_keys(schema)
        elif keyword in KEYWORDS_BY_TYPE["number"] and schema.get("type") == "integer":
            probe["type"] = "integer"
        if not _validate(probe)[0]:
            continue

        del schema[keyword]
        if keyword == "patternProperties":
            schema.pop("additionalProperties", None)  # it would now apply to the keys that the patterns allowed
        if keyword != "$schema":
            unenforced.append(f"{keyword} {json.dumps(value, ensure_ascii=False)}")
    return schema


def _validate(schema: Schema) -> tuple[bool, list[str]]:
    """Returns whether llguidance refuses a schema, and its error or its warnings."""
    return LLMatcher.validate_grammar_with_warnings(json.dumps({"grammars": [{"json_schema": schema}]}))


def _described(warning: str) -> list[str]:
    """Returns what one of llguidance's warnings says is not enforced. Reading `oneOf` as `anyOf` is always allowed."""
    if warning.startswith("oneOf"):
        return []
    if warning.startswith("Unimplemented keys"):
        return re.findall(r'"([^"]+)"', warning)
    return [f"a keyword `{warning}`"]
