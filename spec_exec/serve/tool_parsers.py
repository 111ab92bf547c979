"""Splits an answer's text into content and tool calls. The result is the same however the text is chunked."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spec_exec.executor.requests.stop_strings import safe_length

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before its calls


class Call(NamedTuple):
    """A call that the model made, with its arguments as JSON text."""

    name: str
    arguments: str


@dataclass
class ParsedText:
    """What a piece of text adds to the content and to the calls."""

    content: str = ""
    calls: list[Call] = field(default_factory=list)


class ToolParser(ABC):
    """An incremental parser of one answer, for one format of tool calls.

    A call is given out once it is whole. What only looked like a call stays content.
    """

    def __init__(self, function_names: Collection[str]) -> None:
        self._function_names = function_names
        self._pending = ""  # text that has been fed, and not yet returned

    @abstractmethod
    def feed(self, text: str, is_last: bool) -> ParsedText:
        """Takes the next piece of text, and returns the content and the calls that are now certain."""

    def _as_call(self, value: Any) -> Call | None:
        """Returns a JSON value as a call, or `None` if it is not a call of one of the request's functions."""
        if not isinstance(value, dict):
            return None
        name = value.get("name")
        if not isinstance(name, str) or name not in self._function_names:
            return None
        arguments = value.get("arguments", value.get("parameters", {}))
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return Call(name, arguments)


class HermesParser(ToolParser):
    """The parser for Hermes and Qwen, which write JSON between `<tool_call>` tags anywhere in the text.

    Whitespace around calls is dropped.
    """

    def __init__(self, function_names: Collection[str]) -> None:
        super().__init__(function_names)
        self._follows_call = False  # whether the latest thing given out was a call

    def feed(self, text: str, is_last: bool) -> ParsedText:
        self._pending += text
        parsed = ParsedText()
        while CALL_START in self._pending:
            before_tag, _, after_tag = self._pending.partition(CALL_START)
            parsed.content += self._take_content(len(before_tag.rstrip()))

            call, after_call = self._read_call(after_tag, is_last)
            if call is not None:
                parsed.calls.append(call)
                self._pending = after_call
                self._follows_call = True
            elif is_last:  # it will never be a call, so the tag is content
                end_of_tag = self._pending.index(CALL_START) + len(CALL_START)
                parsed.content += self._take_content(end_of_tag)
            else:  # more text may complete the call
                return parsed
        parsed.content += self._take_content(self._certain_content_length(is_last))
        return parsed

    def _read_call(self, text: str, is_last: bool) -> tuple[Call | None, str]:
        """Reads the text after an opening tag. Returns its call, if that is whole, and what follows the closing tag."""
        if CALL_END not in text and not is_last:
            return None, ""
        value, rest = _leading_json(text)
        ends_within_closing_tag = is_last and CALL_END.startswith(rest)
        if not (rest.startswith(CALL_END) or ends_within_closing_tag):
            return None, ""
        return self._as_call(value), rest[len(CALL_END) :]

    def _certain_content_length(self, is_last: bool) -> int:
        """Returns how much of the pending text, which has no opening tag, is certainly content."""
        if not is_last:
            # Hold back what may become an opening tag, and the whitespace before that.
            length = safe_length(self._pending, [CALL_START])
            return len(self._pending[:length].rstrip())
        if self._follows_call and not self._pending.strip():
            return 0
        return len(self._pending)

    def _take_content(self, length: int) -> str:
        """Removes the first `length` characters from the pending text, and returns them."""
        content = self._pending[:length]
        self._pending = self._pending[length:]
        if content:
            self._follows_call = False
        return content


class Llama3Parser(ToolParser):
    """The parser for Llama 3, where the whole answer is one JSON call, or several with semicolons between them.

    An answer that starts like JSON is therefore held back until its end.
    """

    def __init__(self, function_names: Collection[str]) -> None:
        super().__init__(function_names)
        self._is_prose = False

    def feed(self, text: str, is_last: bool) -> ParsedText:
        self._pending += text
        opening = self._pending.lstrip()
        after_tag = opening.removeprefix(_PYTHON_TAG).lstrip()
        may_be_calls = after_tag == "" or after_tag.startswith("{") or _PYTHON_TAG.startswith(opening)
        if not may_be_calls:
            self._is_prose = True
        if not self._is_prose and not is_last:
            return ParsedText()

        content = self._pending
        self._pending = ""
        calls = [] if self._is_prose else self._read_calls(after_tag)
        return ParsedText(calls=calls) if calls else ParsedText(content=content)

    def _read_calls(self, text: str) -> list[Call]:
        """Returns the calls that make up the text, or none if any part of it is something else."""
        calls = []
        while text:
            value, text = _leading_json(text.removeprefix(";"))
            call = self._as_call(value)
            if call is None:
                return []
            calls.append(call)
        return calls


def _leading_json(text: str) -> tuple[Any, str]:
    """Returns the JSON value that the text starts with, or `None`; and the text after it."""
    text = text.lstrip()
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None, ""
    return value, text[end:].lstrip()
