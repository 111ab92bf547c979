"""`SparseKernels`: attention over chosen or compressed entries, as DeepSeek-V3.2, GLM-5 and DeepSeek-V4 have it.

An *entry* is one cached vector that all heads share. It is the key, and its leading features are also the value. A
cache has one entry for each *ratio* positions: for every position, or for each group that a compressor pools. An entry
lies in the page of its last position, and the row at that position writes it. So it depends on no later token, and one
that a rejected draft helped to make is overwritten before any row can see it.

The kernels here are plain torch, and state what the other back ends compute.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from spec_exec.kernels.interface import AttentionLayout, KvCache, Norm

NO_ENTRY = -1


class Source(NamedTuple):
    """A cache of entries, with the layout that finds its pages."""

    cache: "KvCache"
    layout: "AttentionLayout"


class Reading(NamedTuple):
    """The entries that each row attends to, under one softmax."""

    recent: Source | None = None  # of which it sees the latest `window` positions
    window: int = 0
    distant: Source | None = None  # of which it sees its `selection`, or all that are complete if there is none
    selection: Tensor | None = None


class SparseKernels:
    """The kernels that write, choose and read entries. A row's results depend on no row beside it."""

    def layer_norm(self, x: Tensor, norm: "Norm", bias: Tensor) -> Tensor:
        """Returns each row's layer norm, which an indexer's keys may have."""
        return F.layer_norm(x, x.shape[1:], norm.gain, bias, norm.eps)

    def cache_entries(self, x: Tensor, source: Source) -> None:
        """Caches each row that is the last position of an entry. It is rounded to the cache's dtype, and saturates."""
        cache, layout = source
        is_written = (layout.write_slots >= 0) & ((layout.positions + 1) % cache.shape.ratio == 0)
        places = _places(cache, layout.write_slots // cache.page_size, layout.write_slots % cache.page_size)
        largest = torch.finfo(cache.keys.dtype).max
        cache.keys[places.where(is_written, -1)] = x.clamp(-largest, largest).to(cache.keys.dtype)

    def compress(self, inputs: Source, position_bias: Tensor, dim: int) -> Tensor:
        """Returns, for each row that ends a group of positions, the group's pooled vector. Other rows yield zeros.

        `inputs` holds each position's candidates and then their scores, both as wide as the `[ratio, width]` bias of
        the scores. Each feature is a sum of its candidates under a softmax. If `width` is twice `dim`, groups overlap:
        the first half comes from the group before, and the second half from the row's own.
        """
        cache, layout = inputs
        ratio, width = position_bias.shape
        num_groups = width // dim  # that an entry pools: 1, or 2 if they overlap
        offsets = torch.arange(-num_groups * ratio, 0, device=position_bias.device)
        positions = layout.positions[:, None] + 1 + offsets  # [rows, members]
        known = positions.clamp(min=0)
        pages = layout.page_table[layout.sequence[:, None], known // cache.page_size]
        members = cache.keys[_places(cache, pages, known % cache.page_size)].float()

        def own_features(values: Tensor) -> Tensor:
            """Narrows `[rows, members, width]` to `[rows, members, dim]`. Group g keeps the g-th run of features."""
            groups = values.chunk(num_groups, dim=1)
            return torch.cat([group.split(dim, dim=2)[index] for index, group in enumerate(groups)], dim=1)

        exists = positions[..., None] >= 0
        candidates = own_features(members[..., :width]).where(exists, 0)
        biased_scores = members[..., width:] + position_bias.repeat(num_groups, 1)
        scores = own_features(biased_scores).where(exists, -torch.inf)
        ends_group = (layout.key_end > 0) & ((layout.positions + 1) % ratio == 0)
        return (candidates * scores.softmax(1)).sum(1).where(ends_group[:, None], 0)

    def select(self, queries: Tensor, weights: Tensor, keys: Source, top_k: int) -> Tensor:
        """Returns the `[rows, top_k]` best of each row's complete entries in rising order, and then `NO_ENTRY`.

        An entry scores the sum, over the `[rows, heads]` weights, of `weight * relu(query @ key)`. Of equals the
        earlier wins, and NaN counts as the best.
        """
        cache, layout = keys
        heads = queries.float().view(*weights.shape, -1)
        by_sequence = _all_entries(keys)
        count = by_sequence.shape[1]
        scores = queries.new_zeros(len(queries), count, dtype=torch.float32)
        for sequence, entries in enumerate(by_sequence):
            own = (weights[..., None] * (heads @ entries.T).relu()).sum(1)
            scores = own.where(layout.sequence[:, None] == sequence, scores)

        num_complete = layout.key_end[:, None] // cache.shape.ratio
        is_complete = torch.arange(count, device=scores.device) < num_complete
        ranked = scores.nan_to_num(torch.inf).where(is_complete, -torch.inf).argsort(descending=True, stable=True)
        # With fewer than `top_k` entries, the rest is padded with an index beyond all, which sorts last.
        best = F.pad(ranked, (0, max(0, top_k - count)), value=count)[:, :top_k].sort().values
        return best.where(best < num_complete, NO_ENTRY)

    def attend(
        self, queries: Tensor, extra_queries: Tensor | None, reading: Reading, scale: float, sinks: Tensor | None
    ) -> Tensor:
        """Returns each head's attention over the entries, in the shape of `queries`. A padding row yields zeros.

        `queries` meet the features that are also the value, and `extra_queries` the rest, if an entry has more.
        """
        sources = [source for source in (reading.recent, reading.distant) if source is not None]
        cache, layout = sources[0]
        value_dim = cache.shape.value_dim
        heads = queries.float().view(len(queries), -1, value_dim)
        if extra_queries is not None:
            heads = torch.cat([heads, extra_queries.float().view(*heads.shape[:2], -1)], dim=2)
        by_source = [_all_entries(source) for source in sources]
        is_seen = _seen_entries(reading, [entries.shape[1] for entries in by_source])

        output = heads.new_zeros(*heads.shape[:2], value_dim)
        for sequence, entries in enumerate(torch.cat(by_source, dim=1)):
            scores = (heads @ entries.T * scale).where(is_seen[:, None], -torch.inf)
            weights = scores.softmax(-1)
            if sinks is not None:  # the entries together get this share
                weights = weights * torch.sigmoid(scores.logsumexp(-1) - sinks)[..., None]
            attended = weights @ entries[:, :value_dim].nan_to_num(0.0)  # a NaN reaches those who see it by its score
            is_own = (layout.sequence == sequence) & is_seen.any(1)
            output = attended.where(is_own[:, None, None], output)
        return output.flatten(1)


def _places(cache: "KvCache", pages: Tensor, offsets: Tensor) -> Tensor:
    """Returns the index in `cache.keys` of the entries whose last positions are at these offsets of these pages."""
    return pages * cache.shape.entries_per_page(cache.page_size) + offsets // cache.shape.ratio


def _all_entries(source: Source) -> Tensor:
    """Returns the `[sequences, entries, features]` that the page table has room for."""
    cache, layout = source
    num_entries = layout.page_table.shape[1] * cache.page_size // cache.shape.ratio
    last_positions = (torch.arange(num_entries, device=cache.keys.device) + 1) * cache.shape.ratio - 1
    pages = layout.page_table[:, last_positions // cache.page_size]
    return cache.keys[_places(cache, pages, last_positions % cache.page_size)].float()


def _seen_entries(reading: Reading, counts: list[int]) -> Tensor:
    """Returns a `[rows, entries]` mask over the recent entries and then the distant ones, given their `counts`."""
    masks = []
    if reading.recent is not None:
        layout = reading.recent.layout
        index = torch.arange(counts[0], device=layout.key_end.device)
        masks.append((index < layout.key_end[:, None]) & (index > layout.positions[:, None] - reading.window))
    if reading.distant is not None:
        cache, layout = reading.distant
        index = torch.arange(counts[-1] + 1, device=layout.key_end.device)  # the last stands for `NO_ENTRY`
        is_seen = index < layout.key_end[:, None] // cache.shape.ratio
        if reading.selection is not None:
            columns = reading.selection.where(reading.selection != NO_ENTRY, counts[-1])
            is_seen = torch.zeros_like(is_seen).scatter(1, columns, True)
        masks.append(is_seen[:, :-1])
    return torch.cat(masks, dim=1)
