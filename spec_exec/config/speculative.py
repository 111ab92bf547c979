"""The classes of `speculative_config`: the base that all modes share, and the modes without a checkpoint."""

import logging
from collections.abc import Mapping
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from spec_exec.config.options import Location, Options, Unsupported
from spec_exec.config.trtllm_keys import LLM_UNSUPPORTED
from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)

MAX_POOL_MATCH = 64  # the most tokens of a request's text that SA looks up in other requests' texts


class DecodingBaseConfig(Options):
    """The options that every speculative mode has. A mode's own config class adds to them."""

    decoding_type: str
    max_draft_len: Annotated[int, Field(ge=1, le=1024)] | None = None  # the length of a chain, or the depth of a tree
    max_total_draft_tokens: PositiveInt | None = None  # the nodes of a tree
    # Maps the largest batch size of each range to its draft length. A batch above all of them gets no drafts.
    draft_len_schedule: Annotated[dict[PositiveInt, NonNegativeInt], Field(min_length=1)] | None = None
    max_concurrency: PositiveInt | None = None  # the largest batch that gets drafts
    use_rejection_sampling: bool = False  # keeps the distribution of plain decoding, but not its tokens
    adaptive: bool = True  # lets the planner choose how many drafts to make and verify

    # The acceptance cut-off: drafting ends for good once the average over a window of steps is below a threshold.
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
        "rejection_sample_method": Unsupported(neutral=("standard",), remedy="drafts are judged one by one; remove it"),
        "load_format": LLM_UNSUPPORTED["load_format"],
        "speculative_model": Unsupported(
            remedy="this decoding_type has no draft model; remove it, or use Draft_Target"
        ),
        "draft_quantization": Unsupported(neutral=("auto",), remedy="this decoding_type has no draft model; remove it"),
        "sa_config": Unsupported(remedy="it adds lookup to a draft model, and this decoding_type has none; remove it"),
    }

    @property
    def plans_every_draft(self) -> bool:
        """Whether the planner decides on every draft, so that a long `max_draft_len` costs nothing.

        It does not under rejection sampling, where a seeded request verifies the whole length.
        """
        return self.adaptive and not self.use_rejection_sampling

    def draft_len_at(self, batch_size: int, max_draft_len: int) -> int:
        """Returns the draft length that the schedule, or `max_concurrency`, allows a batch of this many requests."""
        if self.draft_len_schedule is not None:
            bounds = [bound for bound in self.draft_len_schedule if batch_size <= bound]
            return self.draft_len_schedule[min(bounds)] if bounds else 0
        if self.max_concurrency is not None and batch_size > self.max_concurrency:
            return 0
        return max_draft_len

    def resolve_draft_len(self, default: int) -> int:
        """Returns `max_draft_len` if it is given, else the longest length in the schedule, else the mode's default."""
        if self.max_draft_len is not None:
            return self.max_draft_len
        if self.draft_len_schedule:
            return max(self.draft_len_schedule.values())
        return default

    @model_validator(mode="after")
    def _check_cut_off(self) -> Self:
        if self.acceptance_rate_threshold is not None and self.acceptance_length_threshold is not None:
            raise ConfigError("acceptance_length_threshold: is the older form of acceptance_rate_threshold; keep one")
        has_threshold = bool(self.acceptance_rate_threshold or self.acceptance_length_threshold)
        has_window = self.acceptance_rate_window_size > 0
        if has_threshold != has_window:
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
        if self.max_draft_len is not None and longest > self.max_draft_len:
            raise ConfigError(f"draft_len_schedule: {longest} is above max_draft_len ({self.max_draft_len}); lower it")
        return self


class SADecodingConfig(DecodingBaseConfig):
    """The options of SA, which drafts what followed the longest earlier occurrence of the text's end."""

    decoding_type: str = "SA"
    max_matching_ngram_size: int = -1  # the longest suffix that is looked for; -1 for no limit
    enable_global_pool: bool = False  # searches other requests' texts too
    global_pool_size: PositiveInt | None = None  # how many requests' texts the pool holds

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
    """The options of NGram, TensorRT-LLM's older form of prompt look-up, which SA serves."""

    decoding_type: str = "NGram"
    max_matching_ngram_size: PositiveInt = 2
    is_keep_all: bool = True
    is_use_oldest: bool = True
    is_public_pool: bool = True


class AutoDecodingConfig(DecodingBaseConfig):
    """The options of AUTO, which picks the mode from the checkpoints, and SA if they hold no drafter."""

    decoding_type: str = "AUTO"
    speculative_model: Location | None = None
