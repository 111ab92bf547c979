"""The body of `POST /v1/chat/completions`, and its translation into a `Conversation`."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, Tag, field_validator, model_validator

from spec_exec.chat import conversation as chat
from spec_exec.serve.body import (
    BY_TOOL_CHOICE_FORM,
    Body,
    Echo,
    FunctionName,
    Hint,
    Items,
    Name,
    TextPart,
    TokenIds,
    note_hint,
    text_of,
)
from spec_exec.serve.protocol import ChoicesRequest

_CHAT_TEMPLATE_FIELDS = {
    "documents",
    "reasoning_effort",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
}


class FunctionCall(Echo):
    """The name and the arguments of an earlier call."""

    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Echo):
    """A call in an earlier message of the assistant's."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall

    def translate(self) -> chat.Call:
        arguments = self.function.arguments or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return chat.Call(self.id or "", self.function.name, text)


class Message(BaseModel):
    """One message of a conversation. Further keys go to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Name
    content: str | Items[TextPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | dict[str, Any] | None = None  # vLLM's name for it; as an object, it goes to the template
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | int | None = None
    function_call: FunctionCall | None = None  # OpenAI's older form of one call
    refusal: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_content(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        content = given.get("content")
        if content is None and given.get("role") not in ("assistant", "tool"):
            raise ValueError("content is required")
        if isinstance(content, list):
            for part in content:
                if isinstance(part, dict) and part.get("type") != "text":
                    raise ValueError("this server takes text only; remove the other parts of content")
        return given

    def translate(self) -> chat.Message:
        extra = {key: value for key, value in (self.model_extra or {}).items() if value is not None}
        thought = self.reasoning_content
        if isinstance(self.reasoning, dict):
            extra["reasoning"] = self.reasoning
        else:
            thought = thought or self.reasoning
        calls = list(self.tool_calls or ())
        if self.function_call is not None:
            calls.append(ToolCall(function=self.function_call))
        return chat.Message(
            role=self.role,
            text=chat.join_texts(text_of(self.content, separator="\n"), self.refusal or ""),
            thought=thought or "",
            calls=tuple(call.translate() for call in calls),
            call_id=str(self.tool_call_id or ""),
            extra=extra,
        )


class Function(Body):
    """A function that the model may call. `parameters` is the JSON schema of its arguments."""

    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def translate(self) -> chat.Function:
        return chat.Function(self.name, self.description, self.parameters, self.strict)


class Tool(Body):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: Function


class NamedFunction(Body):
    """The name of one of the functions in `tools`."""

    name: str


class NamedTool(Body):
    """A `tool_choice` that makes the model call one particular function."""

    type: Literal["function"] = "function"
    function: NamedFunction


class ToolSubset(Body):
    """Some of the functions in `tools`, and whether one of them must be called."""

    mode: Literal["auto", "required"] = "auto"
    tools: Items[Tool]  # only their names count, though clients may repeat whole entries of `tools`


class AllowedTools(Body):
    """A `tool_choice` that allows only some of the functions."""

    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


AnyToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("Mode")]
    | Annotated[NamedTool, Tag("Function")]
    | Annotated[AllowedTools, Tag("AllowedTools")],
    BY_TOOL_CHOICE_FORM,
]


class ChatPrompt(Body):
    """The fields of a chat request that make up its prompt."""

    messages: Items[Message]
    tools: Items[Tool] | None = None
    tool_choice: AnyToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Items[dict[str, str]] | None = None
    reasoning_effort: str | None = None

    @model_validator(mode="after")
    def _check_continuation(self) -> Self:
        asks_for_new_message = self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set
        if self.continue_final_message and asks_for_new_message:
            raise ValueError("continue_final_message and add_generation_prompt exclude each other; send only one")
        return self

    def conversation(self) -> chat.Conversation:
        template_inputs = {"add_generation_prompt": self.add_generation_prompt, **(self.chat_template_kwargs or {})}
        if self.documents:
            template_inputs["documents"] = self.documents
        return chat.Conversation(
            messages=[message.translate() for message in self.messages],
            functions=[tool.function.translate() for tool in self.tools or ()],
            tool_choice=self._tool_choice(),
            continues_last_message=self.continue_final_message,
            reasoning_effort=self.reasoning_effort or None,
            template_inputs=template_inputs,
        )

    def _tool_choice(self) -> chat.ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            return chat.ToolChoice.of_function(choice.function.name)
        if isinstance(choice, AllowedTools):
            subset = choice.allowed_tools
            names = frozenset(tool.function.name for tool in subset.tools)
            return replace(chat.ToolChoice.of_mode(subset.mode, self.parallel_tool_calls), names=names)
        return chat.ToolChoice.of_mode(choice, self.parallel_tool_calls)


class ChatRequest(ChatPrompt, ChoicesRequest):
    """The body of `POST /v1/chat/completions`."""

    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: NonNegativeInt | None = None
    prompt_token_ids: TokenIds | None = None
    store: bool = False
    metadata: dict[str, str] | None = None
    verbosity: Hint[str] = None
    modalities: Hint[Items[Literal["text"]]] = None

    @field_validator("store")
    @classmethod
    def _note_store(cls, store: bool) -> bool:
        if store:
            note_hint("store")  # only responses are stored, and no route reads a chat completion back
        return store

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        ends_with_assistant = len(self.messages) > 0 and self.messages[-1].role == "assistant"
        if self.continue_final_message and not self.messages:
            raise ValueError("continue_final_message needs a message")
        if self.echo and not ends_with_assistant:
            raise ValueError("echo repeats a last message of the assistant's own, and there is none; remove it")

        template_fields = sorted(self.model_fields_set & _CHAT_TEMPLATE_FIELDS)
        if self.prompt_token_ids is not None and template_fields:
            raise ValueError(
                f"prompt_token_ids bypasses the chat template, so {template_fields[0]} has no effect; remove it"
            )

        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")

        has_both_limits = self.max_tokens is not None and self.max_completion_tokens is not None
        if has_both_limits and self.max_tokens != self.max_completion_tokens:
            raise ValueError("max_tokens differs from max_completion_tokens; send only one of the two")
        return self
