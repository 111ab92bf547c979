"""What the server counts: Prometheus metrics under TensorRT-LLM's and vLLM's names, and per-request records."""

from collections import deque
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.executor import ExecutorResponse, PyExecutor

_LABELS = ("model_name", "engine_type")
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640, 2560)
_MAX_POSITIONS = 16

_COUNTERS = {
    "trtllm_prompt_tokens": "Prompt tokens of finished requests",
    "trtllm_generation_tokens": "Tokens that finished requests delivered",
    "trtllm_spec_decode_num_draft_tokens": "Drafts that were verified",
    "trtllm_spec_decode_num_accepted_tokens": "Drafts that were accepted",
    "vllm:spec_decode_num_drafts": "Steps that verified drafts, counted for each request",
    "vllm:spec_decode_num_draft_tokens": "Drafts that were verified",
    "vllm:spec_decode_num_accepted_tokens": "Drafts that were accepted",
}
_LABELLED_COUNTERS = {
    "trtllm_request_success": ("Finished requests", "finished_reason"),
    "trtllm_spec_decode_drafted_tokens": ("Steps that drafted this deep", "token_position"),
    "trtllm_spec_decode_accepted_tokens": ("Steps that accepted a draft this deep", "token_position"),
    "trtllm_spec_decode_draftless_steps": ("Steps that decoded without a draft", "reason"),
    "trtllm_executor_steps": ("Steps: `captured`, or why they were not a CUDA graph", "launch"),
    "vllm:spec_decode_num_accepted_tokens_per_pos": ("Steps that accepted a draft this deep", "position"),
}
_HISTOGRAMS = {
    "e2e_request_latency": "From arrival to the last token",
    "time_to_first_token": "From arrival to the first token",
    "time_per_output_token": "For each token after the first",
    "request_queue_time": "From arrival to the first step",
}
_GAUGES = {
    "num_requests_running": "Sequences that hold a slot",
    "num_requests_waiting": "Sequences that wait for one",
    "kv_cache_utilization": "The share of KV pages that running requests hold",
    "kv_cache_hit_rate": "The share of prompts' pages that came from the prefix cache",
    "spec_decode_draft_overhead": "The share of the latest step that went on drafting",
    "spec_decode_acceptance_length": "Tokens per step that verified drafts, over all finished requests",
    "avg_decoded_tokens_per_iter": "Tokens per step, over all finished requests",
}


class Metrics:
    def __init__(self, executor: PyExecutor, model_name: str) -> None:
        args = executor.args
        self._executor = executor
        self._labels = (model_name, "pytorch")
        self._records: deque[dict[str, Any]] = deque(maxlen=args.perf_metrics_max_requests * args.return_perf_metrics)
        self._tokens = self._steps = self._spec_steps = self._accepted = 0
        self._launches: dict[str, int] = {}  # as of the last scrape
        self._registry = registry = CollectorRegistry()
        self._counters = {
            name: Counter(name, text, _LABELS, registry=registry).labels(*self._labels)
            for name, text in _COUNTERS.items()
        }
        self._labelled = {
            name: Counter(name, text, (*_LABELS, label), registry=registry)
            for name, (text, label) in _LABELLED_COUNTERS.items()
        }
        self._histograms = {
            name: Histogram(f"trtllm_{name}_seconds", text, _LABELS, registry=registry, buckets=_SECONDS).labels(
                *self._labels
            )
            for name, text in _HISTOGRAMS.items()
        }
        self._gauges = {
            name: Gauge(f"trtllm_{name}", text, _LABELS, registry=registry).labels(*self._labels)
            for name, text in _GAUGES.items()
        }
        if isinstance(config := args.speculative_config, DecodingBaseConfig):
            info = Gauge(
                "trtllm_speculative_config_info",
                "The mode in use",
                (*_LABELS, "decoding_type", "max_draft_len"),
                registry=registry,
            )
            info.labels(*self._labels, config.decoding_type, config.max_draft_len).set(1)

    def observe(self, final: ExecutorResponse) -> None:
        stats = final.speculative_decoding
        times = final.perf_metrics
        accepted = stats.total_accepted_draft_tokens
        steps = stats.num_spec_steps
        self._tokens, self._steps = self._tokens + final.num_output_tokens, self._steps + final.decoding_iter
        self._accepted, self._spec_steps = self._accepted + accepted, self._spec_steps + steps

        self._count("trtllm_request_success", final.finish_reason or "error", 1)
        self._counters["trtllm_prompt_tokens"].inc(final.num_prompt_tokens)
        self._counters["trtllm_generation_tokens"].inc(final.num_output_tokens)
        self._counters["vllm:spec_decode_num_drafts"].inc(steps)
        for prefix in "trtllm_", "vllm:":
            self._counters[f"{prefix}spec_decode_num_draft_tokens"].inc(stats.total_draft_tokens)
            self._counters[f"{prefix}spec_decode_num_accepted_tokens"].inc(accepted)
        for reason, count in stats.draftless_steps.items():
            self._count("trtllm_spec_decode_draftless_steps", reason, count)
        for position, drafted in enumerate(stats.drafted_by_position[:_MAX_POSITIONS]):
            self._count("trtllm_spec_decode_drafted_tokens", position, drafted)
            for name in "trtllm_spec_decode_accepted_tokens", "vllm:spec_decode_num_accepted_tokens_per_pos":
                self._count(name, position, sum(stats.acceptance_histogram[position + 1 :]))

        if times.first_scheduled_time and times.first_token_time and times.last_token_time:
            self._histograms["request_queue_time"].observe(times.first_scheduled_time - times.arrival_time)
            self._histograms["time_to_first_token"].observe(times.first_token_time - times.arrival_time)
            self._histograms["e2e_request_latency"].observe(times.last_token_time - times.arrival_time)
            if later := final.num_output_tokens - 1:
                self._histograms["time_per_output_token"].observe(
                    (times.last_token_time - times.first_token_time) / later
                )
        if self._records.maxlen:
            self._records.append(_record(final))

    def prometheus_text(self) -> bytes:
        status = self._executor.status()
        values = {
            "num_requests_running": status.num_running,
            "num_requests_waiting": status.num_waiting,
            "kv_cache_utilization": status.kv_cache_utilization,
            "kv_cache_hit_rate": status.kv_cache_hit_rate,
            "spec_decode_draft_overhead": status.draft_overhead,
            "spec_decode_acceptance_length": 1 + self._accepted / (self._spec_steps or 1),
            "avg_decoded_tokens_per_iter": self._tokens / (self._steps or 1),
        }
        for name, value in values.items():
            self._gauges[name].set(value)
        for launch, total in ("captured", status.captured_steps), *status.uncaptured_steps.items():
            self._count("trtllm_executor_steps", launch, total - self._launches.get(launch, 0))
            self._launches[launch] = total
        return generate_latest(self._registry)

    def take_records(self) -> list[dict[str, Any]]:
        return [self._records.popleft() for _ in range(len(self._records))]

    def _count(self, name: str, label: object, amount: int) -> None:
        self._labelled[name].labels(*self._labels, label).inc(amount)


def _record(final: ExecutorResponse) -> dict[str, Any]:
    own = vars(final.perf_metrics)
    stats = final.speculative_decoding
    blocks = {key: value for key, value in own.items() if key.endswith("_blocks")}
    metrics = {
        "first_iter": own["first_iter"],
        "last_iter": own["last_iter"],
        "timing_metrics": {key: value for key, value in own.items() if key.endswith("_time")},
        "kv_cache_metrics": blocks
        | {"num_total_allocated_blocks": own["num_reused_blocks"] + own["num_new_allocated_blocks"]},
    }
    if stats.total_draft_tokens:
        keys = ("acceptance_rate", "total_accepted_draft_tokens", "total_draft_tokens")
        metrics["speculative_decoding"] = {key: getattr(stats, key) for key in keys}
    return {"request_id": final.request_id, "perf_metrics": metrics}
