"""How the device shares a step's rows among the drafts."""

import pytest
import torch

from spec_exec.executor.runner.draft_budget import DeviceDraftBudget
from spec_exec.executor.runner.inputs import StepInputs
from spec_exec.kernels.reference import ReferenceKernels
from spec_exec.models.batch import SlotState
from spec_exec.modes import Drafts


@pytest.mark.parametrize(
    ("parents", "spare", "expected"),
    [
        (None, 0, [1, 1, 2]),
        (None, 2, [3, 1, 2]),
        (None, 4, [3, 3, 2]),
        (None, 99, [4, 3, 3]),
        ([0, 1, 0], 4, [4, 2, 2]),
    ],
)
def test_spare_rows_go_to_the_likeliest_drafts(parents, spare, expected):
    kernels, slots = ReferenceKernels(torch.float32, 1), torch.arange(3)
    state = SlotState(kernels, 3, 20, 4)
    state.max_len[:3] = 20
    budget = DeviceDraftBudget(kernels, state, max_drafts=3, is_planned=True)
    confidences = torch.tensor([[0.9, 0.9, 0.55], [0.6, 0.85, 0.9], [0.1, torch.nan, 1.0]])
    links = parents and torch.tensor([parents] * 3)
    budget.record(slots, Drafts(slots.expand(3, 3), torch.tensor([3, 2, 3]), parents=links, confidences=confidences))
    inputs = StepInputs(slots, torch.tensor([1, 1, 2]), torch.tensor([4, 4, 3]), *[None] * 3)
    assert budget.take_rows(inputs, 4 + spare).tolist() == expected
    assert budget.take_rows(inputs, 99).tolist() == [1, 1, 1]
