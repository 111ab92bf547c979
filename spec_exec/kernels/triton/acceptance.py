"""Which drafts are accepted, for chains and trees. A program takes one request.

Node 0 is the anchor, and node j is draft j. `tokens` holds the token that each node's row yields.
"""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.kernels.triton.launch import follow_last_kernel, launched, next_power_of_two

_WARP_SIZE = 32


def count_matches(drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> Tensor:
    """Returns how many of each request's leading `drafts` equal its `tokens`."""
    num_requests, num_nodes = tokens.shape
    matches = torch.empty_like(num_drafts)
    _count_matches[(num_requests,)](
        drafts,
        tokens,
        num_drafts,
        matches,
        num_nodes=num_nodes,
        BLOCK_NODES=next_power_of_two(num_nodes, at_least=_WARP_SIZE),
        num_warps=1,
    )
    return matches


def walk_tree(parents: Tensor, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each request's longest path on which every draft is its parent's token, and the drafts' number."""
    num_requests, num_nodes = tokens.shape
    paths = torch.empty_like(tokens)
    matches = torch.empty_like(num_drafts)
    _walk_tree[(num_requests,)](
        parents,
        drafts,
        tokens,
        num_drafts,
        paths,
        matches,
        num_nodes=num_nodes,
        BLOCK_NODES=next_power_of_two(num_nodes, at_least=_WARP_SIZE),
        num_warps=1,
    )
    return paths, matches


@launched
def _count_matches(
    drafts: tl.tensor,  # [requests, num_nodes - 1]
    tokens: tl.tensor,  # [requests, num_nodes]
    draft_counts: tl.tensor,  # [requests]
    matches: tl.tensor,  # out: [requests]
    num_nodes: int,
    BLOCK_NODES: tl.constexpr,
) -> None:
    """Finds a request's first draft that is wrong or missing. Its index is the number of matches."""
    follow_last_kernel()
    request = tl.program_id(0)
    indices = tl.arange(0, BLOCK_NODES)
    exists = indices < tl.minimum(tl.load(draft_counts + request), num_nodes - 1)
    draft = tl.load(drafts + request * (num_nodes - 1) + indices, exists, 0)
    token = tl.load(tokens + request * num_nodes + indices, exists, 0)
    is_right = exists & (draft == token)
    first_wrong = tl.min(tl.where(is_right, BLOCK_NODES, indices))
    tl.store(matches + request, first_wrong)


@launched
def _walk_tree(
    parents: tl.tensor,  # [requests, num_nodes]
    drafts: tl.tensor,  # [requests, num_nodes - 1]
    tokens: tl.tensor,  # [requests, num_nodes]
    draft_counts: tl.tensor,  # [requests]
    paths: tl.tensor,  # out: [requests, num_nodes], the accepted node at each depth
    matches: tl.tensor,  # out: [requests]
    num_nodes: int,
    BLOCK_NODES: tl.constexpr,
) -> None:
    """Walks down a request's tree along the right drafts, then back up from the deepest node that it reached.

    Triton cannot index a block, so `tl.max(tl.where(nodes == i, x, lowest))` stands for `x[i]`.
    """
    follow_last_kernel()
    request = tl.program_id(0)
    nodes = tl.arange(0, BLOCK_NODES)
    base = request * num_nodes
    last_node = tl.minimum(tl.load(draft_counts + request).to(tl.int32), num_nodes - 1)
    is_draft = (nodes > 0) & (nodes <= last_node)
    parent = tl.load(parents + base + nodes, is_draft, 0).to(tl.int32)
    draft = tl.load(drafts + request * (num_nodes - 1) + nodes - 1, is_draft, 0)
    parent_token = tl.load(tokens + base + parent, is_draft, 0)
    is_right = is_draft & (draft == parent_token)

    # Down: a node gets its depth once it is reached, and is -1 until then. A parent comes before its children.
    depths = tl.where(nodes == 0, 0, -1)
    for node in range(last_node):
        depth = tl.max(tl.where(nodes == node, depths, -1))
        depths = tl.where(is_right & (parent == node) & (depth >= 0), depth + 1, depths)

    # Up: write each node of the path at its depth.
    deepest, current = tl.max(depths, 0, return_indices=True)
    path = tl.zeros([BLOCK_NODES], tl.int32)
    for steps_up in range(deepest):
        path = tl.where(nodes == deepest - steps_up, current, path)
        current = tl.max(tl.where(nodes == current, parent, 0))
    tl.store(paths + base + nodes, path, nodes < num_nodes)
    tl.store(matches + request, deepest)
