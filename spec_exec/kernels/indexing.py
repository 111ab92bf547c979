"""`IndexKernels`: the integer arithmetic that turns the slots' tables into a step's rows, and a step's result back.

It is plain torch here. On a GPU each torch operation is a launch, so Triton's back end has one kernel for each method.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from spec_exec.kernels.ragged import Ragged


class Lengths(NamedTuple):
    """The `[slots]` tables that say how far each request has come. `SlotState` describes them."""

    num_tokens: Tensor
    max_len: Tensor
    num_cached: Tensor
    num_draft_cached: Tensor


class IndexKernels:
    """The methods that a step and a drafter lay out rows with. None reads a value back."""

    def gather(self, tables: Sequence[Tensor], indices: Tensor) -> Sequence[Tensor]:
        """Returns the same entries of several tables of one dimension."""
        return [table[indices] for table in tables]

    def row_bounds(
        self, lengths: Lengths, num_drafts: Tensor, slots: Tensor, min_rows: Tensor, max_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the fewest and the most rows that each request may have, and uses up its `num_drafts`.

        The host's bounds are cut to the anchor and the drafts at hand, or to nothing for a request that has finished.
        Where `max_rows` is 0, `min_rows` is exact.
        """
        is_unfinished = lengths.num_tokens[slots] < lengths.max_len[slots]
        at_hand = (1 + num_drafts[slots]).where(is_unfinished, 0)
        num_drafts.index_fill_(0, slots, 0)
        fewest = torch.minimum(min_rows, at_hand).where(max_rows > 0, min_rows)
        return fewest, torch.maximum(fewest, torch.minimum(max_rows, at_hand))

    def divide_rows(self, lengths: Tensor, num_rows: int) -> Ragged:
        """Returns `Ragged.of(lengths, num_rows)`."""
        return Ragged.of(lengths, num_rows)

    def stored_rows(
        self, token_table: Tensor, slots: Tensor, rows: Ragged, start: Tensor, end: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the token, position and liveness of rows that run on from each sequence's `start`.

        A row at or past its sequence's `end` is not live, and a row that is not live has token 0.
        """
        positions = start[rows.sequence] + rows.offset
        live = rows.live & (positions < end[rows.sequence])
        tokens = token_table[slots[rows.sequence], positions.clamp(0, token_table.shape[1] - 1)]
        return tokens.where(live, 0), positions, live

    def causal_places(
        self, page_table: Tensor, page_size: int, sequence: Tensor, positions: Tensor, live: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a causal `AttentionLayout`'s positions, write slots and key ends, in the shape of `positions`.

        `sequence` is `[rows]`. `positions` and `live` are that too, or both `[passes, rows]`.
        """
        positions = positions.where(live, 0)
        cache_slots = page_table[sequence, positions // page_size] * page_size + positions % page_size
        return positions, cache_slots.where(live, -1), (positions + 1).where(live, 0)

    def append_tokens(
        self, token_table: Tensor, slots: Tensor, anchors: Tensor, tokens: Tensor, counts: Tensor
    ) -> None:
        """Writes the first `counts[i]` of `tokens[i]` after position `anchors[i]` of slot `slots[i]`.

        A negative token is written as 0. The table's last column takes the writes that are masked or out of range.
        """
        last_column = token_table.shape[1] - 1
        offsets = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
        positions = (anchors[:, None] + offsets).where(offsets <= counts[:, None], last_column)
        token_table[slots[:, None], positions.clamp(max=last_column)] = tokens.clamp(min=0)

    def advance(self, lengths: Lengths, slots: Tensor, num_rows: Tensor, counts: Tensor) -> None:
        """Moves the lengths on, after each request has run `num_rows` and gained `counts` tokens.

        The KV of rejected rows is left behind, in the drafter's cache too, and the new anchor has none yet.
        """
        num_tokens = lengths.num_tokens[slots] + counts
        num_cached = torch.minimum(lengths.num_cached[slots] + num_rows, num_tokens - 1).clamp(min=0)
        lengths.num_tokens[slots] = num_tokens
        lengths.num_cached[slots] = num_cached
        lengths.num_draft_cached[slots] = torch.minimum(lengths.num_draft_cached[slots], num_cached)
