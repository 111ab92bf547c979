"""The acceptance rules.

Every verified row yields one token, and drafts are kept for as long as they equal those tokens. Exact matching,
rejection sampling and relaxed acceptance differ only in how a row's token is drawn.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.kernels import Kernels, philox
from spec_exec.models.tree import Tree


def count_matches(drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> Tensor:
    """`[requests]`: how many leading `drafts` equal `tokens`, both `[requests, width]`."""
    exists = torch.arange(drafts.shape[1], device=drafts.device) < num_drafts[:, None]
    return ((drafts == tokens) & exists).cumprod(1).sum(1)


def walk_tree(tree: Tree, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> tuple[Tensor, Tensor]:
    """The longest path on which each draft is the token that its parent yields.

    `tokens` is `[requests, nodes]`. Returns the path's nodes by depth, in that shape too, and its number of drafts.
    """
    nodes = torch.arange(tokens.shape[1], device=tokens.device)
    is_wrong = F.pad(drafts != tokens.gather(1, tree.parents[:, 1:]), (1, 0)) | (nodes > num_drafts[:, None])
    is_reached = ~(tree.ancestors & is_wrong[:, None]).any(-1)
    matches, leaves = (tree.depths * is_reached).max(1)
    on_path = tree.ancestors[torch.arange(len(leaves), device=leaves.device), leaves]
    return torch.zeros_like(tokens).scatter_add(1, tree.depths, nodes * on_path), matches


def draw_by_rejection(
    kernels: Kernels, scores: Tensor, drafts: Tensor, draft_probs: Tensor, seeds: Tensor, offsets: Tensor
) -> Tensor:
    """`[rows]` tokens, distributed as softmax(scores), that equal `drafts` as often as is possible.

    `draft_probs` is `[rows, vocab]`: what each draft was drawn from, or zeros for a row without a draft, which
    makes a plain draw. See Leviathan et al. (2023) and Chen et al. (2023).
    """
    probs = scores.softmax(-1)
    p, q = probs.gather(1, drafts[:, None])[:, 0], draft_probs.gather(1, drafts[:, None])[:, 0]
    has_draft = q > 0
    accepted = has_draft & (p > philox.uniform(seeds, offsets) * q)

    residual = (probs - draft_probs).clamp(min=0)
    # Where the two distributions agree, rounding can reject a draft and leave no residual.
    recovers = has_draft & (residual.amax(-1) > 0)
    return drafts.where(
        accepted, kernels.gumbel_argmax(residual.log().where(recovers[:, None], scores), seeds, offsets)
    )
