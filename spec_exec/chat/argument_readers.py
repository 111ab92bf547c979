"""Readers of a call's arguments in each syntax. Every one emits the arguments as JSON text, while they arrive."""

import ast
import json
import warnings
from typing import Any

import regex

from spec_exec.chat.call_syntax import LiteralArguments, TaggedArguments
from spec_exec.chat.cursor import SPACE, Cursor, Emit, Reading, marker_pattern
from spec_exec.chat.schemas import TYPES, argument_schemas, argument_types, type_of_value

_JSON_ESCAPE = r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})'
_BARE_VALUE = r"""[^,:=(){}\[\]<"'`\s]{1,256}"""  # such as a number, `true` or `None`
_PYTHON_VALUE = regex.compile(r"True|False|None|\[.*\]|\{.*\}", regex.DOTALL)  # that is not likely to be a text
_ANY_TYPE = {*TYPES, "integer"}
_CLOSER_OF = {"{": "}", "[": "]", "(": "]"}  # in JSON, where a tuple is an array


def read_json(cursor: Cursor, emit: Emit) -> Reading[None]:
    """Passes one JSON value on as it is written. A broken one ends where a tag or a fence begins."""
    yield from cursor.match(SPACE)
    if bare := (yield from cursor.match(_BARE_VALUE)):
        emit(bare[0])
        return
    if not (yield from cursor.is_at(r'["{\[]')):
        return

    depth = 0
    while sign := (yield from cursor.read_until(r'["{}\[\]<`]', emit)):
        if sign[0] in "<`":
            cursor.position = sign.start()
            return
        emit(sign[0])
        if sign[0] == '"':
            yield from _read_json_string(cursor, emit)
        else:
            depth += 1 if sign[0] in "{[" else -1
        if depth == 0:
            return


def _read_json_string(cursor: Cursor, emit: Emit) -> Reading[None]:
    """Passes on the rest of a string whose opening quote has been read."""
    while found := (yield from cursor.read_until(r'\\(?s:.)|"', emit)):
        emit(found[0])
        if found[0] == '"':
            return


def read_tagged(
    cursor: Cursor, emit: Emit, syntax: TaggedArguments, tail: str, parameters: dict[str, Any]
) -> Reading[None]:
    """Reads tagged arguments up to the call's `tail`. The schema `parameters` says which values are strings."""
    padding = f"(?:{regex.escape(syntax.padding)})?" if syntax.padding else ""
    emit("{")
    comma = ""
    while start_tag := (yield from cursor.match(marker_pattern(syntax.start_tag) + padding)):
        key = start_tag["key"].strip()
        emit(f"{comma}{_to_json(key)}: ")
        comma = ", "

        types = argument_types(parameters, key) or _ANY_TYPE
        listed = [value for schema in argument_schemas(parameters, key) for value in schema.get("enum", ())]
        if syntax.type_labels:  # the model has said whether it is a string
            types = {"string"} if start_tag["type"] == syntax.type_labels["string"] else _ANY_TYPE - {"string"}
            listed = []
        if types == {"string", "null"} and not listed:
            is_null = yield from cursor.is_at(f"(?:null|None){padding}{regex.escape(syntax.end_tag)}")
            types = {"null"} if is_null else {"string"}

        if types == {"string"}:
            emit('"')
            is_whole = yield from _read_tagged_value(cursor, _escaping(emit), syntax, padding, tail)
            emit('"' if is_whole else "")
        else:
            pieces: list[str] = []
            is_whole = yield from _read_tagged_value(cursor, pieces.append, syntax, padding, tail)
            text = "".join(pieces)
            emit(_to_json(text) if text in listed else _typed_json(text, types))
        if not is_whole:
            return  # the JSON stays open, so that no client takes half a value for a whole one
    emit("}")


def _read_tagged_value(cursor: Cursor, emit: Emit, syntax: TaggedArguments, padding: str, tail: str) -> Reading[bool]:
    """Passes on one value's text, reads its end tag, and returns whether there was one.

    A value is not escaped, so it may spell the end tag. The real one is followed by a start tag or by the call's tail.
    """
    first_line_of_tail = tail.partition("\n")[0]
    follower = f"{marker_pattern(syntax.start_tag)}|{marker_pattern(first_line_of_tail)}"
    while end_tag := (yield from cursor.read_until(padding + regex.escape(syntax.end_tag), emit)):
        if (yield from cursor.is_at(follower)) or (yield from cursor.is_at_end()):
            return True
        emit(end_tag[0])
    return False


def read_literal(cursor: Cursor, emit: Emit, syntax: LiteralArguments) -> Reading[None]:
    """Reads arguments that are written as in Python, or in Gemma's dialect of JSON."""
    quote = regex.escape(syntax.raw_quote) if syntax.raw_quote else "[\"']"
    character = "." if syntax.raw_quote else r"(?:\\.|[^\\\n])"
    quoted_key = f"(?P<quote>{quote})(?P<key>{character}{{0,256}}?)(?P=quote)"
    bare_key = r"(?P<key>[^:=,(){}\[\]<\n]{1,256}?)"

    emit("{")
    if not (yield from cursor.match(SPACE + regex.escape(syntax.brackets[0]))):
        emit("}")
        return
    closers = ["}"]  # of the objects and arrays that are open, the innermost last
    comma = ""
    while closers:
        yield from cursor.match(f"{SPACE},?{SPACE}")
        if (yield from cursor.match(r"[)}\]]")):
            emit(closers.pop())
            comma = ", "
            continue

        emit(comma)
        comma = ", "
        if closers[-1] == "}":
            key = yield from cursor.match(f"(?:{quoted_key}|{bare_key}){SPACE}[:=]{SPACE}")
            if key is None:
                return
            has_escapes = key["quote"] and not syntax.raw_quote
            emit(f"{_escaped_key(key['key']) if has_escapes else _to_json(key['key'])}: ")

        if opener := (yield from cursor.match(r"[({\[]")):
            emit("{" if opener[0] == "{" else "[")
            closers.append(_CLOSER_OF[opener[0]])
            comma = ""
        elif opening_quote := (yield from cursor.match(quote)):
            read_string = _read_raw_string if syntax.raw_quote else _read_python_string
            emit('"')
            if not (yield from read_string(cursor, emit, opening_quote[0])):
                return
            emit('"')
        elif bare := (yield from cursor.match(_BARE_VALUE)):
            emit(_typed_json(bare[0], _ANY_TYPE - {"string"}))
        else:
            return


def _read_raw_string(cursor: Cursor, emit: Emit, quote: str) -> Reading[bool]:
    """Passes on a string that has no escapes, and returns whether it was closed."""
    return (yield from cursor.read_until(regex.escape(quote), _escaping(emit))) is not None


def _read_python_string(cursor: Cursor, emit: Emit, quote: str) -> Reading[bool]:
    """Passes on a string with backslash escapes, and returns whether it was closed.

    Some templates teach the model not to escape quotes, so a quote closes the string only where a value can end.
    """
    emit_text = _escaping(emit)
    while found := (yield from cursor.read_until(rf"{_JSON_ESCAPE}|\\'|{quote}", emit_text)):
        if found[0] == "\\'":
            emit_text("'")
        elif found[0] != quote:
            emit(found[0])
        elif (yield from cursor.is_at(SPACE + r"[,)}\]]")):
            return True
        else:
            emit_text(quote)
    return False


def _escaped_key(text: str) -> str:
    """Returns the JSON of a key that was written in quotes, with the escapes of JSON or else with none."""
    try:
        json.loads(f'"{text}"')
    except ValueError:
        return _to_json(text)
    return f'"{text}"'


def _typed_json(text: str, types: set[str]) -> str:
    """Returns the JSON of a value that was written bare. It is a string unless it spells another of the `types`."""
    written = text.strip()
    try:
        value = json.loads(written, parse_constant=_python_literal)  # which refuses NaN and Infinity
    except (ValueError, RecursionError):
        if "string" in types and not _PYTHON_VALUE.fullmatch(written):
            return _to_json(text)
        try:
            value = _python_literal(written)
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return _to_json(text)
    is_string = "string" in types and type_of_value(value) not in types - {"string"}
    return _to_json(text) if is_string else written


def _python_literal(text: str) -> Any:
    """Reads `True`, `None` or `{'a': 1}`, which is how some templates write values. Nothing is executed."""
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        return ast.literal_eval(text)


def _escaping(emit: Emit) -> Emit:
    """Returns an `emit` for the inside of a JSON string."""
    return lambda text: emit(_to_json(text)[1:-1])


def _to_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
