"""TensorRT-LLM's classes for tuning its own speed. Scripts build them, but they have no effect here."""

import enum
from typing import Any

from pydantic import ConfigDict

from spec_exec.config.options import Options


class _TuningConfig(Options):
    """A section that nothing reads, and that therefore also takes the fields of other releases."""

    model_config = ConfigDict(extra="allow")


class MoeConfig(_TuningConfig):
    """The value of `moe_config`, which picks TensorRT-LLM's kernels for a mixture of experts."""

    backend: str = "AUTO"
    max_num_tokens: int | None = None
    load_balancer: Any = None
    disable_finalize_fusion: bool = False
    use_low_precision_moe_combine: bool = False


class AttentionDpConfig(_TuningConfig):
    """The value of `attention_dp_config`, which balances requests over TensorRT-LLM's data-parallel ranks."""

    enable_balance: bool = False
    timeout_iters: int = 50
    batching_wait_iters: int = 10


class TorchCompileConfig(_TuningConfig):
    """The value of `torch_compile_config`, which says how TensorRT-LLM compiles a model."""

    enable_fullgraph: bool = True
    enable_inductor: bool = False
    enable_piecewise_cuda_graph: bool = False
    capture_num_tokens: list[int] | None = None
    enable_userbuffers: bool = True
    max_num_streams: int = 1


class DynamicBatchConfig(_TuningConfig):
    """The value of `scheduler_config.dynamic_batch_config`, which lets TensorRT-LLM resize its batches."""

    enable_batch_size_tuning: bool = True
    enable_max_num_tokens_tuning: bool = False
    dynamic_batch_moving_average_window: int = 128


class ContextChunkingPolicy(enum.StrEnum):
    """The value of `scheduler_config.context_chunking_policy`, which shares TensorRT-LLM's steps among prompts."""

    FIRST_COME_FIRST_SERVED = "FIRST_COME_FIRST_SERVED"
    EQUAL_PROGRESS = "EQUAL_PROGRESS"
    FORCE_CHUNK = "FORCE_CHUNK"
