"""The fields that all generating routes take, and the body of `/v1/completions`: OpenAI's, TensorRT-LLM's and ours.

Ranges are checked later, by `SamplingParams`. The names and docstrings of these classes appear in /openapi.json.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.executor.messages import DEFAULT_PRIORITY
from spec_exec.serve.answer_formats import ResponseFormat, StructuredOutputs
from spec_exec.serve.body import Body, Hint, Items, ModelName, Name, TextPart, TokenIds


class StreamOptions(Body):
    """Whether a stream ends with a chunk for the usage, and whether every other chunk has the usage too."""

    include_usage: bool = True
    continuous_usage_stats: bool = False
    include_obfuscation: Hint[bool] = None


class PredictedOutput(Body):
    """Text that the reply is expected to repeat, which serves as drafts."""

    type: Literal["content"] = "content"
    content: str | Items[TextPart]


class Sampling(Body):
    """The fields that go to `SamplingParams` under their own names."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: int = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    bad: str | Items[str] | None = None
    bad_token_ids: TokenIds | None = None
    no_repeat_ngram_size: int | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    max_draft_len: int | None = None
    thinking_token_budget: NonNegativeInt | None = None
    # `SamplingParams` accepts only the defaults of these, which clients of TensorRT-LLM send.
    top_p_min: float = 0
    use_beam_search: bool = False
    length_penalty: float = 1
    early_stopping: bool = False


class GenerationRequest(Sampling):
    """The fields that every generating route takes."""

    model: ModelName
    stream: bool = False
    prediction: PredictedOutput | None = None
    bad_words: Items[str] | None = None  # vLLM's name for `bad`
    logits_processors: Annotated[Items[str], Field(max_length=16)] | None = None
    cache_salt: Name | None = None
    priority: float = DEFAULT_PRIORITY
    # These concern only OpenAI's own accounts and routing.
    user: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    prompt_cache_key: Hint[str] = None

    def answer_grammar(self) -> GuidedDecodingParams | None:
        """Returns the grammar that the request sets for its answer."""
        return None

    def own_sampling_fields(self) -> dict[str, Any]:
        """Returns the fields of `SamplingParams` that this API adds to those of `Sampling`, or spells otherwise."""
        return {}


class ChoicesRequest(GenerationRequest):
    """The fields that completions and chat completions share. Their replies are lists of choices."""

    n: PositiveInt = 1
    best_of: PositiveInt | None = None
    max_tokens: NonNegativeInt | None = None
    stream_options: StreamOptions | None = None
    echo: bool = False
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

    @model_validator(mode="after")
    def _check_conflicts(self) -> Self:
        if self.stream_options is not None and not self.stream:
            raise ValueError("stream_options needs stream: true")
        if self.structured_outputs and self.response_format and self.response_format.type != "text":
            raise ValueError("response_format and structured_outputs each set a grammar; send only one of the two")
        return self

    def answer_grammar(self) -> GuidedDecodingParams | None:
        answer_format = self.structured_outputs or self.response_format
        return None if answer_format is None else answer_format.guided_decoding()

    def own_sampling_fields(self) -> dict[str, Any]:
        return {"n": self.n, "best_of": self.best_of, "prompt_logprobs": self.prompt_logprobs}


class CompletionRequest(ChoicesRequest):
    """The body of `POST /v1/completions`."""

    prompt: str | TokenIds | Items[str] | Items[TokenIds]
    logprobs: NonNegativeInt | None = None
    add_special_tokens: bool = True
    detokenize: bool = True
    return_context_logits: bool = False
