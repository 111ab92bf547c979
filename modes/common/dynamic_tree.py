"""The dynamic tree of EAGLE-2 (Li et al., 2024), over any autoregressive drafter."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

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
    """The shape of a request's drafts: a chain, or a tree."""

    depth: int
    nodes: int  # the drafts that are verified; a chain has as many as it is deep
    branching: int | None = None  # the nodes expanded at each level, and the children of each; None for a chain

    @classmethod
    def read(cls, config: TreeDecodingConfig, default_depth: int, windows: Iterable[int | None]) -> Self:
        """Returns the shape that `config` asks for. A tree must be less deep than each of the sliding `windows`."""
        branching = config.dynamic_tree_max_topK
        if not config.use_dynamic_tree or branching is None:
            if branching is not None:
                logger.warning("speculative_config.dynamic_tree_max_topK has no effect without use_dynamic_tree.")
            length = chain_length(config, default_depth)
            return cls(depth=length, nodes=length)

        depth = config.resolve_draft_len(default_depth)
        max_nodes = depth * branching
        nodes = config.max_total_draft_tokens or max_nodes
        if not depth <= nodes <= max_nodes:
            raise ConfigError(
                f"speculative_config.max_total_draft_tokens is {nodes}, but a tree needs from max_draft_len ({depth}) "
                f"to max_draft_len x dynamic_tree_max_topK ({max_nodes})."
            )
        narrowest = min((window for window in windows if window), default=None)
        if narrowest is not None and narrowest <= depth:
            raise ConfigError(
                f"speculative_config.max_draft_len is {depth}, but a tree must be less deep than the sliding_window "
                f"({narrowest}). Lower it, or draft a chain."
            )
        return cls(depth, nodes, branching)

    @property
    def is_tree(self) -> bool:
        return self.branching is not None

    @property
    def cached_rows(self) -> int:
        """The number of drafts that are fed back to the drafter, and so take a place in its cache."""
        return (self.depth - 1) * (self.branching or 1)

    def drafter(self, chain: AutoregressiveDrafter) -> Drafter[Any]:
        """Returns a drafter of this shape: `chain` itself, or a tree that is grown with its model."""
        if self.branching is None:
            return chain
        return TreeDrafter(chain, self.branching, self.nodes)


class _Candidates(NamedTuple):
    """Nodes that may become drafts. Each field is `[requests, candidates]`.

    A candidate's id counts from 1, in the order of appearance across all levels. The anchor's id is 0.
    """

    tokens: Tensor
    scores: Tensor
    parent_ids: Tensor


class TreeDrafter(Drafter[Tensor]):
    """A drafter that expands the best `branching` nodes of each level, and keeps the best `max_nodes` of all it saw.

    A node's score is its path's log-probability. Drafts come out best first, so any prefix of them is a tree too.
    """

    def __init__(self, chain: AutoregressiveDrafter, branching: int, max_nodes: int) -> None:
        self.chain = chain
        self.branching = branching
        self.max_nodes = max_nodes

    def ingest(self, batch: DraftBatch) -> Tensor:
        return self.chain.ingest(batch)

    def propose(self, batch: DraftBatch, ingested: Tensor) -> Drafts:
        requests = torch.arange(len(ingested), device=ingested.device)[:, None]  # x[requests, i] picks by request
        levels = self._grow(batch, ingested, requests)
        return self._prune(batch, levels, requests)

    def _grow(self, batch: DraftBatch, ingested: Tensor, requests: Tensor) -> list[_Candidates]:
        """Returns the candidates of each level. Every level after the first takes one forward pass."""
        num_requests = len(ingested)
        branching = self.branching
        device = ingested.device

        # Each expanded node takes a row of the drafter's cache. `own_rows[level]` marks them, one for each node.
        num_cached = (batch.draft_len - 1) * branching
        own_rows = torch.eye(num_cached, dtype=torch.bool, device=device).split(branching)

        # The frontier is the nodes to expand next, at first the anchor alone. Each of these is [requests, nodes, ...].
        hidden = ingested[:, None]
        scores = ingested.new_zeros(num_requests, 1)
        ids = torch.zeros_like(requests)
        ancestors = torch.zeros(num_requests, 1, num_cached, dtype=torch.bool, device=device)  # the rows that it sees

        levels = []
        first_id = 1  # of this level's candidates
        for depth in range(1, batch.draft_len + 1):
            child_tokens, child_scores = self._children(batch, depth, hidden, scores)
            levels.append(_Candidates(child_tokens, child_scores, ids.repeat_interleave(branching, dim=1)))
            if depth == batch.draft_len:
                break  # the last level is never expanded

            # The best children become the frontier.
            best = _best_first(child_scores, branching)  # [requests, branching]
            parents = best // branching  # their parents' places in the old frontier
            scores = child_scores[requests, best]
            ids = first_id + best
            ancestors = ancestors[requests, parents] | own_rows[depth - 1]
            first_id += child_tokens.shape[1]

            rows = self._frontier_rows(batch, depth, child_tokens[requests, best], ancestors)
            parent_hidden = hidden[requests, parents].flatten(0, 1)
            hidden = self.chain.advance(batch, rows, parent_hidden).view(num_requests, branching, -1)
        return levels

    def _prune(self, batch: DraftBatch, levels: Sequence[_Candidates], requests: Tensor) -> Drafts:
        """Returns the best candidates of all levels as drafts, best first."""
        tokens = torch.cat([level.tokens for level in levels], dim=1)
        scores = torch.cat([level.scores for level in levels], dim=1)
        parent_ids = torch.cat([level.parent_ids for level in levels], dim=1)

        num_kept = min(self.max_nodes, batch.draft_len * self.branching)
        kept = _best_first(scores, num_kept)  # [requests, drafts]
        kept_ids = kept + 1
        kept_parent_ids = parent_ids[requests, kept]

        # `Drafts.parents` names a parent by its place among the drafts, counted from 1, and the anchor by 0.
        score_by_id = F.pad(scores, (1, 0))
        places = torch.arange(1, kept.shape[1] + 1, device=kept.device).expand_as(kept)
        place_by_id = kept.new_zeros(score_by_id.shape).scatter(1, kept_ids, places)

        log_probs = score_by_id[requests, kept_ids] - score_by_id[requests, kept_parent_ids]  # given the parent
        return Drafts(
            tokens=tokens[requests, kept],
            lengths=(batch.draft_lens * self.branching).clamp(max=self.max_nodes),
            parents=place_by_id[requests, kept_parent_ids],
            confidences=log_probs.exp().nan_to_num(0.0),
        )

    def _children(self, batch: DraftBatch, depth: int, hidden: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tokens and scores of every frontier node's best children, as `[requests, nodes * branching]`."""
        num_requests, num_nodes = scores.shape
        slots = batch.sequences.slots.repeat_interleave(num_nodes)
        positions = (batch.anchors + depth).repeat_interleave(num_nodes)
        logits = self.chain.logits(hidden.flatten(0, 1))
        tokens, log_probs = self.chain.sampler.rank_drafts(logits, slots, positions, self.branching)

        child_scores = (scores.view(-1, 1) + log_probs).view(num_requests, -1)
        drafts_this_deep = depth <= batch.draft_lens[:, None]
        return tokens.view_as(child_scores), child_scores.where(drafts_this_deep, -torch.inf)

    def _frontier_rows(self, batch: DraftBatch, depth: int, tokens: Tensor, ancestors: Tensor) -> Batch:
        """Returns the rows that feed the frontier's `tokens` back to the drafter, each seeing only its own path.

        Levels lie one after another in the cache, but all the rows of a level share one position.
        """
        tree_start = batch.anchors  # [requests]
        level_start = tree_start + (depth - 1) * self.branching
        rows = batch.sequences.runs(tokens, level_start, live=depth < batch.draft_lens)

        tree_start_by_row = tree_start[rows.layout.sequence] * rows.live  # 0 for padding
        layout = replace(
            rows.layout,
            positions=tree_start_by_row + (depth - 1),
            tree=TreeMask(tree_start_by_row, ancestors.flatten(0, 1)),
        )
        return Batch(rows.tokens, layout)


def _best_first(scores: Tensor, count: int) -> Tensor:
    """Returns the indices of each request's `count` highest scores, best first.

    Ties go to the earlier candidate, and so to the shallower: a child never comes before its parent.
    """
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]
