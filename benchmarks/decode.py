"""Plain against speculative decoding, one request at a time, beside the machine's read bandwidth.

    python benchmarks/decode.py PROMPTS.jsonl

PROMPTS is in Spec-Bench's format. Each prompt runs plainly and speculatively in turn, and bandwidth is sampled
around every plain run, so that all three see the same machine.
"""

import argparse
import itertools
import json
import multiprocessing
import resource
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import torch

from spec_exec import LLM, DraftTargetDecodingConfig, KvCacheConfig, SamplingParams
from spec_exec.checkpoints.decoder_spec import read_decoder_spec
from spec_exec.checkpoints.source import Checkpoint
from spec_exec.cli.streaming import TimedRun, follow
from spec_exec.kernels.cpu import CpuKernels, library
from spec_exec.kernels.memory import lazy_zeros
from spec_exec.models.causal_lm import kv_layers

BUFFER_BYTES = 2 << 30  # far beyond any cache


@cache
def _reader(num_threads: int) -> tuple[CpuKernels, torch.Tensor]:
    torch.set_num_threads(num_threads)
    buffer = lazy_zeros((BUFFER_BYTES,), torch.uint8, huge_pages=True).fill_(1)
    return CpuKernels(library.Runtime(library.load(), None, num_threads), torch.bfloat16), buffer


def time_reads(num_threads: int) -> dict[str, float]:
    """Seconds to read the buffer in each of several ways. The fastest over the whole run is the yardstick."""
    kernels, buffer = _reader(num_threads)
    seconds = {}
    for streams, distance in itertools.product((1, 2, 4), (0, 2048)):
        started = time.perf_counter()
        kernels.read_memory(buffer, streams, distance)
        seconds[f"{streams} stream(s) per thread, prefetch {distance}"] = time.perf_counter() - started
    started = time.perf_counter()
    buffer.view(torch.float32).sum()
    return seconds | {"torch.sum": time.perf_counter() - started}


def tokens_per_second(runs: list[TimedRun]) -> float:
    return sum(run.decode_tokens for run in runs) / sum(run.decode_seconds for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-draft-len", type=int, help="by default, the mode's own")
    parser.add_argument("--num-prompts", type=int, default=12)
    parser.add_argument("--max-tokens", type=int, default=96)
    args = parser.parse_args()
    prompts = [json.loads(line)["turns"][0] for line in args.prompts.read_text().splitlines()[: args.num_prompts]]

    llm = LLM(
        args.model,
        speculative_config=DraftTargetDecodingConfig(max_draft_len=args.max_draft_len, speculative_model=args.draft),
        kv_cache_config=KvCacheConfig(enable_block_reuse=False),
    )
    plain, speculative, read_seconds, longest = [], [], defaultdict[str, float](float), 0
    # The buffer lives in another process, to stay out of this one's peak memory.
    with llm, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as reader:

        def sample_bandwidth() -> None:
            for pattern, seconds in reader.submit(time_reads, llm.args.num_threads or 1).result().items():
                read_seconds[pattern] += seconds

        def run(text: str, max_draft_len: int | None) -> TimedRun:
            nonlocal longest
            params = SamplingParams(max_tokens=args.max_tokens, max_draft_len=max_draft_len)
            request = llm.generate_async(llm.chat_prompt([{"role": "user", "content": text}]), params, streaming=True)
            timed = follow(request, show=False)
            longest = max(longest, len(request.prompt_token_ids) + timed.output.length)
            return timed

        for text in prompts:
            sample_bandwidth()
            plain.append(run(text, 0))
            sample_bandwidth()
            speculative.append(run(text, None))
            print(f"{plain[-1].tokens_per_second:5.1f} -> {speculative[-1].tokens_per_second:5.1f} tokens/s")

    target, drafter = (read_decoder_spec(Checkpoint(name)) for name in (args.model, args.draft))
    # An untied embedding is looked up, not streamed.
    streamed = target.num_parameters - (0 if target.tied_embeddings else target.vocab_size * target.hidden_size)
    streaming = streamed * target.dtype.itemsize * tokens_per_second(plain)
    pattern = min(read_seconds, key=read_seconds.__getitem__)
    bandwidth = BUFFER_BYTES * 2 * len(prompts) / read_seconds[pattern]
    weights = sum(spec.num_parameters * spec.dtype.itemsize for spec in (target, drafter))
    kv = longest * sum(shape.bytes_per_token(target.dtype) for shape in kv_layers(target) + kv_layers(drafter))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    stats = [run.output.speculative_decoding for run in speculative]
    accepted = sum(item.total_accepted_draft_tokens for item in stats) / sum(item.num_spec_steps for item in stats)
    identical = all(a.output.token_ids == b.output.token_ids for a, b in zip(plain, speculative, strict=True))

    print(f"kernels         {llm.kernels_name}, {llm.args.num_threads} threads")
    print(f"read bandwidth  {bandwidth / 1e9:.1f} GB/s ({pattern})")
    print(f"plain           {tokens_per_second(plain):.2f} tokens/s, {streaming / bandwidth:.1%} of that in weights")
    print(f"speculative     {tokens_per_second(speculative):.2f} tokens/s, accept length {1 + accepted:.2f}")
    print(f"speed-up        {tokens_per_second(speculative) / tokens_per_second(plain):.2f}x")
    print(f"same tokens     {identical}")
    print(f"peak memory     {peak / 1e9:.2f} GB, {peak / (weights + kv):.2f}x the weights plus the KV in use")
    print(f"                ({weights / 1e9:.2f} + {kv / 1e9:.2f} GB)")
    sys.exit(0 if identical else 1)


if __name__ == "__main__":
    main()
