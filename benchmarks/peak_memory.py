"""Measures the peak memory of loading a model and answering one request, beside its files and `inspect`'s prediction.

Each model runs in a fresh process, and its peak is the most that the system ever held resident for that process. Part
of that is *the program*: Python, torch, transformers and the tokenizer, which take the same room beside any weights.
So the peak is compared with the files twice, once with the program and once without. Both leave out the KV in use.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from spec_exec import LLM, SamplingParams
from spec_exec.bench.machine import peak_memory
from spec_exec.checkpoints.opening import open_checkpoint

_DEFAULT_MODELS = ["HuggingFaceTB/SmolLM2-1.7B-Instruct"]
_PROMPT_TOKENS = 480
_ANSWER_TOKENS = 32
_COLUMNS = ("files", "weights", "program", "KV", "predicted", "peak", "with program", "without")


class Measurement(NamedTuple):
    """What one run took, in bytes."""

    files: int
    peak: int


def predict(model: str) -> dict[str, int]:
    """Returns the memory section of `spec-exec inspect`."""
    command = [sys.executable, "-m", "spec_exec.cli.main", "inspect", model, "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    memory: dict[str, int] = report["memory"]
    return memory


def measure(model: str) -> Measurement:
    """Loads the model and answers one request. This must be all that the process ever does."""
    with LLM(model, device="cpu") as llm:
        params = SamplingParams(max_tokens=_ANSWER_TOKENS, ignore_eos=True)
        llm.generate(list(range(_PROMPT_TOKENS)), params, use_tqdm=False)
    peak = peak_memory()
    return Measurement(files=sum(path.stat().st_size for path in open_checkpoint(model).weight_files()), peak=peak)


def report_row(model: str) -> list[str]:
    """Returns a cell for each of `_COLUMNS`."""
    memory = predict(model)
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as fresh_process:
        measured = fresh_process.submit(measure, model).result()

    kv = memory["kv_bytes_per_token"] * (_PROMPT_TOKENS + _ANSWER_TOKENS)
    program = memory["program_bytes"]
    predicted = memory["peak_bytes"] - memory["draft_bytes"] + kv  # no drafter is loaded here
    sizes = (measured.files, memory["target_bytes"], program, kv, predicted, measured.peak)
    ratios = ((measured.peak - kv) / measured.files, (measured.peak - kv - program) / measured.files)
    return [*(f"{size / 1e6:.0f} MB" for size in sizes), *(f"{ratio:.2f}x" for ratio in ratios)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=_DEFAULT_MODELS, help="folders, GGUF files or hub ids")
    args = parser.parse_args()

    print("".join(f"{title:>13}" for title in _COLUMNS))
    for model in args.models:
        print("".join(f"{cell:>13}" for cell in report_row(model)), model, flush=True)


if __name__ == "__main__":
    main()
