"""Lark's regular expressions for raw text: what it excludes, and what the schema of a string asks of it."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache

from llguidance import LLMatcher, regex_to_lark

from spec_exec.chat.enforcement import pass_over
from spec_exec.chat.schemas import Schema, constraints, listed_values
from spec_exec.samplers.grammar_schemas import format_name
from spec_exec.samplers.grammar_vocabulary import MARK

ANY_TEXT = "/(?s:.*)/"
# llguidance sees at once that the complement of this is empty. For that of `ANY_TEXT`, it tries every allowed length.
_ANY_BYTES = r"(~/[^\s\S]/)"
_MARK = f"\\x{ord(MARK):02x}"
_UNMARKED_TEXT = f"/[^{_MARK}]*/"

_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)"
_HOSTNAME = r"[a-zA-Z\d]([a-zA-Z\d-]*[a-zA-Z\d])?(\.[a-zA-Z\d]([a-zA-Z\d-]*[a-zA-Z\d])?)*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = r"[\da-fA-F]"
_HEX_GROUPS = f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,6}})?"
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": r"P(\d+W|(\d+[YMD]){1,3}|(\d+[YMD]){0,3}T(\d+[HMS]){1,3})",
    "email": r"[\w!#$%&'*+/=?^`{|}~-]+(\.[\w!#$%&'*+/=?^`{|}~-]+)*@" + _HOSTNAME,
    "hostname": _HOSTNAME,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}|{_HEX_GROUPS}::{_HEX_GROUPS}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": r"[a-zA-Z][a-zA-Z\d+.-]*:[!#-;=?-\[\]_a-z~]*",
}
_PATTERN_PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # an escape, a class or a character
_CACHED_PATTERNS = 512
_MAX_MIN_LENGTH = 256  # for each mask, llguidance looks as far ahead as the shortest string that could end


def literal(text: str) -> str:
    """Returns the expression for exactly `text`."""
    return json.dumps(text, ensure_ascii=False)


def any_spelling(texts: Iterable[str]) -> str:
    """Returns the expression for one of `texts`, whether its markup is written as tokens or letter by letter."""
    patterns = [f"{_MARK}?".join(f"\\x{{{ord(character):x}}}" for character in text) for text in texts]
    return f"/{'|'.join(patterns)}/"


def text_without(texts: list[str]) -> str:
    """Returns the expression for any text that holds none of `texts`."""
    if not texts:
        return ANY_TEXT
    return f"{ANY_TEXT} & ~({ANY_TEXT} {any_spelling(texts)} {_ANY_BYTES})"


def string_conditions(schema: Schema, excluded_patterns: list[str], strict: bool) -> list[str]:
    """Returns expressions that a string must all match to follow a schema, and to hold none of the patterns."""
    conditions = _schema_conditions(schema, strict)
    if conditions:
        conditions.append(_UNMARKED_TEXT)  # a mark would count as a character
    return conditions + [f"~({found})" for pattern in excluded_patterns if (found := _search(pattern, strict))]


def _schema_conditions(schema: Schema, strict: bool) -> list[str]:
    conditions = []
    for keyword in sorted(constraints(schema, "string") - {"minLength", "maxLength"}):
        value = schema[keyword]
        if keyword == "pattern":
            conditions.append(_search(str(value), strict))
        elif keyword == "format":
            name = format_name(value)
            conditions.append(f"/{regex_to_lark(_FORMAT_PATTERNS[name], 'dw')}/" if name else "")
        elif keyword in ("const", "enum"):
            texts = [each for each in listed_values(schema) or () if isinstance(each, str)]
            conditions.append(f"({' | '.join(map(literal, texts))})")
        elif keyword == "allOf":
            conditions += [condition for part in value for condition in _schema_conditions(part, strict)]
        else:
            pass_over(f"{keyword} on a raw string", strict)

    if schema.keys() & {"minLength", "maxLength"}:
        shortest = int(schema.get("minLength", 0))
        if shortest > _MAX_MIN_LENGTH:
            pass_over(f"a minLength above {_MAX_MIN_LENGTH} on a raw string", strict)
            shortest = 0
        longest = int(schema["maxLength"]) if "maxLength" in schema else ""
        conditions.append(f"/(?s:.{{{shortest},{longest}}})/")
    return [condition for condition in conditions if condition]


def _search(pattern: str, strict: bool) -> str:
    """Returns the expression for text in which a schema's `pattern` is found, or "" if it is passed over."""
    expression = _search_expression(pattern)
    if not expression:
        pass_over(f"pattern {literal(pattern)}", strict)
    return expression


@lru_cache(_CACHED_PATTERNS)
def _search_expression(pattern: str) -> str:
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += {"(": 1, ")": -1}.get(piece, 0)
        if piece == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(piece)

    expressions = []
    for pieces in branches:
        before = "" if "^" in pieces else ANY_TEXT
        after = "" if "$" in pieces else _ANY_BYTES
        expressions.append(f"{before} /(?:{regex_to_lark(''.join(pieces), 'dw')})/ {after}")
    expression = f"({' | '.join(expressions)})"
    is_refused, _ = LLMatcher.validate_grammar_with_warnings(f"start: TEXT\nTEXT: {expression}")
    return "" if is_refused else expression
