"""Runs the GPU tests and the GPU benchmark, and writes one JSON report. It needs no network."""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import psutil
import torch
from gpu_speed import measure
from random_weights import QWEN3_8B, TOY

ROOT = Path(__file__).parents[1]
_TEST_SECONDS = 360  # which leaves time for the benchmark


def run_tests(device: str, selection: str) -> dict[str, Any]:
    workers = ["-n", str(min(8, os.cpu_count() or 1))] if util.find_spec("xdist") else []
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.xml")
        options = ["-q", "--tb=short", "-m", "not slow", "-k", selection, f"--junitxml={results}", *workers]
        tests = subprocess.Popen(
            [sys.executable, "-P", "-m", "pytest", *options, "tests/gpu"],  # -P: the installed package
            cwd=ROOT,
            env=os.environ | {"SPEC_EXEC_TEST_DEVICE": device},
        )
        timed_out = _wait_or_stop(tests)
        cases = ElementTree.parse(results).findall(".//testcase[@name]") if results.exists() else []
    failed = [case.attrib["name"] for case in cases if any(child.tag in ("failure", "error") for child in case)]
    skipped = sum(case.find("skipped") is not None for case in cases)
    counts = {"passed": len(cases) - len(failed) - skipped, "skipped": skipped, "failed": failed}
    return {"exit_code": tests.returncode, "timed_out": timed_out, **counts}


def _wait_or_stop(tests: "subprocess.Popen[bytes]") -> bool:
    """Whether they ran out of time. When it is interrupted, pytest still writes what it has."""
    with suppress(subprocess.TimeoutExpired):
        tests.wait(_TEST_SECONDS)
        return False
    processes = [psutil.Process(tests.pid), *psutil.Process(tests.pid).children(recursive=True)]
    tests.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        tests.wait(15)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    tests.wait()
    return True


def goals(speed: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """For one request on an H100."""
    alone = speed["batches"][0]
    share = speed["bandwidth_share"]
    cost = alone["round_cost"]
    idle = max(alone[side]["idle_share"] for side in ("plain", "dspark"))
    return {
        "bandwidth_share": {"value": share, "goal": "at least 0.7", "met": share >= 0.7},
        "round_cost": {"value": cost, "goal": "at most 1.35", "met": cost <= 1.35},
        "idle_share": {"value": idle, "goal": "under 0.05", "met": idle < 0.05},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with a toy model; its speeds mean nothing")
    parser.add_argument("-k", default="", help="selects tests, as in pytest")
    args = parser.parse_args()
    started = time.perf_counter()
    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit("torch finds no GPU. To rehearse on the CPU: make gpu-check REHEARSE=1")
    device = "cpu" if args.rehearse else "cuda"
    versions = {"python": platform.python_version()}
    report: dict[str, Any] = {
        "format_version": 1,
        "rehearsal": args.rehearse,
        "device": "cpu" if args.rehearse else torch.cuda.get_device_name(),
        "versions": versions
        | {name: metadata.version(name) for name in ("spec_exec", "torch", "triton", "transformers")},
    }

    def save(**further: Any) -> None:
        """After each part, so that a run that is cut short leaves what it had."""
        report.update(further, seconds=time.perf_counter() - started)
        args.report.parent.mkdir(parents=True, exist_ok=True)
        args.report.write_text(json.dumps(report, indent=2) + "\n")

    save()
    save(tests=run_tests(device, args.k))
    try:
        if args.rehearse:
            save(speed=measure(TOY, device, context=16, num_steps=8, turns=1, batches=[1, 2]))
        else:
            save(speed=measure(QWEN3_8B, device, context=512, num_steps=64, turns=3, batches=[1, 8, 32]))
        save(goals=goals(report["speed"]))
    except Exception:
        traceback.print_exc()
        save(error=traceback.format_exc())
    for name, goal in report.get("goals", {}).items():
        verdict = "a rehearsal" if args.rehearse else "met" if goal["met"] else "MISSED"
        print(f"{name:<16}{goal['value']:.3f}  ({goal['goal']}: {verdict})")
    has_passed = report["tests"]["exit_code"] == 0 and "error" not in report
    print(f"{'Passed' if has_passed else 'FAILED'} in {report['seconds']:.0f} s. The report is {args.report}.")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
