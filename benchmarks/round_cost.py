"""Measures the cost of a DSpark round, in plain steps, on random weights shaped like Qwen3-4B and its block-7 drafter.

    python benchmarks/round_cost.py

A round verifies 8 rows and drafts again. Random drafts are never accepted, so this is a cost and not a speed-up.
The script holds the target twice, so that the two kinds of step can take turns.
"""

import argparse
import logging
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from random_weights import QWEN3_4B, ROWS_PER_ROUND, write_pair

from spec_exec import LLM, SamplingParams


def mean_step_ms(llm: LLM, prompt: list[int], num_rows: int) -> float:
    """Answers the prompt, and returns the mean time of its decoding steps of `num_rows` rows."""
    llm.generate(prompt, SamplingParams(max_tokens=12 + num_rows))
    milliseconds: list[float] = []
    for step in llm.get_stats():
        batch = step["inflightBatchingStats"]
        if batch["numGenRequests"] > 0 and batch["numScheduledTokens"] == num_rows:
            milliseconds.append(step["iterLatencyMS"])
    return statistics.mean(milliseconds[:-1])  # the last of them drafts less, so it is left out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", type=int, default=512, help="tokens in the prompt")
    parser.add_argument("--turns", type=int, default=6)
    args = parser.parse_args()
    logging.getLogger("spec_exec").setLevel(logging.ERROR)  # it would rightly warn of the accept length
    torch.manual_seed(0)

    options: dict[str, Any] = {
        "device": "cpu",
        "skip_tokenizer_init": True,
        "enable_iter_perf_stats": True,
        "max_seq_len": args.context + 32,
    }
    with tempfile.TemporaryDirectory() as scratch:
        target, drafter = write_pair(Path(scratch), QWEN3_4B)
        speculative = LLM(target, speculative_config={"speculative_model": drafter, "adaptive": False}, **options)
        plain = LLM(target, **options)

    prompt = torch.randint(QWEN3_4B.vocab_size, (args.context,)).tolist()
    step_ms = []
    round_ms = []
    for _ in range(args.turns):
        step_ms.append(mean_step_ms(plain, prompt, num_rows=1))
        round_ms.append(mean_step_ms(speculative, prompt, num_rows=ROWS_PER_ROUND))
        print(f"plain step {step_ms[-1]:.0f} ms, round {round_ms[-1]:.0f} ms")

    print(f"kernels  {plain.kernels_name}, {plain.args.num_threads} threads, {args.context} tokens of context")
    print(f"mean     plain step {statistics.mean(step_ms):.0f} ms, round {statistics.mean(round_ms):.0f} ms")
    print(f"cost     {sum(round_ms) / sum(step_ms):.2f} plain steps a round")


if __name__ == "__main__":
    main()
