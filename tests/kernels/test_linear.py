import pytest
import torch
from torch.testing import assert_close

from spec_exec.kernels import Norm
from spec_exec.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.float32, 1)
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def random_problem(rows, inputs, outputs, gated, dtype):
    torch.manual_seed(rows + inputs)
    width = outputs * (1 + gated)
    weight, bias = (torch.randn(width, inputs) / inputs**0.5).to(dtype), torch.randn(width)
    return weight, bias, torch.randn(rows, inputs), Norm(torch.rand(inputs) + 0.5, 1e-5), torch.randn(rows, outputs)


@pytest.mark.parametrize("stored", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
def test_matches_the_reference_in_float32(cpu, stored, gated):
    kernels = cpu(torch.float32)
    for shape in [(1, 64, 32), (3, 7, 5), (7, 300, 77), (14, 576, 100), (131, 130, 49)]:
        weight, bias, x, norm, residual = random_problem(*shape, gated, stored)
        packed = kernels.pack(weight, bias, gated=gated)
        assert packed.data.dtype == stored
        for extras in [(), (norm, residual)]:
            expected = REFERENCE.linear(x, REFERENCE.pack(weight, bias, gated=gated), *extras)
            assert_close(kernels.linear(x, packed, *extras), expected, atol=2e-5, rtol=2e-5)


def test_bfloat16_rounds_nothing_but_the_input(cpu):
    kernels = cpu(torch.bfloat16)
    weight, bias, x, _, _ = random_problem(9, 300, 77, False, torch.bfloat16)
    x = x.bfloat16().float()
    assert_close(kernels.linear(x, kernels.pack(weight, bias)), x @ weight.float().T + bias, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(("dtype", "int8"), [*((dtype, False) for dtype in DTYPES), (torch.bfloat16, True)])
def test_a_row_has_the_same_bits_in_any_call(cpu, dtype, int8):
    weight, bias, x, norm, residual = random_problem(140, 330, 75, True, dtype)
    alone, together = cpu(dtype, threads=1), cpu(dtype, threads=3)
    packed = alone.pack(weight, bias, gated=True, int8=int8)
    expected = torch.cat([alone.linear(x[i : i + 1], packed, norm, residual[i : i + 1]) for i in range(len(x))])
    for rows in [*range(2, 27), 140]:
        assert torch.equal(together.linear(x[-rows:], packed, norm, residual[-rows:]), expected[-rows:])


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding_rows_come_back_from_the_packed_matrix(cpu, dtype):
    kernels, table, tokens = cpu(dtype), torch.randn(70, 50).to(dtype), torch.tensor([69, 0, 33, 33])
    assert torch.equal(kernels.embed(tokens, kernels.pack(table)), table[tokens].float())


def test_every_finite_half_is_widened_exactly(cpu):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    halves, kernels = halves[halves.isfinite()], cpu(torch.float32)
    assert torch.equal(kernels.linear(torch.ones(1, 1), kernels.pack(halves[:, None]))[0], halves.float())


def test_norm_and_rotary_match_the_reference(cpu):
    kernels, x, norm = cpu(torch.float32), torch.randn(5, 77), Norm(torch.randn(77), 1e-3)
    assert_close(kernels.rms_norm(x, norm), REFERENCE.rms_norm(x, norm))
    angles = torch.tensor([0, 5, 131071]), torch.rand(12), 1.2
    assert_close(kernels.rotary(*angles), REFERENCE.rotary(*angles))


@pytest.mark.parametrize("x", [torch.zeros(2, 9), torch.zeros(2, 8).double(), torch.zeros(8, 2).T])
def test_a_wrong_tensor_never_reaches_the_library(cpu, x):
    kernels = cpu(torch.float32)
    with pytest.raises(ValueError, match="contiguous CPU tensor"):
        kernels.linear(x, kernels.pack(torch.zeros(4, 8)))
