"""Which drafts stand, for chains and trees. A program takes one request."""

import torch
import triton.language as tl
from torch import Tensor

from spec_exec.kernels.triton.launch import kernel, power_of_two


def count_matches(drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> Tensor:
    matches = torch.empty_like(num_drafts)
    nodes = tokens.shape[1]
    _count_matches[(len(tokens),)](drafts, tokens, num_drafts, matches, nodes, power_of_two(nodes, 32), num_warps=1)
    return matches


def walk_tree(parents: Tensor, drafts: Tensor, tokens: Tensor, num_drafts: Tensor) -> tuple[Tensor, Tensor]:
    path = torch.empty_like(tokens)
    matches = torch.empty_like(num_drafts)
    nodes = tokens.shape[1]
    width = power_of_two(nodes, 32)
    _walk_tree[(len(tokens),)](parents, drafts, tokens, num_drafts, path, matches, nodes, width, num_warps=1)
    return path, matches


@kernel
def _count_matches(
    drafts: tl.tensor, tokens: tl.tensor, lengths: tl.tensor, matches: tl.tensor, num_nodes: int, WIDTH: tl.constexpr
) -> None:
    request = tl.program_id(0)
    places = tl.arange(0, WIDTH)
    exists = places < tl.minimum(tl.load(lengths + request), num_nodes - 1)
    draft = tl.load(drafts + request * (num_nodes - 1) + places, exists, 0)
    is_right = exists & (draft == tl.load(tokens + request * num_nodes + places, exists, 0))
    tl.store(matches + request, tl.min(tl.where(is_right, WIDTH, places)))


@kernel
def _walk_tree(
    parents: tl.tensor, drafts: tl.tensor, tokens: tl.tensor, lengths: tl.tensor, paths: tl.tensor, matches: tl.tensor,
    num_nodes: int, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    nodes = tl.arange(0, WIDTH)
    first = request * num_nodes
    last = tl.minimum(tl.load(lengths + request).to(tl.int32), num_nodes - 1)
    is_draft = (nodes > 0) & (nodes <= last)
    parent = tl.load(parents + first + nodes, is_draft, 0).to(tl.int32)
    draft = tl.load(drafts + request * (num_nodes - 1) + nodes - 1, is_draft, 0)
    is_right = is_draft & (draft == tl.load(tokens + first + parent, is_draft, 0))

    depths = tl.where(nodes == 0, 0, -1)  # of the nodes that are reached; a parent comes before its children
    for node in range(last):
        depth = tl.max(tl.where(nodes == node, depths, -1))
        depths = tl.where(is_right & (parent == node) & (depth >= 0), depth + 1, depths)
    deepest, leaf = tl.max(depths, 0, return_indices=True)
    path = tl.zeros([WIDTH], tl.int32)
    for back in range(deepest):
        path = tl.where(nodes == deepest - back, leaf, path)
        leaf = tl.max(tl.where(nodes == leaf, parent, 0))
    tl.store(paths + first + nodes, path, nodes < num_nodes)
    tl.store(matches + request, deepest)
