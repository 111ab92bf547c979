"""How far a request's drafts are right, in plain torch. Node 0 is the anchor, and node j is draft j."""

import torch
import torch.nn.functional as F
from torch import Tensor


def ancestors_of(parents: Tensor) -> Tensor:
    """`[requests, nodes, nodes]` bool; a node is among its own."""
    requests, nodes = parents.shape
    ancestors = torch.eye(nodes, dtype=torch.bool, device=parents.device).expand(requests, -1, -1)
    jumps = parents
    for _ in range((nodes - 1).bit_length()):  # each round doubles the generations that are known
        ancestors = ancestors | ancestors.gather(1, jumps[..., None].expand(-1, -1, nodes))
        jumps = jumps.gather(1, jumps)
    return ancestors


def count_matches(drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> Tensor:
    exists = torch.arange(drafts.shape[1], device=drafts.device) < num_drafts[:, None]
    return ((drafts == tokens[:, :-1]) & exists).cumprod(1).sum(1)


def walk_tree(parents: Tensor, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> tuple[Tensor, Tensor]:
    nodes = torch.arange(tokens.shape[1], device=tokens.device)
    ancestors = ancestors_of(parents)
    is_wrong = F.pad(drafts != tokens.gather(1, parents[:, 1:]), (1, 0)) | (nodes > num_drafts[:, None])
    is_reached = ~(ancestors & is_wrong[:, None]).any(-1)
    depths = ancestors.sum(-1) - 1
    matches, leaves = (depths * is_reached).max(1)
    on_path = ancestors[torch.arange(len(leaves), device=leaves.device), leaves]
    return torch.zeros_like(tokens).scatter_add(1, depths, nodes * on_path), matches
