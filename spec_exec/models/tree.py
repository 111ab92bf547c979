"""Drafts that branch. Node 0 is the anchor and node j is draft j; a parent comes before its children."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from spec_exec.kernels import AttentionLayout, TreeMask
from spec_exec.kernels.walks import ancestors_of


@dataclass(frozen=True, slots=True)
class Tree:
    """The shape of each request's tree of drafts. The tokens themselves are stored like a chain's, in node order."""

    parents: Tensor  # [requests, nodes]; the anchor is its own parent
    ancestors: Tensor  # [requests, nodes, nodes] bool: whether node i descends from node j, or is node j
    depths: Tensor  # [requests, nodes]; 0 for the anchor

    @classmethod
    def of(cls, parents: Tensor) -> Self:
        """Derives the ancestors and the depths from the parents."""
        ancestors = ancestors_of(parents)
        return cls(parents, ancestors, depths=ancestors.sum(-1) - 1)

    def arrange(self, layout: AttentionLayout, anchors: Tensor) -> AttentionLayout:
        """Returns a causal layout rearranged as this tree. `anchors` holds the position of each request's node 0.

        Each node keeps its cache slot. But its position becomes the anchor's plus its depth, and of the tree's nodes
        it sees only its ancestors.
        """
        row_anchors = anchors[layout.sequence]
        # Rows before the anchor, such as a prompt's, count as node 0, which leaves their positions as they are.
        nodes = (layout.positions - row_anchors).clamp(0, self.parents.shape[1] - 1)
        positions = layout.positions - nodes + self.depths[layout.sequence, nodes]
        mask = TreeMask(start=row_anchors, ancestors=self.ancestors[layout.sequence, nodes])
        return replace(layout, positions=positions, tree=mask)
