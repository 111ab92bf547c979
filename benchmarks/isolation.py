"""Measures how far one heavy request disturbs a server's other clients.

    python benchmarks/isolation.py [--only NAME ...]

Each request is sent at the server's limit, and at ten times it. Meanwhile one client polls `/health`, and another reads
a stream. A *stall* is the longest wait for a health reply, or between two chunks. Memory is the growth of the server's
resident memory, at its peak. That includes the pages of the KV cache that the request is the first to touch, which are
also shown apart: the cache's size is the operator's choice. Every request gets a new server, so that none finds memory
that an earlier one has freed.
"""

import argparse
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx
import psutil
from servers import running_server

from spec_exec.config.server import ServerArgs
from spec_exec.samplers.grammar_limits import MAX_OPTIONAL_PROPERTIES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 8192
SMALL_KV_CACHE = "--set=kv_cache_config.max_tokens=12288"  # so that few pages are in memory without being in use
LIMITS = ServerArgs()
TEXT_BYTES = LIMITS.max_body_bytes - 10_000  # which leaves room for the rest of a body
MAX_STALL_SECONDS = 0.5
MAX_GROWTH_BYTES = 300e6

Body = dict[str, Any]


def words(num_bytes: int) -> str:
    return "one two, " * (num_bytes // 9)


def user_says(text: str) -> list[Body]:
    return [{"role": "user", "content": text}]


def prompt_logprobs(scale: int) -> tuple[str, Body]:
    """Returns three prompts that fill the context, with 30 samples each. They have nearly `max_prompt_logprobs`."""
    length = LIMITS.max_prompt_logprobs // (3 * 21)
    prompts = [[100 + index] * length for index in range(3 * scale)]
    return "/v1/completions", {"prompt": prompts, "prompt_logprobs": 20, "n": 30 if scale == 1 else 4}


def echo(scale: int) -> tuple[str, Body]:
    messages = [*user_says("Go on."), {"role": "assistant", "content": words(scale * TEXT_BYTES)}]
    return "/v1/chat/completions", {"messages": messages, "echo": True, "n": 128, "truncate_prompt_tokens": 16}


def messages(scale: int) -> tuple[str, Body]:
    turn = [*user_says("a"), {"role": "assistant", "content": "b"}]
    num_turns = scale * (LIMITS.max_json_objects - 10) // 2
    return "/v1/chat/completions", {"messages": turn * num_turns, "truncate_prompt_tokens": 16}


def model_name(scale: int) -> tuple[str, Body]:
    return "/v1/completions", {"prompt": "Hello", "model": "m" * 1024 * scale, "stream": True, "max_tokens": 64}


def schema(scale: int) -> tuple[str, Body]:
    properties = {f"key{index}": {"type": "string"} for index in range(MAX_OPTIONAL_PROPERTIES * scale)}
    answer_format = {"type": "json", "schema": {"type": "object", "properties": properties}}
    return "/v1/completions", {"prompt": "Hello", "response_format": answer_format, "max_tokens": 16}


def token_ids(scale: int) -> tuple[str, Body]:
    return "/v1/completions", {"prompt": [1] * (scale * TEXT_BYTES // 2), "truncate_prompt_tokens": 16}


def prediction(scale: int) -> tuple[str, Body]:
    predicted = {"type": "content", "content": " one" * (scale * CONTEXT)}
    return "/v1/completions", {"prompt": "Hello", "prediction": predicted, "n": 128}


def logit_bias(scale: int) -> tuple[str, Body]:
    return "/v1/completions", {"prompt": "Hello", "logit_bias": dict.fromkeys(range(49152 * scale), 1), "n": 128}


def tokenize(scale: int) -> tuple[str, Body]:
    return "/tokenize", {"prompt": " a," * (scale * LIMITS.max_counted_tokens // 2), "return_token_strs": True}


def detokenize(scale: int) -> tuple[str, Body]:
    return "/detokenize", {"tokens": [1] * (scale * LIMITS.max_counted_tokens)}


HEAVY_REQUESTS: dict[str, Callable[[int], tuple[str, Body]]] = {
    make.__name__: make
    for make in (
        *(prompt_logprobs, echo, messages, model_name, schema),
        *(token_ids, prediction, logit_bias, tokenize, detokenize),
    )
}


@dataclass
class Disturbance:
    """What one heavy request got, and what it did to the others."""

    status: int = 0
    reply_bytes: int = 0
    seconds: float = 0.0
    health_stall: float = 0.0
    stream_stall: float = 0.0
    growth_bytes: int = 0
    kv_bytes: int = 0  # the part of the growth that is in the KV cache

    @property
    def is_harmless(self) -> bool:
        longest_stall = max(self.health_stall, self.stream_stall)
        return longest_stall < MAX_STALL_SECONDS and self.growth_bytes - self.kv_bytes < MAX_GROWTH_BYTES


def longest_health_wait(url: str, is_over: threading.Event) -> float:
    longest = 0.0
    with httpx.Client(base_url=url, timeout=None) as client:
        while not is_over.wait(0.02):
            started = time.perf_counter()
            client.get("/health").raise_for_status()
            longest = max(longest, time.perf_counter() - started)
    return longest


def longest_stream_gap(url: str, has_begun: threading.Event, is_over: threading.Event) -> float:
    """Reads one stream until the measurement is over, and returns the longest time between two of its chunks."""
    body = {"model": "m", "prompt": "Once upon a time", "stream": True, "ignore_eos": True, "return_token_ids": True}
    longest = 0.0
    with httpx.stream("POST", f"{url}/v1/completions", json=body, timeout=None) as response:
        chunks = response.raise_for_status().iter_raw()
        next(chunks)
        has_begun.set()
        previous = time.perf_counter()
        for _ in chunks:
            now = time.perf_counter()
            longest = max(longest, now - previous)
            previous = now
            if is_over.is_set():
                return longest
    raise RuntimeError("The stream ended before the heavy request did.")


def peak_memory(process: psutil.Process, is_over: threading.Event) -> int:
    peak = 0
    while not is_over.wait(0.01):
        peak = max(peak, process.memory_info().rss)
    return peak


def kv_bytes_in_use(url: str) -> int:
    stats = httpx.get(f"{url}/stats", timeout=None).json()
    return int(stats["kv_pages_used"] * stats["kv_page_bytes"])


def peak_kv_bytes(url: str, is_over: threading.Event) -> int:
    peak = 0
    while not is_over.wait(0.5):
        peak = max(peak, kv_bytes_in_use(url))
    return peak


def measure(path: str, body: Body) -> Disturbance:
    """Sends one request to a new server that has two other clients."""
    defaults = {"model": "m", "max_tokens": 1} if path.startswith("/v1/") else {}
    content = json.dumps(defaults | body, separators=(",", ":")).encode()
    headers = {"Content-Type": "application/json"}
    result = Disturbance()
    has_begun = threading.Event()
    is_over = threading.Event()
    with running_server(MODEL, SMALL_KV_CACHE) as server, ThreadPoolExecutor(4) as pool:
        process = psutil.Process(server.pid)
        stream_gap = pool.submit(longest_stream_gap, server.url, has_begun, is_over)
        has_begun.wait()
        memory_before = process.memory_info().rss
        kv_before = kv_bytes_in_use(server.url)
        kv_bytes = pool.submit(peak_kv_bytes, server.url, is_over)
        health_wait = pool.submit(longest_health_wait, server.url, is_over)
        memory = pool.submit(peak_memory, process, is_over)
        try:
            started = time.perf_counter()
            with httpx.stream("POST", server.url + path, content=content, headers=headers, timeout=None) as response:
                result.status = response.status_code
                result.reply_bytes = sum(map(len, response.iter_raw()))
            result.seconds = time.perf_counter() - started
            time.sleep(1)  # for whatever the request has left running
        finally:
            is_over.set()
        result.health_stall = health_wait.result()
        result.stream_stall = stream_gap.result()
        result.growth_bytes = memory.result() - memory_before
        result.kv_bytes = kv_bytes.result() - kv_before
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=HEAVY_REQUESTS, default=HEAVY_REQUESTS)
    args = parser.parse_args()

    print("request          size  status  reply MB  seconds  health s  stream s  memory MB  of it KV")
    for name in args.only:
        for scale in 1, 10:
            result = measure(*HEAVY_REQUESTS[name](scale))
            print(
                f"{name:16} {scale:3}x {result.status:7} {result.reply_bytes / 1e6:9.1f} {result.seconds:8.1f} "
                f"{result.health_stall:9.2f} {result.stream_stall:9.2f} {result.growth_bytes / 1e6:10.0f}"
                f"{result.kv_bytes / 1e6:10.0f}"
                f"{'' if result.is_harmless else '  over the goal'}",
                flush=True,
            )


if __name__ == "__main__":
    main()
