"""Measures decoding speed on random weights: plain, with a block-7 DSpark drafter, and in transformers.

Random drafts are never accepted, so a round is measured as a cost, in plain steps. It verifies 8 rows and drafts 7.
The results are the `speed` entry of gpu_check.py's report, whose keys are a stored format.
"""

import logging
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from random_weights import ROWS_PER_ROUND, Sizes, write_pair
from transformers import AutoConfig, AutoModelForCausalLM

from spec_exec import LLM, SamplingParams

StepStats = dict[str, Any]  # one entry of `LLM.get_stats`

_SKIPPED_STEPS = 2  # at each end of an answer, where the batch is not steady
_MAX_BANDWIDTH_BUFFER_BYTES = 4 << 30
_BANDWIDTH_REPEATS = 20


def measure(sizes: Sizes, device: str, context: int, num_steps: int, turns: int, batches: list[int]) -> dict[str, Any]:
    """Times `num_steps` steps after prompts of `context` tokens, `turns` times at each of the batch sizes.

    The first batch size has to be 1, as it is compared with transformers and with the device's bandwidth.
    """
    logging.getLogger("spec_exec").setLevel(logging.ERROR)  # it would rightly warn of the accept length
    torch.manual_seed(0)
    prompts = torch.randint(sizes.vocab_size, (max(batches), context)).tolist()
    options: dict[str, Any] = {
        "device": device,
        "skip_tokenizer_init": True,
        "enable_iter_perf_stats": True,
        "disable_overlap_scheduler": False,
        "max_batch_size": max(batches),
        "max_seq_len": context + 2 * num_steps + 32,
    }

    # Plain decoding against DSpark.
    with tempfile.TemporaryDirectory() as scratch:
        target, drafter = write_pair(Path(scratch), sizes)
        speculation = {"speculative_model": drafter, "adaptive": False}
        started = time.perf_counter()
        with LLM(target, **options) as plain, LLM(target, speculative_config=speculation, **options) as speculative:
            start_up_seconds = time.perf_counter() - started
            results = [_race(plain, speculative, prompts[:batch], num_steps, turns) for batch in batches]
        config = AutoConfig.from_pretrained(target)
    plain_step_ms = results[0]["plain"]["step_ms"]

    # The same model in transformers.
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    transformers_step_ms = _transformers_step_ms(model, prompts[0], num_steps)

    # The device's bandwidth, and how much of it a plain step uses.
    streamed_bytes = _streamed_bytes(model, sizes)
    bandwidth = _bandwidth(device, buffer_bytes=min(_MAX_BANDWIDTH_BUFFER_BYTES, 64 * streamed_bytes))
    streamed_bytes_per_second = streamed_bytes / (plain_step_ms / 1000)

    return {
        "context": context,
        "start_up_seconds_for_both": start_up_seconds,
        "batches": results,
        "transformers_step_ms": transformers_step_ms,
        "read_bytes_per_second": bandwidth,
        "bandwidth_share": streamed_bytes_per_second / bandwidth,
        "speed_up_over_transformers": transformers_step_ms / plain_step_ms,
    }


def _race(plain: LLM, speculative: LLM, prompts: list[list[int]], num_steps: int, turns: int) -> dict[str, Any]:
    """Returns the step times of both at one batch size. They take turns, after one turn each that is not counted."""
    _steady_steps(plain, prompts, num_steps, rows_per_request=1)
    _steady_steps(speculative, prompts, num_steps, rows_per_request=ROWS_PER_ROUND)

    plain_steps = []
    dspark_steps = []
    for _ in range(turns):
        plain_steps += _steady_steps(plain, prompts, num_steps, rows_per_request=1)
        dspark_steps += _steady_steps(speculative, prompts, num_steps, rows_per_request=ROWS_PER_ROUND)

    plain_summary = _summarise(plain_steps)
    dspark_summary = _summarise(dspark_steps)
    return {
        "requests": len(prompts),
        "plain": plain_summary,
        "dspark": dspark_summary,
        "round_cost": dspark_summary["step_ms"] / plain_summary["step_ms"],
    }


def _steady_steps(llm: LLM, prompts: list[list[int]], num_steps: int, rows_per_request: int) -> list[StepStats]:
    """Answers the prompts, and returns the statistics of the steps in which every request decoded at full width."""
    params = SamplingParams(max_tokens=num_steps + rows_per_request + 2 * _SKIPPED_STEPS, ignore_eos=True)
    llm.generate(prompts, params, use_tqdm=False)

    num_rows = rows_per_request * len(prompts)
    steady = []
    for step in llm.get_stats():
        batch = step["inflightBatchingStats"]
        if batch["numGenRequests"] == len(prompts) and batch["numScheduledTokens"] == num_rows:
            steady.append(step)
    return steady[_SKIPPED_STEPS:-_SKIPPED_STEPS]


def _summarise(steps: list[StepStats]) -> dict[str, float]:
    """Returns the means over some steps.

    A step's time runs from the end of the one before, on the device's clock, and so includes waits for the host.
    """
    busy_ms = statistics.mean(step["deviceStats"]["busyMS"] for step in steps)
    idle_ms = statistics.mean(step["deviceStats"]["idleMS"] for step in steps)
    step_ms = busy_ms + idle_ms
    return {
        "steps": len(steps),
        "step_ms": step_ms,
        "host_clock_step_ms": statistics.mean(step["iterLatencyMS"] for step in steps),
        "drafting_ms": statistics.mean(step["specDecodingStats"]["iterLatencyMS"] for step in steps),
        "idle_share": idle_ms / step_ms,
        "captured_share": statistics.mean(step["deviceStats"]["captured"] for step in steps),
    }


def _transformers_step_ms(model: Any, prompt: list[int], num_steps: int) -> float:
    """Returns the time of a step in transformers' `generate` with its defaults, without the time to the first token."""

    def seconds_to_generate(num_tokens: int) -> float:
        started = time.perf_counter()
        input_ids = torch.tensor([prompt], device=model.device)
        output = model.generate(input_ids, max_new_tokens=num_tokens, min_new_tokens=num_tokens, do_sample=False)
        output.tolist()  # waits for the device
        return time.perf_counter() - started

    seconds_to_generate(4)  # warms up
    total_seconds = seconds_to_generate(num_steps + 1)
    first_token_seconds = seconds_to_generate(1)
    return 1000 * (total_seconds - first_token_seconds) / num_steps


def _streamed_bytes(model: Any, sizes: Sizes) -> int:
    """Returns the bytes of weights that one step reads."""
    num_parameters: int = model.num_parameters()
    if not sizes.tie_word_embeddings:
        num_parameters -= sizes.vocab_size * sizes.hidden_size  # an embedding is looked up, not streamed
    return num_parameters * torch.bfloat16.itemsize


def _bandwidth(device: str, buffer_bytes: int) -> float:
    """Returns the device's bytes per second: the better of a sum, and of a copy counted as read and written."""
    halves = torch.rand(2, buffer_bytes // (2 * torch.float32.itemsize), device=device)

    def wait_for_device() -> None:
        halves[0, 0].item()

    operations: list[Callable[[], object]] = [halves.sum, lambda: halves[0].copy_(halves[1])]
    best = 0.0
    for operation in operations * 2:
        wait_for_device()
        started = time.perf_counter()
        for _ in range(_BANDWIDTH_REPEATS):
            operation()
        wait_for_device()
        seconds = time.perf_counter() - started
        best = max(best, _BANDWIDTH_REPEATS * halves.nbytes / seconds)
    return best
