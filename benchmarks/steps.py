"""Times the decoding steps of a model with random weights, on native code and on transformers."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from spec_exec import LLM, SamplingParams

VERIFIED_ROWS = 4
NUM_TOKENS = 13
_PEER_TOKENS = 4  # it takes up to seconds for a step


def open_model(folder: Path, **options: Any) -> LLM:
    defaults: dict[str, Any] = {"max_seq_len": 1024, "max_batch_size": 8, "max_prediction_len": VERIFIED_ROWS - 1}
    return LLM(folder, device="cpu", skip_tokenizer_init=True, enable_iter_perf_stats=True, **defaults | options)


def step_ms(
    llm: LLM,
    prompts: list[list[int]],
    num_rows: int = 1,
    prediction: list[int] | None = None,
    num_tokens: int = NUM_TOKENS,
) -> float:
    """Answers the prompts, and returns the median time of the steps in which each decodes with so many rows."""
    llm.generate(prompts, SamplingParams(max_tokens=num_tokens, ignore_eos=True, prediction=prediction), use_tqdm=False)
    milliseconds: list[float] = []
    for step in llm.get_stats():
        batch = step["inflightBatchingStats"]
        if (batch["numGenRequests"], batch["numScheduledTokens"]) == (len(prompts), num_rows * len(prompts)):
            milliseconds.append(step["iterLatencyMS"])
    return statistics.median(milliseconds)


def gains_over_transformers(folder: Path, native: LLM, turns: int) -> dict[str, list[float]]:
    """Returns each turn's ratio of step times, at 1 and 8 requests.

    transformers gets both dtypes, since on some processors torch is faster in float32 despite twice the bytes.
    """
    prompts = [list(range(first, first + 8)) for first in range(10, 90, 10)]  # it would take minutes over long ones
    gains: dict[str, list[float]] = {}
    for dtype in "bfloat16", "float32":
        with open_model(folder, model_impl="transformers", dtype=dtype) as peer:
            for count in [1, 8] * turns:
                gain = step_ms(peer, prompts[:count], num_tokens=_PEER_TOKENS) / step_ms(native, prompts[:count])
                gains.setdefault(f"speed over transformers in {dtype}, {count} at once", []).append(gain)
    return gains


def print_figures(title: str, figures: Mapping[str, Sequence[float]]) -> None:
    """Prints the median of each figure's turns, and their range."""
    print(title)
    for label, values in figures.items():
        print(f"  {label:<50}{statistics.median(values):6.2f}  ({min(values):.2f} to {max(values):.2f})", flush=True)
