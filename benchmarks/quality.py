"""Compares quantised targets' next-token distributions with the 16-bit one's, along the 16-bit one's greedy answers."""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from spec_exec import LLM, SamplingParams
from spec_exec.bench.workload import Item, from_file

_MAX_TOKENS = 96
_ROUNDINGS = ("int8", "int4")


class Answer(NamedTuple):
    """A model's way through one answer."""

    prompt: list[int]
    tokens: list[int]
    logprobs: Tensor  # [tokens, vocab_size]: the model's own, before each token


def decode(llm: LLM, prompt: list[int], forced_answer: list[int] | None = None) -> Answer:
    """Decodes greedily, or along `forced_answer`."""
    logprobs_by_position: dict[int, Tensor] = {}

    def record_and_force(request_id: int, logits: Tensor, token_ids: list[list[int]], *_: object) -> None:
        position = len(token_ids[0]) - len(prompt)
        logprobs_by_position[position] = logits.flatten().double().log_softmax(dim=0)
        if forced_answer is not None and position < len(forced_answer):
            logits[..., forced_answer[position]] = logits.max() + 1

    max_tokens = len(forced_answer) if forced_answer else _MAX_TOKENS
    # As a prediction, a forced answer is read many tokens at a time. That changes no logit.
    params = SamplingParams(max_tokens=max_tokens, logits_processor=record_and_force, prediction=forced_answer)
    tokens = llm.generate(prompt, params, use_tqdm=False).outputs[0].token_ids
    logprobs = torch.stack([logprobs_by_position[position] for position in range(len(tokens))])
    return Answer(prompt, tokens, logprobs)


def prompt_ids(llm: LLM, item: Item) -> list[int]:
    """Returns the token ids of a prompt. Text gets the chat template."""
    if not isinstance(item.prompt, str):
        return list(item.prompt)
    chat = llm.chat_prompt([{"role": "user", "content": item.prompt}])
    return llm.generate(chat, SamplingParams(max_tokens=1), use_tqdm=False).prompt_token_ids


def compare(llm: LLM, exact_answers: list[Answer]) -> str:
    """Returns a line that says how far `llm` is from the model that gave the answers."""
    exact = torch.cat([answer.logprobs for answer in exact_answers])
    quantised = torch.cat([decode(llm, answer.prompt, answer.tokens).logprobs for answer in exact_answers])
    agreement = (exact.argmax(dim=1) == quantised.argmax(dim=1)).double().mean()
    divergences = (exact.exp() * (exact - quantised)).sum(dim=1)
    return (
        f"top-1 agreement {agreement:.1%} over {len(exact)} positions; KL from 16 bits: "
        f"mean {divergences.mean():.4f} nats, 99th percentile {divergences.quantile(0.99):.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, nargs="?", help="as for spec-exec bench --dataset")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--num-prompts", type=int, default=12)
    parser.add_argument(
        "--contenders", nargs="+", default=_ROUNDINGS, help="int8, int4, or quantised checkpoints of the same model"
    )
    args = parser.parse_args()
    workload = from_file(args.prompts, args.num_prompts, raw=False)

    with LLM(args.model, device="cpu") as llm:
        exact_answers = [decode(llm, prompt_ids(llm, item)) for item in workload.items]
    for contender in args.contenders:
        is_rounding = contender in _ROUNDINGS
        model = args.model if is_rounding else contender
        with LLM(model, device="cpu", quantization=contender if is_rounding else None) as llm:
            print(f"{contender}: {compare(llm, exact_answers)}", flush=True)


if __name__ == "__main__":
    main()
