"""What a request needs in a step beside its pages, if the target has window layers or recurrent ones."""

from dataclasses import replace

from spec_exec.executor.batch import RequestReport, ScheduledRequest
from spec_exec.executor.requests.allocation import Allocation, Progress
from spec_exec.executor.scheduler.page_pool import PagePool


def max_chunk(pool: PagePool, progress: Progress, draft_width: int) -> int:
    """Returns the most rows that the next chunk of a prompt may have."""
    allocation = progress.allocation
    end = len(progress.request.tokens)
    if pool.snapshots is not None:
        end = pool.snapshots.max_end(allocation) or end
    if pool.windows is not None and pool.windows.max_end(allocation) < len(allocation.pages):
        end = min(end, pool.windows.max_end(allocation) * pool.page_size - draft_width)
    return end - progress.min_start


def provide(pool: PagePool, entry: ScheduledRequest, progress: Progress, draft_width: int) -> ScheduledRequest:
    """Gives an entry's rows their window pages, and returns the entry with its snapshots."""
    allocation = entry.allocation
    chunk_end = progress.min_start + entry.num_rows
    if pool.windows is not None:
        num_pages = len(allocation.pages)
        if entry.is_context:  # it has the pages for its whole prompt already
            num_pages = min(num_pages, pool.pages_for(chunk_end + draft_width))
        pool.windows.extend(allocation, num_pages)

    snapshots = pool.snapshots
    if snapshots is None:
        return entry
    if not entry.is_context:
        return replace(entry, next_snapshot=snapshots.for_decoding(progress))
    resumed_from = snapshots.resumed_from(allocation)
    return replace(entry, resumed_from=resumed_from, next_snapshot=snapshots.for_chunk(allocation, chunk_end))


def publish_snapshots(pool: PagePool, allocation: Allocation, entry: RequestReport) -> None:
    """Publishes the snapshots that a step has taken. It settles a whole chunk, or else only the anchor."""
    if pool.snapshots is not None:
        num_settled_rows = entry.num_rows if entry.is_context else min(1, entry.num_rows)
        pool.snapshots.publish(allocation, entry.start + num_settled_rows)
