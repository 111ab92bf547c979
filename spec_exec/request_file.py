"""Reads a file of requests, one on each line: OpenAI's batch lines, or plain prompts.

A file is text, with a prompt on each line, or else JSON lines in any mix of these forms:

    {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {...}}
    {"messages": [...], ...}
    {"prompt": "...", ...}
    {"turns": ["...", ...], ...}        Spec-Bench's form, of which the first turn is used
    "..."

All forms but the first are *plain*. Nothing here knows of a model or a server.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spec_exec.errors import ConfigError

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"
RESPONSES_URL = "/v1/responses"
MESSAGES_URL = "/v1/messages"
_URLS = (CHAT_URL, COMPLETIONS_URL, RESPONSES_URL, MESSAGES_URL)

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_OPENING = re.compile(r"""[{\[]\s*(["'{]|$)""")  # which a prompt such as "[INST] ..." or "{name} is" lacks
_TABLE_SUFFIXES = (".csv", ".tsv")


@dataclass(frozen=True, kw_only=True)
class Line:
    """One line of a file that is not blank."""

    number: int  # from 1, with blank lines counted, as in an editor
    custom_id: str  # its own, or else "line-" and its number


@dataclass(frozen=True, kw_only=True)
class BadLine(Line):
    """A line that holds no request."""

    problem: str  # the cause and the remedy


@dataclass(frozen=True, kw_only=True)
class RequestLine(Line):
    """A line in OpenAI's form. Its body has not been checked."""

    url: str
    body: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class PlainLine(Line):
    """A line with a prompt or a conversation, and no route."""

    prompt: str | list[Any]  # a text, or messages
    other_fields: dict[str, Any]  # options of the request, or a data set's other columns


@dataclass(frozen=True)
class RequestFile:
    """The lines of a file, and a digest of them that does not depend on the file's name or its line endings."""

    lines: list[Line]
    digest: str


def read_request_file(path: Path) -> RequestFile:
    """Reads a whole file. A fault in one line makes a `BadLine`; a fault of the whole file raises `ConfigError`."""
    text = _read_text(path)
    # Only a newline ends a line: `splitlines` would also split at a U+2028 inside a JSON string.
    rows = {number: row.strip() for number, row in enumerate(text.split("\n"), start=1) if row.strip()}
    if not rows:
        raise ConfigError(f"{path} holds no requests. Write one on each line.")

    is_json = _holds_json(path, list(rows.values()))
    if is_json:
        _refuse_one_document(path, text, num_rows=len(rows))
        lines = _without_repeated_ids([_parse_json_line(number, row) for number, row in rows.items()])
    elif path.suffix.lower() in _TABLE_SUFFIXES:
        raise ConfigError(
            f"{path} is a table. Save its prompts as JSON lines, or in a .txt file with one on each line."
        )
    else:
        lines = [_parse_text_line(number, row) for number, row in rows.items()]
    digest = hashlib.sha256(json.dumps([is_json, rows]).encode()).hexdigest()
    return RequestFile(lines, digest)


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {number}: is not text in UTF-8. Save the file as UTF-8.") from None


def _holds_json(path: Path, rows: list[str]) -> bool:
    """Returns whether a file is JSON lines. It is decided for the whole file, so that no broken line is a prompt."""
    if path.suffix.lower() in _JSON_SUFFIXES:
        return any(row.startswith(("{", "[", '"')) for row in rows)
    return _JSON_OPENING.match(rows[0]) is not None


def _refuse_one_document(path: Path, text: str, num_rows: int) -> None:
    """Raises `ConfigError` if the whole text is a JSON list, or one value that is spread over several lines."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return
    if isinstance(document, list) or num_rows > 1:
        selector = ".[]" if isinstance(document, list) else "."
        raise ConfigError(
            f"{path} is one JSON document, and not a request on each line. Convert it with: jq -c '{selector}' {path}"
        )


def _default_id(number: int) -> str:
    return f"line-{number}"


def _parse_text_line(number: int, row: str) -> Line:
    if "\0" in row:
        return BadLine(number=number, custom_id=_default_id(number), problem="holds NUL bytes; save the file as UTF-8")
    return PlainLine(number=number, custom_id=_default_id(number), prompt=row, other_fields={})


def _parse_json_line(number: int, row: str) -> Line:
    custom_id = _default_id(number)
    try:
        record = _parse_record(row)
        custom_id = _take_id(record) or custom_id
        if "body" in record or ("url" in record and "method" in record):
            return _request_line(number, custom_id, record)
        return PlainLine(number=number, custom_id=custom_id, prompt=_take_prompt(record), other_fields=record)
    except ValueError as error:
        return BadLine(number=number, custom_id=custom_id, problem=str(error))


def _parse_record(row: str) -> dict[str, Any]:
    """Returns a line's object without its nulls, which a table's export writes for each empty cell."""
    try:
        value = json.loads(row)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"is not valid JSON ({cause}); write one whole object on each line") from None
    except RecursionError:
        raise ValueError("nests too deep; flatten it") from None
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        raise ValueError('is neither an object nor a string; write it as {"prompt": "..."} or {"messages": [...]}')
    return {key: item for key, item in value.items() if item is not None}


def _take_id(record: dict[str, Any]) -> str | None:
    """Removes a record's own id, and returns it as a string. The result is `None` if it has none."""
    for key in ("custom_id", "id", "question_id"):
        if key in record:
            value = record.pop(key)
            if type(value) is float and value.is_integer():  # pandas writes 12 as 12.0 in a column that has gaps
                value = int(value)
            if type(value) not in (str, int):
                raise ValueError(f"{key} should be a string, but is {value!r:.40}")
            return str(value)
    return None


def _request_line(number: int, custom_id: str, record: dict[str, Any]) -> RequestLine:
    method = record.get("method", "POST")
    url = record.get("url")
    body = record.get("body")
    if str(method).upper() != "POST":
        raise ValueError(f"method should be POST, but is {method!r:.40}")
    if url not in _URLS:
        found = "is missing" if url is None else f"is {url!r:.80}"
        raise ValueError(f"url should be one of {', '.join(_URLS)}, but {found}")
    if not isinstance(body, dict):
        raise ValueError("body should be an object with the request's fields")
    return RequestLine(number=number, custom_id=custom_id, url=url, body=body)


def _take_prompt(record: dict[str, Any]) -> str | list[Any]:
    """Removes a plain record's text or messages, and returns them."""
    if "messages" in record:
        messages = record.pop("messages")
        if not isinstance(messages, list):
            raise ValueError("messages should be a list of objects, each with a role and a content")
        return messages

    turns = record.pop("turns", None)
    text = turns[0] if isinstance(turns, list) and turns else record.pop("prompt", None)
    if text is None:
        raise ValueError("has no request; give url and body as in OpenAI's batches, or prompt, or messages")
    if not (isinstance(text, str) and text):
        raise ValueError(f"the prompt should be some text, but is {text!r:.40}")
    return text


def _without_repeated_ids(lines: list[Line]) -> list[Line]:
    """Returns the lines, with a `BadLine` in the place of each request whose id an earlier one has."""
    first_numbers: dict[str, int] = {}
    checked = []
    for line in lines:
        if not isinstance(line, BadLine):
            first_number = first_numbers.setdefault(line.custom_id, line.number)
            if first_number != line.number:
                problem = f"its id is also that of line {first_number}; give each line a custom_id of its own"
                line = BadLine(number=line.number, custom_id=line.custom_id, problem=problem)
        checked.append(line)
    return checked
