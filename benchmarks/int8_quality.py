"""Compares an int8 target's next-token distributions with the 16-bit one's, along the 16-bit one's greedy answers."""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from spec_exec import LLM, SamplingParams
from spec_exec.bench.workload import from_file

_MAX_TOKENS = 96


def decode(llm: LLM, prompt: list[int], forced_answer: list[int] | None = None) -> tuple[list[int], Tensor]:
    """Decodes greedily, or along `forced_answer`.

    Returns the tokens, and the model's own log-probabilities before each of them: [tokens, vocab_size].
    """
    logprobs_by_position: dict[int, Tensor] = {}

    def record_and_force(request_id: int, logits: Tensor, token_ids: list[list[int]], *_: object) -> None:
        position = len(token_ids[0]) - len(prompt)
        logprobs_by_position[position] = logits.flatten().double().log_softmax(dim=0)
        if forced_answer is not None:
            logits[..., forced_answer[position]] = logits.max() + 1

    max_tokens = len(forced_answer) if forced_answer else _MAX_TOKENS
    params = SamplingParams(max_tokens=max_tokens, logits_processor=record_and_force)
    tokens = llm.generate(prompt, params, use_tqdm=False).outputs[0].token_ids
    logprobs = torch.stack([logprobs_by_position[position] for position in range(len(tokens))])
    return tokens, logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, nargs="?", help="as for spec-exec bench --dataset")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--num-prompts", type=int, default=12)
    args = parser.parse_args()
    workload = from_file(args.prompts, args.num_prompts, raw=False)

    # For each prompt, a tensor with an entry for each position of its answer.
    agreements = []
    divergences = []
    with LLM(args.model, device="cpu") as exact, LLM(args.model, device="cpu", quantization="int8") as quantised:
        for item in workload.items:
            chat = exact.chat_prompt([{"role": "user", "content": item.prompt}])
            prompt = exact.generate(chat, SamplingParams(max_tokens=1), use_tqdm=False).prompt_token_ids
            answer, exact_logprobs = decode(exact, prompt)
            _, int8_logprobs = decode(quantised, prompt, forced_answer=answer)

            agreements.append(exact_logprobs.argmax(dim=1) == int8_logprobs.argmax(dim=1))
            log_ratios = exact_logprobs - int8_logprobs
            divergences.append((exact_logprobs.exp() * log_ratios).sum(dim=1))

    agreement = torch.cat(agreements).double()
    divergence = torch.cat(divergences)
    print(f"{len(agreement)} positions; top-1 agreement {agreement.mean():.1%}")
    print(f"KL(16-bit || int8): mean {divergence.mean():.4f} nats, 99th percentile {divergence.quantile(0.99):.4f}")


if __name__ == "__main__":
    main()
