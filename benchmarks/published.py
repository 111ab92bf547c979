"""Measures the accept length of a published DSpark drafter, beside the one in table 1 of the DSpark paper.

    python benchmarks/published.py [--prompts question.jsonl]

The paper's settings are used: temperature 1, no thinking, every draft verified. Its prompts are GSM8K, HumanEval and
MT-Bench. The built-in prompts are only of their kinds; Spec-Bench's question.jsonl has samples of the first and last.
"""

import argparse
import json
import sys
from pathlib import Path

from spec_exec import LLM, SamplingParams, SpecExecError

MODEL = "Qwen/Qwen3-4B"
DRAFT = "deepseek-ai/dspark_qwen3_4b_block7"
PAPER_ACCEPT_LENGTHS = {"maths": 6.11, "code": 5.38, "chat": 3.64}
PROMPTS = {
    "maths": [
        "A baker makes 14 trays of 12 rolls, sells three quarters of them and gives away 9. How many are left?",
        "Ana saves $15 a week and Ben $22. Ana starts with $84 and Ben with nothing. When do they have the same?",
        "A tank holds 600 litres. It fills at 25 litres a minute and leaks 5. How long until it is 80% full?",
        "Tickets cost $8 for adults and $5 for children. 40 tickets bring in $266. How many adults came?",
    ],
    "code": [
        "Write a Python function that returns the longest common prefix of a list of strings.",
        "Write a Python function that checks whether the brackets in a string are balanced.",
        "Write a Python function that returns the prime factors of an integer, smallest first.",
        "Write a Python function that run-length encodes a string.",
    ],
    "chat": [
        "Write a short travel diary about a rainy weekend in Lisbon.",
        "Explain to a new manager how to give critical feedback well.",
        "What caused the fall of the Western Roman Empire?",
        "Compare solar and nuclear power for a small island nation.",
    ],
}
# The categories of Spec-Bench that stand for each kind: GSM8K's for maths, and MT-Bench's for chat.
SPEC_BENCH_CATEGORIES = {
    "maths": ("math_reasoning",),
    "chat": ("mt_bench", "writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"),
}


def read_spec_bench(path: Path, count: int) -> dict[str, list[str]]:
    """Returns up to `count` prompts of each kind that the file has, evenly spaced through it."""
    questions = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    prompts = {}
    for kind, categories in SPEC_BENCH_CATEGORIES.items():
        first_turns = [question["turns"][0] for question in questions if question["category"] in categories]
        if first_turns:
            stride = max(1, len(first_turns) // count)
            prompts[kind] = first_turns[::stride][:count]
    return prompts


def measure(llm: LLM, texts: list[str], params: SamplingParams) -> tuple[int, float]:
    """Answers the prompts, and returns the number of rounds that it took and their accept length."""
    chats = [[{"role": "user", "content": text}] for text in texts]
    outputs = llm.chat(chats, params, use_tqdm=False, chat_template_kwargs={"enable_thinking": False})
    all_stats = [output.outputs[0].speculative_decoding for output in outputs]
    num_rounds = sum(stats.num_spec_steps for stats in all_stats)
    num_accepted = sum(stats.total_accepted_draft_tokens for stats in all_stats)
    return num_rounds, 1 + num_accepted / num_rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompts", type=Path, help="Spec-Bench's question.jsonl")
    parser.add_argument("--num-prompts", type=int, default=16, help="of each kind, from that file")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--model", default=MODEL, help="a local copy of the target")
    parser.add_argument("--draft", default=DRAFT, help="a local copy of the drafter")
    args = parser.parse_args()
    prompts = read_spec_bench(args.prompts, args.num_prompts) if args.prompts else PROMPTS

    speculation = {"speculative_model": args.draft, "use_rejection_sampling": True, "adaptive": False}
    params = SamplingParams(max_tokens=args.max_tokens, temperature=1.0, seed=0)
    with LLM(args.model, speculative_config=speculation) as llm:
        print(f"{args.model} drafted by {args.draft}")
        print(f"prompts  rounds  accept length  the paper's, for {DRAFT}")
        for kind, texts in prompts.items():
            num_rounds, accept_length = measure(llm, texts, params)
            print(f"{kind:<9}{num_rounds:<8}{accept_length:<15.2f}{PAPER_ACCEPT_LENGTHS[kind]:.2f}")


if __name__ == "__main__":
    try:
        main()
    except SpecExecError as error:
        sys.exit(f"error: {error}")
