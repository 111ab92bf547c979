"""The body of `POST /v1/messages`, and its translation into a `Conversation`."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from spec_exec.chat import conversation as chat
from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.serve.body import Body, Echo, FunctionName, Hint, Items, refuse_media
from spec_exec.serve.protocol import GenerationRequest


class TextBlock(Echo):
    """A text in a message, in a result or in the system prompt."""

    type: Literal["text"]
    text: str


TextBlocks = Items[Annotated[TextBlock, Field(discriminator="type")]]


class ThinkingBlock(Echo):
    """An earlier thought. Its signature is not checked."""

    type: Literal["thinking"]
    thinking: str


class RedactedThinkingBlock(Echo):
    """A thought that another server has encrypted. No model here can read it."""

    type: Literal["redacted_thinking"]
    data: Hint[str] = None


class ToolUseBlock(Echo):
    """An earlier call."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Echo):
    """The result of a call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[str | TextBlocks | None, BeforeValidator(refuse_media)] = None
    is_error: bool | None = None

    def translate(self) -> chat.Message:
        text = _text_of(self.content)
        return chat.Message("tool", f"Error: {text}" if self.is_error else text, call_id=self.tool_use_id)


Block = Annotated[
    TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class BlockMessage(Echo):
    """One message. The assistant's holds its thoughts and calls, and the user's holds the results of those."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[str | Items[Block], BeforeValidator(refuse_media)]

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        has_calls = any(isinstance(block, ToolUseBlock) for block in self.content)
        if has_calls and self.role != "assistant":
            raise ValueError("a tool_use block belongs in a message of the assistant's")
        return self

    def translate(self) -> list[chat.Message]:
        """Returns a message for each result, and then one for all the rest."""
        if isinstance(self.content, str):
            return [chat.Message(self.role, self.content)]
        blocks = self.content
        results = [block.translate() for block in blocks if isinstance(block, ToolResultBlock)]
        uses = [block for block in blocks if isinstance(block, ToolUseBlock)]
        rest = chat.Message(
            role=self.role,
            text=_text_of([block for block in blocks if isinstance(block, TextBlock)]),
            thought="\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)),
            calls=tuple(chat.Call(use.id, use.name, json.dumps(use.input)) for use in uses),
        )
        return results if results and len(results) == len(blocks) else [*results, rest]


class CustomTool(Body):
    """A function that the model may call. The tools that Anthropic's own servers run do not exist here."""

    type: Literal["custom"] = "custom"
    name: FunctionName
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Items[dict[str, Any]] | None = None
    strict: bool = False
    eager_input_streaming: Hint[bool] = None  # arguments always stream
    defer_loading: Hint[bool] = None  # the model is always shown every tool

    def translate(self) -> chat.Function:
        description = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = chat.join_texts(description or "", f"Examples of arguments: {examples}")
        return chat.Function(self.name, description, self.input_schema, self.strict)


class ToolUseChoice(Body):
    """Whether the model may call a tool, must call any, must call the one with this `name`, or may call none."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type tool needs a name, and the other types take none")
        return self

    def translate(self) -> chat.ToolChoice:
        if self.type == "tool":
            return chat.ToolChoice.of_function(self.name or "")
        return chat.ToolChoice.of_mode(
            "required" if self.type == "any" else self.type, not self.disable_parallel_tool_use
        )


class Thinking(Body):
    """Whether the model should reason first, and for how many tokens at most."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: NonNegativeInt | None = None
    display: Hint[str] = None  # thoughts are always shown whole


class OutputFormat(Body):
    """The JSON schema of the answer."""

    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    """The effort of reasoning, and the format of the answer."""

    effort: str | None = None
    format: OutputFormat | None = None


class MessagesPrompt(Body):
    """The body of `POST /v1/messages/count_tokens`: the fields that make up a prompt."""

    model: str
    messages: Annotated[Items[BlockMessage], Field(min_length=1)]
    system: str | Items[TextBlock] | None = None
    tools: Items[CustomTool] | None = None
    tool_choice: ToolUseChoice = ToolUseChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: Hint[dict[str, Any]] = None  # nothing is ever cleared from a conversation
    chat_template_kwargs: dict[str, Any] | None = None

    def conversation(self) -> chat.Conversation:
        system = _text_of(self.system)
        messages = [chat.Message("system", system)] if system else []
        messages += [each for message in self.messages for each in message.translate()]
        last = messages[-1]
        return chat.Conversation(
            messages=messages,
            functions=[tool.translate() for tool in self.tools or ()],
            tool_choice=self.tool_choice.translate(),
            continues_last_message=last.role == "assistant" and not last.calls,
            thinks=None if self.thinking is None else self.thinking.type != "disabled",
            reasoning_effort=self.output_config.effort,
            template_inputs=self.chat_template_kwargs or {},
        )


class MessagesRequest(MessagesPrompt, GenerationRequest):
    """The body of `POST /v1/messages`."""

    max_tokens: PositiveInt
    stop_sequences: Items[str] | None = None
    metadata: dict[str, Any] | None = None
    thread: dict[str, Any] | None = None  # refused by the handler, in the way that makes clients do without
    speed: Hint[str] = None
    inference_geo: Hint[str] = None
    diagnostics: Hint[dict[str, Any]] = None

    @model_validator(mode="after")
    def _check_duplicates(self) -> Self:
        if self.stop is not None and self.stop_sequences is not None:
            raise ValueError("stop and stop_sequences mean the same; send only one of the two")
        if self.thinking_token_budget is not None and self.thinking and self.thinking.budget_tokens is not None:
            raise ValueError("thinking_token_budget and thinking.budget_tokens mean the same; send only one of the two")
        return self

    def answer_grammar(self) -> GuidedDecodingParams | None:
        answer_format = self.output_config.format
        return None if answer_format is None else GuidedDecodingParams(json_schema=answer_format.json_schema)

    def own_sampling_fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"max_tokens": self.max_tokens, "stop": self.stop_sequences or self.stop}
        if self.thinking is not None and self.thinking.budget_tokens is not None:
            fields["thinking_token_budget"] = self.thinking.budget_tokens
        return fields


def _text_of(content: str | list[TextBlock] | None) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content or ())
