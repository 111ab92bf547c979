"""The statistics of each step and each request, under TensorRT-LLM's names."""

import time
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import torch

from spec_exec import host
from spec_exec.executor.batch import RequestReport, ScheduledBatch, StepReport
from spec_exec.executor.messages import UncapturedReason
from spec_exec.executor.scheduler import PagePool, Scheduler


def note_scheduled(batch: ScheduledBatch, step_number: int, pool: PagePool) -> None:
    """Records in each request's `RequestPerfMetrics` when it first ran, and where its pages came from."""
    for entry in batch.entries:
        metrics = entry.request.output.metrics
        if metrics.first_iter is None:
            metrics.first_iter = step_number
            metrics.first_scheduled_time = time.monotonic()
            metrics.num_reused_blocks = entry.allocation.num_cached // pool.page_size
            metrics.num_missed_blocks = pool.pages_for(entry.request.prompt_len) - metrics.num_reused_blocks
        metrics.num_new_allocated_blocks = max(0, len(entry.allocation.pages) - metrics.num_reused_blocks)


def note_finished(report: StepReport, step_number: int) -> None:
    """Records in each request's `RequestPerfMetrics` that this step is its latest."""
    for entry in report.applied:
        entry.request.output.metrics.last_iter = step_number


def step_record(
    batch: ScheduledBatch,
    report: StepReport,
    scheduler: Scheduler,
    *,
    number: int,
    seconds: float,
    uncaptured: UncapturedReason | None,
) -> dict[str, Any]:
    """Returns a step's record, as `LLM.get_stats` gives it. Requests that left while the step ran do not count."""
    entries = report.applied
    num_completed = len([entry for entry in entries if entry.request.output.is_finished])
    return {
        "timestamp": datetime.now().astimezone().isoformat(),
        "iter": number,
        "iterLatencyMS": seconds * 1000,
        "numActiveRequests": len(scheduler.running) + num_completed,
        "numNewActiveRequests": batch.num_admitted,
        "numQueuedRequests": scheduler.num_waiting,
        "numCompletedRequests": num_completed,
        "maxNumActiveRequests": scheduler.num_slots,
        "cpuMemUsage": host.resident_memory(),
        "gpuMemUsage": torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0,
        "deviceStats": {
            "captured": uncaptured is None,
            "uncapturedReason": uncaptured,
            "busyMS": report.times.busy * 1000,
            "idleMS": report.times.idle * 1000,
        },
        "inflightBatchingStats": _batching_stats(entries, batch.num_preempted),
        "specDecodingStats": _speculation_stats(report, seconds),
        "kvCacheStats": _kv_cache_stats(scheduler.pool),
    }


def request_record(entry: RequestReport) -> dict[str, Any]:
    """Returns one request's item in a step's `requestStats`."""
    output = entry.request.output
    if output.is_finished:
        stage = "GENERATION_COMPLETE"
    elif entry.is_context:
        stage = "CONTEXT_IN_PROGRESS"
    else:
        stage = "GENERATION_IN_PROGRESS"
    return {
        "id": entry.request.id,
        "stage": stage,
        "contextPrefillPosition": min(entry.start + entry.num_rows, entry.request.prompt_len),
        "numGeneratedTokens": len(output.token_ids),
        "avgNumDecodedTokensPerIter": len(output.token_ids) / (output.num_steps or 1),
    }


def log_line(record: dict[str, Any]) -> str:
    """Returns the line that `print_iter_log` prints for a step's record."""
    batching = record["inflightBatchingStats"]
    speculation = record["specDecodingStats"]
    cache = record["kvCacheStats"]
    return (
        f"iter {record['iter']}: {record['iterLatencyMS']:.1f} ms, {batching['numScheduledRequests']} requests "
        f"({record['numQueuedRequests']} queued), {batching['numScheduledTokens']} rows, "
        f"{speculation['numAcceptedTokens']}/{speculation['numDraftTokens']} drafts accepted, "
        f"{cache['usedNumBlocks']}/{cache['maxNumBlocks']} pages"
    )


def _batching_stats(entries: Sequence[RequestReport], num_preempted: int) -> dict[str, Any]:
    context = [entry for entry in entries if entry.is_context]
    decoding = [entry for entry in entries if not entry.is_context]
    num_delivered = sum(entry.delivery.num_tokens for entry in decoding)
    return {
        "numScheduledRequests": len(entries),
        "numScheduledTokens": sum(entry.num_rows for entry in entries),
        "numContextRequests": len(context),
        "numGenRequests": len(decoding),
        "numPausedRequests": num_preempted,
        "numCtxTokens": sum(entry.num_rows for entry in context),
        "microBatchId": 0,
        "avgNumDecodedTokensPerIter": num_delivered / (len(decoding) or 1),
    }


def _speculation_stats(report: StepReport, step_seconds: float) -> dict[str, Any]:
    decoding = [entry for entry in report.applied if not entry.is_context]
    num_with_drafts = len([entry for entry in decoding if entry.num_drafts])
    num_accepted = sum(entry.delivery.num_accepted for entry in decoding)
    return {
        "numDraftTokens": sum(entry.delivery.num_drafted for entry in decoding),
        "numAcceptedTokens": num_accepted,
        "numRequestsWithDraftTokens": num_with_drafts,
        "acceptanceLength": 1 + num_accepted / num_with_drafts if num_with_drafts else 0.0,
        "iterLatencyMS": report.times.drafting * 1000,
        "draftOverhead": report.times.drafting / step_seconds,
        "draftDepth": report.draft_depth,
        "meanDraftLength": sum(entry.num_drafts for entry in decoding) / (len(decoding) or 1),
        "numDraftlessRequests": dict(Counter(entry.why_no_drafts for entry in decoding if entry.why_no_drafts)),
    }


def _kv_cache_stats(pool: PagePool) -> dict[str, Any]:
    return {
        "maxNumBlocks": pool.num_pages,
        "freeNumBlocks": pool.num_free,
        "usedNumBlocks": pool.num_pages - pool.num_free,
        "tokensPerBlock": pool.page_size,
        "allocTotalBlocks": pool.num_allocated + pool.num_reused,
        "allocNewBlocks": pool.num_allocated,
        "reusedBlocks": pool.num_reused,
        "missedBlocks": pool.num_missed,
        "cacheHitRate": pool.hit_rate,
    }
