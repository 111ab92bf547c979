"""The choice of the CUDA graph that a batch is replayed as."""

import bisect

from spec_exec.arithmetic import ceil_div
from spec_exec.config.llm_args import LlmArgs
from spec_exec.executor.batch import ScheduledBatch
from spec_exec.executor.messages import UncapturedReason
from spec_exec.executor.runner.inputs import GraphKey
from spec_exec.modes import ModeNeeds

_FREE_ROWS = 8  # a GPU verifies so many for the price of one
_UNPADDED_SIZES = 32  # without padding, each batch size up to this has a graph


class GraphDispatcher:
    """The rule that rounds a batch up to one of a few `GraphKey`s, as `cuda_graph_config` allows."""

    def __init__(self, args: LlmArgs, needs: ModeNeeds, *, has_drafter: bool) -> None:
        config = args.cuda_graph_config
        assert config is not None
        self._needs = needs
        self._has_drafter = has_drafter
        self._token_budget = args.token_budget
        self._pads = config.enable_padding

        largest = min(args.num_slots, config.max_batch_size or args.num_slots)
        sizes = config.batch_sizes or [self._default_batch_size(count) for count in range(1, largest + 1)]
        self._batch_sizes = sorted({min(size, largest) for size in sizes})

    def widest_keys(self) -> list[GraphKey]:
        """Returns, for each batch size, the key that covers all others of that size.

        The largest comes first, so that the graphs captured after it fit in its memory.
        """
        return [
            self._key(
                batch_size,
                num_rows=batch_size * (self._needs.max_drafts + 1),
                ingests=self._has_drafter,
                has_backlog=not self._needs.taps,
                draft_len=self._needs.max_draft_len if self._has_drafter else 0,
            )
            for batch_size in reversed(self._batch_sizes)
        ]

    def choose(self, batch: ScheduledBatch) -> GraphKey | UncapturedReason:
        """Returns the key of the batch's graph, or the reason why no graph can run it."""
        entries = batch.entries
        if any(entry.is_context for entry in entries):
            return "prefill"
        if any(entry.num_predicted for entry in entries):
            return "prediction"
        batch_size = self._batch_size_for(len(entries))
        if batch_size is None:
            return "batch_size"
        backlog = sum(entry.backlog for entry in entries)
        if backlog > batch_size:
            return "catching_up"

        if all(entry.max_rows == 1 for entry in entries):
            num_rows = batch_size
        else:
            num_rows = max(sum(entry.num_rows for entry in entries), batch_size, _FREE_ROWS)
        return self._key(
            batch_size,
            num_rows=num_rows,
            ingests=any(entry.num_ingest_rows for entry in entries),
            has_backlog=backlog > 0,
            draft_len=max(entry.draft_len for entry in entries),
        )

    def _default_batch_size(self, num_requests: int) -> int:
        if self._pads or num_requests > _UNPADDED_SIZES:
            return _round_up(num_requests)
        return num_requests

    def _batch_size_for(self, num_requests: int) -> int | None:
        """Returns the smallest batch size that has graphs and may run so many requests."""
        if num_requests > self._batch_sizes[-1]:
            return None
        batch_size = self._batch_sizes[bisect.bisect_left(self._batch_sizes, num_requests)]
        return batch_size if self._pads or batch_size == num_requests else None

    def _key(self, batch_size: int, *, num_rows: int, ingests: bool, has_backlog: bool, draft_len: int) -> GraphKey:
        """Returns the key with its rows rounded up. Only their total counts, so ragged batches share graphs."""
        if num_rows != batch_size:
            num_rows = min(_round_up(num_rows), batch_size * (self._needs.max_drafts + 1), self._token_budget)
        num_ingest_rows = 0
        if ingests:
            num_ingest_rows = min(num_rows, batch_size * (self._needs.max_draft_len + 1))
            if has_backlog:
                num_ingest_rows += batch_size
        return GraphKey(batch_size, num_rows, num_ingest_rows, draft_len)


def _round_up(count: int) -> int:
    """Rounds up to 1, 2, 4 or a multiple of 8, and from 64 on to one of four sizes in each doubling."""
    if count <= 8:
        return 1 << (count - 1).bit_length()
    unit = max(8, 1 << (count.bit_length() - 3))
    return ceil_div(count, unit) * unit
