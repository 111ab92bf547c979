"""These run on a GPU under `make gpu-check`. Otherwise Triton is interpreted, and a trace stands in for a graph."""

import pytest

from gpu_stand_ins import ON_GPU, trace_instead_of_capturing


@pytest.fixture(autouse=True)
def loops_in_the_interpreter(monkeypatch):
    """Triton 3.6's interpreter makes a loop's bound an `int` in a way that numpy 2.4 and later refuse."""
    if ON_GPU or not pytest.importorskip("triton").__version__.startswith("3.6."):
        return
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


@pytest.fixture
def with_graphs(monkeypatch):
    """Options under which decoding steps are captured."""
    options = {"dtype": "float32", "disable_overlap_scheduler": False}
    if ON_GPU:
        return options | {"device": "cuda"}
    trace_instead_of_capturing(monkeypatch)
    return options | {"backend_kernels": "reference"}
