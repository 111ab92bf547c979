"""Rejection sampling (Leviathan et al., 2023; Chen et al., 2023), as a way to draw the token that a row yields.

With p for the target's distribution and q for the drafter's, a draft x is accepted with probability
min(1, p(x) / q(x)). Otherwise the token is drawn from the residual, max(p - q, 0). Either way it is distributed as p.
"""

from torch import Tensor

from spec_exec.kernels import Kernels


def draw_by_rejection(
    kernels: Kernels, scores: Tensor, drafts: Tensor, draft_probs: Tensor, seeds: Tensor, offsets: Tensor
) -> Tensor:
    """Returns `[rows]` tokens that are distributed as softmax(scores), and equal `drafts` as often as is possible.

    `draft_probs` is `[rows, vocab]`: what each draft was drawn from, or zeros for a row without a draft, which
    makes a plain draw.
    """
    target_probs = scores.softmax(-1)
    p = target_probs.gather(1, drafts[:, None])[:, 0]
    q = draft_probs.gather(1, drafts[:, None])[:, 0]
    has_draft = q > 0
    is_accepted = has_draft & (p > kernels.uniform(seeds, offsets) * q)

    # Where the two distributions agree, rounding can reject a draft and leave no residual. That makes a plain draw too.
    residual = (target_probs - draft_probs).clamp(min=0)
    has_residual = has_draft & (residual.amax(-1) > 0)
    recovery_scores = residual.log().where(has_residual[:, None], scores)
    recovered = kernels.gumbel_argmax(recovery_scores, seeds, offsets)
    return drafts.where(is_accepted, recovered)
