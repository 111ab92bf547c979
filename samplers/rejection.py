"""Rejection sampling.

Every verified row yields one token, and drafts are kept for as long as they equal those tokens. Exact matching,
rejection sampling and relaxed acceptance differ only in how a row's token is drawn.
"""

from torch import Tensor

from spec_exec.kernels import Kernels


def draw_by_rejection(
    kernels: Kernels, scores: Tensor, drafts: Tensor, draft_probs: Tensor, seeds: Tensor, offsets: Tensor
) -> Tensor:
    """`[rows]` tokens, distributed as softmax(scores), that equal `drafts` as often as is possible.

    `draft_probs` is `[rows, vocab]`: what each draft was drawn from, or zeros for a row without a draft, which
    makes a plain draw. See Leviathan et al. (2023) and Chen et al. (2023).
    """
    probs = scores.softmax(-1)
    p = probs.gather(1, drafts[:, None])[:, 0]
    q = draft_probs.gather(1, drafts[:, None])[:, 0]
    has_draft = q > 0
    accepted = has_draft & (p > kernels.uniform(seeds, offsets) * q)

    residual = (probs - draft_probs).clamp(min=0)
    # Where the two distributions agree, rounding can reject a draft and leave no residual.
    recovers = has_draft & (residual.amax(-1) > 0)
    return drafts.where(
        accepted, kernels.gumbel_argmax(residual.log().where(recovers[:, None], scores), seeds, offsets)
    )
