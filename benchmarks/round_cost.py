"""What one DSpark round costs, in plain steps, on random weights of Qwen3-4B's size and its block-7 drafter's.

    python benchmarks/round_cost.py

A round verifies 8 rows and drafts again. Random drafts are never accepted, so this is a cost and not a speed-up.
It writes 11 GB to a temporary folder, and holds the target twice, so that the two kinds of step can take turns.
"""

import argparse
import json
import logging
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from spec_exec import LLM, SamplingParams

HIDDEN, MLP, VOCAB, HEADS, KV_HEADS, HEAD_DIM, MARKOV_RANK = 2560, 9728, 151936, 32, 8, 128, 256
TARGET = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "vocab_size": VOCAB,
    "num_hidden_layers": 36,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
DRAFTER = TARGET | {
    "architectures": ["Qwen3DSparkModel"],
    "num_hidden_layers": 5,
    "tie_word_embeddings": False,
    "block_size": 7,
    "mask_token_id": 151669,
    "target_layer_ids": [1, 9, 17, 25, 33],
    "markov_rank": MARKOV_RANK,
}
LAYER = {
    "self_attn.q_proj": (HEADS * HEAD_DIM, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HEADS * HEAD_DIM),
    "mlp.down_proj": (HIDDEN, MLP),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (KV_HEADS * HEAD_DIM, HIDDEN)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (MLP, HIDDEN)),
    **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (HEAD_DIM,)),
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (HIDDEN,)),
}
TARGET_ENDS = {"embed_tokens": (VOCAB, HIDDEN), "norm": (HIDDEN,)}
DRAFTER_ENDS = TARGET_ENDS | {
    "lm_head": (VOCAB, HIDDEN),
    "fc": (HIDDEN, 5 * HIDDEN),
    "hidden_norm": (HIDDEN,),
    "confidence_head.proj": (1, HIDDEN + MARKOV_RANK),
    **dict.fromkeys(("markov_head.markov_w1", "markov_head.markov_w2"), (VOCAB, MARKOV_RANK)),
}


def write_checkpoint(folder: Path, config: dict[str, Any], ends: dict[str, tuple[int, ...]]) -> Path:
    layers = [
        {f"layers.{index}.{name}": shape for name, shape in LAYER.items()}
        for index in range(config["num_hidden_layers"])
    ]
    folder.mkdir()
    shard_by_tensor = {}
    for number, shapes in enumerate([ends, *layers]):
        tensors = {f"{name}.weight": random_tensor(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / f"{number}.safetensors")
        shard_by_tensor.update(dict.fromkeys(tensors, f"{number}.safetensors"))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_by_tensor}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def random_tensor(shape: tuple[int, ...]) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=torch.bfloat16)
    return tensor.uniform_(-0.03, 0.03) if len(shape) > 1 else tensor.fill_(1)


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
        "skip_tokenizer_init": True,
        "enable_iter_perf_stats": True,
        "max_seq_len": args.context + 32,
    }
    with tempfile.TemporaryDirectory() as scratch:
        target = write_checkpoint(Path(scratch, "target"), TARGET, TARGET_ENDS)
        drafter = write_checkpoint(Path(scratch, "drafter"), DRAFTER, DRAFTER_ENDS)
        speculative = LLM(target, speculative_config={"speculative_model": drafter, "adaptive": False}, **options)
        plain = LLM(target, **options)

    prompt, steps, rounds = torch.randint(VOCAB, (args.context,)).tolist(), [], []
    for _ in range(args.turns):
        steps.append(statistics.mean(time_steps(plain, prompt, rows=1)))
        rounds.append(statistics.mean(time_steps(speculative, prompt, rows=8)))
        print(f"plain step {steps[-1]:.0f} ms, round {rounds[-1]:.0f} ms")
    print(f"kernels  {plain.kernels_name}, {plain.args.num_threads} threads, {args.context} tokens of context")
    print(f"mean     plain step {statistics.mean(steps):.0f} ms, round {statistics.mean(rounds):.0f} ms")
    print(f"cost     {sum(rounds) / sum(steps):.2f} plain steps a round")


if __name__ == "__main__":
    main()
