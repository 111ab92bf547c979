"""The public names, at the place where TensorRT-LLM scripts import them from."""

from spec_exec.config.llm_args import CapacitySchedulerPolicy, CudaGraphConfig, KvCacheConfig, LlmArgs, SchedulerConfig
from spec_exec.config.sampling_params import SamplingParams
from spec_exec.config.speculative import (
    AutoDecodingConfig,
    DecodingBaseConfig,
    DraftTargetDecodingConfig,
    NGramDecodingConfig,
    SADecodingConfig,
)
from spec_exec.errors import CheckpointError, ConfigError, InsufficientMemoryError, RequestError, SpecExecError
from spec_exec.executor import ExecutorRequest, ExecutorResponse, PyExecutor, SpeculativeDecodingStats
from spec_exec.llm import LLM
from spec_exec.outputs import CompletionOutput, RequestOutput
from spec_exec.samplers import SpecSampler

__all__ = [
    "LLM",
    "AutoDecodingConfig",
    "CapacitySchedulerPolicy",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "CudaGraphConfig",
    "DecodingBaseConfig",
    "DraftTargetDecodingConfig",
    "ExecutorRequest",
    "ExecutorResponse",
    "InsufficientMemoryError",
    "KvCacheConfig",
    "LlmArgs",
    "NGramDecodingConfig",
    "PyExecutor",
    "RequestError",
    "RequestOutput",
    "SADecodingConfig",
    "SamplingParams",
    "SchedulerConfig",
    "SpecExecError",
    "SpecSampler",
    "SpeculativeDecodingStats",
]
