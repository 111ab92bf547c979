"""The request bodies, with OpenAI's fields, TensorRT-LLM's and ours.

Ranges are checked later, by `SamplingParams`. The names and docstrings of these classes appear in /openapi.json.
"""

import difflib
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, StrictInt, model_validator

from spec_exec.config.guided_decoding import GuidedDecodingParams

Name = Annotated[str, Field(min_length=1)]
# With `fail_fast`, a long list of wrong items costs one validation error, and not one for each.
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
TextBatch = Annotated[list[str], Field(fail_fast=True)]
TokenIdsBatch = Annotated[list[TokenIds], Field(fail_fast=True)]

# For each type of `response_format`, the other fields that it must have.
_FIELDS_BY_FORMAT_TYPE: dict[str, set[str]] = {
    "text": set(),
    "json_object": set(),
    "json_schema": {"json_schema"},
    "json": {"schema"},
    "regex": {"regex"},
    "ebnf": {"ebnf"},
    "structural_tag": {"structures", "triggers"},
}
_CHAT_TEMPLATE_FIELDS = {"documents", "reasoning_effort", "chat_template", "chat_template_kwargs"}


class Body(BaseModel):
    """A JSON object in a request. An unknown field is refused, and `null` asks for the default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        values = {key: value for key, value in given.items() if value is not None}
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in values:
            if key not in known:
                raise ValueError(f"{key:.80} {_advice_on_unknown_key(key[:80], known)}")
        return values


def _advice_on_unknown_key(key: str, known: list[str]) -> str:
    """Returns the rest of an error message that starts with the key."""
    if key.startswith("guided_") or key == "structured_outputs":
        return "is not supported; write it as a response_format"
    if key in ("functions", "function_call"):
        return "is not supported; use tools and tool_choice"
    similar = difflib.get_close_matches(key, known, n=1, cutoff=0.75)
    if similar:
        return f"is an unknown field; did you mean {similar[0]}?"
    return "is not supported; remove it"


class TextPart(Body):
    """One part of a content that is given as a list."""

    type: Literal["text"]
    text: str


def text_of(content: str | list[TextPart] | None, separator: str) -> str:
    """Returns a content as one text, with `separator` between its parts."""
    if isinstance(content, str):
        return content
    return separator.join(part.text for part in content or ())


class StreamOptions(Body):
    """Whether a stream ends with a chunk for the usage, and whether every other chunk has the usage too."""

    include_usage: bool = True
    continuous_usage_stats: bool = True


class PredictedOutput(Body):
    """Text that the reply is expected to repeat, which serves as drafts."""

    type: Literal["content"] = "content"
    content: str | list[TextPart]


class NamedSchema(Body):
    """A JSON schema in OpenAI's wrapper."""

    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # it is always enforced


class ResponseFormat(Body):
    """The grammar that the reply must match. Each `type` takes its own fields, and no others."""

    type: Literal["text", "json_object", "json_schema", "json", "regex", "ebnf", "structural_tag"]
    json_schema: NamedSchema | None = None
    bare_schema: dict[str, Any] | None = Field(None, alias="schema")
    regex: str | None = None
    ebnf: str | None = None
    structures: list[dict[str, Any]] | None = None
    triggers: list[Name] | None = None

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        given = set(self.model_dump(by_alias=True, exclude_none=True)) - {"type"}
        wanted = _FIELDS_BY_FORMAT_TYPE[self.type]
        if given != wanted:
            raise ValueError(f"the type {self.type} takes the fields {sorted(wanted)}, not {sorted(given)}")
        return self

    def guided_decoding(self) -> GuidedDecodingParams | None:
        """Returns this format as `SamplingParams` takes it, or `None` for free text."""
        if self.type == "text":
            return None
        schema = self.bare_schema
        if self.json_schema is not None:
            schema = self.json_schema.json_schema
        structural_tag = None
        if self.triggers is not None:
            structural_tag = {"structures": self.structures, "triggers": self.triggers}
        return GuidedDecodingParams(
            json_schema=schema,
            json_object=self.type == "json_object",
            regex=self.regex,
            grammar=self.ebnf,
            structural_tag=structural_tag,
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
    # `SamplingParams` accepts only the defaults of these, which clients of TensorRT-LLM send.
    top_p_min: float = 0
    use_beam_search: bool = False
    length_penalty: float = 1
    early_stopping: bool = False


class GenerationRequest(Sampling):
    """The fields that both generating routes take."""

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
    """The body of `POST /v1/completions`."""

    prompt: str | TokenIds | TextBatch | TokenIdsBatch
    logprobs: NonNegativeInt | None = None
    add_special_tokens: bool = True
    detokenize: bool = True
    return_context_logits: bool = False


class FunctionCall(BaseModel):
    """The name and the arguments of an earlier call.

    Unknown fields are ignored: clients send back what they got, with whatever their library has added.
    """

    name: str
    arguments: str


class ToolCall(BaseModel):
    """A call in an earlier message of the assistant's."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(BaseModel):
    """One message of a conversation. Further keys go to the chat template."""

    model_config = ConfigDict(extra="allow")

    role: Name
    content: str | list[TextPart] | None = None
    tool_calls: list[ToolCall] | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_content(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        content = given.get("content")
        if content is None and given.get("role") != "assistant":
            raise ValueError("content is required")
        if isinstance(content, list):
            for part in content:
                if isinstance(part, dict) and part.get("type") != "text":
                    raise ValueError("this server takes text only; remove the other parts of content")
        return given


class Function(Body):
    """A function that the model may call. `parameters` is the JSON schema of its arguments."""

    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    """The name of one of the functions in `tools`."""

    name: str


class NamedTool(Body):
    """A `tool_choice` that makes the model call one particular function."""

    type: Literal["function"] = "function"
    function: FunctionName


class ChatRequest(GenerationRequest):
    """The body of `POST /v1/chat/completions`."""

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
        ends_with_assistant = len(self.messages) > 0 and self.messages[-1].role == "assistant"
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
