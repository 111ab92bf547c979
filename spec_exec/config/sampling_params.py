"""How one request samples and when it stops."""

import os
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from spec_exec.config.options import Options, Unsupported
from spec_exec.errors import ConfigError

Share = Annotated[float, Field(ge=0, le=1)]
Shift = Annotated[float, Field(ge=-1e6, le=1e6)]  # of a logit; bounded so that logits stay finite
LogitsProcessor = Callable[..., object]
"""Called as `(request_id, logits, token_ids, stream_ptr, client_id)`, and edits `logits` in place."""


class GuidedDecodingParams(Options):
    """What the output must match. Give exactly one of the first five."""

    json_schema: dict[str, Any] | str | None = None  # given as `json`; a pydantic model stands for its schema
    regex: str | None = None
    grammar: str | None = None  # EBNF as in GBNF, or llguidance's Lark
    json_object: bool = False
    structural_tag: dict[str, Any] | str | None = None
    after: str | NonNegativeInt | None = None  # the output is free until it holds this text or token

    aliases: ClassVar[Mapping[str, str]] = {"json": "json_schema"}

    @field_validator("json_schema", mode="before")
    @classmethod
    def _from_model(cls, value: object) -> object:
        model = type(value) if isinstance(value, BaseModel) else value
        return model.model_json_schema() if isinstance(model, type) and issubclass(model, BaseModel) else value

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        kinds = (self.json_schema, self.regex, self.grammar, self.json_object or None, self.structural_tag)
        if (count := sum(kind is not None for kind in kinds)) != 1:
            raise ConfigError(f"json, regex, grammar, json_object, structural_tag: give one of them, not {count}")
        return self


class SamplingParams(Options):
    """Greedy unless `temperature`, `top_p`, `top_k` or `min_p` asks for sampling. See docs/python-api.md."""

    max_tokens: PositiveInt | None = 32
    temperature: Annotated[float, Field(ge=0, le=1e30)] | None = None
    top_p: Share | None = None
    top_k: NonNegativeInt | None = None
    min_p: Share | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    n: PositiveInt = 1
    best_of: PositiveInt | None = None

    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    end_id: Annotated[int, Field(ge=-1)] | None = None
    pad_id: int | None = None  # batches are ragged, so nothing is ever padded with it
    ignore_eos: bool = False
    min_tokens: NonNegativeInt | None = None

    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] | None = None
    presence_penalty: Shift | None = None
    frequency_penalty: Shift | None = None
    prompt_ignore_length: NonNegativeInt = 0
    logit_bias: dict[int, Shift] | None = None
    embedding_bias: list[Annotated[float, Field(le=1e30, allow_inf_nan=True)]] | None = None
    bad: str | list[str] | None = None
    bad_token_ids: list[int] | None = None
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=256)] | None = None
    logits_processor: LogitsProcessor | list[LogitsProcessor] | None = None
    guided_decoding: GuidedDecodingParams | None = None

    logprobs: NonNegativeInt | None = None
    prompt_logprobs: NonNegativeInt | None = None
    return_perf_metrics: bool = False

    detokenize: bool = True
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    truncate_prompt_tokens: PositiveInt | None = None

    max_draft_len: NonNegativeInt | None = None
    prediction: str | list[int] | None = None

    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        **dict.fromkeys(("top_p_reset_ids", "early_stopping"), Unsupported(([], False))),
        **dict.fromkeys(("length_penalty", "top_p_decay"), Unsupported((1,))),
        **dict.fromkeys(
            (
                *("top_p_min", "beam_search_diversity_rate", "use_beam_search"),
                *("return_context_logits", "return_generation_logits"),
            ),
            Unsupported((0,)),
        ),
        **dict.fromkeys(("spaces_between_special_tokens", "exclude_input_from_output"), Unsupported((True,))),
    }

    @property
    def is_greedy(self) -> bool:
        if self.temperature is None and self.top_p is None and self.top_k is None and not self.min_p:
            return True
        return self.temperature == 0 or self.top_p == 0 or self.top_k == 1 or self.min_p == 1

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def logits_processors(self) -> list[LogitsProcessor]:
        return [self.logits_processor] if callable(self.logits_processor) else list(self.logits_processor or ())

    @property
    def num_samples(self) -> int:
        """Sequences to generate, of which the likeliest `n` are returned."""
        return self.best_of or self.n

    def snapshot(self) -> Self:
        """A copy that later changes do not reach. Processors belong to the caller, and are shared."""
        copied = self.model_copy(update={"logits_processor": None}).model_copy(deep=True)
        return copied.model_copy(update={"logits_processor": self.logits_processors})

    @field_validator("embedding_bias", mode="before")
    @classmethod
    def _from_tensor(cls, value: Any) -> object:
        return value.tolist() if hasattr(value, "tolist") else value

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if "" in self.stop_strings:
            raise ConfigError("stop: an empty string would stop at once; remove it")
        if self.num_samples < self.n:
            raise ConfigError(f"best_of: should be at least n ({self.n}), but is {self.best_of}")
        if self.num_samples > 1 and self.is_greedy and os.environ.get("TLLM_ALLOW_N_GREEDY_DECODING") != "1":
            raise ConfigError(
                f"{'n' if self.n > 1 else 'best_of'}: greedy decoding would give {self.num_samples} identical outputs; "
                "set a temperature, or TLLM_ALLOW_N_GREEDY_DECODING=1"
            )
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise ConfigError(f"min_tokens: {self.min_tokens} is above max_tokens ({self.max_tokens}); raise that")
        return self
