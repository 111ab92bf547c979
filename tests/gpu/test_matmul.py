"""Our own matmul, in every format, against products of the dequantised weights in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from gpu_stand_ins import ON_GPU
from random_matrices import FORMS, random_matrix
from triton_proxy import DTYPES, Triton

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on masked lanes

ERROR = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}  # as a share of the result's norm
HALVES = DTYPES[1:]


def matrix_of(form, outputs, inputs, seed=0):
    """Returns the matrix to pack, and its weights."""
    if form == "floats":
        floats = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(seed)) / inputs**0.5
        return floats, floats.double()
    matrix = random_matrix(form, outputs, inputs, seed)
    return matrix, matrix.dequantise().double()


def swiglu(y):
    gate, up = y.chunk(2, dim=-1)
    return F.silu(gate) * up


def assert_small_error(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() < ERROR[dtype] * expected.norm()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", ["floats", *FORMS])
@pytest.mark.sampled(3)
def test_every_format_with_a_ragged_end_and_its_epilogue(form, dtype):
    kernels = Triton(dtype, is_row_invariant=True)
    matrix, weights = matrix_of(form, 70, 1072)
    x, bias, residual = torch.randn(3, 1072), torch.randn(70), torch.randn(3, 35)
    ours = kernels.linear(x, kernels.kernels.pack(matrix, bias, gated=True), None, residual)
    assert_small_error(ours - residual, swiglu(x.double() @ weights.T + bias), dtype)


@pytest.mark.parametrize("form", FORMS)
def test_an_embedding_gives_the_exact_weights(form):
    kernels = Triton()
    matrix, weights = matrix_of(form, 20, 304)
    tokens = torch.tensor([19, 0, 7])
    assert_close(kernels.embed(tokens, kernels.kernels.pack(matrix)), weights[tokens].float(), atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("form", ["q4_k", "gptq_act_order", "mxfp4", "fp8_block"])
@pytest.mark.parametrize(("shared", "chosen"), [(True, True), (False, False), (False, True)])
@pytest.mark.sampled(5)
def test_quantised_experts(form, shared, chosen):
    dtype = DTYPES[-1]
    kernels = Triton(dtype)
    matrices, weights = zip(*(matrix_of(form, 48, 320, seed) for seed in range(3)), strict=True)
    x = torch.randn(5, 1 if shared else 3, 320)
    choices = torch.randint(3, (5, 3)) if chosen else torch.arange(3).expand(5, 3)
    packed = kernels.kernels.pack_grouped(3, matrices.__getitem__, gated=True)
    ours = kernels.grouped_linear(x.flatten(1), packed, choices if chosen else None)
    expected = swiglu((torch.stack(weights)[choices] @ x.double()[..., None])[..., 0])
    assert_small_error(ours, expected.flatten(1), dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("form", "gated"), [("floats", True), ("q4_0", False), ("q4_k", True)])
@pytest.mark.sampled(2)
def test_a_row_has_the_same_bits_in_every_tile_and_however_its_parts_are_added(form, gated, dtype, monkeypatch):
    outputs, inputs, counts = (4096, 4352, (1, 16, 40, 200, 1100)) if ON_GPU else (24, 1280, (1, 17, 70))
    kernels = Triton(dtype, is_row_invariant=True)
    matrix, weights = matrix_of(form, outputs, inputs)
    weight, x = kernels.kernels.pack(matrix, gated=gated), torch.randn(counts[-1], inputs)
    whole = kernels.linear(x, weight)
    expected = x[:4].double() @ weights.T
    assert_small_error(whole[:4], swiglu(expected) if gated else expected, dtype)
    for count in counts[:-1]:
        assert torch.equal(kernels.linear(x[-count:], weight), whole[-count:]), count
    monkeypatch.setattr("spec_exec.kernels.triton.matmul.MAX_SHARED_TILES", 0)  # one program takes all parts
    assert torch.equal(kernels.linear(x[:1], weight), whole[:1])


@pytest.mark.parametrize(("ours_ms", "is_ours"), [(1.0, True), (3.0, False)])
def test_the_faster_matmul_is_timed_once_and_only_at_start_up(monkeypatch, ours_ms, is_ours):
    from spec_exec.kernels.triton import matmul_choice

    monkeypatch.setattr(matmul_choice, "_milliseconds", lambda function: function())
    choice, weight = matmul_choice.MatmulChoice(), Triton().pack(torch.zeros(1024, 1024))

    def prefers_ours(num_rows, ours=pytest.fail, cublas=pytest.fail):
        return choice.prefers_ours(weight, num_rows, has_residual=False, ours=ours, cublas=cublas)

    assert [prefers_ours(1), prefers_ours(500)] == [True, False]
    choice.may_time = True
    for timed, alike in (1, 9), (500, 300):
        assert prefers_ours(timed, lambda: ours_ms, lambda: 2.0) == prefers_ours(alike) == is_ours
