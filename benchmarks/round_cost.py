"""What one DSpark round costs, in plain steps, on random weights of Qwen3-4B's size and its block-7 drafter's.

    python benchmarks/round_cost.py

A round verifies 8 rows and drafts again. Random drafts are never accepted, so this is a cost and not a speed-up.
It holds the target twice, so that the two kinds of step can take turns.
"""

import argparse
import logging
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from random_weights import QWEN3_4B, write_pair

from spec_exec import LLM, SamplingParams


def time_steps(llm: LLM, prompt: list[int], rows: int) -> list[float]:
    """Milliseconds of each decoding step of that many rows. The last of them would draft less, and is left out."""
    llm.generate(prompt, SamplingParams(max_tokens=12 + rows))
    batches = ((step["iterLatencyMS"], step["inflightBatchingStats"]) for step in llm.get_stats())
    return [ms for ms, batch in batches if batch["numGenRequests"] and batch["numScheduledTokens"] == rows][:-1]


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

    prompt = torch.randint(QWEN3_4B.vocab, (args.context,)).tolist()
    steps = []
    rounds = []
    for _ in range(args.turns):
        steps.append(statistics.mean(time_steps(plain, prompt, rows=1)))
        rounds.append(statistics.mean(time_steps(speculative, prompt, rows=8)))
        print(f"plain step {steps[-1]:.0f} ms, round {rounds[-1]:.0f} ms")
    print(f"kernels  {plain.kernels_name}, {plain.args.num_threads} threads, {args.context} tokens of context")
    print(f"mean     plain step {statistics.mean(steps):.0f} ms, round {statistics.mean(rounds):.0f} ms")
    print(f"cost     {sum(rounds) / sum(steps):.2f} plain steps a round")


if __name__ == "__main__":
    main()
