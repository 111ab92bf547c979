"""Keeps a marker that a message merely spells, such as `<|im_start|>`, from becoming that token and forging a turn.

A template renders one text, in which the tokenizer cannot tell the template's markers from a user's. So before the
rendering, a *break* is put inside each of the user's. The prompt is then tokenised in pieces, cut at the breaks.
"""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from spec_exec.chat.call_formats import CALL_FORMATS
from spec_exec.chat.conversation import Call, Conversation, Function, Message, arguments_object
from spec_exec.chat.thought_formats import THOUGHT_FORMATS
from spec_exec.checkpoints.tokenizer import Tokenizer

# A break is made of noncharacters, which Unicode sets aside for a program's own use. It is random, so that no message
# can hold one.
BREAK = "".join(chr(0xFDD0 + secrets.randbelow(32)) for _ in range(12))

_TRUSTED_ROLES = ("system", "developer")  # some models are switched on by a marker in their instructions
_OTHERS_TEXT = ("documents", "tools")  # the template's variables that hold what third parties wrote
_REPLY_MARKUP = "\n".join(marker for each in (*THOUGHT_FORMATS, *CALL_FORMATS) for marker in each.markers)


class Markers:
    """A set of tokens' spellings, which can be broken wherever a text has them."""

    def __init__(self, spellings: Iterable[str]) -> None:
        # A vocabulary may reserve a thousand markers, but they begin in only a few ways.
        self._by_start = defaultdict[str, list[str]](list)
        for spelling in spellings:
            if len(spelling.strip()) > 1:
                self._by_start[spelling[:2]].append(spelling)

    def break_in(self, value: Any) -> Any:
        """Returns a text, or a JSON value with texts in it, with a break after the first character of each marker."""
        if isinstance(value, Mapping):
            return {self.break_in(key): self.break_in(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.break_in(item) for item in value]
        if isinstance(value, str):
            for start, spellings in self._by_start.items():
                if start in value:
                    for spelling in spellings:
                        value = value.replace(spelling, spelling[0] + BREAK + spelling[1:])
        return value


class MarkerGuard:
    """The markers of one tokenizer and template, and the rule for who may write them."""

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        added_tokens = getattr(tokenizer, "added_tokens_decoder", {}).values()  # a caller's own tokenizer may have none
        special = [token.content for token in added_tokens if token.special]
        # Not every family flags its markers as special: DeepSeek's turns and Qwen's calls are plain added tokens.
        tags = [token.content for token in added_tokens if token.content.startswith(("<", "["))]
        used_tags = [tag for tag in tags if tag in template_source]
        self._all = Markers({*special, *used_tags})
        self._not_in_replies = Markers({*special, *(tag for tag in used_tags if tag not in _REPLY_MARKUP)})

    def break_markers(self, conversation: Conversation) -> Conversation:
        """Returns the conversation with every marker broken, other than those that its writer may use."""
        messages = [self._message(message) for message in conversation.messages]
        if conversation.continues_last_message and messages[-1].role == "assistant":
            messages[-1] = conversation.messages[-1]  # the caller is writing the reply's own start
        inputs = self._template_inputs(conversation.template_inputs)
        functions = [self._function(function) for function in conversation.functions]
        return replace(conversation, messages=messages, functions=functions, template_inputs=inputs)

    def break_markers_in_dicts(
        self, messages: Sequence[Mapping[str, Any]], template_inputs: Mapping[str, Any]
    ) -> tuple[list[Mapping[str, Any]], dict[str, Any]]:
        """Does as `break_markers`, to messages and variables that go to the template as the caller wrote them."""
        broken = [self._break_in(message["role"], message) for message in messages]
        if template_inputs.get("continue_final_message") and messages[-1]["role"] == "assistant":
            broken[-1] = messages[-1]
        return broken, self._template_inputs(template_inputs)

    def _template_inputs(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._all.break_in(value) if name in _OTHERS_TEXT else value for name, value in inputs.items()}

    def _break_in(self, role: str, value: Any) -> Any:
        """Returns a part of a message, with the markers broken that its role may not use.

        A reply may hold the markers of a thought or a call, such as `<think>`, and so may the message that repeats it.
        """
        if role in _TRUSTED_ROLES:
            return value
        markers = self._not_in_replies if role == "assistant" else self._all
        return markers.break_in(value)

    def _message(self, message: Message) -> Message:
        role = message.role
        return Message(
            role=self._all.break_in(role),
            text=self._break_in(role, message.text),
            thought=self._break_in(role, message.thought),
            calls=tuple(self._call(call) for call in message.calls),
            call_id=self._all.break_in(message.call_id),
            extra=self._break_in(role, message.extra),
        )

    def _call(self, call: Call) -> Call:
        arguments = self._all.break_in(arguments_object(call.arguments))  # as JSON, a marker could hide in escapes
        return Call(self._all.break_in(call.id), self._all.break_in(call.name), json.dumps(arguments))

    def _function(self, function: Function) -> Function:
        description = self._all.break_in(function.description)
        parameters = self._all.break_in(function.parameters)
        return replace(function, description=description, parameters=parameters)


def breaking_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    """Returns a stand-in for a tokenizer, which can only encode, and takes a text that may have breaks."""
    return cast(Tokenizer, _BreakingTokenizer(tokenizer))


class _BreakingTokenizer:
    """An encoder that cuts a text at its breaks. No token spans a break, and none spells one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str, **options: Any) -> list[int]:
        first, *later = text.split(BREAK)
        tokens = list(self._tokenizer.encode(first, **options))
        for piece in later:
            tokens += self._encode_continuation(piece)
        return tokens

    def _encode_continuation(self, piece: str) -> list[int]:
        """Returns the tokens of a piece, without the space that SentencePiece puts at the start of a text."""
        line_break = self._encode("\n")
        tokens = self._encode("\n" + piece)
        if tokens[: len(line_break)] == line_break:
            return tokens[len(line_break) :]
        return self._encode(piece)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
