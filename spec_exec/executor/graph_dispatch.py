"""The choice of the CUDA graph that a batch is replayed as.

A *decoding* step has a graph for each of many batch sizes. A *mixed* step also reads a prompt or verifies a prediction.
Its time goes with its rows, so it has graphs for only a few batch sizes, and for totals of rows up to a limit.
"""

import bisect

from spec_exec.arithmetic import ceil_div
from spec_exec.config.llm_args import LlmArgs
from spec_exec.executor.batch import ScheduledBatch
from spec_exec.executor.messages import UncapturedReason
from spec_exec.executor.runner.inputs import GraphKey
from spec_exec.modes import ModeNeeds

_FREE_ROWS = 8  # a GPU verifies so many for the price of one
_UNPADDED_SIZES = 32  # without padding, each batch size up to this has a graph
_MIXED_BATCH_SIZES = (8, 32, 128)
_MIXED_ROWS_AT_START = (64, 128, 256)  # and the limit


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

        self._max_mixed_rows = min(config.max_num_tokens, args.token_budget)
        self._max_predicted = min(args.max_prediction_len, self._max_mixed_rows - 1)
        largest_mixed = min(self._batch_sizes[-1], self._max_mixed_rows)
        self._mixed_batch_sizes = [size for size in _MIXED_BATCH_SIZES if size < largest_mixed]
        if largest_mixed:
            self._mixed_batch_sizes.append(largest_mixed)

    def widest_keys(self) -> list[GraphKey]:
        """Returns the keys to capture at start-up. Between them, they cover all that `choose` returns.

        The largest comes first, so that the graphs captured after it fit in its memory.
        """
        ingests = self._has_drafter
        draft_len = self._needs.max_draft_len if self._has_drafter else 0
        keys = {
            self._decoding_key(
                batch_size,
                num_rows=batch_size * (self._needs.max_drafts + 1),
                ingests=ingests,
                has_backlog=not self._needs.taps,
                draft_len=draft_len,
                has_options=True,
            )
            for batch_size in self._batch_sizes
        }
        limit = self._max_mixed_rows
        for batch_size in self._mixed_batch_sizes:
            keys.add(self._mixed_key(batch_size, limit, ingests=ingests, draft_len=draft_len, predicts=True))
            for num_rows in (*_MIXED_ROWS_AT_START, limit):
                keys.add(self._mixed_key(batch_size, num_rows, ingests=ingests, draft_len=draft_len, predicts=False))
        return sorted(keys, key=lambda key: (key.num_logits, key), reverse=True)

    def choose(self, batch: ScheduledBatch) -> GraphKey | UncapturedReason:
        """Returns the key of the batch's graph, or the reason why no graph can run it."""
        entries = batch.entries
        num_rows = sum(entry.num_rows for entry in entries)
        has_prompt = any(entry.is_context for entry in entries)
        predicts = any(entry.num_predicted for entry in entries)
        is_mixed = has_prompt or predicts
        if is_mixed and num_rows > self._max_mixed_rows:
            return "prefill" if has_prompt else "prediction"

        batch_size = _least_that_holds(len(entries), self._mixed_batch_sizes if is_mixed else self._batch_sizes)
        if batch_size is None or not (is_mixed or self._pads or batch_size == len(entries)):
            return "batch_size"
        backlog = sum(entry.backlog for entry in entries)
        if backlog > batch_size:
            return "catching_up"

        ingests = any(entry.num_ingest_rows for entry in entries)
        draft_len = max(entry.draft_len for entry in entries)
        if is_mixed:
            return self._mixed_key(batch_size, num_rows, ingests=ingests, draft_len=draft_len, predicts=predicts)
        has_drafts = any(entry.max_rows > 1 for entry in entries)
        return self._decoding_key(
            batch_size,
            num_rows=max(num_rows, batch_size, _FREE_ROWS) if has_drafts else batch_size,
            ingests=ingests,
            has_backlog=backlog > 0,
            draft_len=draft_len,
            has_options=batch.has_options,
        )

    def _default_batch_size(self, num_requests: int) -> int:
        if self._pads or num_requests > _UNPADDED_SIZES:
            return _round_up(num_requests)
        return num_requests

    def _decoding_key(
        self, batch_size: int, *, num_rows: int, ingests: bool, has_backlog: bool, draft_len: int, has_options: bool
    ) -> GraphKey:
        """Returns the key with its rows rounded up. Only their total counts, so ragged batches share graphs."""
        if num_rows != batch_size:
            num_rows = min(_round_up(num_rows), batch_size * (self._needs.max_drafts + 1), self._token_budget)
        num_ingest_rows = 0
        if ingests:
            num_ingest_rows = min(num_rows, batch_size * (self._needs.max_draft_len + 1))
            if has_backlog:
                num_ingest_rows += batch_size
        return GraphKey(batch_size, num_rows, num_ingest_rows, draft_len, num_logits=num_rows, has_options=has_options)

    def _mixed_key(self, batch_size: int, num_rows: int, *, ingests: bool, draft_len: int, predicts: bool) -> GraphKey:
        """Returns the key of a mixed step. It always allows for options and a backlog, so that there are fewer keys."""
        num_rows = min(_round_up(max(num_rows, batch_size)), self._max_mixed_rows)
        max_backlog = 0 if self._needs.taps else batch_size
        return GraphKey(
            num_requests=batch_size,
            num_rows=num_rows,
            num_ingest_rows=num_rows + max_backlog if ingests else 0,
            draft_len=draft_len,
            num_logits=num_rows if predicts else min(num_rows, batch_size * (self._needs.max_drafts + 1)),
            has_options=True,
            has_prompt_rows=True,
            max_predicted=self._max_predicted if predicts else 0,
        )


def _least_that_holds(count: int, sizes: list[int]) -> int | None:
    """Returns the first of the rising `sizes` that is at least `count`, if there is one."""
    index = bisect.bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else None


def _round_up(count: int) -> int:
    """Rounds up to 1, 2, 4 or a multiple of 8, and from 64 on to one of four sizes in each doubling."""
    if count <= 8:
        return 1 << (count - 1).bit_length()
    unit = max(8, 1 << (count.bit_length() - 3))
    return ceil_div(count, unit) * unit
