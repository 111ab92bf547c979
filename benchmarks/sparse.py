"""Measures a few layers of GLM-5.2 and of DeepSeek-V4-Flash on random weights, with attention of the real size.

    python benchmarks/sparse.py

It gives the time of a decoding pass at 4k and 40k tokens of context, what of that the indexers and the attention take,
and the gain over the same model on transformers. The caches hold random entries, since so long a prompt takes an hour.
"""

import argparse
import logging
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from random_families import DEEPSEEK_V4_FLASH_LAYERS, GLM_5_2_LAYERS, write_random
from steps import gains_over_transformers, open_model, print_figures

from spec_exec import host
from spec_exec.checkpoints.families import read_decoder_spec
from spec_exec.checkpoints.opening import open_checkpoint
from spec_exec.kernels import create_kernels
from spec_exec.models.batch import Sequences, SlotState
from spec_exec.models.causal_lm import CausalLM

MODELS = {"GLM-5.2": GLM_5_2_LAYERS, "DeepSeek-V4-Flash": DEEPSEEK_V4_FLASH_LAYERS}
CONTEXTS = (4096, 40960)
PAGE_SIZE = 32
NUM_PAGES = max(CONTEXTS) // PAGE_SIZE
PASSES_PER_TURN = 5


class TimedModel:
    """A model whose layers run kernel by kernel, so that those of sparse attention can be timed apart."""

    def __init__(self, folder: Path) -> None:
        checkpoint = open_checkpoint(str(folder))
        kernels = create_kernels("cpu", torch.bfloat16, host.usable_cores())
        with mock.patch.object(kernels, "fuse", lambda layers: layers):
            self._model = CausalLM(checkpoint, read_decoder_spec(checkpoint), kernels)
        self._caches = [kernels.allocate_kv(shape, NUM_PAGES, PAGE_SIZE) for shape in self._model.kv_layers]
        for cache in self._caches:
            cache.keys[:, : cache.shape.head_dim].normal_()
        state = SlotState(kernels, 1, max(CONTEXTS), PAGE_SIZE)
        state.page_table[0] = torch.randperm(NUM_PAGES)
        self._sequences = Sequences.select(state, torch.tensor([0]), NUM_PAGES)
        self._spent: Counter[str] = Counter()  # nanoseconds
        for name, label in ("select", "indexers"), ("attend", "attention"):
            setattr(kernels.sparse, name, self._timed(label, getattr(kernels.sparse, name)))

    def pass_ms(self, context: int) -> dict[str, float]:
        """Returns the milliseconds of one row's pass after so many tokens, and of its parts."""
        batch = self._sequences.runs(torch.randint(1000, (1, 1)), torch.tensor([context - 2]), torch.tensor([True]))
        self._spent.clear()
        self._timed("whole pass", self._model.forward)(batch, self._caches)
        return {label: nanoseconds / 1e6 for label, nanoseconds in self._spent.items()}

    def _timed(self, label: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **options: Any) -> Any:
            start = time.perf_counter_ns()
            result = function(*args, **options)
            self._spent[label] += time.perf_counter_ns() - start
            return result

        return run


def times_by_context(folder: Path, turns: int) -> dict[str, list[float]]:
    model = TimedModel(folder)
    figures: dict[str, list[float]] = {}
    for context in CONTEXTS * turns:
        passes = [model.pass_ms(context) for _ in range(PASSES_PER_TURN)]
        for label in passes[0]:
            median = statistics.median(each[label] for each in passes)
            figures.setdefault(f"{label} after {context} tokens, ms", []).append(median)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    logging.getLogger("spec_exec").setLevel(logging.ERROR)
    torch.manual_seed(0)

    for name in args.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_random(Path(scratch), MODELS[name])
            figures = times_by_context(folder, args.turns)
            with open_model(folder) as native:
                figures |= gains_over_transformers(folder, native, args.turns)
                print_figures(f"Layers of {name}, on the {native.kernels_name} kernels", figures)


if __name__ == "__main__":
    main()
