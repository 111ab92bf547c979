"""Runs one streamed request, showing and timing it."""

import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from spec_exec import CompletionOutput, RequestOutput


@dataclass(frozen=True)
class TimedRun:
    output: "CompletionOutput"
    seconds_to_first_token: float
    decode_seconds: float  # after the first token

    @property
    def decode_tokens(self) -> int:
        return self.output.length - 1

    @property
    def tokens_per_second(self) -> float:
        return self.decode_tokens / self.decode_seconds if self.decode_tokens else 0.0


def follow(request: "RequestOutput", *, show: bool, colour: bool = False) -> TimedRun:
    started = time.perf_counter()
    arrivals = []
    output = request.outputs[0]
    num_spans = 0
    try:
        for _ in request:
            arrivals.append(time.perf_counter())
            if show:
                spans = output.draft_spans[num_spans:] if colour else []
                sys.stdout.write(_highlight(output.text, len(output.text) - len(output.text_diff), spans))
                sys.stdout.flush()
                num_spans = len(output.draft_spans)
    finally:
        if show:
            print(flush=True)
    return TimedRun(output, arrivals[0] - started, arrivals[-1] - arrivals[0])


def _highlight(text: str, start: int, spans: list[tuple[int, int]]) -> str:
    """`text[start:]`, with the spans in green."""
    pieces: list[str] = []
    for span_start, span_end in spans:
        pieces += text[start:span_start], typer.style(text[span_start:span_end], fg="green")
        start = span_end
    return "".join([*pieces, text[start:]])
