"""Matmuls and look-ups on each form of quantised matrix, and rounding to int8, int6 and int4."""

from dataclasses import replace

import gguf
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from spec_exec.kernels import INT4, INT8, Norm, rounding
from spec_exec.kernels.formats import INT6
from spec_exec.kernels.quantised import CodeType
from spec_exec.kernels.reference import ReferenceKernels

from random_matrices import FORMS, random_matrix

REFERENCE = ReferenceKernels(torch.float32, 1)


def as_multiplied(x, matrix):
    """The inputs as the C++ kernels round them: to int8, in spans of the matrix's columns. FP8 does not round them."""
    if matrix.code_type is CodeType.E4M3:
        return x
    span = 16 if matrix.group_size % 32 else 32
    order = torch.arange(x.shape[1]) if matrix.input_order is None else matrix.input_order
    order = F.pad(order, (0, -len(order) % span), value=-1)
    padded = F.pad(x, (0, 1))
    spans = padded[:, order].view(len(x), -1, span)
    scales = (spans.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    padded[:, order] = ((spans.double() * (1 / scales)).round().float() * scales).flatten(1)
    return padded[:, :-1]


@pytest.mark.parametrize("form", FORMS)
def test_a_matmul_is_that_of_the_weights_and_the_rounded_inputs(cpu, form):
    kernels = cpu(torch.float32)
    torch.manual_seed(0)
    for rows, inputs, outputs in (1, 64, 32), (3, 7, 5), (11, 600, 70):
        matrix = random_matrix(form, outputs, inputs)
        weights = matrix.dequantise()
        x = torch.randn(rows, inputs)
        x[:, 3] *= 20  # an outlier may spoil its own span only
        bias = torch.randn(outputs)
        expected = as_multiplied(x, matrix) @ weights.T + bias
        assert_close(kernels.linear(x, kernels.pack(matrix, bias)), expected, atol=5e-5, rtol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_the_largest_codes_and_inputs_do_not_overflow(cpu, form):
    kernels = cpu(torch.float32)
    matrix = random_matrix(form, 4, 64)
    largest = {CodeType.E2M1: 7, CodeType.E4M3: 126}.get(matrix.code_type, (1 << matrix.code_type.bits) - 1)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 64)
    for code in 0, largest:
        extreme = replace(matrix, codes=torch.full_like(matrix.codes, code))
        assert_close(kernels.linear(x, kernels.pack(extreme)), x @ extreme.dequantise().T, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_a_row_has_the_same_bits_in_any_call(cpu, form):
    alone = cpu(torch.bfloat16, threads=1)
    together = cpu(torch.bfloat16, threads=2)
    torch.manual_seed(0)
    packed = alone.pack(random_matrix(form, 2 * 40, 330), torch.randn(2 * 40), gated=True)
    x = torch.randn(140, 330)
    norm = Norm(torch.rand(330) + 0.5, 1e-5)
    expected = torch.cat([alone.linear(row[None], packed, norm) for row in x])
    for rows in [*range(2, 15), 140]:
        assert torch.equal(together.linear(x[-rows:], packed, norm), expected[-rows:])


@pytest.mark.parametrize("form", FORMS)
def test_experts_are_multiplied_as_single_matrices_are(cpu, form):
    matrices = [random_matrix(form, 2 * 20, 288, seed) for seed in range(3)]
    torch.manual_seed(0)
    x = torch.randn(4, 288)
    choices = torch.tensor([[0, 2], [1, 2], [0, 1], [2, 0]])
    for kernels in cpu(torch.float32), REFERENCE:
        grouped = kernels.pack_grouped(3, matrices.__getitem__, gated=True)
        singly = torch.stack([kernels.linear(x, kernels.pack(matrix, gated=True)) for matrix in matrices], dim=1)
        assert_close(kernels.grouped_linear(x, grouped), singly.flatten(1))
        assert_close(kernels.grouped_linear(x, grouped, choices), singly[torch.arange(4)[:, None], choices].flatten(1))


@pytest.mark.parametrize("form", FORMS)
def test_packing_loses_nothing_and_adds_nothing(cpu, form):
    tokens = torch.arange(64)
    whole = random_matrix(form, 64, 512)
    for kernels in cpu(torch.float32), REFERENCE:
        assert kernels.pack(whole).nbytes == whole.format.weight_bytes(64 * 512, torch.float32)
        for matrix in whole, whole.take_inputs(slice(21, 300)):
            assert torch.equal(kernels.embed(tokens, kernels.pack(matrix, weight_format=INT4)), matrix.dequantise())


@pytest.mark.parametrize("form", FORMS)
def test_the_reference_multiplies_the_dequantised_weights(form):
    matrix = random_matrix(form, 2 * 9, 300)
    x = torch.randn(3, 300)
    expected = REFERENCE.linear(x, REFERENCE.pack(matrix.dequantise(), gated=True))
    assert_close(REFERENCE.linear(x, REFERENCE.pack(matrix, gated=True)), expected)


def test_a_nan_reaches_its_own_row_only(cpu):
    kernels = cpu(torch.float32)
    x = torch.randn(3, 64)
    x[1, 37] = torch.nan
    result = kernels.linear(x, kernels.pack(random_matrix("q4_0", 8, 64)))
    assert result.isnan().tolist() == [[False] * 8, [True] * 8, [False] * 8]


def test_experts_of_different_formats_are_refused():
    matrices = [random_matrix("q4_0", 8, 64), random_matrix("q8_0", 8, 64)]
    with pytest.raises(ValueError, match="matrix 1 of a grouped weight differs"):
        REFERENCE.pack_grouped(2, matrices.__getitem__)


def test_a_token_outside_the_embedding_is_refused(cpu):
    kernels = cpu(torch.float32)
    with pytest.raises(RuntimeError, match="outside the embedding"):
        kernels.embed(torch.tensor([8]), kernels.pack(torch.ones(8, 4)))


@pytest.mark.parametrize("weight_format", [INT8, INT6, INT4], ids=lambda each: each.name)
def test_rounding_is_within_a_step_and_alike_on_all_back_ends(cpu, weight_format):
    torch.manual_seed(0)
    weight = torch.randn(37, 200).bfloat16()
    weight[5] = 0
    errors = []
    for kernels in cpu(torch.float32), REFERENCE:
        packed = kernels.pack(weight, weight_format=weight_format)
        restored = kernels.embed(torch.arange(37), packed)
        assert packed.format.name == weight_format.name
        assert not restored[5].any()
        assert (restored - weight).abs().max() <= weight.float().abs().max() / (2**weight_format.bits - 6) * 2
        errors.append(((restored - weight) * weight).square().sum())  # as the search counts them
    assert_close(*errors, rtol=1e-3, atol=0)


def test_int4_has_less_error_than_q4_0_at_the_same_size():
    torch.manual_seed(0)
    weight = torch.randn(64, 512)
    q4_0 = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType.Q4_0)
    theirs = torch.from_numpy(gguf.dequantize(q4_0, gguf.GGMLQuantizationType.Q4_0))
    ours = rounding.round_matrix(weight, INT4, rounding.search_scales)
    assert ours.format.weight_bytes(weight.numel(), torch.float32) == q4_0.nbytes
    our_errors = ours.dequantise() - weight
    their_errors = theirs - weight
    assert our_errors.square().sum() < their_errors.square().sum()
    assert (our_errors * weight).square().sum() < 0.92 * (their_errors * weight).square().sum()  # as the search counts
