"""How one request samples and when it stops."""

import os
from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from spec_exec.config.options import Options, Unsupported
from spec_exec.errors import ConfigError

Share = Annotated[float, Field(ge=0, le=1)]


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

    detokenize: bool = True
    add_special_tokens: bool = True
    skip_special_tokens: bool = True
    truncate_prompt_tokens: PositiveInt | None = None

    max_draft_len: NonNegativeInt | None = None

    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        **dict.fromkeys(
            ("logprobs", "prompt_logprobs", "embedding_bias", "logits_processor", "guided_decoding", "prediction"),
            Unsupported(),
        ),
        **dict.fromkeys(("bad", "bad_token_ids", "top_p_reset_ids", "early_stopping"), Unsupported(([],))),
        **dict.fromkeys(("repetition_penalty", "length_penalty", "top_p_decay"), Unsupported((1,))),
        **dict.fromkeys(
            (
                *("presence_penalty", "frequency_penalty", "prompt_ignore_length", "min_tokens", "top_p_min"),
                *("no_repeat_ngram_size", "beam_search_diversity_rate", "use_beam_search"),
                *("return_context_logits", "return_generation_logits", "return_perf_metrics"),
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

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if "" in self.stop_strings:
            raise ConfigError("stop: an empty string would stop at once; remove it")
        if self.best_of not in (None, self.n):
            raise ConfigError(f"best_of: only the value of n ({self.n}) is supported, but it is {self.best_of}")
        if self.n > 1 and self.is_greedy and os.environ.get("TLLM_ALLOW_N_GREEDY_DECODING") != "1":
            raise ConfigError(
                f"n: greedy decoding would give {self.n} identical outputs; "
                "set a temperature, or TLLM_ALLOW_N_GREEDY_DECODING=1"
            )
        return self
