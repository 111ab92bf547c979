"""Drafts that branch. Node 0 is the anchor and node j is draft j; a parent comes before its children."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from spec_exec.kernels import AttentionLayout, TreeMask
from spec_exec.kernels.walks import ancestors_of


@dataclass(frozen=True, slots=True)
class Tree:
    parents: Tensor  # [requests, nodes]; the anchor is its own parent
    ancestors: Tensor  # [requests, nodes, nodes] bool; a node is among its own
    depths: Tensor  # [requests, nodes]

    @classmethod
    def of(cls, parents: Tensor) -> Self:
        ancestors = ancestors_of(parents)
        return cls(parents, ancestors, ancestors.sum(-1) - 1)

    def arrange(self, layout: AttentionLayout, anchors: Tensor) -> AttentionLayout:
        """Makes a tree of causal rows: each node keeps its place in the cache, but takes its depth as its position."""
        start = anchors[layout.sequence]
        node = (layout.positions - start).clamp(0, self.parents.shape[1] - 1)
        positions = layout.positions - node + self.depths[layout.sequence, node]
        return replace(layout, positions=positions, tree=TreeMask(start, self.ancestors[layout.sequence, node]))
