"""Decoding speed on random weights: plain, with a block-7 DSpark drafter, and in transformers.

Random drafts are never accepted, so a round is measured as a cost, in plain steps. It verifies 8 rows and drafts 7.
"""

import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from random_weights import Sizes, write_pair
from transformers import AutoConfig, AutoModelForCausalLM

from spec_exec import LLM, SamplingParams

_SKIPPED_STEPS = 2  # at each end of an answer, where the batch is not steady


def measure(sizes: Sizes, device: str, context: int, num_steps: int, turns: int, batches: list[int]) -> dict[str, Any]:
    logging.getLogger("spec_exec").setLevel(logging.ERROR)  # it would rightly warn of the accept length
    torch.manual_seed(0)
    options: dict[str, Any] = {
        "device": device,
        "skip_tokenizer_init": True,
        "enable_iter_perf_stats": True,
        "disable_overlap_scheduler": False,
        "max_batch_size": max(batches),
        "max_seq_len": context + 2 * num_steps + 32,
    }
    prompts = torch.randint(sizes.vocab, (max(batches), context)).tolist()
    with tempfile.TemporaryDirectory() as scratch:
        target, drafter = write_pair(Path(scratch), sizes)
        started = time.perf_counter()
        with (
            LLM(target, **options) as plain,
            LLM(target, speculative_config={"speculative_model": drafter, "adaptive": False}, **options) as drafting,
        ):
            report: dict[str, Any] = {"context": context, "start_up_seconds_for_both": time.perf_counter() - started}
            report["batches"] = [_race(plain, drafting, prompts[:batch], num_steps, turns) for batch in batches]
        config = AutoConfig.from_pretrained(target)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    untied = 0 if sizes.tied else sizes.vocab * sizes.hidden  # an embedding is looked up, not streamed
    streamed = 2 * (model.num_parameters() - untied)
    alone = report["batches"][0]
    report["transformers_step_ms"] = _transformers_step_ms(model, prompts[0], num_steps)
    report["read_bytes_per_second"] = bandwidth = _bandwidth(device, min(4 << 30, 64 * streamed))
    report["bandwidth_share"] = streamed / (alone["plain"]["step_ms"] / 1000) / bandwidth
    report["speed_up_over_transformers"] = report["transformers_step_ms"] / alone["plain"]["step_ms"]
    return report


def _race(plain: LLM, drafting: LLM, prompts: list[list[int]], num_steps: int, turns: int) -> dict[str, Any]:
    """The two take turns, after one that is not timed."""
    taken = [(_steps(plain, prompts, num_steps, 1), _steps(drafting, prompts, num_steps, 8)) for _ in range(turns + 1)]
    steps, rounds = (_summary([step for turn in side for step in turn]) for side in zip(*taken[1:], strict=True))
    cost = rounds["step_ms"] / steps["step_ms"]
    return {"requests": len(prompts), "plain": steps, "dspark": rounds, "round_cost": cost}


def _steps(llm: LLM, prompts: list[list[int]], num_steps: int, rows: int) -> list[dict[str, Any]]:
    params = SamplingParams(max_tokens=num_steps + rows + 2 * _SKIPPED_STEPS, ignore_eos=True)
    llm.generate(prompts, params, use_tqdm=False)
    wanted = {"numGenRequests": len(prompts), "numScheduledTokens": rows * len(prompts)}
    steady = [step for step in llm.get_stats() if wanted.items() <= step["inflightBatchingStats"].items()]
    return steady[_SKIPPED_STEPS:-_SKIPPED_STEPS]


def _summary(steps: list[dict[str, Any]]) -> dict[str, float]:
    """A step's time runs from the end of the one before, on the device's clock, and so includes waits for the host."""
    busy, idle = (statistics.mean(step["deviceStats"][key] for step in steps) for key in ("busyMS", "idleMS"))
    return {
        "steps": len(steps),
        "step_ms": busy + idle,
        "host_clock_step_ms": statistics.mean(step["iterLatencyMS"] for step in steps),
        "drafting_ms": statistics.mean(step["specDecodingStats"]["iterLatencyMS"] for step in steps),
        "idle_share": idle / (busy + idle),
        "captured_share": statistics.mean(step["deviceStats"]["captured"] for step in steps),
    }


def _transformers_step_ms(model: Any, prompt: list[int], num_steps: int) -> float:
    """`generate` with its defaults, less the time to its first token."""

    def seconds(count: int) -> float:
        started = time.perf_counter()
        tokens = torch.tensor([prompt], device=model.device)
        model.generate(tokens, max_new_tokens=count, min_new_tokens=count, do_sample=False).tolist()
        return time.perf_counter() - started

    seconds(4)
    return 1000 * (seconds(num_steps + 1) - seconds(1)) / num_steps


def _bandwidth(device: str, size: int) -> float:
    """The better of a sum, and of a copy counted as read and written."""
    halves = torch.rand(2, size // 8, device=device)
    best = 0.0
    moves: list[Callable[[], object]] = [halves.sum, lambda: halves[0].copy_(halves[1])]
    for move in moves * 2:
        halves[0, 0].item()
        started = time.perf_counter()
        for _ in range(20):
            move()
        halves[0, 0].item()  # waits for the device
        best = max(best, 20 * halves.nbytes / (time.perf_counter() - started))
    return best
