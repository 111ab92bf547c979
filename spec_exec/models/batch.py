"""Per-slot state on the device, and the flat batches derived from it.

Nothing here reads a value back: every shape comes from the host, and every index from a tensor.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from spec_exec.kernels import AttentionLayout, Kernels, Ragged


@dataclass(frozen=True, slots=True)
class Batch:
    """The input of one forward pass: the rows of all sequences, in one dimension."""

    tokens: Tensor  # [rows]
    layout: AttentionLayout
    # A target also gets these, by sequence, in case it keeps state outside the pages.
    slots: Tensor | None = None
    anchors: Tensor | None = None  # the rows after this position are drafts

    @property
    def live(self) -> Tensor:
        """`[rows]` bool; false for padding."""
        return self.layout.write_slots >= 0


class SlotState:
    """What the device knows of each running request. A request keeps one slot for as long as it runs.

    The last slot belongs to padding, and so does the last column of `tokens`: masked writes go there.
    """

    def __init__(
        self, kernels: Kernels, num_slots: int, max_seq_len: int, page_size: int, max_drafts: int = 0, overhang: int = 0
    ) -> None:
        def zeros(*width: int) -> Tensor:
            return kernels.zeros((num_slots + 1, *width), torch.int64)

        self.padding_slot = num_slots
        self.overhang = overhang  # positions that drafts may take up past a request's last token
        self.capacity = max_seq_len + overhang
        self.page_size = page_size
        self.tokens = zeros(self.capacity + 1)  # the committed tokens, then the drafts for the next step
        self.num_tokens = zeros()  # committed; the last of them is the anchor
        self.parents = zeros(max_drafts + 1)  # as in `Tree`; kept only for a mode that drafts trees
        self.num_cached = zeros()  # positions with valid target KV
        self.num_draft_cached = zeros()  # positions with valid drafter KV, which may include its own drafts
        self.max_len = zeros()  # prompt plus `max_tokens`
        self.page_table = zeros(-(-self.capacity // page_size))

    def read_tokens(self, slots: Tensor, positions: Tensor) -> Tensor:
        return self.tokens[slots, positions.clamp(0, self.capacity)]

    def write_tokens(self, slots: Tensor, start: Tensor, tokens: Tensor, counts: Tensor) -> None:
        """Writes the first `counts[i]` of `tokens[i]` from position `start[i]` on."""
        offsets = torch.arange(tokens.shape[1], device=tokens.device)
        positions = (start[:, None] + offsets).where(offsets < counts[:, None], self.capacity)
        self.tokens[slots[:, None], positions.clamp(max=self.capacity)] = tokens


@dataclass(frozen=True, slots=True)
class Sequences:
    """The slots that take part in a pass, and their pages."""

    state: SlotState
    slots: Tensor  # [sequences]
    page_table: Tensor  # [sequences, pages]

    @classmethod
    def select(cls, state: SlotState, slots: Tensor, num_pages: int) -> Self:
        return cls(state, slots, state.page_table[slots, :num_pages])

    def stored_rows(self, rows: Ragged, start: Tensor, end: Tensor) -> Batch:
        """Each sequence's stored tokens from position `start` on. Rows at or past `end` become padding."""
        positions = start[rows.sequence] + rows.offset
        tokens = self.state.read_tokens(self.slots[rows.sequence], positions)
        return self.causal_rows(tokens, rows.sequence, positions, rows.live & (positions < end[rows.sequence]))

    def causal_rows(self, tokens: Tensor, sequence: Tensor, positions: Tensor, live: Tensor) -> Batch:
        """Rows that are cached at their positions, and see everything up to themselves."""
        positions = positions * live
        write_slots = self.cache_slots(sequence, positions).where(live, -1)
        return Batch(
            tokens * live, AttentionLayout(self.page_table, sequence, positions, write_slots, positions + live)
        )

    def runs(self, tokens: Tensor, start: Tensor, live: Tensor) -> Batch:
        """`[sequences, width]` tokens as causal rows from `start` on, for the sequences that are `live`."""
        count, width = tokens.shape
        rows = torch.arange(count * width, device=tokens.device)
        sequence = rows // width
        return self.causal_rows(tokens.flatten(), sequence, start[sequence] + rows % width, live[sequence])

    def cache_slots(self, sequence: Tensor, positions: Tensor) -> Tensor:
        page_size = self.state.page_size
        return self.page_table[sequence, positions // page_size] * page_size + positions % page_size
