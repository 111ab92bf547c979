"""Races two ranks of one thread against one rank of two threads, and measures the memory that each rank holds."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import psutil
from random_weights import TOY, write_pair

from spec_exec import PyExecutor
from spec_exec.bench.local import LocalContender
from spec_exec.bench.session import Session
from spec_exec.bench.workload import Workload, from_file
from spec_exec.checkpoints.opening import open_checkpoint

LAYOUTS = {
    "1 rank": {"num_threads": 2},
    "2 ranks": {"tensor_parallel_size": 2, "num_threads": 1},
}
MAX_DRAFT_LENS = {"plain": 0, "speculative": None}


def resident_bytes(options: dict[str, Any]) -> list[int]:
    """Returns the resident memory of each rank once it has loaded: its weights, and the interpreter's own."""
    with PyExecutor(options):
        children = psutil.Process().children(recursive=True)
        ranks = [child for child in children if "spec_exec.distributed.launch" in child.cmdline()[:4]]
        return [rank.memory_info().rss for rank in ranks]


def report_memory(options: dict[str, Any]) -> None:
    """Prints the fraction of the weights that each rank holds. A rank with a toy model shows what the rest takes."""
    weight_files = open_checkpoint(options["model"]).weight_files()
    checkpoint_bytes = sum(path.stat().st_size for path in weight_files)
    with tempfile.TemporaryDirectory() as scratch:
        toy_model, _ = write_pair(Path(scratch), TOY)
        overheads = resident_bytes(options | {"model": toy_model, "skip_tokenizer_init": True})

    for total, overhead in zip(resident_bytes(options), overheads, strict=True):
        fraction = (total - overhead) / checkpoint_bytes
        print(f"A rank takes {total / 1e9:.2f} GB; less {overhead / 1e9:.2f}, {fraction:.1%} of the weights.")


def report_speed(options: dict[str, Any], workload: Workload) -> None:
    """Races the two layouts, first in plain decoding and then with the drafter."""
    with Session() as session:
        executors = {}
        for name, layout in LAYOUTS.items():
            executors[name] = session.enter_context(PyExecutor(options | layout))
        for kind, max_draft_len in MAX_DRAFT_LENS.items():
            session.contenders = [
                LocalContender(f"{kind}, {name}", executor, max_draft_len) for name, executor in executors.items()
            ]
            session.run(workload, concurrencies=[1], rounds=1).show()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, nargs="?", help="as for spec-exec bench --dataset")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--num-prompts", type=int, default=12)
    parser.add_argument("--output-len", type=int)
    args = parser.parse_args()
    workload = from_file(args.prompts, args.num_prompts, args.output_len, raw=False)

    options: dict[str, Any] = {"model": args.model, "device": "cpu", "kv_cache_config": {"enable_block_reuse": False}}
    report_memory(options | LAYOUTS["2 ranks"])
    report_speed(options | {"speculative_config": {"speculative_model": args.draft}}, workload)


if __name__ == "__main__":
    main()
