"""The trainer's estimate of the accept length that the engine would reach on held-out answers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from spec_exec.training.data.states import StateCache
from spec_exec.training.data.teacher import Answer
from spec_exec.training.drafter.blocks import Blocks, Example
from spec_exec.training.drafter.loss import Objective

_MAX_ANCHORS_AT_ONCE = 128  # attention costs the square of their number


class Evaluation(NamedTuple):
    """A drafter's scores on answers that it was not trained on."""

    loss: float
    accept_length: float


@torch.no_grad()
def evaluate(objective: Objective, answers: Sequence[Answer], cache: StateCache) -> Evaluation:
    """Drafts from every anchor, and then walks through each answer as greedy decoding would.

    A mean over all anchors would be too high: decoding jumps over the easy ones, and lands after each mistake.
    """
    drafter = objective.drafter
    head = drafter.tables.head
    loss_sum = 0.0
    num_rounds = 0
    num_tokens = 0
    for answer, states in cache.each(answers):
        tokens = torch.tensor(answer.tokens)
        accepted_by_anchor: list[int] = []
        for anchors in torch.tensor(answer.anchors).split(_MAX_ANCHORS_AT_ONCE):
            scores = objective(
                Blocks.of([Example(tokens, states, anchors)], drafter.num_drafts, head.device, head.dtype)
            )
            loss_sum += float(scores.draft_loss) * len(anchors)
            accepted_by_anchor += scores.num_accepted.clamp(max=drafter.spec.gamma).tolist()

        position = 0
        while position < len(accepted_by_anchor):
            position += accepted_by_anchor[position] + 1
            num_rounds += 1
        num_tokens += len(accepted_by_anchor)
    return Evaluation(loss_sum / num_tokens, num_tokens / num_rounds)
