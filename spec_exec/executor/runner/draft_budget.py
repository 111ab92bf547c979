"""The device's record of the drafts, for a step that is launched before the host has read the last one.

The host then fixes only the total of rows, from older confidences. Who gets them is settled here, from the newest.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.executor.requests.draft_record import UNSTATED_CONFIDENCE
from spec_exec.executor.runner.inputs import StepInputs
from spec_exec.kernels import Kernels
from spec_exec.kernels.walks import ancestors_of
from spec_exec.models.batch import SlotState
from spec_exec.modes import Drafts


class DeviceDraftBudget:
    def __init__(self, kernels: Kernels, state: SlotState, max_drafts: int, is_planned: bool) -> None:
        self._state = state
        num_slots = len(state.num_tokens)
        self._num_drafts = kernels.zeros((num_slots,), torch.int64)
        self._survival = kernels.zeros((num_slots, max_drafts), torch.float32) if is_planned and max_drafts else None

    def take_rows(self, inputs: StepInputs[Tensor], num_rows: int) -> Tensor:
        """Each request's rows, at most `num_rows` in all. Its drafts are used up, whether or not they get any."""
        state = self._state
        slots = inputs.slots
        at_hand = (1 + self._num_drafts[slots]) * (state.num_tokens[slots] < state.max_len[slots])
        self._num_drafts.index_fill_(0, slots, 0)
        least = torch.minimum(inputs.num_rows, at_hand).where(inputs.max_rows > 0, inputs.num_rows)
        if self._survival is None:
            return least
        # A draft's survival is known before it is drawn, and is no more than its parent's. So no draft has a say in
        # whether it is itself verified, which rejection sampling requires.
        nodes = torch.arange(1, self._survival.shape[1] + 1, device=slots.device)
        is_open = (nodes >= least[:, None]) & (nodes < torch.minimum(inputs.max_rows, at_hand)[:, None])
        ranks = self._survival[slots].where(is_open, -1).flatten().argsort(descending=True, stable=True).argsort()
        return least + (is_open & (ranks.view_as(is_open) < num_rows - least.sum())).sum(1)

    def record(self, slots: Tensor, drafts: Drafts) -> None:
        self._num_drafts[slots] = drafts.lengths
        if self._survival is None:
            return
        claims = drafts.confidences
        if claims is None:
            claims = torch.full_like(drafts.tokens, UNSTATED_CONFIDENCE, dtype=torch.float32)
        claims = claims.nan_to_num(0.0).clamp(0, 1)
        if drafts.parents is None:
            survival = claims.cumprod(1)
        else:
            survival = claims[:, None].where(ancestors_of(F.pad(drafts.parents, (1, 0)))[:, 1:, 1:], 1).prod(-1)
        self._survival[slots, : survival.shape[1]] = survival
