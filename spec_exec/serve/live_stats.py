"""The reply of `GET /stats`: what the server is doing at this moment. Reading it uses nothing up."""

import time

from spec_exec.serve.encoding import Json
from spec_exec.serve.service import Service


def live_stats(service: Service) -> Json:
    service.check_alive()
    executor = service.executor
    status = executor.status()
    totals = status.totals
    return {
        "model": service.model_name,
        "mode": getattr(executor.args.speculative_config, "decoding_type", None),
        "drafter": executor.summary.drafter,
        "drafter_always_runs": executor.drafter_always_runs,
        "max_seq_len": executor.args.max_seq_len,
        "uptime_seconds": time.monotonic() - service.started_at,
        "num_running": status.num_running,
        "num_waiting": status.num_waiting,
        "kv_pages_used": status.kv_pages_used,
        "kv_pages_total": status.kv_pages_total,
        "kv_page_bytes": executor.summary.kv_page_bytes,
        "generated_tokens": totals.generated_tokens,
        "decoding_rounds": totals.decoding_rounds,
        "drafted_by_position": totals.drafted_by_position,
        "accepted_by_position": totals.accepted_by_position,
        "speedup": status.speed_up.recent,
    }
