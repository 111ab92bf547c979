"""Measures decoding speed on random weights: plain, with a block-7 DSpark drafter, and in transformers.

Random drafts are never accepted, so a round is measured as a cost, in plain steps. It verifies 8 rows and drafts 7.
The results are the `speed` entry of gpu_check.py's report, whose keys are a stored format.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from gpu_rig import Contender, Rig
from random_weights import ROWS_PER_ROUND, Sizes
from transformers import AutoConfig, AutoModelForCausalLM

from spec_exec import LLM

_MAX_BANDWIDTH_BUFFER_BYTES = 4 << 30
_BANDWIDTH_REPEATS = 20


def measure(rig: Rig, plain: LLM, plain_start_up_seconds: float) -> dict[str, Any]:
    """Times the plain model against DSpark at each batch size, and one request against transformers."""
    started = time.perf_counter()
    with rig.open(speculative_config={"speculative_model": rig.drafter, "adaptive": False}) as speculative:
        start_up_seconds = plain_start_up_seconds + time.perf_counter() - started
        results = [_race(rig, plain, speculative, batch_size) for batch_size in rig.load.batches]
    plain_step_ms = results[0]["plain"]["step_ms"]

    # The same model in transformers.
    with torch.device(rig.device):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(rig.target), dtype=torch.bfloat16).eval()
    transformers_step_ms = _transformers_step_ms(model, rig.prompts(1)[0], rig.load.num_steps)
    streamed_bytes = _streamed_bytes(model, rig.sizes)
    del model

    # The device's bandwidth, and how much of it a plain step uses.
    bandwidth = _bandwidth(rig.device, buffer_bytes=min(_MAX_BANDWIDTH_BUFFER_BYTES, 64 * streamed_bytes))
    streamed_bytes_per_second = streamed_bytes / (plain_step_ms / 1000)

    return {
        "context": rig.load.context,
        "start_up_seconds_for_both": start_up_seconds,
        "batches": results,
        "transformers_step_ms": transformers_step_ms,
        "read_bytes_per_second": bandwidth,
        "bandwidth_share": streamed_bytes_per_second / bandwidth,
        "speed_up_over_transformers": transformers_step_ms / plain_step_ms,
    }


def _race(rig: Rig, plain: LLM, speculative: LLM, batch_size: int) -> dict[str, Any]:
    """Returns the step times of both at one batch size."""
    plain_times, dspark_times = rig.race([Contender(plain), Contender(speculative, ROWS_PER_ROUND)], batch_size)
    return {
        "requests": batch_size,
        "plain": plain_times,
        "dspark": dspark_times,
        "round_cost": dspark_times["step_ms"] / plain_times["step_ms"],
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
