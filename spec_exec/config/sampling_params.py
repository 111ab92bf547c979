"""The options of one request: how it samples, what it may say, and when it stops."""

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.config.options import Options, Unsupported
from spec_exec.config.trtllm_keys import SAMPLING_UNSUPPORTED
from spec_exec.errors import ConfigError

Probability = Annotated[float, Field(ge=0, le=1)]
LogitOffset = Annotated[float, Field(ge=-1e6, le=1e6)]  # bounded, so that logits stay finite
LogitsProcessor = Callable[..., object]
"""A function of `(request_id, logits, token_ids, stream_ptr, client_id)` that edits `logits` or returns new ones."""


class SamplingParams(Options):
    """The options of one request. docs/python-api.md describes each.

    Decoding is greedy unless `temperature`, `top_p`, `top_k` or `min_p` asks for sampling.
    """

    # How much is generated, and how it is drawn.
    max_tokens: PositiveInt | None = 32
    temperature: Annotated[float, Field(ge=0, le=1e30)] | None = None
    top_p: Probability | None = None
    top_k: NonNegativeInt | None = None
    min_p: Probability | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    n: PositiveInt = 1
    best_of: PositiveInt | None = None

    # When it stops.
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    end_id: Annotated[int, Field(ge=-1)] | None = None  # None for the model's own; -1 for no end token
    pad_id: int | None = None  # batches are ragged, so nothing is ever padded with it
    ignore_eos: bool = False
    min_tokens: NonNegativeInt | None = None

    # Edits to the logits.
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    presence_penalty: LogitOffset | None = None
    frequency_penalty: LogitOffset | None = None
    prompt_ignore_length: NonNegativeInt = 0  # leading prompt tokens that the last two penalties do not count
    logit_bias: dict[int, LogitOffset] | None = None
    embedding_bias: list[Annotated[float, Field(le=1e30, allow_inf_nan=True)]] | None = None
    bad: str | list[str] | None = None
    bad_token_ids: list[int] | None = None
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=256)] | None = None
    logits_processor: LogitsProcessor | list[LogitsProcessor] | None = None
    guided_decoding: GuidedDecodingParams | None = None
    thinking_token_budget: NonNegativeInt | None = None  # a thought that reaches so many tokens is closed

    # What is reported beside the tokens.
    logprobs: NonNegativeInt | None = None
    prompt_logprobs: NonNegativeInt | None = None
    return_perf_metrics: bool = False

    # How text becomes tokens, and back.
    detokenize: bool = True
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    truncate_prompt_tokens: PositiveInt | None = None

    # Speculation.
    max_draft_len: NonNegativeInt | None = None  # caps this request's drafts; 0 turns them off
    prediction: str | list[int] | None = None  # text or tokens that the output is expected to resemble

    unsupported: ClassVar[Mapping[str, Unsupported]] = SAMPLING_UNSUPPORTED

    @property
    def is_greedy(self) -> bool:
        """Whether the best token is always taken: nothing asks for sampling, or a setting leaves only that token."""
        if self.temperature is None and self.top_p is None and self.top_k is None and not self.min_p:
            return True
        return self.temperature == 0 or self.top_p == 0 or self.top_k == 1 or self.min_p == 1

    @property
    def stop_strings(self) -> list[str]:
        """The `stop` option, as a list."""
        if isinstance(self.stop, str):
            return [self.stop]
        return self.stop or []

    @property
    def logits_processors(self) -> list[LogitsProcessor]:
        """The `logits_processor` option, as a new list."""
        if callable(self.logits_processor):
            return [self.logits_processor]
        return list(self.logits_processor or ())

    @property
    def num_samples(self) -> int:
        """The number of sequences to generate, of which the likeliest `n` are returned."""
        return self.best_of or self.n

    def snapshot(self) -> Self:
        """Returns a copy that later changes do not reach. Logits processors belong to the caller, and are shared."""
        without_processors = self.model_copy(update={"logits_processor": None})
        copied = without_processors.model_copy(deep=True)
        return copied.model_copy(update={"logits_processor": self.logits_processors})

    @field_validator("logprobs", "prompt_logprobs", mode="before")
    @classmethod
    def _false_as_none(cls, value: object) -> object:
        """Reads False as no logprobs. As the number 0, it would ask for each token's own."""
        return None if value is False else value

    @field_validator("embedding_bias", mode="before")
    @classmethod
    def _tensor_as_list(cls, value: Any) -> object:
        return value.tolist() if hasattr(value, "tolist") else value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if "" in self.stop_strings:
            raise ConfigError("stop: an empty string would stop at once; remove it")
        if self.num_samples < self.n:
            raise ConfigError(f"best_of: should be at least n ({self.n}), but is {self.best_of}")
        if self.num_samples > 1 and self.is_greedy and os.environ.get("TLLM_ALLOW_N_GREEDY_DECODING") != "1":
            key = "n" if self.n > 1 else "best_of"
            raise ConfigError(
                f"{key}: greedy decoding would give {self.num_samples} identical outputs; "
                "set a temperature, or TLLM_ALLOW_N_GREEDY_DECODING=1"
            )
        if self.min_tokens is not None and self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ConfigError(f"min_tokens: {self.min_tokens} is above max_tokens ({self.max_tokens}); raise that")
        return self
