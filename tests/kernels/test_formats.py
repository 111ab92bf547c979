import pytest
import torch

from spec_exec.kernels import INT8, UNQUANTISED, GroupedWeight, WeightBank, weight_format_named
from spec_exec.kernels.reference import ReferenceKernels


def test_formats_are_found_by_name():
    assert [weight_format_named(name) for name in (None, "none", "int8")] == [UNQUANTISED, UNQUANTISED, INT8]
    with pytest.raises(ValueError, match=r"no weight format 'int3'.*int8"):
        weight_format_named("int3")


def test_a_format_knows_its_size():
    assert UNQUANTISED.weight_bytes(100, torch.bfloat16) == 200
    assert INT8.weight_bytes(128, torch.float32) == 128 + 2 * 2


def test_the_released_names_still_work(cpu):
    kernels = cpu(torch.float32)
    matrices = torch.randn(3, 8, 64)
    x = torch.randn(2, 64)
    assert kernels.supports_int8
    assert not ReferenceKernels(torch.float32, 1).supports_int8
    assert WeightBank is GroupedWeight
    assert kernels.pack(matrices[0]).format is UNQUANTISED
    assert kernels.pack(matrices[0], int8=True).format == INT8
    old = kernels.pack_bank(3, matrices.__getitem__, int8=True)
    new = kernels.pack_grouped(3, matrices.__getitem__, weight_format=INT8)
    assert old.format == INT8
    assert torch.equal(kernels.bank_linear(x, old), kernels.grouped_linear(x, new))
    assert kernels.in_turn(torch.Tensor.zero_, x) is x
    assert not x.any()
