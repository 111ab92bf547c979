"""Index arithmetic for a flat batch, in which each sequence has its own number of rows."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Ragged:
    """The division of a flat batch among sequences.

    Sequence i owns `lengths[i]` adjacent rows. Rows past the last sequence's are padding.
    """

    lengths: Tensor  # [sequences]
    starts: Tensor  # [sequences] each one's first row
    sequence: Tensor  # [rows] the sequence that owns the row; in range for padding too
    offset: Tensor  # [rows] place within the sequence; 0 for padding
    live: Tensor  # [rows] bool, false for padding

    @classmethod
    def of(cls, lengths: Tensor, num_rows: int) -> Self:
        """Divides `num_rows` rows. That number comes from the host, and is at least the sum of the lengths."""
        ends = lengths.cumsum(0)
        starts = ends - lengths
        rows = torch.arange(num_rows, device=lengths.device)
        sequence = torch.searchsorted(ends, rows, right=True).clamp(max=len(lengths) - 1)
        live = rows < ends[-1]
        offset = (rows - starts[sequence]) * live
        return cls(lengths, starts, sequence, offset, live)

    def row(self, sequence: Tensor, offset: Tensor) -> Tensor:
        """Returns the flat index of a sequence's row, kept in range where there is no such row."""
        return (self.starts[sequence] + offset).clamp(0, len(self.live) - 1)

    def last_rows(self, counts: Tensor) -> Tensor:
        """Returns the flat index of the last of each sequence's first `counts` rows, kept in range if there is none."""
        return (self.starts + counts - 1).clamp(0, len(self.live) - 1)

    def by_sequence(self, values: Tensor, width: int) -> Tensor:
        """Returns `[rows]` values as `[sequences, width]`. Entries past a sequence's length are arbitrary."""
        columns = torch.arange(width, device=values.device)
        rows = self.starts[:, None] + columns
        return values[rows.clamp(max=len(values) - 1)]
