"""Drafts that branch. Node 0 is the anchor and node j is draft j; a parent comes before its children."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from spec_exec.kernels import AttentionLayout, TreeMask


@dataclass(frozen=True, slots=True)
class Tree:
    parents: Tensor  # [requests, nodes]; the anchor is its own parent
    ancestors: Tensor  # [requests, nodes, nodes] bool; a node is among its own
    depths: Tensor  # [requests, nodes]

    @classmethod
    def of(cls, parents: Tensor) -> Self:
        requests, nodes = parents.shape
        ancestors, jumps = torch.eye(nodes, dtype=torch.bool, device=parents.device).expand(requests, -1, -1), parents
        for _ in range((nodes - 1).bit_length()):  # each round doubles the generations that are known
            ancestors = ancestors | ancestors.gather(1, jumps[..., None].expand(-1, -1, nodes))
            jumps = jumps.gather(1, jumps)
        return cls(parents, ancestors, ancestors.sum(-1) - 1)

    def arrange(self, layout: AttentionLayout, anchors: Tensor) -> AttentionLayout:
        """Makes a tree of causal rows: each node keeps its place in the cache, but takes its depth as its position."""
        start = anchors[layout.sequence]
        node = (layout.positions - start).clamp(0, self.parents.shape[1] - 1)
        positions = layout.positions - node + self.depths[layout.sequence, node]
        return replace(layout, positions=positions, tree=TreeMask(start, self.ancestors[layout.sequence, node]))
