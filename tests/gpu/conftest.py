"""These run on a GPU under `make gpu-check`. Otherwise Triton is interpreted, and a trace stands in for a graph."""

import numpy as np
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


@pytest.fixture(autouse=True)
def dots_in_the_interpreter(monkeypatch):
    """A tensor core adds 16 products at a time, in order. numpy's order would depend on the shapes of the blocks."""
    if ON_GPU:
        return
    interpreter = pytest.importorskip("triton.runtime.interpreter")

    def dot(builder, a, b, sums, *precision):
        left = a.data.astype(np.float64).reshape(len(a.data), -1, 16).transpose(1, 0, 2)
        right = b.data.astype(np.float64).reshape(-1, 16, b.data.shape[1])
        total = sums.data
        for products in left @ right:
            total = (total + products).astype(np.float32)
        return interpreter.TensorHandle(total, sums.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)


@pytest.fixture
def with_graphs(monkeypatch):
    """Options under which decoding steps are captured."""
    options = {"dtype": "float32", "disable_overlap_scheduler": False}
    if ON_GPU:
        return options | {"device": "cuda"}
    trace_instead_of_capturing(monkeypatch)
    return options | {"backend_kernels": "reference"}
