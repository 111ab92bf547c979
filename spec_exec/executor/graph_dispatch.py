"""Chooses the graph that a batch is replayed as."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from spec_exec.config.llm_args import LlmArgs
from spec_exec.executor.batch import ScheduledRequest
from spec_exec.executor.messages import UncapturedReason
from spec_exec.modes import ModeNeeds

_FREE_ROWS = 8  # a GPU verifies so many for the price of one
_UNPADDED_SIZES = 32  # without padding, each batch size up to this has a graph


class GraphKey(NamedTuple):
    """What tells one graph from another. The length of the context does not: the kernels read it on the device."""

    num_requests: int
    num_rows: int
    num_ingest_rows: int
    draft_len: int

    def covers(self, other: "GraphKey") -> bool:
        return self.num_requests == other.num_requests and all(map(int.__ge__, self, other))


class GraphDispatcher:
    def __init__(self, args: LlmArgs, needs: ModeNeeds, has_drafter: bool) -> None:
        config = args.cuda_graph_config
        assert config is not None
        self._needs = needs
        self._has_drafter = has_drafter
        self._budget = args.token_budget
        self._pads = config.enable_padding
        most = min(args.num_slots, config.max_batch_size or args.num_slots)
        listed = config.batch_sizes or [
            _round_up(size) if self._pads or size > _UNPADDED_SIZES else size for size in range(1, most + 1)
        ]
        self._sizes = sorted({min(size, most) for size in listed})

    def widest(self) -> list[GraphKey]:
        """For each batch size, one that covers all others. The largest is first: the rest then fit in its memory."""
        needs = self._needs
        drafts = self._has_drafter
        lags = not self._needs.taps
        return [
            self._shape(size, size * (needs.max_drafts + 1), drafts, lags, needs.max_draft_len * drafts)
            for size in reversed(self._sizes)
        ]

    def of(self, batch: Sequence[ScheduledRequest]) -> GraphKey | UncapturedReason:
        if any(work.is_context for work in batch):
            return "prefill"
        if any(work.request.num_predicted for work in batch):
            return "prediction"
        if (size := self._size_for(len(batch))) is None:
            return "batch_size"
        if (backlog := sum(work.backlog for work in batch)) > size:
            return "catching_up"
        rows = sum(work.num_rows for work in batch)
        ingests = any(work.num_ingest_rows for work in batch)
        rows = size if all(work.most_rows == 1 for work in batch) else max(rows, size, _FREE_ROWS)
        return self._shape(size, rows, ingests, backlog > 0, max(work.draft_len for work in batch))

    def _size_for(self, count: int) -> int | None:
        if count > self._sizes[-1]:
            return None
        size = self._sizes[bisect.bisect_left(self._sizes, count)]
        return size if self._pads or size == count else None

    def _shape(self, size: int, rows: int, ingests: bool, has_backlog: bool, draft_len: int) -> GraphKey:
        """Only the total of rows counts, so ragged lengths need no graphs of their own."""
        needs = self._needs
        rows = rows if rows == size else min(_round_up(rows), size * (needs.max_drafts + 1), self._budget)
        ingest_rows = min(rows, size * (needs.max_draft_len + 1)) + size * has_backlog
        return GraphKey(size, rows, ingest_rows * ingests, draft_len)


def _round_up(count: int) -> int:
    """To 1, 2, 4, a multiple of 8, and from 64 on to one of four sizes in each doubling."""
    unit = 1 << (count - 1).bit_length() if count <= 8 else max(8, 1 << count.bit_length() - 3)
    return -(-count // unit) * unit
