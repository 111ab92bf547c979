"""A sample's `request_perf_metrics`, in the groups that TensorRT-LLM's scripts read."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Self

from spec_exec.executor import ExecutorResponse, RequestPerfMetrics, SpeculativeDecodingStats


@dataclass(frozen=True)
class TimingMetrics:
    """When a request was served, on the `time.monotonic` clock. What has not happened is zero."""

    arrival_time: timedelta
    first_scheduled_time: timedelta
    first_token_time: timedelta
    last_token_time: timedelta
    # A KV cache is never sent to another process.
    kv_cache_transfer_start: timedelta = timedelta()
    kv_cache_transfer_end: timedelta = timedelta()
    kv_cache_size: int = 0


@dataclass(frozen=True)
class KvCacheMetrics:
    """Where a request's KV pages came from."""

    num_reused_blocks: int
    num_new_allocated_blocks: int
    num_missed_blocks: int

    @property
    def num_total_allocated_blocks(self) -> int:
        """The pages that the request held, reused or new."""
        return self.num_reused_blocks + self.num_new_allocated_blocks

    @property
    def kv_cache_hit_rate(self) -> float:
        """The share of the prompt's pages that were found in the prefix cache."""
        num_prompt_blocks = self.num_reused_blocks + self.num_missed_blocks
        return self.num_reused_blocks / (num_prompt_blocks or 1)


@dataclass
class GroupedPerfMetrics(RequestPerfMetrics):
    """A `RequestPerfMetrics` that also offers its figures in groups, and those of speculation beside them."""

    speculative_decoding: SpeculativeDecodingStats = field(default_factory=SpeculativeDecodingStats)

    @classmethod
    def of(cls, response: ExecutorResponse) -> Self:
        """Returns a copy of the figures that a response carries."""
        return cls(**vars(response.perf_metrics), speculative_decoding=response.speculative_decoding)

    @property
    def iter(self) -> int | None:
        """The latest step in which the request ran."""
        return self.last_iter

    @property
    def timing_metrics(self) -> TimingMetrics:
        """The four times, each as a `timedelta`."""
        return TimingMetrics(
            arrival_time=timedelta(seconds=self.arrival_time),
            first_scheduled_time=timedelta(seconds=self.first_scheduled_time or 0),
            first_token_time=timedelta(seconds=self.first_token_time or 0),
            last_token_time=timedelta(seconds=self.last_token_time or 0),
        )

    @property
    def kv_cache_metrics(self) -> KvCacheMetrics:
        """The counts of KV pages."""
        return KvCacheMetrics(
            num_reused_blocks=self.num_reused_blocks,
            num_new_allocated_blocks=self.num_new_allocated_blocks,
            num_missed_blocks=self.num_missed_blocks,
        )
