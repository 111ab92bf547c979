"""The public types that go into `PyExecutor` and come out of it: requests, responses and statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from spec_exec.chat.thought_formats import ThoughtFormat
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.samplers.logprobs import TokenLogprobs

FinishReason = Literal["stop", "length", "cancelled"]

# Why a decoding step verified no draft for a request.
DraftlessReason = Literal[
    "does_not_pay",  # the planner did not run the drafter
    "unlikely_drafts",  # it found none of the drafts worth a row
    "no_match",  # the host drafter had no guess
    "catching_up",  # the drafter was still reading text that it had skipped
    "token_budget",  # `max_num_tokens` left no row
    "schedule",  # `draft_len_schedule` or `max_concurrency` allowed none
    "cut_off",  # the acceptance cut-off has ended drafting
    "turned_off",  # the request's `max_draft_len` is 0
    "last_token",  # the request had one token to go
]

# Why a step was not replayed as one CUDA graph.
UncapturedReason = Literal[
    "no_graphs",  # on a CPU, or with `cuda_graph_config: null`
    "prefill",  # it has a chunk of a prompt, and more rows than `cuda_graph_config.max_num_tokens`
    "prediction",  # the same, with a request's `prediction`
    "catching_up",  # the drafter reads text that it had skipped
    "batch_size",  # `cuda_graph_config` leaves out its number of requests
]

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
    # Special tokens whose text stays in the output despite `skip_special_tokens`, such as the markers of tool calls.
    shown_special_ids: frozenset[int] = frozenset()
    # Whether the output is a text of its own, as a chat reply is. Otherwise it is decoded as the prompt's continuation.
    starts_new_text: bool = False
    # The markers of a thought, which then may come before a grammar. `None` leaves them to the `reasoning_parser`.
    thought_format: ThoughtFormat | None = None


@dataclass(frozen=True)
class SpeculativeDecodingStats:
    """What speculation did for one request.

    Only delivered tokens count: where a stop cuts a step short, the step ends with the stopping token.
    """

    total_draft_tokens: int = 0
    acceptance_histogram: tuple[int, ...] = ()  # entry j counts the steps that accepted exactly j drafts
    drafted_by_position: tuple[int, ...] = ()  # entry j counts the steps that drafted more than j deep
    accepted_prediction_tokens: int = 0  # these two are the part of the drafts that came from `prediction`
    rejected_prediction_tokens: int = 0
    draftless_steps: Mapping[DraftlessReason, int] = field(default_factory=dict)  # that decoded without a draft

    @property
    def mean_draft_length(self) -> float:
        """The verified drafts per decoding step, counting the steps without any."""
        num_steps = self.num_spec_steps + sum(self.draftless_steps.values())
        return self.total_draft_tokens / (num_steps or 1)

    @property
    def num_spec_steps(self) -> int:
        """The number of steps that verified at least one draft."""
        return sum(self.acceptance_histogram)

    @property
    def total_accepted_draft_tokens(self) -> int:
        return sum(accepted * steps for accepted, steps in enumerate(self.acceptance_histogram))

    @property
    def acceptance_rate(self) -> float:
        """The share of the verified drafts that were accepted."""
        return self.total_accepted_draft_tokens / (self.total_draft_tokens or 1)

    @property
    def acceptance_length(self) -> float:
        """The tokens per step that verified drafts, the target's own token included."""
        return 1 + self.total_accepted_draft_tokens / (self.num_spec_steps or 1)


@dataclass
class RequestPerfMetrics:
    """When a request was served, and where its KV pages came from.

    Times are seconds on the `time.monotonic` clock. What has not happened is `None`.
    """

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    last_token_time: float | None = None
    first_iter: int | None = None
    last_iter: int | None = None
    num_reused_blocks: int = 0
    num_new_allocated_blocks: int = 0
    num_missed_blocks: int = 0  # of the prompt


@dataclass(frozen=True)
class ExecutorTotals:
    """What an executor has done since it started. A *round* is one request's part in one decoding step."""

    generated_tokens: int = 0
    preemptions: int = 0
    decoding_rounds: int = 0
    drafted_by_position: tuple[int, ...] = ()  # entry j counts the rounds that verified drafts more than j deep
    accepted_by_position: tuple[int, ...] = ()  # entry j counts those that accepted more than j


@dataclass(frozen=True)
class SpeedUp:
    """How much faster speculation has made decoding, as the planner estimates it."""

    seconds: float = 0.0  # that decoding took
    plain_seconds: float = 0.0  # that plain decoding would have taken for the same tokens
    recent: float | None = None  # the ratio of the two over the latest steps, once there have been enough


@dataclass(frozen=True)
class ExecutorStatus:
    """The executor's load, and its use of the KV cache and of graphs, after the latest step."""

    num_running: int = 0
    num_waiting: int = 0
    kv_cache_utilization: float = 0.0
    kv_cache_hit_rate: float = 0.0
    draft_overhead: float = 0.0  # the share of that step that went on drafting
    captured_steps: int = 0  # these two are totals
    uncaptured_steps: Mapping[UncapturedReason, int] = field(default_factory=dict)
    stopped_because: str | None = None
    kv_pages_used: int = 0
    kv_pages_total: int = 0
    totals: ExecutorTotals = ExecutorTotals()
    speed_up: SpeedUp = SpeedUp()


@dataclass(frozen=True, kw_only=True)
class ExecutorResponse:
    """One piece of a request's output.

    Its tokens, text, logprobs and spans are what is new since the last response. The other fields are totals.
    """

    request_id: int
    token_ids: list[int]
    text: str
    draft_spans: list[tuple[int, int]]  # ranges of the whole text that came from accepted drafts
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    error: Exception | None
    num_prompt_tokens: int
    num_output_tokens: int
    cached_tokens: int
    decoding_iter: int
    speculative_decoding: SpeculativeDecodingStats
    logprobs: list[TokenLogprobs] | None
    # These are in the first response only, and the first token has an empty entry. A prompt's samples share the list.
    prompt_logprobs: list[TokenLogprobs] | None
    cumulative_logprob: float | None
    perf_metrics: RequestPerfMetrics  # complete in the final response

    @property
    def is_final(self) -> bool:
        """Whether this is the request's last response."""
        return self.finish_reason is not None or self.error is not None
