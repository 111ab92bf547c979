"""Measures what streaming over HTTP costs, and what a `prediction` gains.

    python benchmarks/serve.py [--only overhead|prediction]

The client is OpenAI's own, on the same machine. Speeds are total tokens over total time after the first token. The two
sides of each comparison take turns.
"""

import argparse
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import openai
from servers import running_server

from spec_exec import LLM, SamplingParams

MODELS = "HuggingFaceTB/SmolLM2"
QUESTIONS = ("Explain binary search.", "Why is the sky blue?", "Write a story about a lighthouse.", "Describe Paris.")
# The model is asked for a small edit to this file, which makes the file a good prediction of its answer.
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
EDIT_PROMPT = (
    f"```python\n{FILE}```\n\nChange the default threshold from 5 to 10. Reply with the whole file, and nothing else."
)


class Chunk(NamedTuple):
    """One piece of a streamed answer."""

    text: str
    tokens_so_far: int


class Run(NamedTuple):
    """One answer, and how long it took."""

    text: str
    tokens: int
    seconds_to_first_token: float
    decode_seconds: float  # from the first token to the last


def time_stream(started: float, chunks: Iterable[Chunk]) -> Run:
    """Reads a stream to its end, and times it from `started`. Chunks before the first token are ignored."""
    received = []
    arrival_times = []
    for chunk in chunks:
        if chunk.tokens_so_far > 0:
            arrival_times.append(time.perf_counter())
            received.append(chunk)
    return Run(
        text="".join(chunk.text for chunk in received),
        tokens=received[-1].tokens_so_far,
        seconds_to_first_token=arrival_times[0] - started,
        decode_seconds=arrival_times[-1] - arrival_times[0],
    )


def decode_speed(runs: list[Run]) -> float:
    """Returns the tokens per second after each run's first token."""
    return sum(run.tokens - 1 for run in runs) / sum(run.decode_seconds for run in runs)


def total_seconds(runs: list[Run]) -> float:
    return sum(run.seconds_to_first_token + run.decode_seconds for run in runs)


@contextmanager
def serve(model: str) -> Iterator[openai.OpenAI]:
    """Runs `spec-exec serve` in another process, without a prefix cache, and yields a client for it."""
    with running_server(model, "--set=kv_cache_config.enable_block_reuse=false") as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")


def ask_in_process(llm: LLM, text: str, max_tokens: int) -> Run:
    """Streams a greedy answer through the Python API."""
    started = time.perf_counter()
    prompt = llm.chat_prompt([{"role": "user", "content": text}])
    updates = llm.generate_async(prompt, SamplingParams(max_tokens=max_tokens), streaming=True)
    chunks = (Chunk(update.outputs[0].text_diff, update.outputs[0].length) for update in updates)
    return time_stream(started, chunks)


def ask_over_http(client: openai.OpenAI, text: str, max_tokens: int, **extra_body: Any) -> Run:
    """Streams a greedy answer from the server."""
    started = time.perf_counter()
    events = client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": text}],
        max_tokens=max_tokens,
        temperature=0,
        stream=True,
        extra_body=extra_body | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}},
    )
    chunks = (
        Chunk(event.choices[0].delta.content or "", event.usage.completion_tokens)
        for event in events
        if event.choices and event.usage
    )
    return time_stream(started, chunks)


def measure_overhead() -> None:
    """Races the Python API against the server, on the same model."""
    model = f"{MODELS}-360M-Instruct"
    direct = []
    served = []
    with LLM(model, kv_cache_config={"enable_block_reuse": False}) as llm, serve(model) as client:
        for text in QUESTIONS * 6:
            direct.append(ask_in_process(llm, text, max_tokens=64))
            served.append(ask_over_http(client, text, max_tokens=64))
        print(f"{llm.kernels_name}: Python {decode_speed(direct):.2f} tokens/s, HTTP {decode_speed(served):.2f}")

    cost = 1 - decode_speed(served) / decode_speed(direct)
    is_same_text = [run.text for run in direct] == [run.text for run in served]
    print(f"HTTP costs {cost:.1%}; same text: {is_same_text}")


def measure_prediction() -> None:
    """Races an edit of a file without a prediction against the same edit with the old file as its prediction."""
    prediction = {"type": "content", "content": FILE}
    plain = []
    predicted = []
    with serve(f"{MODELS}-1.7B-Instruct") as client:
        for _ in range(2):
            plain.append(ask_over_http(client, EDIT_PROMPT, max_tokens=400))
            predicted.append(ask_over_http(client, EDIT_PROMPT, max_tokens=400, prediction=prediction))

    plain_speed = decode_speed(plain)
    predicted_speed = decode_speed(predicted)
    overall_speed_up = total_seconds(plain) / total_seconds(predicted)
    is_same_text = all(run.text == plain[0].text for run in plain + predicted)
    is_edited = "threshold=10" in plain[0].text
    print(f"{plain[0].tokens} tokens: plain {plain_speed:.2f} tokens/s, with a prediction {predicted_speed:.2f}")
    print(f"speed-up {predicted_speed / plain_speed:.2f}x, or {overall_speed_up:.2f}x with the prompt's time")
    print(f"same text: {is_same_text}; edit made: {is_edited}")


def main() -> None:
    measurements = {"overhead": measure_overhead, "prediction": measure_prediction}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=measurements)
    args = parser.parse_args()
    for name, measure in measurements.items():
        if args.only in (None, name):
            measure()


if __name__ == "__main__":
    main()
