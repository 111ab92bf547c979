"""Compares the speed-up that a server reports with the one that `spec-exec bench` measures of it, in the same run.

python benchmarks/speedometer.py [question.jsonl]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families
from servers import running_server

MODELS = "HuggingFaceTB/SmolLM2"
SETUPS = [  # target, drafter, clients
    (f"{MODELS}-1.7B-Instruct", f"{MODELS}-135M-Instruct", 1),
    (f"{MODELS}-1.7B-Instruct", f"{MODELS}-135M-Instruct", 4),
    (f"{MODELS}-360M-Instruct", "self", 1),
    (f"{MODELS}-360M-Instruct", "lookup", 1),
]


def measured_speed_up(url: str, num_clients: int, dataset_flags: list[str]) -> float:
    """Runs `spec-exec bench` on a server, with drafting on and off, and returns the ratio of the decoding speeds."""
    with tempfile.TemporaryDirectory() as scratch:
        report_file = Path(scratch, "report.json")
        command = [sys.executable, "-m", "spec_exec.cli.main", "bench", f"--url={url}", f"--json={report_file}"]
        command += ['--plain-body={"max_draft_len": 0}', f"--concurrency={num_clients}", "--num-prompts=8"]
        subprocess.run(command + dataset_flags, check=True, stdout=subprocess.DEVNULL)
        plain, speculative = json.loads(report_file.read_text())["results"]
    return float(speculative["decode_tokens_per_second"] / plain["decode_tokens_per_second"])


def reported_speed_ups(url: str) -> tuple[float, float]:
    """Returns a server's speed-up since its start, and its gauge of the latest steps."""
    families = text_string_to_metric_families(httpx.get(f"{url}/prometheus/metrics").text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    overall = values["trtllm_spec_decode_plain_seconds_total"] / values["trtllm_spec_decode_seconds_total"]
    return overall, values["trtllm_spec_decode_speedup"]


def main() -> None:
    dataset_flags = [f"--dataset={path}" for path in sys.argv[1:]]
    for target, drafter, num_clients in SETUPS:
        with running_server(target, f"--draft={drafter}") as server:
            measured = measured_speed_up(server.url, num_clients, dataset_flags)
            overall, gauge = reported_speed_ups(server.url)
        print(
            f"{target} drafted by {drafter}, {num_clients} client(s): bench {measured:.2f}x; "
            f"counters {overall:.2f}x ({overall / measured - 1:+.0%}); "
            f"gauge {gauge:.2f}x ({gauge / measured - 1:+.0%})",
            flush=True,
        )


if __name__ == "__main__":
    main()
