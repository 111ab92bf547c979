"""Python's time per decoding step, as the waiting queue and the context grow tenfold.

The time inside the C++ kernels is taken off. The model is one random layer, whose 50 MB of weights push Python out of
the processor's caches at every step, as a real model's do. With a smaller one, only the long context would do so.
"""

import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from spec_exec import LLM, SamplingParams
from spec_exec.executor.loop import Loop
from spec_exec.kernels.cpu.library import Program, Runtime

BATCH = 4
STEPS = 20
TURNS = 9
VOCAB = 512


class Load(NamedTuple):
    waiting: int
    context: int


BASE = Load(100, 800)
LOADS = [Load(100, 800), Load(1000, 800), Load(100, 8000)]


class HostClock:
    """Times the steps that decode a full batch while the whole queue is waiting."""

    def __init__(self) -> None:
        self.waiting = -1
        self.seconds = list[float]()
        self.has_enough = threading.Event()
        self._in_kernels = 0.0

    def around_kernels(self, run: Callable[[Runtime, Program], None]) -> Callable[[Runtime, Program], None]:
        def timed(runtime: Runtime, program: Program) -> None:
            started = time.perf_counter()
            run(runtime, program)
            self._in_kernels += time.perf_counter() - started

        return timed

    def around_step(self, step: Callable[[Loop], None]) -> Callable[[Loop], None]:
        def timed(loop: Loop) -> None:
            counts = loop.status().num_waiting == self.waiting and not self.has_enough.is_set()
            counts &= not any(allocation.is_prefilling for allocation in loop._scheduler.running)
            self._in_kernels = 0.0
            started = time.perf_counter()
            step(loop)
            if counts:
                self.seconds.append(time.perf_counter() - started - self._in_kernels)
            if len(self.seconds) >= STEPS:
                self.has_enough.set()

        return timed


def host_seconds(llm: LLM, clock: HostClock, load: Load) -> float:
    clock.waiting = load.waiting
    clock.seconds = []
    clock.has_enough.clear()
    params = SamplingParams(max_tokens=None, ignore_eos=True, temperature=1, seed=0)
    prompts = [random.Random(seed).choices(range(VOCAB), k=load.context) for seed in range(BATCH)]
    requests = [llm.generate_async(prompts[index % BATCH], params) for index in range(BATCH + load.waiting)]
    clock.has_enough.wait()
    for request in reversed(requests):
        request.abort()
    for request in requests:
        request.result()
    return statistics.median(clock.seconds)


def main() -> None:
    clock = HostClock()
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Runtime, "run", clock.around_kernels(Runtime.run)),
        patch.object(Loop, "step", clock.around_step(Loop.step)),
    ):
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 65536, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = AutoConfig.for_model("llama", vocab_size=VOCAB, max_position_embeddings=16384, **sizes)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        modes: dict[str, Any] = {
            "plain": None,
            "Draft_Target, 4 drafts": {"speculative_model": folder, "max_draft_len": 4, "adaptive": False},
            "SA, planned": {"decoding_type": "SA"},
        }
        options: dict[str, Any] = {"device": "cpu", "skip_tokenizer_init": True, "max_batch_size": BATCH}
        for name, speculation in modes.items():
            with LLM(folder, speculative_config=speculation, **options) as llm:
                turns = [[host_seconds(llm, clock, load) for load in (BASE, *LOADS)] for _ in range(TURNS)]
            print(f"{name}: {1000 * statistics.median(turn[0] for turn in turns):.2f} ms at {BASE}")
            for index, load in enumerate(LOADS, 1):
                print(f"  {statistics.median(turn[index] / turn[0] for turn in turns):.2f}x at {load}")


if __name__ == "__main__":
    main()
