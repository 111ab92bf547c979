"""Two ranks of one thread against one rank of two, and the memory that each rank holds."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import psutil
from random_weights import TOY, write_pair

from spec_exec import PyExecutor
from spec_exec.bench.local import Local
from spec_exec.bench.session import Session
from spec_exec.bench.workload import from_file
from spec_exec.checkpoints.source import Checkpoint


def resident_bytes(options: dict[str, Any]) -> list[int]:
    """Resident memory of each rank once it has loaded: its weights, and the interpreter's own."""
    with PyExecutor(options):
        children = psutil.Process().children(recursive=True)
        return [child.memory_info().rss for child in children if "spec_exec.distributed.launch" in child.cmdline()[:4]]


def report_memory(options: dict[str, Any]) -> None:
    """A rank with a toy model shows what the interpreter takes."""
    stored = sum(path.stat().st_size for path in Checkpoint(options["model"]).weight_files())
    with tempfile.TemporaryDirectory() as scratch:
        toy = {"model": write_pair(Path(scratch), TOY)[0], "skip_tokenizer_init": True}
        empty = resident_bytes(options | toy)
    for size, base in zip(resident_bytes(options), empty, strict=True):
        print(f"A rank takes {size / 1e9:.2f} GB; less {base / 1e9:.2f}, {(size - base) / stored:.1%} of the weights.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, nargs="?", help="as for spec-exec bench --dataset")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--num-prompts", type=int, default=12)
    parser.add_argument("--output-len", type=int)
    args = parser.parse_args()
    common: dict[str, Any] = {"model": args.model, "device": "cpu", "kv_cache_config": {"enable_block_reuse": False}}
    layouts = {"1 rank": {"num_threads": 2}, "2 ranks": {"tensor_parallel_size": 2, "num_threads": 1}}

    report_memory(common | layouts["2 ranks"])

    with Session() as session:
        drafting = common | {"speculative_config": {"speculative_model": args.draft}}
        executors = {name: session.enter_context(PyExecutor(drafting | own)) for name, own in layouts.items()}
        load = from_file(args.prompts, args.num_prompts, args.output_len, raw=False)
        for kind, max_draft_len in ("plain", 0), ("speculative", None):
            session.contenders = [Local(f"{kind}, {name}", each, max_draft_len) for name, each in executors.items()]
            session.run(load, [1], 1).show()


if __name__ == "__main__":
    main()
