"""What the scheduler can be sure of about its running requests, even while a step's result is still unread."""

from collections.abc import Sequence

from spec_exec.executor.batch import ScheduledBatch, ScheduledRequest
from spec_exec.executor.planner import DraftingSpec
from spec_exec.executor.requests.allocation import Allocation, Progress


def foresee(running: Sequence[Allocation], in_flight: ScheduledBatch | None, drafting: DraftingSpec) -> list[Progress]:
    """Returns where each running request will stand once the step `in_flight`, if there is one, has finished."""
    entries = {entry.allocation: entry for entry in in_flight.entries} if in_flight else {}
    return [
        _progress_after(entries[allocation], drafting) if allocation in entries else progress_now(allocation)
        for allocation in running
    ]


def progress_now(allocation: Allocation) -> Progress:
    """Returns the exact progress of a request that has no step in flight."""
    return Progress(
        allocation=allocation,
        is_in_flight=False,
        min_start=allocation.num_cached,
        min_tokens=len(allocation.request.tokens),
        max_unread_tokens=0,
        max_drafts=_max_drafts(allocation),
        max_draft_lag=allocation.num_cached - allocation.num_draft_cached,
        why_no_drafts=allocation.why_no_drafts,
    )


def _max_drafts(allocation: Allocation) -> int:
    """Returns how many drafts are at hand. With its leaves, a chain may take as many rows as its longest would."""
    drafts = allocation.drafts
    if drafts is None:
        return 0
    if not drafts.leaves:
        return len(drafts.tokens)
    request = allocation.request
    return min(len(drafts.tokens) + len(drafts.leaves), request.max_useful_drafts(len(request.tokens)))


def _progress_after(entry: ScheduledRequest, drafting: DraftingSpec) -> Progress:
    """Returns bounds that hold whether the step accepts all of the request's drafts, or none."""
    allocation = entry.allocation
    request = entry.request
    min_new_tokens = min(entry.num_logits, 1)
    min_tokens = len(request.tokens) + min_new_tokens

    max_drafts = min(entry.draft_len, request.max_useful_drafts(min_tokens))
    if max_drafts and drafting.max_tree_nodes:
        max_drafts = drafting.max_tree_nodes

    if entry.draft_len:
        max_draft_lag = -1  # it drafts only once it has read everything, the new anchor included
    else:
        num_unread = max(0, allocation.num_cached + entry.max_rows - allocation.num_draft_cached)
        max_draft_lag = max(num_unread - entry.num_ingest_rows, -min_new_tokens)

    return Progress(
        allocation=allocation,
        is_in_flight=True,
        min_start=allocation.num_cached + (entry.num_rows if entry.is_context else 1),
        min_tokens=min_tokens,
        max_unread_tokens=min_new_tokens if entry.is_context else entry.max_rows,
        max_drafts=max_drafts,
        max_draft_lag=max_draft_lag,
        why_no_drafts=entry.why_no_next_drafts,
    )
