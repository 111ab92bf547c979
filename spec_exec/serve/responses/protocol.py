"""The body of `POST /v1/responses`, and its translation into a `Conversation`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, Tag, field_validator

from spec_exec.chat import conversation as chat
from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.serve.answer_formats import NamedSchema
from spec_exec.serve.body import BY_TOOL_CHOICE_FORM, Body, Hint, Items
from spec_exec.serve.chat_completions.protocol import Function
from spec_exec.serve.protocol import GenerationRequest
from spec_exec.serve.responses.items import Item


class FunctionTool(Function):
    """A function that the model may call. The tools that OpenAI's own servers run do not exist here."""

    type: Literal["function"]
    defer_loading: Hint[bool] = None  # the model is always shown every tool


class ChosenFunction(Body):
    """One of the functions in `tools`. As the `tool_choice`, it must be called."""

    type: Literal["function"]
    name: str


class AllowedTools(Body):
    """A `tool_choice` that allows only some of the functions."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChosenFunction]


AnyToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("Mode")]
    | Annotated[ChosenFunction, Tag("Function")]
    | Annotated[AllowedTools, Tag("AllowedTools")],
    BY_TOOL_CHOICE_FORM,
]


class SchemalessFormat(Body):
    """An answer that is any text, or any JSON object."""

    type: Literal["text", "json_object"] = "text"


class SchemaFormat(NamedSchema):
    """An answer that follows a JSON schema."""

    type: Literal["json_schema"]


class TextOptions(Body):
    """The format of the answer."""

    format: Annotated[SchemalessFormat | SchemaFormat, Field(discriminator="type")] = SchemalessFormat()
    verbosity: Hint[str] = None

    def guided_decoding(self) -> GuidedDecodingParams | None:
        if isinstance(self.format, SchemaFormat):
            return GuidedDecodingParams(json_schema=self.format.json_schema, strict=self.format.strict)
        return GuidedDecodingParams(json_object=True) if self.format.type == "json_object" else None


class ReasoningOptions(Body):
    """The effort of reasoning."""

    effort: str | None = None
    summary: Hint[str] = None  # thoughts are always shown whole
    generate_summary: Hint[str] = None


class ResponsesRequest(GenerationRequest):
    """The body of `POST /v1/responses`."""

    input: str | Items[Item] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: PositiveInt | None = None
    tools: Items[Annotated[FunctionTool, Field(discriminator="type")]] = Field(default_factory=list)
    tool_choice: AnyToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: dict[str, Any] | None = None
    metadata: dict[str, str] | None = None
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    include: Hint[Items[str]] = None
    truncation: Hint[Literal["auto", "disabled"]] = None  # a prompt that is too long is always refused
    max_tool_calls: Hint[int] = None  # it limits only the tools that a server runs
    stream_options: Hint[dict[str, Any]] = None
    client_metadata: Hint[dict[str, Any]] = None

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, names: list[str] | None) -> list[str] | None:
        if "message.output_text.logprobs" in (names or ()):
            raise ValueError("this route returns no logprobs; use /v1/chat/completions")
        return names

    def conversation(self, messages: Sequence[chat.Message]) -> chat.Conversation:
        """Returns the conversation, given the messages of the earlier responses and of `input`."""
        instructions = [chat.Message("system", self.instructions)] if self.instructions else []
        return chat.Conversation(
            messages=[*instructions, *messages],
            functions=[tool.translate() for tool in self.tools],
            tool_choice=self._tool_choice(),
            reasoning_effort=self.reasoning.effort,
            template_inputs=self.chat_template_kwargs or {},
        )

    def answer_grammar(self) -> GuidedDecodingParams | None:
        return self.text.guided_decoding()

    def own_sampling_fields(self) -> dict[str, Any]:
        return {"max_tokens": self.max_output_tokens}

    def _tool_choice(self) -> chat.ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, ChosenFunction):
            return chat.ToolChoice.of_function(choice.name)
        if isinstance(choice, AllowedTools):
            names = frozenset(tool.name for tool in choice.tools)
            return replace(chat.ToolChoice.of_mode(choice.mode, self.parallel_tool_calls), names=names)
        return chat.ToolChoice.of_mode(choice, self.parallel_tool_calls)
