"""What the server counts: Prometheus metrics under TensorRT-LLM's and vLLM's names, and per-request records."""

import math
from collections import deque

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.executor import ExecutorResponse, PyExecutor, RequestPerfMetrics, SpeculativeDecodingStats
from spec_exec.serve.encoding import Json

_LABELS = ("model_name", "engine_type")  # every metric has these
_BUCKET_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)
_MAX_DRAFT_POSITIONS = 16  # deeper drafts get no label of their own

# Name -> description.
_COUNTERS = {
    "trtllm_prompt_tokens": "Prompt tokens of finished requests",
    "trtllm_generation_tokens": "Tokens that finished requests delivered",
    "trtllm_spec_decode_num_draft_tokens": "Drafts that were verified",
    "trtllm_spec_decode_num_accepted_tokens": "Drafts that were accepted",
    "trtllm_num_preemptions": "Sequences that gave up their KV pages to others, to be computed again later",
    "trtllm_spec_decode_seconds": "The time of the decoding steps that the planner has timed",
    "trtllm_spec_decode_plain_seconds": "The time that plain decoding would have needed for those steps' tokens",
    "vllm:spec_decode_num_drafts": "Steps that verified drafts, counted for each request",
    "vllm:spec_decode_num_draft_tokens": "Drafts that were verified",
    "vllm:spec_decode_num_accepted_tokens": "Drafts that were accepted",
}
# Name -> (description, the name of one more label).
_LABELLED_COUNTERS = {
    "trtllm_request_success": ("Finished requests", "finished_reason"),
    "trtllm_spec_decode_drafted_tokens": ("Steps that drafted this deep", "token_position"),
    "trtllm_spec_decode_accepted_tokens": ("Steps that accepted a draft this deep", "token_position"),
    "trtllm_spec_decode_draftless_steps": ("Steps that decoded without a draft", "reason"),
    "trtllm_executor_steps": ("Steps: `captured`, or why they were not a CUDA graph", "launch"),
    "vllm:spec_decode_num_accepted_tokens_per_pos": ("Steps that accepted a draft this deep", "position"),
    "trtllm_request_refusals": ("HTTP requests that were refused, or that failed", "reason"),
}
# These are exported as `trtllm_<name>_seconds`.
_HISTOGRAMS = {
    "e2e_request_latency": "From arrival to the last token",
    "time_to_first_token": "From arrival to the first token",
    "time_per_output_token": "For each token after the first",
    "request_queue_time": "From arrival to the first step",
}
# These are exported as `trtllm_<name>`.
_GAUGES = {
    "num_requests_running": "Sequences that hold a slot",
    "num_requests_waiting": "Sequences that wait for one",
    "kv_cache_utilization": "The share of KV pages that running requests hold",
    "kv_cache_hit_rate": "The share of prompts' pages that came from the prefix cache",
    "spec_decode_speedup": "How many times faster speculation has made the latest decoding steps; NaN if not known",
    "spec_decode_draft_overhead": "The share of the latest step that went on drafting",
    "spec_decode_acceptance_length": "Tokens per step that verified drafts, over all finished requests",
    "avg_decoded_tokens_per_iter": "Tokens per step, over all finished requests",
}


class Metrics:
    """The metrics of one server. A sequence is counted when it ends. All methods run on the event loop."""

    def __init__(self, executor: PyExecutor, model_name: str) -> None:
        args = executor.args
        self._executor = executor
        self._label_values = (model_name, "pytorch")

        # The Prometheus metrics, each under its key in the tables above.
        self._registry = CollectorRegistry()
        self._counters: dict[str, Counter] = {}
        self._labelled_counters: dict[str, Counter] = {}
        self._histograms: dict[str, Histogram] = {}
        self._gauges: dict[str, Gauge] = {}
        self._register_metrics()
        if isinstance(args.speculative_config, DecodingBaseConfig):
            self._register_mode_info(args.speculative_config)

        # Totals over all finished sequences, for the gauges that are ratios.
        self._num_tokens = 0
        self._num_steps = 0
        self._num_accepted_drafts = 0
        self._num_spec_steps = 0
        self._totals_at_last_scrape: dict[Counter, float] = {}

        max_records = args.perf_metrics_max_requests if args.return_perf_metrics else 0
        self._records: deque[Json] = deque(maxlen=max_records)

    def observe(self, final: ExecutorResponse) -> None:
        """Counts a sequence that has ended, given its final response."""
        self._num_tokens += final.num_output_tokens
        self._num_steps += final.decoding_iter
        self._increment("trtllm_request_success", final.finish_reason or "error", amount=1)
        self._counters["trtllm_prompt_tokens"].inc(final.num_prompt_tokens)
        self._counters["trtllm_generation_tokens"].inc(final.num_output_tokens)
        self._observe_speculation(final.speculative_decoding)
        self._observe_latency(final.perf_metrics, final.num_output_tokens)
        if self._records.maxlen:
            self._records.append(_perf_record(final))

    def observe_refusal(self, reason: str) -> None:
        """Counts an HTTP request that got an error, given the `HttpError`'s reason."""
        self._increment("trtllm_request_refusals", reason, amount=1)

    def prometheus_text(self) -> bytes:
        """Brings the metrics that follow the executor's status up to date, and returns all in Prometheus's format."""
        status = self._executor.status()
        gauge_values = {
            "num_requests_running": status.num_running,
            "num_requests_waiting": status.num_waiting,
            "kv_cache_utilization": status.kv_cache_utilization,
            "kv_cache_hit_rate": status.kv_cache_hit_rate,
            "spec_decode_speedup": status.speed_up.recent or math.nan,
            "spec_decode_draft_overhead": status.draft_overhead,
            "spec_decode_acceptance_length": 1 + self._num_accepted_drafts / (self._num_spec_steps or 1),
            "avg_decoded_tokens_per_iter": self._num_tokens / (self._num_steps or 1),
        }
        for name, value in gauge_values.items():
            self._gauges[name].set(value)

        self._advance(self._counters["trtllm_num_preemptions"], status.totals.preemptions)
        self._advance(self._counters["trtllm_spec_decode_seconds"], status.speed_up.seconds)
        self._advance(self._counters["trtllm_spec_decode_plain_seconds"], status.speed_up.plain_seconds)
        for launch, total in [("captured", status.captured_steps), *status.uncaptured_steps.items()]:
            self._advance(self._labelled_counters["trtllm_executor_steps"].labels(*self._label_values, launch), total)
        return generate_latest(self._registry)

    def take_records(self) -> list[Json]:
        """Returns the records for `/perf_metrics`, oldest first, and forgets them."""
        records = list(self._records)
        self._records.clear()
        return records

    def _register_metrics(self) -> None:
        registry = self._registry
        for name, description in _COUNTERS.items():
            counter = Counter(name, description, _LABELS, registry=registry)
            self._counters[name] = counter.labels(*self._label_values)
        for name, (description, extra_label) in _LABELLED_COUNTERS.items():
            self._labelled_counters[name] = Counter(name, description, (*_LABELS, extra_label), registry=registry)
        for name, description in _HISTOGRAMS.items():
            histogram = Histogram(
                f"trtllm_{name}_seconds", description, _LABELS, registry=registry, buckets=_BUCKET_SECONDS
            )
            self._histograms[name] = histogram.labels(*self._label_values)
        for name, description in _GAUGES.items():
            gauge = Gauge(f"trtllm_{name}", description, _LABELS, registry=registry)
            self._gauges[name] = gauge.labels(*self._label_values)

    def _register_mode_info(self, config: DecodingBaseConfig) -> None:
        """Registers a gauge that is always 1, and whose labels name the speculative mode."""
        labels = (*_LABELS, "decoding_type", "max_draft_len")
        info = Gauge("trtllm_speculative_config_info", "The mode in use", labels, registry=self._registry)
        info.labels(*self._label_values, config.decoding_type, config.max_draft_len).set(1)

    def _observe_speculation(self, stats: SpeculativeDecodingStats) -> None:
        num_accepted = stats.total_accepted_draft_tokens
        self._num_accepted_drafts += num_accepted
        self._num_spec_steps += stats.num_spec_steps

        self._counters["trtllm_spec_decode_num_draft_tokens"].inc(stats.total_draft_tokens)
        self._counters["trtllm_spec_decode_num_accepted_tokens"].inc(num_accepted)
        self._counters["vllm:spec_decode_num_drafts"].inc(stats.num_spec_steps)
        self._counters["vllm:spec_decode_num_draft_tokens"].inc(stats.total_draft_tokens)
        self._counters["vllm:spec_decode_num_accepted_tokens"].inc(num_accepted)

        for reason, num_steps in stats.draftless_steps.items():
            self._increment("trtllm_spec_decode_draftless_steps", reason, num_steps)
        for position, steps_drafted in enumerate(stats.drafted_by_position[:_MAX_DRAFT_POSITIONS]):
            # A step accepted the draft at this position if it accepted more than `position` drafts.
            steps_accepted = sum(stats.acceptance_histogram[position + 1 :])
            self._increment("trtllm_spec_decode_drafted_tokens", position, steps_drafted)
            self._increment("trtllm_spec_decode_accepted_tokens", position, steps_accepted)
            self._increment("vllm:spec_decode_num_accepted_tokens_per_pos", position, steps_accepted)

    def _observe_latency(self, times: RequestPerfMetrics, num_output_tokens: int) -> None:
        if not (times.first_scheduled_time and times.first_token_time and times.last_token_time):
            return  # the sequence ended before its first token
        self._histograms["request_queue_time"].observe(times.first_scheduled_time - times.arrival_time)
        self._histograms["time_to_first_token"].observe(times.first_token_time - times.arrival_time)
        self._histograms["e2e_request_latency"].observe(times.last_token_time - times.arrival_time)
        if num_output_tokens > 1:
            decode_seconds = times.last_token_time - times.first_token_time
            self._histograms["time_per_output_token"].observe(decode_seconds / (num_output_tokens - 1))

    def _advance(self, counter: Counter, total: float) -> None:
        """Brings a counter up to one of the executor's totals. Prometheus's counters take only increments."""
        counter.inc(total - self._totals_at_last_scrape.get(counter, 0))
        self._totals_at_last_scrape[counter] = total

    def _increment(self, name: str, label_value: object, amount: int) -> None:
        """Adds to one of the `_LABELLED_COUNTERS`, under a value of its extra label."""
        self._labelled_counters[name].labels(*self._label_values, label_value).inc(amount)


def _perf_record(final: ExecutorResponse) -> Json:
    """Returns a finished sequence's entry in `/perf_metrics`, in TensorRT-LLM's shape."""
    perf = final.perf_metrics
    metrics: Json = {
        "first_iter": perf.first_iter,
        "last_iter": perf.last_iter,
        "timing_metrics": {
            "arrival_time": perf.arrival_time,
            "first_scheduled_time": perf.first_scheduled_time,
            "first_token_time": perf.first_token_time,
            "last_token_time": perf.last_token_time,
        },
        "kv_cache_metrics": {
            "num_reused_blocks": perf.num_reused_blocks,
            "num_new_allocated_blocks": perf.num_new_allocated_blocks,
            "num_missed_blocks": perf.num_missed_blocks,
            "num_total_allocated_blocks": perf.num_reused_blocks + perf.num_new_allocated_blocks,
        },
    }
    stats = final.speculative_decoding
    if stats.total_draft_tokens > 0:
        metrics["speculative_decoding"] = {
            "acceptance_rate": stats.acceptance_rate,
            "total_accepted_draft_tokens": stats.total_accepted_draft_tokens,
            "total_draft_tokens": stats.total_draft_tokens,
        }
    return {"request_id": final.request_id, "perf_metrics": metrics}
