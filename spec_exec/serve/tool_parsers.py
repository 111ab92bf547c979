"""Splits a reply's text into reasoning, content and tool calls. The result is the same however the text is chunked."""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from spec_exec.executor.requests.detokenizer import safe_length
from spec_exec.executor.requests.reasoning import THINK_END, THINK_START

CALL_START = "<tool_call>"
CALL_END = "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"


class Call(NamedTuple):
    name: str
    arguments: str


@dataclass
class Parsed:
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class ReasoningParser:
    """A thought is what stands between the markers at the very start; the prompt may have opened it."""

    def __init__(self, is_open: bool) -> None:
        self.has_thought = is_open
        self._state = "start"
        self._held = ""

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """The new reasoning, and the new answer."""
        self._held = self._held + text
        reasoning = ""
        if self._state == "start":
            opening = self._held.lstrip()
            if opening.startswith(THINK_START):
                self.has_thought = True
                self._held = opening.removeprefix(THINK_START)
            elif THINK_START.startswith(opening) and not is_last:
                return "", ""
            self._state = "thought" if self.has_thought else "answer"
        if self._state == "thought":
            reasoning, marker, self._held = self._held.partition(THINK_END)
            if not marker:
                safe = len(reasoning) if is_last else safe_length(reasoning, [THINK_END])
                self._held = reasoning[safe:]
                return reasoning[:safe], ""
            self._state = "gap"
        if self._state == "gap":
            self._held = self._held.lstrip("\n")
            self._state = "answer" if self._held else "gap"
        answer = self._held
        self._held = ""
        return reasoning, answer


class ToolParser(ABC):
    """A call is given out once it is whole. What only looked like one stays content."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._held = ""

    @abstractmethod
    def feed(self, text: str, is_last: bool) -> Parsed: ...

    def _as_call(self, value: Any) -> Call | None:
        if not (isinstance(value, dict) and isinstance(name := value.get("name"), str) and name in self._names):
            return None
        arguments = value.get("arguments", value.get("parameters", {}))
        return Call(name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))


class HermesParser(ToolParser):
    """Hermes and Qwen: JSON between `<tool_call>` tags, anywhere in the text. Whitespace around calls is dropped."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__(names)
        self._follows_call = False

    def feed(self, text: str, is_last: bool) -> Parsed:
        self._held = self._held + text
        parsed = Parsed()
        while (start := self._held.find(CALL_START)) >= 0:
            parsed.content += self._take(len(self._held[:start].rstrip()))
            inside = self._held.partition(CALL_START)[2]
            value, rest = _leading_json(inside) if CALL_END in inside or is_last else (None, "")
            is_closed = rest.startswith(CALL_END) or (is_last and CALL_END.startswith(rest))
            if is_closed and (call := self._as_call(value)):
                parsed.calls.append(call)
                self._held = rest[len(CALL_END) :]
                self._follows_call = True
            elif is_last:
                parsed.content += self._take(self._held.index(CALL_START) + len(CALL_START))
            else:
                return parsed
        certain = self._held[: len(self._held) if is_last else safe_length(self._held, [CALL_START])]
        parsed.content += self._take(
            len(certain if is_last and (certain.strip() or not self._follows_call) else certain.rstrip())
        )
        return parsed

    def _take(self, length: int) -> str:
        taken = self._held[:length]
        self._held = self._held[length:]
        self._follows_call &= not taken
        return taken


class Llama3Parser(ToolParser):
    """Llama 3: the whole reply is one JSON object, or several with semicolons between them."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__(names)
        self._is_prose = False

    def feed(self, text: str, is_last: bool) -> Parsed:
        self._held += text
        opening = self._held.lstrip()
        rest = opening.removeprefix(_PYTHON_TAG).lstrip()
        self._is_prose |= not (rest[:1] in ("", "{") or _PYTHON_TAG.startswith(opening))
        if not (self._is_prose or is_last):
            return Parsed()
        content = self._held
        self._held = ""
        calls = []
        while rest and not self._is_prose:
            value, rest = _leading_json(rest.removeprefix(";"))
            if (call := self._as_call(value)) is None:
                return Parsed(content)
            calls.append(call)
        return Parsed(calls=calls) if calls else Parsed(content)


def _leading_json(text: str) -> tuple[Any, str]:
    """The value that the text starts with, or `None`; and what follows it."""
    try:
        value, end = json.JSONDecoder().raw_decode(text := text.lstrip())
    except (ValueError, RecursionError):
        return None, ""
    return value, text[end:].lstrip()
