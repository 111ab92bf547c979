import pytest
import torch
from torch.testing import assert_close

from spec_exec.kernels import INT8, UNQUANTISED, Router
from spec_exec.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.float32, 1)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16, torch.int8])
@pytest.mark.parametrize(
    ("gated", "shared", "chosen"), [(True, True, True), (False, False, True), (False, False, False)]
)
def test_a_grouped_gemms_matmuls_have_the_bits_of_single_ones(cpu, stored, gated, shared, chosen):
    torch.manual_seed(0)
    kernels, int8 = cpu(torch.float32, threads=3), stored is torch.int8
    matrices = (torch.randn(5, 44, 70) / 8).to(torch.float32 if int8 else stored)
    choices = torch.randint(3, (150, 5)) * 2 if chosen else torch.arange(5).expand(150, 5)  # over a slab of rows each
    x = torch.randn(150, 1 if shared else 5, 70)

    def run(kernels, weight_format):
        grouped = kernels.pack_grouped(5, matrices.__getitem__, gated=gated, weight_format=weight_format)
        return kernels.grouped_linear(x.flatten(1), grouped, choices if chosen else None).view(150, 5, -1)

    result = run(kernels, INT8 if int8 else UNQUANTISED)
    assert_close(result, run(REFERENCE, UNQUANTISED), atol=0.2 if int8 else 1e-4, rtol=0)
    for index in choices.unique():
        inputs = x.expand(-1, 5, -1)[choices == index]
        single = kernels.linear(inputs, kernels.pack(matrices[index], gated=gated, int8=int8))
        assert torch.equal(result[choices == index], single)


@pytest.mark.parametrize(
    "router",
    [Router(4, 1, 1, False, None, True, 1.0), Router(5, 6, 2, True, torch.linspace(-0.2, 0.2, 24), False, 2.5)],
)
def test_routing_and_mixing_match_the_reference(cpu, router):
    torch.manual_seed(0)
    kernels, logits = cpu(torch.float32), torch.randn(300, 24)
    logits[0] = 0  # ties
    choices, weights = kernels.route(logits, router)
    assert_close((choices, weights), REFERENCE.route(logits, router))
    parts, residual = torch.randn(300, router.top_k * 37), torch.randn(300, 37)
    for own in residual, None:
        assert_close(kernels.mix(parts, weights, own), REFERENCE.mix(parts, weights, own))
    assert len(kernels.route(torch.full((1, 24), torch.nan), router)[0].unique()) == router.top_k


def test_a_choice_outside_the_grouped_weight_is_an_error(cpu):
    kernels = cpu(torch.float32)
    with pytest.raises(RuntimeError, match="a chosen matrix is outside the grouped weight"):
        kernels.grouped_linear(
            torch.ones(1, 4), kernels.pack_grouped(2, lambda _: torch.ones(4, 4)), torch.tensor([[2]])
        )
