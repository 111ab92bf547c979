"""Follows one streamed request for `generate` and `chat`: prints its text as it arrives, and times it."""

import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import typer

from spec_exec.cli.terminal import escape_controls, wants_colour

if TYPE_CHECKING:
    from spec_exec import CompletionOutput, RequestOutput


@dataclass(frozen=True)
class TimedRun:
    """A finished request's output, and how long it took."""

    output: "CompletionOutput"
    seconds_to_first_token: float
    decode_seconds: float  # from the first token to the last

    @property
    def decode_tokens(self) -> int:
        """The number of tokens after the first, which comes from the prefill."""
        return self.output.length - 1

    @property
    def tokens_per_second(self) -> float:
        """The speed after the first token, or 0 if there was no other."""
        return self.decode_tokens / self.decode_seconds if self.decode_tokens else 0.0

    def describe(self, has_drafter: bool) -> str:
        """Returns one line with the run's length, its speed and its accept length."""
        line = f"{self.output.length} tokens, the first after {self.seconds_to_first_token:.2f} s"
        if self.decode_tokens:
            line += f", then {self.tokens_per_second:.1f} tokens/s"

        stats = self.output.speculative_decoding
        if stats.num_spec_steps:
            accepted = f"{stats.total_accepted_draft_tokens} of {stats.total_draft_tokens} drafts"
            line += f"; accept length {stats.acceptance_length:.2f} ({accepted})"
        elif has_drafter:
            line += "; nothing was drafted"
        return line


def follow(request: "RequestOutput", *, show: bool, verbatim: bool = False) -> TimedRun:
    """Waits for a streamed request to finish, and times it.

    With `show`, its text goes to standard output as it arrives. Unless it is `verbatim`, its control characters are
    spelt out, and on a terminal accepted drafts are green.
    """
    colour = wants_colour()
    started = time.perf_counter()
    arrival_times = []
    output = request.outputs[0]  # each iteration of `request` updates this in place
    num_spans_shown = 0
    try:
        for _ in request:
            arrival_times.append(time.perf_counter())
            if show:
                new_text_start = len(output.text) - len(output.text_diff)
                new_spans = output.draft_spans[num_spans_shown:] if colour else []
                sys.stdout.write(output.text_diff if verbatim else _highlight(output.text, new_text_start, new_spans))
                sys.stdout.flush()
                num_spans_shown = len(output.draft_spans)
    finally:
        if show:
            print(flush=True)  # ends the line, even after Ctrl-C
    return TimedRun(
        output,
        seconds_to_first_token=arrival_times[0] - started,
        decode_seconds=arrival_times[-1] - arrival_times[0],
    )


def _highlight(text: str, start: int, spans: list[tuple[int, int]]) -> str:
    """Returns `text[start:]` as it is safe to show, with the characters of each (start, end) span in green."""
    pieces = []
    position = start
    for span_start, span_end in spans:
        pieces.append(escape_controls(text[position:span_start]))
        pieces.append(typer.style(escape_controls(text[span_start:span_end]), fg="green"))
        position = span_end
    pieces.append(escape_controls(text[position:]))
    return "".join(pieces)
