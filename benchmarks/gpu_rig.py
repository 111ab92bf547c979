"""`Rig`: a pair of random checkpoints on a device, and the way in which the GPU's benchmarks time steps on them."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from random_weights import ROWS_PER_ROUND, Sizes

from spec_exec import LLM, SamplingParams

StepStats = dict[str, Any]  # one entry of `LLM.get_stats`

_SKIPPED_STEPS = 2  # at each end of an answer, where the batch is not steady


class Load(NamedTuple):
    """How much work a benchmark does."""

    context: int  # the tokens of each prompt
    num_steps: int  # that are timed in one turn
    turns: int
    batches: tuple[int, ...]  # the first must be 1, as it is compared with transformers and with the bandwidth
    long_prompt: int


class Contender(NamedTuple):
    """A model, and what it is asked for in a race."""

    llm: LLM
    rows_per_request: int = 1
    options: dict[str, Any] | None = None  # of `SamplingParams`


@dataclass(frozen=True)
class Rig:
    """The checkpoints, the device and the load that all measurements share."""

    sizes: Sizes
    target: Path
    drafter: Path
    device: str
    load: Load

    def open(self, *, kv_dtype: str = "auto", **options: Any) -> LLM:
        """Returns the target, loaded with these options. Its cache is small, so that several fit on the device."""
        load = self.load
        max_batch_size = max(load.batches)
        answered_len = load.context + 2 * load.num_steps + 4 * ROWS_PER_ROUND
        max_seq_len = max(answered_len, load.long_prompt + 1)
        cache = {"max_tokens": max_batch_size * answered_len + max_seq_len, "enable_block_reuse": False}
        return LLM(
            self.target,
            device=self.device,
            skip_tokenizer_init=True,
            enable_iter_perf_stats=True,
            max_stats_len=-1,
            disable_overlap_scheduler=False,
            max_batch_size=max_batch_size,
            max_seq_len=max_seq_len,
            kv_cache_config=cache | {"dtype": kv_dtype},
            **options,
        )

    def prompts(self, count: int, length: int | None = None) -> list[list[int]]:
        """Returns random prompts, which are the same in every call."""
        generator = torch.Generator().manual_seed(0)
        shape = (count, length or self.load.context)
        prompts: list[list[int]] = torch.randint(self.sizes.vocab_size, shape, generator=generator).tolist()
        return prompts

    def race(self, contenders: list[Contender], batch_size: int) -> list[dict[str, float]]:
        """Returns each contender's step times. They take turns, after one turn each that is not counted."""
        steps: list[list[StepStats]] = [[] for _ in contenders]
        for turn in range(1 + self.load.turns):
            for contender, own_steps in zip(contenders, steps, strict=True):
                steady = self._steady_steps(contender, batch_size)
                own_steps += steady if turn else []
        return [_summarise(own_steps) for own_steps in steps]

    def _steady_steps(self, contender: Contender, batch_size: int) -> list[StepStats]:
        """Answers some prompts, and returns the statistics of the steps in which all decoded at full width."""
        llm, rows_per_request, options = contender
        max_tokens = self.load.num_steps + rows_per_request + 2 * _SKIPPED_STEPS
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **options or {})
        llm.get_stats()
        llm.generate(self.prompts(batch_size), params, use_tqdm=False)

        steady = []
        for step in llm.get_stats():
            batch = step["inflightBatchingStats"]
            if batch["numGenRequests"] == batch_size and batch["numScheduledTokens"] == rows_per_request * batch_size:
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
