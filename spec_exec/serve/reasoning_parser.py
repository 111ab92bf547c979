"""Splits a reply's text into its reasoning and its answer. The result is the same however the text is chunked."""

from typing import Literal

from spec_exec.executor.requests.reasoning import THINK_END, THINK_START
from spec_exec.executor.requests.stop_strings import safe_length


class ReasoningParser:
    """An incremental parser of one reply, which may begin with a thought.

    A thought is what stands between `<think>` and `</think>` at the very start; the prompt may have opened it.
    The parser moves through these states, or straight from the first to the last:

        start    It is not yet known whether the text begins with `<think>`.
        thought  The text is reasoning, up to `</think>`.
        gap      Newlines after `</think>` are dropped.
        answer   All the rest is the answer.
    """

    def __init__(self, prompt_opens_thought: bool) -> None:
        self.has_thought = prompt_opens_thought
        self._state: Literal["start", "thought", "gap", "answer"] = "start"
        self._pending = ""  # text that has been fed, and not yet returned

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Takes the next piece of text, and returns what it adds to the reasoning and to the answer."""
        self._pending += text
        reasoning = ""
        answer = ""
        # One piece can pass through several states.
        if self._state == "start":
            self._read_start(is_last)
        if self._state == "thought":
            reasoning = self._read_thought(is_last)
        if self._state == "gap":
            self._skip_gap()
        if self._state == "answer":
            answer = self._pending
            self._pending = ""
        return reasoning, answer

    def _read_start(self, is_last: bool) -> None:
        opening = self._pending.lstrip()
        if opening.startswith(THINK_START):
            self.has_thought = True
            self._pending = opening.removeprefix(THINK_START)
        elif THINK_START.startswith(opening) and not is_last:
            return  # it may yet become the marker
        self._state = "thought" if self.has_thought else "answer"

    def _read_thought(self, is_last: bool) -> str:
        """Returns the pending text that is certainly reasoning, and holds back what may become the closing marker."""
        reasoning, marker, after = self._pending.partition(THINK_END)
        if marker:
            self._pending = after
            self._state = "gap"
            return reasoning
        length = len(reasoning) if is_last else safe_length(reasoning, [THINK_END])
        self._pending = reasoning[length:]
        return reasoning[:length]

    def _skip_gap(self) -> None:
        self._pending = self._pending.lstrip("\n")
        if self._pending:
            self._state = "answer"
