"""The dynamic tree of EAGLE-2 (Li et al., 2024), over any autoregressive drafter."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_exec.config.drafters import TreeDecodingConfig
from spec_exec.errors import ConfigError
from spec_exec.kernels import TreeMask
from spec_exec.models.batch import Batch
from spec_exec.modes.common.autoregressive import AutoregressiveDrafter
from spec_exec.modes.interface import DraftBatch, Drafter, Drafts, chain_length

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DraftShape:
    """A chain, or a tree."""

    depth: int
    nodes: int
    branching: int | None = None

    @classmethod
    def read(cls, config: TreeDecodingConfig, default_depth: int, windows: Iterable[int | None]) -> Self:
        branching = config.dynamic_tree_max_topK
        if not (config.use_dynamic_tree and branching):
            if branching:
                logger.warning("speculative_config.dynamic_tree_max_topK has no effect without use_dynamic_tree.")
            return cls(length := chain_length(config, default_depth), length)
        depth = config.resolve_draft_len(default_depth)
        if not depth <= (nodes := config.max_total_draft_tokens or depth * branching) <= depth * branching:
            raise ConfigError(
                f"speculative_config.max_total_draft_tokens is {nodes}, but a tree needs from max_draft_len ({depth}) "
                f"to max_draft_len x dynamic_tree_max_topK ({depth * branching})."
            )
        if (window := min(filter(None, windows), default=depth + 1)) <= depth:
            raise ConfigError(
                f"speculative_config.max_draft_len is {depth}, but a tree must be less deep than the sliding_window "
                f"({window}). Lower it, or draft a chain."
            )
        return cls(depth, nodes, branching)

    @property
    def is_tree(self) -> bool:
        return self.branching is not None

    @property
    def cached_rows(self) -> int:
        """Drafts that are fed back to the drafter."""
        return (self.depth - 1) * (self.branching or 1)

    def drafter(self, chain: AutoregressiveDrafter) -> Drafter[Any]:
        return TreeDrafter(chain, self.branching, self.nodes) if self.branching else chain


class TreeDrafter(Drafter[Tensor]):
    """Expands the best `branching` nodes of each level, then keeps the best `max_nodes` of all that it has seen.

    A node's score is its path's log-probability. Drafts come out best first, so any prefix of them is a tree too.
    """

    def __init__(self, chain: AutoregressiveDrafter, branching: int, max_nodes: int) -> None:
        self.chain = chain
        self.branching = branching
        self.max_nodes = max_nodes

    def ingest(self, batch: DraftBatch) -> Tensor:
        return self.chain.ingest(batch)

    def propose(self, batch: DraftBatch, ingested: Tensor) -> Drafts:
        count = len(ingested)
        width = self.branching
        device = ingested.device
        requests = torch.arange(count, device=device)[:, None]
        num_cached = (batch.draft_len - 1) * width
        # The frontier, each [requests, nodes, ...]. Candidates are numbered from 1 as they appear; the anchor is 0.
        hidden = ingested[:, None]
        scores = ingested.new_zeros(count, 1)
        numbers = torch.zeros_like(requests)
        lineage = torch.zeros(count, 1, num_cached, dtype=torch.bool, device=device)  # the cached rows that each sees
        own_rows = torch.eye(num_cached, dtype=torch.bool, device=device).split(width)
        levels = []
        first_number = 1
        for depth in range(1, batch.draft_len + 1):
            tokens, scores = self._children(batch, depth, hidden, scores)
            levels.append((tokens, scores, numbers.repeat_interleave(width, dim=1)))
            if depth < batch.draft_len:
                best = _best_first(scores, width)
                scores = scores[requests, best]
                numbers = first_number + best
                first_number = first_number + tokens.shape[1]
                lineage = lineage[requests, best // width] | own_rows[depth - 1]
                rows = self._frontier_rows(batch, depth, tokens[requests, best], lineage)
                hidden = self.chain.advance(batch, rows, hidden[requests, best // width].flatten(0, 1)).view(
                    count, width, -1
                )

        tokens, scores, parents = (torch.cat(column, dim=1) for column in zip(*levels, strict=True))
        kept = _best_first(scores, min(self.max_nodes, batch.draft_len * width))
        places = torch.arange(1, kept.shape[1] + 1, device=device).expand_as(kept)
        place_by_number = kept.new_zeros(count, scores.shape[1] + 1).scatter(1, kept + 1, places)
        lengths = (batch.draft_lens * width).clamp(max=self.max_nodes)
        parents, scores = parents[requests, kept], F.pad(scores, (1, 0))  # by number
        confidences = (scores[requests, kept + 1] - scores[requests, parents]).exp().nan_to_num(0.0)
        return Drafts(
            tokens[requests, kept], lengths, parents=place_by_number[requests, parents], confidences=confidences
        )

    def _children(self, batch: DraftBatch, depth: int, hidden: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens and scores, `[requests, frontier * branching]`."""
        slots, positions = (
            each.repeat_interleave(scores.shape[1]) for each in (batch.sequences.slots, batch.anchors + depth)
        )
        logits = self.chain.logits(hidden.flatten(0, 1))
        tokens, log_probs = self.chain.sampler.rank_drafts(logits, slots, positions, self.branching)
        children = (scores.view(-1, 1) + log_probs).view(len(scores), -1)
        return tokens.view_as(children), children.where(depth <= batch.draft_lens[:, None], -torch.inf)

    def _frontier_rows(self, batch: DraftBatch, depth: int, tokens: Tensor, lineage: Tensor) -> Batch:
        """Levels lie one after another in the cache; the rows of one share a position."""
        start = batch.anchors + (1 - self.chain.shift)
        rows = batch.sequences.runs(tokens, start + (depth - 1) * self.branching, depth < batch.draft_lens)
        start = start[rows.layout.sequence] * rows.live
        mask = TreeMask(start, lineage.flatten(0, 1))
        return Batch(rows.tokens, replace(rows.layout, positions=start + (depth - 1), tree=mask))


def _best_first(scores: Tensor, count: int) -> Tensor:
    """Ties go to the earlier, and so to the shallower: a child never comes before its parent."""
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]
