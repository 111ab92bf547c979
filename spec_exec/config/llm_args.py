"""The keyword arguments of `LLM`, which are also the keys of a YAML file."""

import enum
import logging
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator

from spec_exec.config.options import Location, Options, Unsupported, as_mapping
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)


class CapacitySchedulerPolicy(enum.StrEnum):
    MAX_UTILIZATION = "MAX_UTILIZATION"  # admit whatever fits now, and preempt when pages run out
    GUARANTEED_NO_EVICT = "GUARANTEED_NO_EVICT"  # admit only what can finish
    STATIC_BATCH = "STATIC_BATCH"  # likewise, and only once the running batch has finished


class SchedulerConfig(Options):
    capacity_scheduler_policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.MAX_UTILIZATION
    waiting_queue_policy: Literal["priority", "fcfs"] = "priority"

    tuning_keys: ClassVar[frozenset[str]] = frozenset({"context_chunking_policy", "dynamic_batch_config"})

    @field_validator("waiting_queue_policy", mode="before")
    @classmethod
    def _lower_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value


class KvCacheConfig(Options):
    enable_block_reuse: bool = True
    tokens_per_block: Annotated[int, Field(ge=1, le=4096)] = 32
    max_tokens: PositiveInt | None = None
    free_gpu_memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    dtype: Literal["auto", "fp8"] = "auto"

    tuning_keys: ClassVar[frozenset[str]] = frozenset(
        {
            *("host_cache_size", "disk_cache_size", "use_kv_cache_manager_v2", "mamba_ssm_cache_dtype"),
            *("sink_token_length", "enable_partial_reuse", "copy_on_partial_reuse", "onboard_blocks"),
        }
    )
    unsupported: ClassVar[Mapping[str, Unsupported]] = {"max_attention_window": Unsupported()}

    @field_validator("dtype")
    @classmethod
    def _note_precision(cls, value: str) -> str:
        if value == "fp8":
            logger.warning("kv_cache_config.dtype is fp8, but the KV cache is kept at the model's precision.")
        return value


class CudaGraphConfig(Options):
    """The batch sizes at which a decoding step is a graph."""

    batch_sizes: list[PositiveInt] | None = None
    max_batch_size: NonNegativeInt = 0  # 0 for no limit
    enable_padding: bool = True  # a batch may use the graph of the next larger size

    @field_validator("max_batch_size")
    @classmethod
    def _covers_the_list(cls, value: int, info: ValidationInfo) -> int:
        if value and value != (largest := max(info.data.get("batch_sizes") or [value])):
            raise ValueError(f"should be left out, or be the largest of batch_sizes ({largest})")
        return value


_DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_FULL_PREDICTIONS = 8
_ONLY_TENSORS = Unsupported((1,), "set it to 1, and spread the model with tensor_parallel_size")


class LlmArgs(Options):
    """See docs/configuration.md."""

    model: Location
    revision: str | None = None
    tokenizer: Any = None  # a folder, a hub id or a transformers tokenizer
    tokenizer_revision: str | None = None
    tokenizer_mode: Literal["auto", "slow"] = "auto"
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False  # set out of habit; a checkpoint that needs its own code is refused anyway
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Literal["int8"] | None = None

    device: Literal["auto", "cpu", "cuda"] = "auto"
    device_map: Literal["auto", "balanced", "balanced_low_0", "sequential"] | dict[str, int | str] | None = None
    tensor_parallel_size: Annotated[int, Field(ge=1, le=1024)] = 1
    num_threads: Annotated[int, Field(ge=1, le=1024)] | None = None  # of each rank
    backend_kernels: Literal["auto", "cpu", "reference", "triton"] = "auto"
    cuda_graph_config: CudaGraphConfig | None = Field(default_factory=CudaGraphConfig)  # None turns graphs off
    disable_overlap_scheduler: bool | None = None  # by default, on a CPU only

    max_batch_size: Annotated[int, Field(ge=1, le=1 << 16)] = 64
    max_num_tokens: PositiveInt | None = None
    max_seq_len: Annotated[int, Field(ge=2, lt=1 << 30)] | None = None
    enable_chunked_prefill: bool = True
    kv_cache_config: KvCacheConfig = Field(default_factory=KvCacheConfig)
    scheduler_config: SchedulerConfig = Field(default_factory=SchedulerConfig)
    speculative_config: dict[str, Any] | DecodingBaseConfig | None = None  # a dict's class comes from its mode
    max_prediction_len: Annotated[int, Field(ge=1, le=1024)] = 32  # tokens of a `prediction` that a step verifies

    generation_config: Literal["trtllm", "auto"] = "trtllm"
    guided_decoding_backend: Literal["llguidance", "xgrammar"] | None = None  # llguidance serves all three
    reasoning_parser: Literal["auto", "deepseek-r1", "qwen3"] | None = None  # all read <think> in the same way
    env_overrides: dict[str, str | int | float | bool] | None = None

    stream_interval: PositiveInt = 1
    print_iter_log: bool = False
    enable_iter_perf_stats: bool = False
    max_stats_len: Annotated[int, Field(ge=-1)] = 1000
    enable_iter_req_stats: bool = False
    return_perf_metrics: bool = False
    perf_metrics_max_requests: NonNegativeInt = 0

    aliases: ClassVar[Mapping[str, str]] = {"hf_revision": "revision"}
    tuning_keys: ClassVar[frozenset[str]] = frozenset(
        {
            *("num_postprocess_workers", "gpus_per_node"),
            *("moe_expert_parallel_size", "moe_tensor_parallel_size", "moe_config", "allreduce_strategy"),
            *("enable_attention_dp", "enable_lm_head_tp_in_adp", "attention_dp_config", "attn_backend"),
            *("enable_autotuner", "enable_min_latency", "torch_compile_config", "nvfp4_gemm_config"),
            *("prefill_cuda_graph_backend", "prefill_capture_num_tokens", "garbage_collection_gen0_threshold"),
            *("batch_wait_timeout_ms", "batch_wait_timeout_iters", "batch_wait_max_tokens_ratio"),
            *("sampler_type", "telemetry_config", "disable_mm_encoder", "pytorch_backend_config"),
            *("moe_cluster_parallel_size", "use_cute_dsl_*"),
        }
    )
    unsupported: ClassVar[Mapping[str, Unsupported]] = {
        **dict.fromkeys(("pipeline_parallel_size", "context_parallel_size"), _ONLY_TENSORS),
        **dict.fromkeys(
            (
                *("quant_config", "force_dynamic_quantization", "sparse_attention_config"),
                *("kv_cache_compression_config", "enable_lora", "lora_config", "model_kwargs", "custom_tokenizer"),
                *("batched_logits_processor", "post_processor_hook", "cache_transceiver_config", "encode_only"),
                *("kv_connector_config", "orchestrator_type"),
            ),
            Unsupported((False, {})),
        ),
        "backend": Unsupported(("pytorch",)),
        "max_beam_width": Unsupported((1,), "there is no beam search; set it to 1"),
        "load_format": Unsupported(("auto",)),
        "checkpoint_format": Unsupported(("HF",)),
    }

    def __init__(self, /, **given: Any) -> None:
        if (fraction := given.pop("kv_cache_free_gpu_memory_fraction", None)) is not None:  # the older place for it
            cache = given.get("kv_cache_config") or {}
            cache = (
                cache.model_dump(exclude_unset=True)
                if isinstance(cache, KvCacheConfig)
                else as_mapping(cache, "kv_cache_config")
            )
            if cache.setdefault("free_gpu_memory_fraction", fraction) != fraction:
                raise ConfigError("kv_cache_free_gpu_memory_fraction: differs from that in kv_cache_config; keep one")
            given["kv_cache_config"] = cache
        super().__init__(**given)

    @property
    def token_budget(self) -> int:
        """Rows in one step. Short steps keep a CPU responsive, but an unchunked prompt has to fit in one."""
        return self.max_num_tokens or (256 if self.enable_chunked_prefill else 8192)

    @property
    def num_slots(self) -> int:
        """Every running request must be able to get a row."""
        return min(self.max_batch_size, self.token_budget)

    def draft_budget(self, max_drafts: int) -> int:
        """Drafts in one step. Each has logits, so there is room for only a few predictions at their full length."""
        return self.num_slots * max_drafts + _FULL_PREDICTIONS * self.max_prediction_len

    @field_validator("device", mode="before")
    @classmethod
    def _is_plain(cls, value: object) -> object:
        if str(value).lower().startswith(("npu", "ascend")):
            raise ValueError("should be cpu or cuda, as Ascend devices are not supported")
        if str(value).startswith("cuda:"):
            raise ValueError("should be cuda, with the GPU chosen by CUDA_VISIBLE_DEVICES")
        return value

    @field_validator("speculative_config", mode="before")
    @classmethod
    def _as_keys(cls, value: object) -> object:
        if not (value is None or isinstance(value, Mapping | DecodingBaseConfig)):
            raise ValueError("should be a config object or a mapping of its keys")
        return value

    @field_validator("reasoning_parser", "guided_decoding_backend", "quantization", mode="before")
    @classmethod
    def _fold_name(cls, value: object) -> object:
        return value.lower().replace("_", "-") if isinstance(value, str) else value

    @field_validator("dtype", mode="before")
    @classmethod
    def _name_dtype(cls, value: object) -> str:
        name = str(value).removeprefix("torch.")
        return _DTYPE_NAMES.get(name, name)
