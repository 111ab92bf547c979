"""These run on a GPU under `make gpu-check`. Otherwise Triton is interpreted, and a trace stands in for a graph."""

import pytest

from gpu_stand_ins import ON_GPU, trace_instead_of_capturing


@pytest.fixture
def with_graphs(monkeypatch):
    """Options under which decoding steps are captured."""
    options = {"dtype": "float32", "disable_overlap_scheduler": False}
    if ON_GPU:
        return options | {"device": "cuda"}
    trace_instead_of_capturing(monkeypatch)
    return options | {"backend_kernels": "reference"}
