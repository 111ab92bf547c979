"""The public names, at the place where TensorRT-LLM scripts import them from."""

from spec_exec.checkpoints.drafters.routing import DSparkVariant
from spec_exec.config.drafters import (
    DFlashDecodingConfig,
    DraftTargetDecodingConfig,
    DSparkDecodingConfig,
    Eagle3DecodingConfig,
    EagleDecodingConfig,
    MTPDecodingConfig,
    PARDDecodingConfig,
    SAEnhancerConfig,
)
from spec_exec.config.guided_decoding import GuidedDecodingParams
from spec_exec.config.llm_args import CapacitySchedulerPolicy, CudaGraphConfig, KvCacheConfig, LlmArgs, SchedulerConfig
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.config.speculative import (
    AutoDecodingConfig,
    DecodingBaseConfig,
    NGramDecodingConfig,
    SADecodingConfig,
)
from spec_exec.config.tuning import (
    AttentionDpConfig,
    ContextChunkingPolicy,
    DynamicBatchConfig,
    MoeConfig,
    TorchCompileConfig,
)
from spec_exec.errors import (
    CheckpointError,
    ConfigError,
    InsufficientMemoryError,
    RankError,
    RequestError,
    SpecExecError,
)
from spec_exec.executor import (
    ExecutorRequest,
    ExecutorResponse,
    ExecutorStatus,
    PyExecutor,
    RequestPerfMetrics,
    SpeculativeDecodingStats,
)
from spec_exec.llm import LLM
from spec_exec.outputs import CompletionOutput, RequestOutput
from spec_exec.samplers import AcceptanceBoundError, SampleState, SlotSettings, SpecSampler, Verification
from spec_exec.samplers.logprobs import Logprob
from spec_exec.sampling_params import LogitsProcessor

__all__ = [
    "LLM",
    "AcceptanceBoundError",
    "AttentionDpConfig",
    "AutoDecodingConfig",
    "CapacitySchedulerPolicy",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "ContextChunkingPolicy",
    "CudaGraphConfig",
    "DFlashDecodingConfig",
    "DSparkDecodingConfig",
    "DSparkVariant",
    "DecodingBaseConfig",
    "DraftTargetDecodingConfig",
    "DynamicBatchConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "ExecutorRequest",
    "ExecutorResponse",
    "ExecutorStatus",
    "GuidedDecodingParams",
    "InsufficientMemoryError",
    "KvCacheConfig",
    "LlmArgs",
    "LogitsProcessor",
    "Logprob",
    "MTPDecodingConfig",
    "MoeConfig",
    "NGramDecodingConfig",
    "PARDDecodingConfig",
    "PyExecutor",
    "RankError",
    "RequestError",
    "RequestOutput",
    "RequestPerfMetrics",
    "SADecodingConfig",
    "SAEnhancerConfig",
    "SampleState",
    "SamplingParams",
    "SchedulerConfig",
    "SlotSettings",
    "SpecExecError",
    "SpecSampler",
    "SpeculativeDecodingStats",
    "TorchCompileConfig",
    "Verification",
]
