"""The executor: the loop that batches requests, and the step that it runs on each batch.

Start reading at `loop.py`. docs/journey.md follows one request through this package.
"""

from spec_exec.executor.messages import (
    ExecutorRequest,
    ExecutorResponse,
    ExecutorStatus,
    RequestPerfMetrics,
    SpeculativeDecodingStats,
)
from spec_exec.executor.py_executor import PyExecutor

__all__ = [
    "ExecutorRequest",
    "ExecutorResponse",
    "ExecutorStatus",
    "PyExecutor",
    "RequestPerfMetrics",
    "SpeculativeDecodingStats",
]
