"""Per-slot state on the device, and the flat batches derived from it.

Nothing here reads a value back: every shape comes from the host, and every index from a tensor.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from spec_exec.arithmetic import ceil_div
from spec_exec.kernels import AttentionLayout, Kernels, Ragged
from spec_exec.kernels.indexing import Lengths
from spec_exec.kernels.recurrence import Recurrence


@dataclass(frozen=True, slots=True)
class Batch:
    """The input of one forward pass: the rows of all sequences, in one dimension. A row is one token."""

    tokens: Tensor  # [rows]
    layout: AttentionLayout
    # A target also gets these two, in case it keeps state outside the KV pages.
    slots: Tensor | None = None  # [sequences]
    anchors: Tensor | None = None  # [sequences] position of the newest committed token; the rows after it are drafts

    @property
    def live(self) -> Tensor:
        """A `[rows]` mask that is false for padding."""
        return self.layout.write_slots >= 0


class SlotState:
    """The tables that hold what the device knows of each running request.

    A request keeps one slot, its row of every table, for as long as it runs. The last slot belongs to padding, and so
    does the last column of `tokens`: masked writes go there.
    """

    def __init__(
        self, kernels: Kernels, num_slots: int, max_seq_len: int, page_size: int, max_drafts: int = 0, overhang: int = 0
    ) -> None:
        self.indexing = kernels.indexing
        self.padding_slot = num_slots
        self.overhang = overhang  # positions that drafts may take up past a request's last token
        self.capacity = max_seq_len + overhang  # positions in a slot
        self.page_size = page_size

        def table(*columns: int) -> Tensor:
            return kernels.zeros((num_slots + 1, *columns), torch.int64)

        # The text.
        self.tokens = table(self.capacity + 1)  # the committed tokens, then the drafts for the next step
        self.num_tokens = table()  # how many are committed; the last of those is the anchor
        self.max_len = table()  # the prompt's length plus `max_tokens`
        self.parents = table(max_drafts + 1)  # as in `Tree`; kept only for a mode that drafts trees

        # The KV cache. The target and the drafter share one page table.
        self.page_table = table(ceil_div(self.capacity, page_size))
        self.num_cached = table()  # positions with valid target KV
        self.num_draft_cached = table()  # positions with valid drafter KV, which may include its own drafts

        # Recurrent layers. `Recurrence` explains these.
        self.num_settled = table()
        self.num_draft_settled = table()
        self.snapshot_positions = table()
        self.snapshots = table()

    @property
    def lengths(self) -> Lengths:
        return Lengths(self.num_tokens, self.max_len, self.num_cached, self.num_draft_cached)

    def read_tokens(self, slots: Tensor, positions: Tensor) -> Tensor:
        """Returns the stored tokens at `positions`. A position that is out of range yields an arbitrary token."""
        return self.tokens[slots, positions.clamp(0, self.capacity)]

    def write_tokens(self, slots: Tensor, start: Tensor, tokens: Tensor, counts: Tensor) -> None:
        """Writes the first `counts[i]` of `tokens[i]` into slot `slots[i]`, from position `start[i]` on."""
        self.indexing.append_tokens(self.tokens, slots, start - 1, tokens, counts)


@dataclass(frozen=True, slots=True)
class Sequences:
    """The slots that take part in a forward pass, and their pages. Its methods build batches over them.

    In those methods, `sequence` is a `[rows]` tensor that gives each row's index into `slots`.
    """

    state: SlotState
    slots: Tensor  # [sequences]
    page_table: Tensor  # [sequences, pages]
    recurrence: Recurrence | None = None  # for the layouts, if the model has recurrent layers

    @classmethod
    def select(cls, state: SlotState, slots: Tensor, num_pages: int) -> Self:
        """Returns the sequences in `slots`, with the first `num_pages` pages of each."""
        return cls(state, slots, state.page_table[slots, :num_pages])

    def settling(self, num_settled: Tensor, ends: Tensor) -> Self:
        """Returns the sequences for a recurrent model, whose next pass must move their states to `ends`.

        `num_settled` is that model's table, which is moved on at once. A state that is past its end stays where it is.
        """
        state = self.state
        tables = (num_settled, state.snapshot_positions, state.snapshots)
        before, snapshot_positions, snapshots = state.indexing.gather(tables, self.slots)
        if num_settled is not state.num_settled:  # only the target's states have snapshots
            snapshot_positions = torch.zeros_like(before)
        after = torch.maximum(before, ends)
        num_settled[self.slots] = after
        return replace(self, recurrence=Recurrence(self.slots, before, after, snapshot_positions, snapshots))

    def stored_rows(self, rows: Ragged, start: Tensor, end: Tensor) -> Batch:
        """Returns a causal batch of each sequence's stored tokens, from position `start` on.

        `start` and `end` are `[sequences]`. Rows at or past `end` become padding.
        """
        tokens, positions, live = self.state.indexing.stored_rows(self.state.tokens, self.slots, rows, start, end)
        return Batch(tokens, self.causal_layout(rows.sequence, positions, live))

    def runs(self, tokens: Tensor, start: Tensor, live: Tensor) -> Batch:
        """Returns a causal batch of `[sequences, width]` tokens, which run on from each sequence's position `start`.

        `start` and `live` are `[sequences]`. The rows of a sequence that is not live become padding.
        """
        num_sequences, width = tokens.shape
        rows = torch.arange(num_sequences * width, device=tokens.device)
        sequence = rows // width
        positions = start[sequence] + rows % width
        return self.causal_rows(tokens.flatten(), sequence, positions, live[sequence])

    def causal_rows(self, tokens: Tensor, sequence: Tensor, positions: Tensor, live: Tensor) -> Batch:
        """Returns a batch whose rows are cached at their positions, and see every key up to their own.

        All arguments are `[rows]`. A row that is not `live` becomes padding: token 0 at position 0, which writes no
        key and sees none.
        """
        return Batch(tokens.where(live, 0), self.causal_layout(sequence, positions, live))

    def causal_layout(self, sequence: Tensor, positions: Tensor, live: Tensor) -> AttentionLayout:
        """Returns the layout of `causal_rows`. With `[passes, rows]` positions, it lays out several passes at once."""
        state = self.state
        places = state.indexing.causal_places(self.page_table, state.page_size, sequence, positions, live)
        return AttentionLayout(self.page_table, sequence, *places, recurrence=self.recurrence)

    def cache_slots(self, sequence: Tensor, positions: Tensor) -> Tensor:
        """Returns where in the KV cache each of `positions` lies, as `page * page_size + offset`."""
        page_size = self.state.page_size
        pages = self.page_table[sequence, positions // page_size]
        return pages * page_size + positions % page_size
