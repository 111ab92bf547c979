"""Finds how far a request's drafts are right, in plain torch. Node 0 is the anchor, and node j is draft j."""

import torch
import torch.nn.functional as F
from torch import Tensor


def ancestors_of(parents: Tensor) -> Tensor:
    """Returns a `[requests, nodes, nodes]` mask of each node's ancestors, among which is the node itself."""
    requests, nodes = parents.shape
    ancestors = torch.eye(nodes, dtype=torch.bool, device=parents.device).expand(requests, -1, -1)
    jumps = parents
    for _ in range((nodes - 1).bit_length()):  # each round doubles the generations that are known
        ancestors = ancestors | ancestors.gather(1, jumps[..., None].expand(-1, -1, nodes))
        jumps = jumps.gather(1, jumps)
    return ancestors


def count_matches(drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> Tensor:
    """Does the work of `Kernels.count_matches`."""
    exists = torch.arange(drafts.shape[1], device=drafts.device) < num_drafts[:, None]
    is_right = (drafts == tokens[:, :-1]) & exists
    return is_right.cumprod(1).sum(1)  # the running product is 0 from the first wrong draft on


def walk_tree(parents: Tensor, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> tuple[Tensor, Tensor]:
    """Does the work of `Kernels.walk_tree`."""
    nodes = torch.arange(tokens.shape[1], device=tokens.device)
    ancestors = ancestors_of(parents)

    # A node is reached if nothing on the way to it is wrong. The anchor is never wrong.
    yielded_by_parent = tokens.gather(1, parents[:, 1:])
    is_padding = nodes > num_drafts[:, None]
    is_wrong = F.pad(drafts != yielded_by_parent, (1, 0)) | is_padding
    is_reached = ~(ancestors & is_wrong[:, None]).any(-1)

    # The path leads to the deepest node that is reached.
    depths = ancestors.sum(-1) - 1
    matches, leaves = depths.where(is_reached, 0).max(1)
    on_path = ancestors[torch.arange(len(leaves), device=leaves.device), leaves]
    path = torch.zeros_like(tokens).scatter_add(1, depths, nodes.where(on_path, 0))
    return path, matches
