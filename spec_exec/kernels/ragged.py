"""Index arithmetic for rows of different counts in one flat dimension."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Ragged:
    """Sequence i owns `lengths[i]` adjacent rows. Rows past the last sequence's are padding."""

    lengths: Tensor  # [sequences]
    starts: Tensor  # [sequences]
    sequence: Tensor  # [rows]; in range for padding too
    offset: Tensor  # [rows] place within the sequence; 0 for padding
    live: Tensor  # [rows] bool

    @classmethod
    def of(cls, lengths: Tensor, num_rows: int) -> Self:
        """`num_rows` comes from the host, and is at least the sum of the lengths."""
        ends = lengths.cumsum(0)
        rows = torch.arange(num_rows, device=lengths.device)
        sequence = torch.searchsorted(ends, rows, right=True).clamp(max=len(lengths) - 1)
        starts = ends - lengths
        live = rows < ends[-1]
        return cls(lengths, starts, sequence, (rows - starts[sequence]) * live, live)

    def row(self, sequence: Tensor, offset: Tensor) -> Tensor:
        """The flat index of a sequence's row, kept in range where there is no such row."""
        return (self.starts[sequence] + offset).clamp(0, len(self.live) - 1)

    def last_rows(self, counts: Tensor) -> Tensor:
        """The flat index of the last of each sequence's first `counts` rows, likewise kept in range."""
        return (self.starts + counts - 1).clamp(0, len(self.live) - 1)

    def by_sequence(self, values: Tensor, width: int) -> Tensor:
        """`[rows]` as `[sequences, width]`. Entries past a sequence's length are arbitrary."""
        columns = torch.arange(width, device=values.device)
        return values[(self.starts[:, None] + columns).clamp(max=len(values) - 1)]
