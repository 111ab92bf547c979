"""What goes into `PyExecutor`, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from spec_exec.config.sampling_params import SamplingParams

FinishReason = Literal["stop", "length", "cancelled"]
DEFAULT_PRIORITY = 0.5


@dataclass(frozen=True)
class ExecutorRequest:
    """One sequence to generate. For `n` samples, send `n` requests that differ in `sample_index`."""

    prompt_token_ids: Sequence[int]
    sampling_params: SamplingParams = field(default_factory=SamplingParams)
    streaming: bool = False
    priority: float = DEFAULT_PRIORITY
    cache_salt: str | None = None
    sample_index: int = 0


@dataclass(frozen=True)
class SpeculativeDecodingStats:
    """Counts delivered tokens only: where a stop cuts a step short, the step ends with the stopping token."""

    total_draft_tokens: int = 0
    acceptance_histogram: tuple[int, ...] = ()  # entry j counts the steps that accepted exactly j drafts

    @property
    def num_spec_steps(self) -> int:
        """Steps that verified at least one draft."""
        return sum(self.acceptance_histogram)

    @property
    def total_accepted_draft_tokens(self) -> int:
        return sum(accepted * steps for accepted, steps in enumerate(self.acceptance_histogram))

    @property
    def acceptance_rate(self) -> float:
        return self.total_accepted_draft_tokens / (self.total_draft_tokens or 1)

    @property
    def acceptance_length(self) -> float:
        """Tokens per step that verified drafts, the target's own token included."""
        return 1 + self.total_accepted_draft_tokens / (self.num_spec_steps or 1)


@dataclass(frozen=True, kw_only=True)
class ExecutorResponse:
    """Tokens, text and spans are what is new since the last response; the other fields are totals."""

    request_id: int
    token_ids: list[int]
    text: str
    draft_spans: list[tuple[int, int]]  # ranges of the whole text that came from accepted drafts
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    error: Exception | None
    cached_tokens: int
    decoding_iter: int
    speculative_decoding: SpeculativeDecodingStats

    @property
    def is_final(self) -> bool:
        return self.finish_reason is not None or self.error is not None
