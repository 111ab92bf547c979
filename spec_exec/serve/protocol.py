"""The request bodies: OpenAI's fields, TensorRT-LLM's, and ours. Ranges are checked by `SamplingParams`."""

import difflib
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, StrictInt, model_validator

from spec_exec.config.sampling_params import GuidedDecodingParams

Name = Annotated[str, Field(min_length=1)]
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


class Body(BaseModel):
    """An unknown field is refused, and `null` asks for the default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        values = {key: value for key, value in given.items() if value is not None}
        known = [field.alias or name for name, field in cls.model_fields.items()]
        if (unknown := next((key for key in values if key not in known), None)) is not None:
            raise ValueError(f"{unknown:.80} {_advice(unknown[:80], known)}")
        return values


def _advice(key: str, known: list[str]) -> str:
    if key.startswith("guided_") or key == "structured_outputs":
        return "is not supported; write it as a response_format"
    if key in ("functions", "function_call"):
        return "is not supported; use tools and tool_choice"
    close = difflib.get_close_matches(key, known, n=1, cutoff=0.75)
    return f"is an unknown field; did you mean {close[0]}?" if close else "is not supported; remove it"


class TextPart(Body):
    type: Literal["text"]
    text: str


def text_of(content: str | list[TextPart] | None, separator: str) -> str:
    return content if isinstance(content, str) else separator.join(part.text for part in content or ())


class StreamOptions(Body):
    include_usage: bool = True
    continuous_usage_stats: bool = True


class PredictedOutput(Body):
    type: Literal["content"] = "content"
    content: str | list[TextPart]


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # it is always enforced


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf", "structural_tag"]
    json_schema: NamedSchema | None = None
    bare_schema: dict[str, Any] | None = Field(None, alias="schema")
    regex: str | None = None
    ebnf: str | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[Name] | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        needed = {"json": {"schema"}, "structural_tag": {"structures", "triggers"}, "text": set(), "json_object": set()}
        given = {*self.model_dump(by_alias=True, exclude_none=True)} - {"type"}
        wanted = needed.get(self.type, {self.type})
        if given != wanted:
            raise ValueError(f"the type {self.type} takes the fields {sorted(wanted)}, not {sorted(given)}")
        return self

    def guided(self) -> GuidedDecodingParams | None:
        if self.type == "text":
            return None
        return GuidedDecodingParams(
            json_schema=self.json_schema.json_schema if self.json_schema else self.bare_schema,
            json_object=self.type == "json_object",
            regex=self.regex,
            grammar=self.ebnf,
            structural_tag=None
            if self.triggers is None
            else {"structures": self.structures, "triggers": self.triggers},
        )


class Sampling(Body):
    """The fields that go to `SamplingParams` under their own names."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    n: PositiveInt = 1
    best_of: PositiveInt | None = None
    stop: str | list[str] | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    bad: str | list[str] | None = None
    bad_token_ids: TokenIds | None = None
    no_repeat_ngram_size: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    max_draft_len: int | None = None
    top_p_min: float = 0
    use_beam_search: bool = False
    length_penalty: float = 1
    early_stopping: bool = False


class GenerationRequest(Sampling):
    model: str
    max_tokens: NonNegativeInt | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    response_format: ResponseFormat | None = None
    prediction: PredictedOutput | None = None
    bad_words: list[str] | None = None  # vLLM's name for `bad`
    logits_processors: Annotated[list[str], Field(max_length=16)] | None = None
    cache_salt: Name | None = None
    # These concern only OpenAI's own accounts and routing.
    user: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None

    @model_validator(mode="after")
    def _check_stream(self) -> Self:
        if self.stream_options is not None and not self.stream:
            raise ValueError("stream_options needs stream: true")
        return self


class CompletionRequest(GenerationRequest):
    prompt: (
        str | TokenIds | Annotated[list[str], Field(fail_fast=True)] | Annotated[list[TokenIds], Field(fail_fast=True)]
    )
    logprobs: NonNegativeInt | None = None
    add_special_tokens: bool = True
    detokenize: bool = True
    return_context_logits: bool = False


class FunctionCall(BaseModel):
    """Not strict: clients send back what they got, with whatever their library has added."""

    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(BaseModel):
    """Further keys go to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Name
    content: str | list[TextPart] | None = None
    tool_calls: list[ToolCall] | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_content(cls, given: object) -> object:
        if isinstance(given, dict):
            parts = given.get("content")
            if parts is None and given.get("role") != "assistant":
                raise ValueError("content is required")
            if isinstance(parts, list) and any(isinstance(part, dict) and part.get("type") != "text" for part in parts):
                raise ValueError("this server takes text only; remove the other parts of content")
        return given


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(fail_fast=True)]
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: NonNegativeInt | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, str]] | None = None
    reasoning_effort: str | None = None
    prompt_token_ids: TokenIds | None = None
    store: Literal[False] = False
    metadata: dict[str, str] | None = None

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.echo and (not self.messages or self.messages[-1].role != "assistant"):
            raise ValueError("echo repeats a last message of the assistant's own, and there is none; remove it")
        inputs = self.model_fields_set & {"documents", "reasoning_effort", "chat_template", "chat_template_kwargs"}
        if self.prompt_token_ids is not None and inputs:
            raise ValueError(f"prompt_token_ids bypasses the chat template, so {min(inputs)} has no effect; remove it")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        if None not in (self.max_tokens, self.max_completion_tokens) and self.max_tokens != self.max_completion_tokens:
            raise ValueError("max_tokens differs from max_completion_tokens; send only one of the two")
        return self
