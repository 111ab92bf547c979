"""An int8 target's next-token distributions against the 16-bit one's, along the 16-bit one's greedy answers."""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from spec_exec import LLM, SamplingParams
from spec_exec.bench.workload import from_file


def read_along(llm: LLM, prompt: list[int], answer: list[int] | None) -> tuple[list[int], Tensor]:
    """Decodes greedily, or is made to give `answer`. Returns the tokens, and the log-probabilities before each."""
    rows: dict[int, Tensor] = {}

    def watch(request_id: int, logits: Tensor, token_ids: list[list[int]], *_: object) -> None:
        position = len(token_ids[0]) - len(prompt)
        rows[position] = logits.flatten().double().log_softmax(0)
        if answer is not None:
            logits[..., answer[position]] = logits.max() + 1

    params = SamplingParams(max_tokens=len(answer) if answer else 96, logits_processor=watch)
    tokens = llm.generate(prompt, params, use_tqdm=False).outputs[0].token_ids
    return tokens, torch.stack([rows[position] for position in range(len(tokens))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, nargs="?", help="as for spec-exec bench --dataset")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--num-prompts", type=int, default=12)
    args = parser.parse_args()

    agreements = []
    divergences = []
    with LLM(args.model, device="cpu") as exact, LLM(args.model, device="cpu", quantization="int8") as quantised:
        for item in from_file(args.prompts, args.num_prompts, None, raw=False).items:
            chat = exact.chat_prompt([{"role": "user", "content": item.prompt}])
            prompt = exact.generate(chat, SamplingParams(max_tokens=1), use_tqdm=False).prompt_token_ids
            answer, p = read_along(exact, prompt, None)
            _, q = read_along(quantised, prompt, answer)
            agreements.append(p.argmax(1) == q.argmax(1))
            divergences.append((p.exp() * (p - q)).sum(1))
    agreement = torch.cat(agreements).double()
    divergence = torch.cat(divergences)
    print(f"{len(agreement)} positions; top-1 agreement {agreement.mean():.1%}")
    print(f"KL(16-bit || int8): mean {divergence.mean():.4f} nats, 99th percentile {divergence.quantile(0.99):.4f}")


if __name__ == "__main__":
    main()
