"""The keyword arguments of `LLM`, which are also the keys of a YAML file."""

import enum
import logging
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator

from spec_exec.config import trtllm_keys
from spec_exec.config.options import Location, Options, Unsupported, as_mapping, normalise_format_name, normalise_name
from spec_exec.config.parser_names import ReasoningParserName
from spec_exec.config.speculative import DecodingBaseConfig
from spec_exec.errors import ConfigError

logger = logging.getLogger(__name__)


class CapacitySchedulerPolicy(enum.StrEnum):
    """The rule by which the scheduler admits waiting requests to the KV cache."""

    MAX_UTILIZATION = "MAX_UTILIZATION"  # admit whatever fits now, and preempt when pages run out
    GUARANTEED_NO_EVICT = "GUARANTEED_NO_EVICT"  # admit only what can finish
    STATIC_BATCH = "STATIC_BATCH"  # admit only what can finish, and only once the running batch has finished


class SchedulerConfig(Options):
    """The options that decide which waiting requests start, and in what order."""

    capacity_scheduler_policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.MAX_UTILIZATION
    waiting_queue_policy: Literal["priority", "fcfs"] = "priority"

    tuning_keys: ClassVar[frozenset[str]] = trtllm_keys.SCHEDULER_TUNING_KEYS

    @field_validator("waiting_queue_policy", mode="before")
    @classmethod
    def _lower_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value


class KvCacheConfig(Options):
    """The options of the paged KV cache. TensorRT-LLM calls a page a block."""

    enable_block_reuse: bool = True  # the prefix cache
    tokens_per_block: Annotated[int, Field(ge=1, le=4096)] = 32
    # The size of the cache, in tokens, or as a fraction of the memory that the weights leave.
    max_tokens: PositiveInt | None = None
    free_gpu_memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    dtype: Literal["auto", "fp8"] = "auto"
    max_state_snapshots: NonNegativeInt | None = None  # from which a recurrent model's prefix can be reused

    tuning_keys: ClassVar[frozenset[str]] = trtllm_keys.KV_CACHE_TUNING_KEYS
    unsupported: ClassVar[Mapping[str, Unsupported]] = trtllm_keys.KV_CACHE_UNSUPPORTED


class CudaGraphConfig(Options):
    """The options that choose the sizes at which a step runs as a CUDA graph."""

    batch_sizes: list[PositiveInt] | None = None
    max_batch_size: NonNegativeInt = 0  # 0 for no limit
    enable_padding: bool = True  # a batch may use the graph of the next larger size
    max_num_tokens: NonNegativeInt = 512  # the most rows of a graph that reads a prompt or a prediction; 0 for none

    aliases: ClassVar[Mapping[str, str]] = {"padding_enabled": "enable_padding"}
    tuning_keys: ClassVar[frozenset[str]] = trtllm_keys.CUDA_GRAPH_TUNING_KEYS
    unsupported: ClassVar[Mapping[str, Unsupported]] = trtllm_keys.CUDA_GRAPH_UNSUPPORTED

    @field_validator("max_batch_size")
    @classmethod
    def _check_against_batch_sizes(cls, value: int, info: ValidationInfo) -> int:
        batch_sizes = info.data.get("batch_sizes")
        if value and batch_sizes and value != max(batch_sizes):
            raise ValueError(f"should be left out, or be the largest of batch_sizes ({max(batch_sizes)})")
        return value


_DTYPE_BY_ALIAS = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_AS_STORED = ("none", "auto", "no-quant")  # the values of `quantization` that ask for nothing
_AUTOMATIC_SIZE = -1  # as in TensorRT-LLM, for the two sizes that divide experts among ranks
_FULL_PREDICTIONS_PER_STEP = 8
_CHUNKED_TOKEN_BUDGET = 256
_UNCHUNKED_TOKEN_BUDGET = 8192

# The keys of `kv_cache_config` that older files give at the top level, by their names there.
OLDER_CACHE_KEYS = {"kv_cache_free_gpu_memory_fraction": "free_gpu_memory_fraction", "kv_cache_dtype": "dtype"}


class LlmArgs(Options):
    """The options of one model and its executor. docs/configuration.md describes each."""

    # The model and its tokenizer.
    model: Location
    revision: str | None = None
    lora: Location | None = None  # an adapter to merge into the model
    tokenizer: Any = None  # a folder, a hub id or a transformers tokenizer
    tokenizer_revision: str | None = None
    tokenizer_mode: Literal["auto", "slow"] = "auto"
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False  # has no effect: a checkpoint that needs its own code is always refused
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    # Any other name says what the checkpoint is in already, which start-up checks.
    quantization: Literal["int8", "int4"] | str | None = None

    # The hardware.
    device: Literal["auto", "cpu", "cuda"] = "auto"
    device_map: Literal["auto", "balanced", "balanced_low_0", "sequential"] | dict[str, int | str] | None = None
    tensor_parallel_size: Annotated[int, Field(ge=1, le=1024)] = 1
    # The ranks are so many sets of so many, and each set holds experts of its own. None and -1 leave either open.
    moe_expert_parallel_size: int | None = None
    moe_tensor_parallel_size: int | None = None
    num_threads: Annotated[int, Field(ge=1, le=1024)] | None = None  # for each rank
    model_impl: Literal["auto", "transformers"] = "auto"  # the latter passes over a family's native code
    backend_kernels: Literal["auto", "cpu", "reference", "triton"] = "auto"
    cuda_graph_config: CudaGraphConfig | None = Field(default_factory=CudaGraphConfig)  # None turns graphs off
    disable_overlap_scheduler: bool | None = None  # None disables it on a CPU, but not on a GPU
    batch_invariant: bool = False  # a request's bits do not depend on its batch, as on the C++ kernels in any case
    enable_self_check: bool = True  # start-up compares a GPU's kernels and graphs with their references

    # Batching and speculation.
    max_batch_size: Annotated[int, Field(ge=1, le=1 << 16)] = 64
    max_num_tokens: PositiveInt | None = None  # see `token_budget`
    max_seq_len: Annotated[int, Field(ge=2, lt=1 << 30)] | None = None
    enable_chunked_prefill: bool = True
    kv_cache_config: KvCacheConfig = Field(default_factory=KvCacheConfig)
    scheduler_config: SchedulerConfig = Field(default_factory=SchedulerConfig)
    speculative_config: dict[str, Any] | DecodingBaseConfig | None = None  # a dict's class comes from its mode
    max_prediction_len: Annotated[int, Field(ge=1, le=1024)] = 32  # tokens of a `prediction` that a step verifies

    # The seconds after which a step counts as hung, and the executor stops. None turns that off.
    step_timeout: Annotated[float, Field(ge=0.01, allow_inf_nan=False)] | None = 300

    # How requests are decoded.
    generation_config: Literal["trtllm", "auto"] = "trtllm"
    guided_decoding_backend: Literal["llguidance", "xgrammar"] | None = None  # llguidance is used in every case
    reasoning_parser: ReasoningParserName | None = None
    allow_large_grammars: bool = False  # lifts the limits of samplers/grammar_limits.py
    allow_special_tokens_in_messages: bool = False  # otherwise one that a user's or a tool's message spells stays text

    # Environment variables to set before the model is loaded.
    env_overrides: dict[str, str | int | float | bool] | None = None

    # Streaming and statistics.
    stream_interval: PositiveInt = 1  # steps between streamed chunks
    print_iter_log: bool = False
    enable_iter_perf_stats: bool = False
    max_stats_len: Annotated[int, Field(ge=-1)] = 1000  # the step records that are kept; -1 for all
    enable_iter_req_stats: bool = False
    return_perf_metrics: bool = False
    perf_metrics_max_requests: NonNegativeInt = 0

    aliases: ClassVar[Mapping[str, str]] = {"hf_revision": "revision"}
    tuning_keys: ClassVar[frozenset[str]] = trtllm_keys.LLM_TUNING_KEYS
    unsupported: ClassVar[Mapping[str, Unsupported]] = trtllm_keys.LLM_UNSUPPORTED

    def __init__(self, /, **given: Any) -> None:
        _move_older_cache_keys(given)
        _move_quant_algo(given)
        super().__init__(**given)

    @property
    def token_budget(self) -> int:
        """The most rows in one step: `max_num_tokens`, or its default.

        Short steps keep a CPU responsive, but without chunked prefill a whole prompt has to fit in one.
        """
        if self.max_num_tokens is not None:
            return self.max_num_tokens
        return _CHUNKED_TOKEN_BUDGET if self.enable_chunked_prefill else _UNCHUNKED_TOKEN_BUDGET

    @property
    def num_slots(self) -> int:
        """The most requests that run at once. Each must be able to get a row, so the token budget limits it too."""
        return min(self.max_batch_size, self.token_budget)

    def draft_budget(self, max_drafts: int) -> int:
        """Returns the most drafts in one step, for a mode that gives each request up to `max_drafts`.

        Every draft needs its own logits, so beside the mode's there is room for only a few predictions at full length.
        """
        mode_drafts = self.num_slots * max_drafts
        predicted_tokens = _FULL_PREDICTIONS_PER_STEP * self.max_prediction_len
        return mode_drafts + predicted_tokens

    def max_logit_rows(self, max_drafts: int) -> int:
        """Returns the most rows that yield tokens in one step, for such a mode."""
        return min(self.token_budget, self.num_slots + self.draft_budget(max_drafts))

    @field_validator("device", mode="before")
    @classmethod
    def _explain_other_devices(cls, value: object) -> object:
        if str(value).lower().startswith(("npu", "ascend")):
            raise ValueError("should be cpu or cuda, as Ascend devices are not supported")
        if str(value).startswith("cuda:"):
            raise ValueError("should be cuda, with the GPU chosen by CUDA_VISIBLE_DEVICES")
        return value

    @field_validator("moe_expert_parallel_size", "moe_tensor_parallel_size")
    @classmethod
    def _drop_impossible_size(cls, value: int | None, info: ValidationInfo) -> int | None:
        """Warns of a size below 1. It is no error, since release 0.1.0 took any value, and its files must open."""
        if value is None or value >= 1 or value == _AUTOMATIC_SIZE:
            return value
        logger.warning(
            "%s has no effect, since %d is no size. Give at least 1, or leave it out.", info.field_name, value
        )
        return None

    @field_validator("speculative_config", mode="before")
    @classmethod
    def _check_is_config(cls, value: object) -> object:
        if value is not None and not isinstance(value, Mapping | DecodingBaseConfig):
            raise ValueError("should be a config object or a mapping of its keys")
        return value

    @field_validator("reasoning_parser", "guided_decoding_backend", mode="before")
    @classmethod
    def _normalise_name(cls, value: object) -> object:
        return normalise_name(value)

    @field_validator("quantization", mode="before")
    @classmethod
    def _normalise_format(cls, value: object) -> object:
        name = None if value is None else normalise_format_name(value)
        return None if name in _AS_STORED else name

    @field_validator("dtype", mode="before")
    @classmethod
    def _normalise_dtype(cls, value: object) -> str:
        name = str(value).removeprefix("torch.")
        return _DTYPE_BY_ALIAS.get(name, name)


def _move_older_cache_keys(given: dict[str, Any]) -> None:
    """Moves the `OLDER_CACHE_KEYS` into `kv_cache_config`, which may be in any of its forms."""
    for older_key, key in OLDER_CACHE_KEYS.items():
        value = given.pop(older_key, None)
        if value is None or value == KvCacheConfig.model_fields[key].default:
            continue
        config = given.get("kv_cache_config")
        if isinstance(config, KvCacheConfig):
            values = config.model_dump(exclude_unset=True)
        else:
            values = as_mapping(config or {}, "kv_cache_config")
        if values.get(key) not in (None, value):
            raise ConfigError(f"{older_key}: differs from that in kv_cache_config; keep one")
        given["kv_cache_config"] = values | {key: value}


def _move_quant_algo(given: dict[str, Any]) -> None:
    """Turns a `quant_config` that only names a format, as TensorRT-LLM's users write it, into `quantization`."""
    try:
        quant_config = as_mapping(given.get("quant_config"), "quant_config")
    except ConfigError:
        return  # it is missing, or will be refused with the other options' problems
    stated = {key: value for key, value in quant_config.items() if value is not None}
    if list(stated) != ["quant_algo"]:
        return
    algorithm = stated["quant_algo"]
    name = normalise_name(algorithm.name if isinstance(algorithm, enum.Enum) else algorithm)
    if normalise_name(given.get("quantization")) not in (None, name):
        raise ConfigError("quant_config.quant_algo: differs from quantization; keep one")
    given["quantization"] = name
    del given["quant_config"]
