"""Per-step statistics, under TensorRT-LLM's names."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import psutil
import torch

from spec_exec.executor.batch import ScheduledBatch, ScheduledRequest
from spec_exec.executor.scheduler.scheduler import Scheduler


@dataclass(frozen=True)
class Totals:
    """Sums over a step's requests. Their growth during the step is what it delivered."""

    tokens: int
    drafted: int
    accepted: int

    @staticmethod
    def of(plan: ScheduledBatch) -> "Totals":
        completions = [work.request.completion for work in plan.work if not work.is_context]
        return Totals(
            tokens=sum(len(completion.token_ids) for completion in completions),
            drafted=sum(completion.num_drafted for completion in completions),
            accepted=sum(completion.num_accepted for completion in completions),
        )

    def __sub__(self, other: "Totals") -> "Totals":
        return Totals(self.tokens - other.tokens, self.drafted - other.drafted, self.accepted - other.accepted)


def step_record(
    index: int, seconds: float, plan: ScheduledBatch, delivered: Totals, scheduler: Scheduler
) -> dict[str, Any]:
    pool = scheduler.pool
    draft_seconds = plan.times.drafting
    accepted = delivered.accepted
    context = [work for work in plan.work if work.is_context]
    num_generating = len(plan.work) - len(context)
    num_with_drafts = sum(work.num_drafts > 0 for work in plan.work)
    num_completed = sum(work.request.completion.is_finished for work in plan.work)
    return {
        "timestamp": datetime.now().astimezone().isoformat(),
        "iter": index,
        "iterLatencyMS": seconds * 1000,
        "numActiveRequests": len(scheduler.running) + num_completed,
        "numNewActiveRequests": plan.num_admitted,
        "numQueuedRequests": scheduler.num_waiting,
        "numCompletedRequests": num_completed,
        "maxNumActiveRequests": scheduler.num_slots,
        "cpuMemUsage": psutil.Process().memory_info().rss,
        "gpuMemUsage": torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0,
        "deviceStats": {
            "captured": plan.uncaptured is None,
            "uncapturedReason": plan.uncaptured,
            "busyMS": plan.times.busy * 1000,
            "idleMS": plan.times.idle * 1000,
        },
        "inflightBatchingStats": {
            "numScheduledRequests": len(plan.work),
            "numScheduledTokens": sum(work.num_rows for work in plan.work),
            "numContextRequests": len(context),
            "numGenRequests": num_generating,
            "numPausedRequests": plan.num_preempted,
            "numCtxTokens": sum(work.num_rows for work in context),
            "microBatchId": 0,
            "avgNumDecodedTokensPerIter": delivered.tokens / (num_generating or 1),
        },
        "specDecodingStats": {
            "numDraftTokens": delivered.drafted,
            "numAcceptedTokens": accepted,
            "numRequestsWithDraftTokens": num_with_drafts,
            "acceptanceLength": 1 + accepted / num_with_drafts if num_with_drafts else 0.0,
            "iterLatencyMS": draft_seconds * 1000,
            "draftOverhead": draft_seconds / seconds,
            "draftDepth": plan.depth,
            "meanDraftLength": sum(work.num_drafts for work in plan.work) / (num_generating or 1),
            "numDraftlessRequests": dict(Counter(work.draftless for work in plan.work if work.draftless)),
        },
        "kvCacheStats": {
            "maxNumBlocks": pool.num_pages,
            "freeNumBlocks": pool.num_free,
            "usedNumBlocks": pool.num_pages - pool.num_free,
            "tokensPerBlock": pool.page_size,
            "allocTotalBlocks": pool.num_allocated + pool.num_reused,
            "allocNewBlocks": pool.num_allocated,
            "reusedBlocks": pool.num_reused,
            "missedBlocks": pool.num_missed,
            "cacheHitRate": pool.hit_rate,
        },
    }


def request_records(plan: ScheduledBatch) -> dict[str, Any]:
    def stage(work: ScheduledRequest) -> str:
        if work.request.completion.is_finished:
            return "GENERATION_COMPLETE"
        return "CONTEXT_IN_PROGRESS" if work.is_context else "GENERATION_IN_PROGRESS"

    return {
        "requestStats": [
            {
                "id": work.request.id,
                "stage": stage(work),
                "contextPrefillPosition": min(work.residence.num_cached, work.request.prompt_len),
                "numGeneratedTokens": len(work.request.completion.token_ids),
                "avgNumDecodedTokensPerIter": len(work.request.completion.token_ids)
                / (work.request.completion.num_steps or 1),
            }
            for work in plan.work
        ]
    }


def log_line(record: dict[str, Any]) -> str:
    batch, drafts, cache = (record[key] for key in ("inflightBatchingStats", "specDecodingStats", "kvCacheStats"))
    return (
        f"iter {record['iter']}: {record['iterLatencyMS']:.1f} ms, {batch['numScheduledRequests']} requests "
        f"({record['numQueuedRequests']} queued), {batch['numScheduledTokens']} rows, "
        f"{drafts['numAcceptedTokens']}/{drafts['numDraftTokens']} drafts accepted, "
        f"{cache['usedNumBlocks']}/{cache['maxNumBlocks']} pages"
    )
