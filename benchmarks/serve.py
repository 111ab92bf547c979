"""What streaming over HTTP costs, and what a `prediction` gains. The client is the official one, on the same machine.

    python benchmarks/serve.py [--only overhead|prediction]

Speeds are total tokens over total time after the first token. The two sides of each comparison take turns.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import openai

from spec_exec import LLM, SamplingParams

MODELS = "HuggingFaceTB/SmolLM2"
QUESTIONS = ("Explain binary search.", "Why is the sky blue?", "Write a story about a lighthouse.", "Describe Paris.")
FILE = """import csv
from dataclasses import dataclass


@dataclass
class Item:
    name: str
    price: float
    quantity: int


def read_items(path):
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))
    return [Item(row["name"], float(row["price"]), int(row["quantity"])) for row in rows]


def total_value(items):
    return sum(item.price * item.quantity for item in items)


def running_low(items, threshold=5):
    return [item for item in items if item.quantity < threshold]


def most_expensive(items):
    if not items:
        raise ValueError("the inventory is empty")
    return max(items, key=lambda item: item.price)


def print_report(path):
    items = read_items(path)
    print(f"{len(items)} items, worth {total_value(items):.2f} in all")
    print(f"The most expensive is {most_expensive(items).name}")
    for item in running_low(items):
        print(f"Order more of {item.name}: only {item.quantity} left")


if __name__ == "__main__":
    print_report("inventory.csv")
"""
EDIT = (
    f"```python\n{FILE}```\n\nChange the default threshold from 5 to 10. Reply with the whole file, and nothing else."
)


class Run(NamedTuple):
    text: str
    tokens: int
    first_seconds: float
    later_seconds: float


def timed(started: float, chunks: Iterable[tuple[str, int]]) -> Run:
    """Each chunk is some text, and the number of tokens so far."""
    texts, counts, times = zip(*((*chunk, time.perf_counter()) for chunk in chunks if chunk[1]), strict=True)
    return Run("".join(texts), counts[-1], times[0] - started, times[-1] - times[0])


def speed(runs: list[Run]) -> float:
    return sum(run.tokens - 1 for run in runs) / sum(run.later_seconds for run in runs)


@contextmanager
def serve(model: str) -> Iterator[openai.OpenAI]:
    with tempfile.TemporaryDirectory() as scratch:
        address = Path(scratch, "address")
        flags = [
            "--port=0",
            f"--report_addr={address}",
            "--log_level=warning",
            "--set=kv_cache_config.enable_block_reuse=false",
        ]
        with subprocess.Popen([sys.executable, "-m", "spec_exec.cli.main", "serve", model, *flags]) as process:
            try:
                while not address.exists():
                    if process.poll() is not None:
                        sys.exit("The server did not start.")
                    time.sleep(0.1)
                yield openai.OpenAI(base_url=f"http://{address.read_text()}/v1", api_key="none")
            finally:
                process.terminate()


def over_http(client: openai.OpenAI, text: str, max_tokens: int, **fields: Any) -> Run:
    started = time.perf_counter()
    stream = client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": text}],
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body=fields,
    )
    return timed(
        started,
        ((c.choices[0].delta.content or "", c.usage.completion_tokens) for c in stream if c.choices and c.usage),
    )


def overhead() -> None:
    model = f"{MODELS}-360M-Instruct"
    direct = []
    served = []
    with LLM(model, kv_cache_config={"enable_block_reuse": False}) as llm, serve(model) as client:
        for text in QUESTIONS * 6:
            started = time.perf_counter()
            prompt = llm.chat_prompt([{"role": "user", "content": text}])
            updates = llm.generate_async(prompt, SamplingParams(max_tokens=64), streaming=True)
            direct.append(timed(started, ((each.outputs[0].text_diff, each.outputs[0].length) for each in updates)))
            served.append(over_http(client, text, 64))
        print(f"{llm.kernels_name}: Python {speed(direct):.2f} tokens/s, HTTP {speed(served):.2f}")
    is_same = [run.text for run in direct] == [run.text for run in served]
    print(f"HTTP costs {1 - speed(served) / speed(direct):.1%}; same text: {is_same}")


def prediction() -> None:
    plain = []
    predicted = []
    with serve(f"{MODELS}-1.7B-Instruct") as client:
        for _ in range(2):
            plain.append(over_http(client, EDIT, 400))
            predicted.append(over_http(client, EDIT, 400, prediction={"type": "content", "content": FILE}))
    whole = [sum(run.first_seconds + run.later_seconds for run in runs) for runs in (plain, predicted)]
    print(f"{plain[0].tokens} tokens: plain {speed(plain):.2f} tokens/s, with a prediction {speed(predicted):.2f}")
    print(f"speed-up {speed(predicted) / speed(plain):.2f}x, or {whole[0] / whole[1]:.2f}x with the prompt's time")
    print(
        f"same text: {len({run.text for run in plain + predicted}) == 1}; edit made: {'threshold=10' in plain[0].text}"
    )


def main() -> None:
    parts = {"overhead": overhead, "prediction": prediction}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    for name, part in parts.items():
        if only in (None, name):
            part()


if __name__ == "__main__":
    main()
