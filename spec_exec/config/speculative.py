"""`speculative_config`: the fields that all modes share, and those of the modes without a checkpoint."""

import logging
from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from spec_exec.config.options import Location, Options, Unsupported
from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

MAX_POOL_MATCH = 64  # tokens of a request that are looked up in other requests


class DecodingBaseConfig(Options):
    decoding_type: str
    max_draft_len: Annotated[int, Field(ge=1, le=1024)] | None = None
    max_total_draft_tokens: PositiveInt | None = None
    draft_len_schedule: Annotated[dict[PositiveInt, NonNegativeInt], Field(min_length=1)] | None = None
    max_concurrency: PositiveInt | None = None
    use_rejection_sampling: bool = False
    adaptive: bool = True
    acceptance_rate_window_size: NonNegativeInt = 0
    acceptance_rate_threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    acceptance_length_threshold: Annotated[float, Field(ge=0)] | None = None  # the older measure

    aliases: ClassVar[Mapping[str, str]] = {
        "speculative_model_dir": "speculative_model",
        "acceptance_window": "acceptance_rate_window_size",
    }
    tuning_keys: ClassVar[frozenset[str]] = frozenset(
        {"allow_advanced_sampling", "advanced_sampling_mode", "enable_penalty"}
    )
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        "rejection_sample_method": Unsupported(("standard",)),
        "load_format": Unsupported(("auto",)),
        "speculative_model": Unsupported((), "this decoding_type has no draft model; remove it, or use Draft_Target"),
    }

    @property
    def plans_every_draft(self) -> bool:
        """Then a long `max_draft_len` costs nothing. Under rejection sampling, a seeded request verifies all of it."""
        return self.adaptive and not self.use_rejection_sampling

    def draft_len_at(self, batch_size: int, max_draft_len: int) -> int:
        """The draft length that the schedule allows when this many requests share a step."""
        if self.draft_len_schedule is not None:
            bounds = [bound for bound in self.draft_len_schedule if batch_size <= bound]
            return self.draft_len_schedule[min(bounds)] if bounds else 0
        return max_draft_len if self.max_concurrency is None or batch_size <= self.max_concurrency else 0

    def resolve_draft_len(self, default: int) -> int:
        """`max_draft_len` if given, else the longest length in the schedule, else the mode's default."""
        return self.max_draft_len or max((self.draft_len_schedule or {}).values(), default=default)

    @model_validator(mode="after")
    def _check_cut_off(self) -> Self:
        thresholds = self.acceptance_rate_threshold, self.acceptance_length_threshold
        if None not in thresholds:
            raise ConfigError("acceptance_length_threshold: is the older form of acceptance_rate_threshold; keep one")
        if any(thresholds) != bool(self.acceptance_rate_window_size):
            logger.warning("The acceptance cut-off is off: it needs both acceptance_rate_window_size and a threshold.")
        return self

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.draft_len_schedule is None:
            return self
        if self.max_concurrency is not None:
            raise ConfigError("max_concurrency: is short for a draft_len_schedule; give only one of the two")
        longest = max(self.draft_len_schedule.values())
        if longest == 0:
            raise ConfigError("draft_len_schedule: never drafts; raise a length, or remove speculative_config")
        if longest > (self.max_draft_len or longest):
            raise ConfigError(f"draft_len_schedule: {longest} is above max_draft_len ({self.max_draft_len}); lower it")
        return self


class SADecodingConfig(DecodingBaseConfig):
    """Drafts are what followed the longest earlier occurrence of the text's end."""

    decoding_type: str = "SA"
    max_matching_ngram_size: int = -1
    enable_global_pool: bool = False
    global_pool_size: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_pool(self) -> Self:
        size = self.max_matching_ngram_size
        if size == 0 or size < -1:
            raise ConfigError(f"max_matching_ngram_size: should be positive, or -1 for no limit, but is {size}")
        if self.enable_global_pool and size > MAX_POOL_MATCH:
            raise ConfigError(f"max_matching_ngram_size: the global pool allows {MAX_POOL_MATCH}, but it is {size}")
        if self.global_pool_size is not None and not self.enable_global_pool:
            raise ConfigError("global_pool_size: needs enable_global_pool: true")
        return self


class NGramDecodingConfig(DecodingBaseConfig):
    """TensorRT-LLM's older spelling of prompt look-up, served by SA."""

    decoding_type: str = "NGram"
    max_matching_ngram_size: PositiveInt = 2
    is_keep_all: bool = True
    is_use_oldest: bool = True
    is_public_pool: bool = True


class AutoDecodingConfig(DecodingBaseConfig):
    """Picks the mode from the checkpoints, and SA if they hold no drafter."""

    decoding_type: str = "AUTO"
    speculative_model: Location | None = None
