"""Runs the GPU tests and the GPU benchmark, and writes one JSON report. It needs no network."""

import argparse
import json
import logging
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
from gpu_features import FEATURES
from gpu_rig import Load, Rig
from gpu_speed import measure
from random_weights import QWEN3_8B, TOY, write_pair

ROOT = Path(__file__).parents[1]
_TEST_SECONDS = 360  # the tests' time limit, which leaves time for the benchmark
_INTERRUPT_SECONDS = 15  # for pytest to write its results, once it is interrupted
_MAX_TEST_WORKERS = 16
_LOAD = Load(context=512, num_steps=64, turns=3, batches=(1, 8, 32), long_prompt=4096)
_REHEARSAL_LOAD = Load(context=16, num_steps=8, turns=1, batches=(1, 2), long_prompt=40)


class ReportFile:
    """The JSON report, a stored format. It is saved after each part, so that a run cut short leaves what it had."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.contents: dict[str, Any] = {"format_version": 1}
        self._started = time.perf_counter()

    def save(self, **parts: Any) -> None:
        """Adds entries, brings the elapsed `seconds` up to date, and writes the file."""
        self.contents.update(parts, seconds=time.perf_counter() - self._started)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.contents, indent=2) + "\n")


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in ("spec_exec", "torch", "triton", "transformers"):
        versions[package] = metadata.version(package)
    return versions


def run_tests(device: str, selection: str) -> dict[str, Any]:
    """Runs the tests in tests/gpu that match `selection`, and returns the report's `tests` entry."""
    with tempfile.TemporaryDirectory() as scratch:
        junit_file = Path(scratch, "results.xml")
        # -P keeps the checkout off the import path, so that the installed package is tested.
        command = [sys.executable, "-P", "-m", "pytest", "-q", "--tb=short", "-m", "not slow", "-k", selection]
        command.append(f"--junitxml={junit_file}")
        if util.find_spec("xdist"):
            num_workers = min(_MAX_TEST_WORKERS, os.cpu_count() or 1)
            command += ["-n", str(num_workers)]
        command.append("tests/gpu")

        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | {"SPEC_EXEC_TEST_DEVICE": device})
        timed_out = False
        try:
            process.wait(_TEST_SECONDS)
        except subprocess.TimeoutExpired:
            timed_out = True
            _stop(process)
        return {"exit_code": process.returncode, "timed_out": timed_out, **_read_outcomes(junit_file)}


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Stops pytest and its workers. It is interrupted before it is killed, so that it still writes what it has."""
    parent = psutil.Process(process.pid)
    family = [parent, *parent.children(recursive=True)]
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_INTERRUPT_SECONDS)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def _read_outcomes(junit_file: Path) -> dict[str, Any]:
    """Returns how many tests passed, how many were skipped, and the names of those that failed."""
    cases = ElementTree.parse(junit_file).findall(".//testcase[@name]") if junit_file.exists() else []
    failed = []
    num_skipped = 0
    for case in cases:
        outcomes = {child.tag for child in case}
        if "failure" in outcomes or "error" in outcomes:
            failed.append(case.attrib["name"])
        if "skipped" in outcomes:
            num_skipped += 1
    return {"passed": len(cases) - len(failed) - num_skipped, "skipped": num_skipped, "failed": failed}


def run_benchmark(report: ReportFile, device: str, is_rehearsal: bool) -> None:
    """Saves the report's `speed`, each of its `features` as that is measured, and its `goals`."""
    logging.getLogger("spec_exec").setLevel(logging.ERROR)  # it would rightly warn of the accept length
    torch.manual_seed(0)
    sizes, load = (TOY, _REHEARSAL_LOAD) if is_rehearsal else (QWEN3_8B, _LOAD)
    with tempfile.TemporaryDirectory() as scratch:
        rig = Rig(sizes, *write_pair(Path(scratch), sizes), device=device, load=load)
        started = time.perf_counter()
        with rig.open() as plain:
            speed = measure(rig, plain, plain_start_up_seconds=time.perf_counter() - started)
            report.save(speed=speed)
            features = {}
            for feature in FEATURES:
                features[feature.__name__] = feature(rig, plain)
                report.save(features=features)
    report.save(goals=check_goals(speed, features))


def check_goals(speed: dict[str, Any], features: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the report's `goals` entry, which holds the figures against the goals for one request on an H100."""
    one_request = speed["batches"][0]
    idle_share = max(one_request["plain"]["idle_share"], one_request["dspark"]["idle_share"])
    differing = features["invariance"]["differing_logprobs"]["invariant"]
    return {
        "bandwidth_share": _at_least(speed["bandwidth_share"], 0.75),
        "round_cost": _at_most(one_request["round_cost"], 1.3),
        "idle_share": _at_most(idle_share, 0.05),
        "penalty_cost": _at_most(features["options"]["penalty_cost"][1], 1.05),
        "logprobs_cost": _at_most(features["options"]["logprobs_cost"][1], 1.05),
        "invariance_cost": _at_most(features["invariance"]["step_cost"][1], 1.1),
        "differing_logprobs": _at_most(differing["in_a_batch"] + differing["as_drafts"], 0),
        "int4_speed_up": _at_least(1 / features["quantised"]["int4"]["step_cost"][1], 2),
    }


def _at_least(value: float, goal: float) -> dict[str, Any]:
    return {"value": value, "goal": f"at least {goal}", "met": value >= goal}


def _at_most(value: float, goal: float) -> dict[str, Any]:
    return {"value": value, "goal": f"at most {goal}", "met": value <= goal}


def print_goals(goals: dict[str, dict[str, Any]], is_rehearsal: bool) -> None:
    for name, goal in goals.items():
        if is_rehearsal:
            verdict = "a rehearsal"
        elif goal["met"]:
            verdict = "met"
        else:
            verdict = "MISSED"
        print(f"{name:<20}{goal['value']:.3f}  ({goal['goal']}: {verdict})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with a toy model; its speeds mean nothing")
    parser.add_argument("-k", default="", help="selects tests, as in pytest")
    args = parser.parse_args()

    report = ReportFile(args.report)
    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit("torch finds no GPU. To rehearse on the CPU: make gpu-check REHEARSE=1")
    device = "cpu" if args.rehearse else "cuda"
    device_name = "cpu" if args.rehearse else torch.cuda.get_device_name()
    report.save(rehearsal=args.rehearse, device=device_name, versions=library_versions())

    tests = run_tests(device, args.k)
    report.save(tests=tests)

    try:
        run_benchmark(report, device, args.rehearse)
    except Exception:
        traceback.print_exc()
        report.save(error=traceback.format_exc())

    # A missed goal is shown, but only a failed test or an error fails the check.
    print_goals(report.contents.get("goals", {}), args.rehearse)
    has_passed = tests["exit_code"] == 0 and "error" not in report.contents
    outcome = "Passed" if has_passed else "FAILED"
    print(f"{outcome} in {report.contents['seconds']:.0f} s. The report is {report.path}.")
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
