"""The *items* that make up a conversation on the Responses API, and their translation into messages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from spec_exec.chat.conversation import Call, Message, join_texts
from spec_exec.serve.body import Echo, Hint, Items, refuse_media


class ItemText(Echo):
    """One part of an item's content."""

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


Content = Annotated[str | Items[Annotated[ItemText, Field(discriminator="type")]], BeforeValidator(refuse_media)]


class MessageItem(Echo):
    """A text of the user's, of the assistant's, or an instruction."""

    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class ReasoningItem(Echo):
    """An earlier thought. Its summary counts only where the thought itself is missing."""

    type: Literal["reasoning"]
    content: Content | None = None
    summary: Content | None = None
    encrypted_content: Hint[str] = None  # only another server can have written it


class FunctionCallItem(Echo):
    """An earlier call."""

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionCallOutputItem(Echo):
    """The result of a call."""

    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ItemReference(Echo):
    """An item of a stored response's output, by its id."""

    type: Literal["item_reference"] = "item_reference"
    id: str


def _with_type(given: object) -> object:
    """Fills in the `type` of a message or of a reference, which may be left out."""
    if isinstance(given, dict) and given.get("type") is None:
        return given | {"type": "item_reference" if given.keys() <= {"id", "type"} else "message"}
    return given


FullItem = MessageItem | ReasoningItem | FunctionCallItem | FunctionCallOutputItem
Item = Annotated[FullItem | ItemReference, Field(discriminator="type"), BeforeValidator(_with_type)]


def translate(items: Sequence[FullItem]) -> list[Message]:
    """Returns the messages that items stand for. The thought, the text and the calls of one turn become one."""
    messages: list[Message] = []
    for message in map(_message_of, items):
        if messages and messages[-1].role == message.role == "assistant":
            earlier = messages.pop()
            message = replace(
                earlier,
                text=join_texts(earlier.text, message.text),
                thought=join_texts(earlier.thought, message.thought),
                calls=earlier.calls + message.calls,
            )
        messages.append(message)
    return messages


def _message_of(item: FullItem) -> Message:
    if isinstance(item, MessageItem):
        return Message(item.role, _text_of(item.content))
    if isinstance(item, ReasoningItem):
        return Message("assistant", thought=_text_of(item.content or item.summary))
    if isinstance(item, FunctionCallItem):
        return Message("assistant", calls=(Call(item.call_id, item.name, item.arguments),))
    return Message("tool", _text_of(item.output), call_id=item.call_id)


def _text_of(content: Content | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or ())
