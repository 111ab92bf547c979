"""Chooses on the device which drafts get a step's rows. Only the overlap scheduler needs it.

A step that is launched before the host has read the last one verifies drafts that the host has not seen. So the host
fixes only the total of rows, from older confidences, and the device decides who gets them, from the newest.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.executor.runner.inputs import StepInputs
from spec_exec.kernels import Kernels
from spec_exec.kernels.walks import ancestors_of
from spec_exec.models.batch import SlotState
from spec_exec.modes import Drafts

UNSTATED_CONFIDENCE = 0.7  # for a drafter that gives none; the planner's calibration finds the true rate


class DeviceDraftBudget:
    """The device's record of how many drafts each slot has, and of how likely each is to be accepted."""

    def __init__(self, kernels: Kernels, state: SlotState, max_drafts: int, *, is_planned: bool) -> None:
        num_slots = len(state.num_tokens)
        self._state = state
        self._num_drafts = kernels.zeros((num_slots,), torch.int64)
        self._survival = None  # without the planner, every draft at hand gets a row
        if is_planned and max_drafts:
            self._survival = kernels.zeros((num_slots, max_drafts), torch.float32)

    def take_rows(self, inputs: StepInputs[Tensor], num_rows: int) -> Tensor:
        """Returns each request's rows, at most `num_rows` in all. It uses up the drafts, with or without a row."""
        state = self._state
        slots = inputs.slots
        min_rows, max_rows = state.indexing.row_bounds(
            state.lengths, self._num_drafts, slots, inputs.num_rows, inputs.max_rows
        )
        if self._survival is None:
            return min_rows

        # The remaining rows go to the likeliest drafts of any request. A draft's survival is known before it is drawn,
        # and is no more than its parent's. So no draft has a say in whether it is itself verified, which rejection
        # sampling requires.
        nodes = torch.arange(1, self._survival.shape[1] + 1, device=slots.device)
        is_optional = (nodes >= min_rows[:, None]) & (nodes < max_rows[:, None])  # [requests, drafts]
        survival = self._survival[slots].where(is_optional, -1)
        places = survival.flatten().argsort(descending=True, stable=True).argsort().view_as(survival)
        gets_row = is_optional & (places < num_rows - min_rows.sum())
        return min_rows + gets_row.sum(1)

    def record(self, slots: Tensor, drafts: Drafts) -> None:
        """Keeps what the next step's `take_rows` needs to know of new drafts."""
        self._num_drafts[slots] = drafts.lengths
        if self._survival is None:
            return
        confidences = drafts.confidences
        if confidences is None:
            confidences = torch.full_like(drafts.tokens, UNSTATED_CONFIDENCE, dtype=torch.float32)
        confidences = confidences.nan_to_num(0.0).clamp(0, 1)
        if drafts.parents is None:
            survival = confidences.cumprod(1)
        else:
            is_ancestor = ancestors_of(F.pad(drafts.parents, (1, 0)))[:, 1:, 1:]  # [requests, drafts, drafts]
            survival = confidences[:, None].where(is_ancestor, 1).prod(-1)
        self._survival[slots, : survival.shape[1]] = survival
