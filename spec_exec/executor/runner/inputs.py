"""What the host tells a step: its sizes, and a few integers for each request."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from spec_exec.executor.batch import ScheduledRequest

Column = TypeVar("Column")


class StepSizes(NamedTuple):
    """Sizes that the host fixes before launch. Each may be above what the inputs use; the rest is padding."""

    num_rows: int
    num_logits: int
    num_pages: int  # of the longest request
    num_ingest_rows: int
    draft_len: int
    max_predicted: int = 0  # the most drafts that a request has from its prediction

    @classmethod
    def fitting(cls, batch: Sequence[ScheduledRequest]) -> "StepSizes":
        num_rows = sum(work.num_rows for work in batch)
        num_ingest_rows = sum(work.num_ingest_rows for work in batch)
        if num_ingest_rows and any(work.row_range for work in batch):  # any row may go to a request that ingests
            num_ingest_rows = num_rows + sum(work.backlog for work in batch)
        return cls(
            num_rows=num_rows,
            num_logits=max(1, sum(work.num_logits for work in batch)),
            num_pages=max(len(work.residence.pages) for work in batch),
            num_ingest_rows=num_ingest_rows,
            draft_len=max(work.draft_len for work in batch),
            max_predicted=max(work.request.num_predicted for work in batch),
        )


class StepInputs(NamedTuple, Generic[Column]):
    """Lists on the host, tensors on the device."""

    slots: Column  # [requests]
    num_rows: Column  # [requests]
    max_rows: Column  # [requests] 0, or else `num_rows` is the least, and the device settles how many
    draft_slots: Column  # [drafting requests]; the same as `slots` for a drafter with taps
    num_ingest_rows: Column  # [drafting requests] at most
    draft_lens: Column  # [drafting requests]


def inputs_of(batch: Sequence[ScheduledRequest]) -> StepInputs[list[int]]:
    drafting = [work for work in batch if work.num_ingest_rows]
    return StepInputs(
        slots=[work.residence.slot for work in batch],
        num_rows=[work.row_range[0] if work.row_range else work.num_rows for work in batch],
        max_rows=[work.row_range[-1] if work.row_range else 0 for work in batch],
        draft_slots=[work.residence.slot for work in drafting],
        num_ingest_rows=[work.num_ingest_rows + work.most_rows - work.num_rows for work in drafting],
        draft_lens=[work.draft_len for work in drafting],
    )


def padded_inputs(batch: Sequence[ScheduledRequest], size: int, padding_slot: int) -> list[list[int]]:
    """The columns of `StepInputs` for `size` requests. Those that are added have no rows, and draft nothing."""
    fills = StepInputs(padding_slot, 0, 0, padding_slot, 0, 0)
    return [column + [fill] * (size - len(column)) for column, fill in zip(inputs_of(batch), fills, strict=True)]
