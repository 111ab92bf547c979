"""How messages and functions are handed to one template. Templates agree on little beyond `role` and `content`."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from spec_exec.chat.call_syntax import fill
from spec_exec.chat.conversation import Call, Function, Message, arguments_object
from spec_exec.chat.rewrites import Messages, Rewrite, pair_results
from spec_exec.errors import ConfigError

NINE_CHARACTER_ID = "call$padded_index"  # Mistral's templates take no other length
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_MARK = re.compile(r"mark\d+x")


@dataclass(frozen=True)
class Dialect:
    """A template, and the way in which it wants a conversation. The defaults are transformers' conventions."""

    source: str
    constants: Mapping[str, Any]  # the variables that every rendering gets, such as `bos_token`

    rewrites: tuple[Rewrite, ...] = ()  # in the order in which they apply
    content_as_parts: bool = False
    thought_as_part: bool = False
    null_beside_calls: bool = False  # whether an empty content is `None` there, and not ""
    arguments_as_text: bool = False
    id_spelling: str | None = None  # a marker for the ids of calls; `None` keeps the client's
    always_has_tools: bool = False  # whether `tools` is an empty list without functions, and not `None`
    completes_functions: bool = False  # whether every function must have a description and parameters

    def render(self, messages: Messages, functions: Sequence[Function], inputs: Mapping[str, Any]) -> str:
        """Returns the text of a conversation, or raises `ConfigError`. `inputs` are the template's other variables."""
        messages = pair_results(messages, self._call_id)
        for rewrite in self.rewrites:
            messages = rewrite(messages)
        variables = {**self.constants, "add_generation_prompt": True, **inputs}
        if functions or self.always_has_tools:
            variables["tools"] = [self._tool(function) for function in functions]
        conversation = [self._message(message) for message in messages]
        try:
            # `apply_chat_template` would drop a content that is `None`, which some templates test for.
            rendered = render_jinja_template([conversation], chat_template=self.source, **variables)
        except Exception as error:  # a template is a program, and may fail in any way
            raise ConfigError(f"The chat template refused the conversation: {error!s:.300}") from None
        texts = rendered[0]
        return texts[0]

    def shows_all(self, messages: Messages, functions: Sequence[Function], inputs: Mapping[str, Any]) -> bool:
        """Returns whether the template takes messages of this shape, and shows every text and call in them.

        Templates escape and trim what they show, so this renders a copy in which a mark stands for each text.
        Thoughts do not count: most families are trained to forget theirs after a turn.
        """
        marks: list[str] = []
        marked = [_marked(message, marks) for message in messages]
        try:
            text = self.render(marked, functions, inputs)
        except ConfigError:
            return False
        return set(marks) <= set(_MARK.findall(text))

    def _call_id(self, given: str, name: str, index: int) -> str:
        if given and self.id_spelling is None:
            return given
        return fill(self.id_spelling or NINE_CHARACTER_ID, name=name, index=str(index), padded_index=f"{index:05}")

    def _message(self, message: Message) -> dict[str, Any]:
        fields = {"role": message.role, "content": self._content(message), **message.extra}
        if message.thought and not self.thought_as_part:
            fields |= dict.fromkeys(_THOUGHT_KEYS, message.thought)
        if message.calls:
            fields["tool_calls"] = [self._call(call) for call in message.calls]
        if message.call_id:
            fields["tool_call_id"] = message.call_id
        return fields

    def _content(self, message: Message) -> str | list[dict[str, str]] | None:
        text_part = {"type": "text", "text": message.text}
        if message.thought and self.thought_as_part:
            return [{"type": "thinking", "thinking": message.thought}, text_part]
        if message.calls and not message.text and self.null_beside_calls:
            return None
        return [text_part] if self.content_as_parts else message.text

    def _call(self, call: Call) -> dict[str, Any]:
        arguments = arguments_object(call.arguments)
        spelt = json.dumps(arguments, ensure_ascii=False) if self.arguments_as_text else arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": spelt}}

    def _tool(self, function: Function) -> dict[str, Any]:
        if self.completes_functions:
            parameters = {"type": "object", "properties": {}} | (function.parameters or {})
            function = replace(function, description=function.description or "", parameters=parameters)
        return {"type": "function", "function": function.definition}


def _marked(message: Message, marks: list[str]) -> Message:
    """Returns a message of the same shape, whose texts and calls are new marks. It adds those to `marks`."""

    def new_mark() -> str:
        marks.append(f"mark{len(marks)}x")
        return marks[-1]

    calls = []
    for call in message.calls:
        arguments = {"key": new_mark()} if arguments_object(call.arguments) else {}
        calls.append(Call(call.id, new_mark(), json.dumps(arguments)))
    text = new_mark() if message.text.strip() else message.text
    return replace(message, text=text, calls=tuple(calls))
