"""The C++ kernels of the gated DeltaNet and of the elementwise formulas, against the reference."""

import pytest
import torch
from torch.testing import assert_close

from spec_exec.kernels import Norm
from spec_exec.kernels.combinations import Combination, Formula
from spec_exec.kernels.reference import ReferenceKernels

from recurrent_layer import RecurrentLayer, at_once, stacked, with_drafts_and_snapshots

REFERENCE = ReferenceKernels(torch.float32, 1)


def test_the_reference_forgets_rejected_drafts_and_resumes_from_snapshots():
    expected = stacked(at_once(RecurrentLayer(REFERENCE)))
    assert_close(stacked(with_drafts_and_snapshots(RecurrentLayer(REFERENCE))), expected)


@pytest.mark.parametrize("value_dim", [20, 72])
def test_a_row_has_the_same_bits_after_drafts_and_snapshots(cpu, value_dim):
    whole = stacked(at_once(RecurrentLayer(cpu(torch.float32), value_dim=value_dim)))
    assert_close(whole, stacked(at_once(RecurrentLayer(REFERENCE, value_dim=value_dim))), atol=1e-4, rtol=1e-4)
    layer = RecurrentLayer(cpu(torch.float32, threads=1), value_dim=value_dim)
    assert torch.equal(stacked(with_drafts_and_snapshots(layer)), whole)


@pytest.mark.parametrize(("run", "message"), [((0, 1, 4, 0), "too far beyond"), ((5, 1, 0, 0), "too far beyond")])
def test_a_pass_that_its_state_has_no_room_for_is_refused(cpu, run, message):
    with pytest.raises((IndexError, ValueError, RuntimeError), match=message):
        RecurrentLayer(cpu(torch.float32)).run(run, (0, 0, 0, 0))


def test_every_formula(cpu):
    kernels = cpu(torch.float32)
    a, b = torch.randn(2, 3, 37) * torch.logspace(-3, 2, 37)
    a[0, 0] = torch.nan
    for formula in Formula:
        for other in [None] if formula <= Formula.SOFT_CAP else [b, b[:, 30:31].contiguous()]:
            combination = Combination(formula, 2.5)
            expected = REFERENCE.combine(combination, a, other)
            assert_close(kernels.combine(combination, a, other), expected, equal_nan=True, atol=1e-5, rtol=1e-5)


def test_heads_are_normalised_and_rotated_apart_and_rows_are_taken(cpu):
    kernels = cpu(torch.float32)
    x, residual = torch.randn(2, 3, 36)
    choices = torch.tensor([[2, 0], [1, 1]])
    for name, arguments in {
        "rms_norm": (x, Norm(torch.randn(12), 1e-3), residual),
        "rotate": (x, torch.randn(3, 8), 12),
        "take_rows": (x, choices),
    }.items():
        assert_close(getattr(kernels, name)(*arguments), getattr(REFERENCE, name)(*arguments))
