"""Measures Qwen3.5 and Gemma 3 on random weights of their real sizes, in turns with a Llama of SmolLM2-1.7B's.

    python benchmarks/families.py

For each it gives the bytes of weights that plain decoding reads in a second, the cost of verifying 4 rows, and the gain
over the same model on transformers. With --window, it fills a window model's context instead, and counts its KV.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import torch
from random_families import GEMMA_3_1B, QWEN3_5_0_8B, QWEN3_5_2B, SMOLLM2_1_7B, write_random
from steps import NUM_TOKENS, VERIFIED_ROWS, gains_over_transformers, open_model, print_figures, step_ms

from spec_exec import LLM, SamplingParams
from spec_exec.checkpoints.families import decoder_spec

MODELS = {"Qwen3.5-0.8B": QWEN3_5_0_8B, "Qwen3.5-2B": QWEN3_5_2B, "Gemma-3-1B": GEMMA_3_1B}
PEER_TURNS = 2


def compare(name: str, folder: Path, yardstick: LLM, context: int, turns: int) -> None:
    """Prints one model's figures. Each is the median of its ratios within a turn."""
    prompts = torch.randint(40000, (1, context)).tolist()
    figures: dict[str, list[float]] = {}
    with open_model(folder) as native:
        (answer,) = native.generate(prompts, SamplingParams(max_tokens=NUM_TOKENS, ignore_eos=True), use_tqdm=False)
        native.get_stats()
        for _ in range(turns):
            yardstick_rate = yardstick._executor.streamed_bytes / step_ms(yardstick, prompts)
            plain = step_ms(native, prompts)
            verifying = step_ms(native, prompts, VERIFIED_ROWS, answer.outputs[0].token_ids)
            turn = {
                "plain step, ms": plain,
                "bandwidth, over SmolLM2-1.7B's": native._executor.streamed_bytes / plain / yardstick_rate,
                f"{VERIFIED_ROWS} rows, in plain steps": verifying / plain,
            }
            for label, value in turn.items():
                figures.setdefault(label, []).append(value)
        figures |= gains_over_transformers(folder, native, min(turns, PEER_TURNS))
        print_figures(f"{name}, on the {native.kernels_name} kernels", figures)


def count_window_kv(folder: Path) -> None:
    """Prints the KV of a model with Gemma-3-1B's layers at its full context, over what its layers can see."""
    narrow = GEMMA_3_1B | {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    spec = decoder_spec(narrow, "Gemma-3-1B")
    context = spec.max_positions
    with open_model(write_random(folder, narrow), max_seq_len=context, max_batch_size=1) as llm:
        llm.generate([1] * (context - 2), SamplingParams(max_tokens=2), use_tqdm=False)
        summary = llm._executor.summary
        layer_bytes = summary.kv_page_bytes / llm.args.kv_cache_config.tokens_per_block / spec.num_layers
    visible = layer_bytes * sum(window or context for window in spec.windows)
    whole = layer_bytes * context * spec.num_layers
    print(f"At {context} tokens the whole cache is {summary.cache_bytes / visible:.2f} times what the layers can see.")
    print(f"With every page in every layer, it would be {whole / visible:.2f} times.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--context", type=int, default=512, help="tokens in the prompt")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--window", action="store_true")
    args = parser.parse_args()
    logging.getLogger("spec_exec").setLevel(logging.ERROR)
    torch.manual_seed(0)

    with tempfile.TemporaryDirectory() as scratch:
        if args.window:
            count_window_kv(Path(scratch))
            return
        with open_model(write_random(Path(scratch, "yardstick"), SMOLLM2_1_7B)) as yardstick:
            for name in args.models:
                compare(name, write_random(Path(scratch, name), MODELS[name]), yardstick, args.context, args.turns)


if __name__ == "__main__":
    main()
