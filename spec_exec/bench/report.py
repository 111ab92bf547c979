"""A run's results as tables and as JSON."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from spec_exec.bench.summary import Ratio, Summary
from spec_exec.host import format_bytes

FORMAT_VERSION = 1
_SHOWN_POSITIONS = 8


@dataclass
class Report:
    machine: dict[str, Any]
    workload: dict[str, Any]
    contenders: dict[str, dict[str, Any]]
    results: list[Summary] = field(default_factory=list)
    start_up_seconds: float | None = None  # these four are for a model in this process
    peak_memory_bytes: int | None = None
    model_copies: int | None = None
    read_bytes_per_second: float | None = None

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n"

    def show(self) -> None:
        console = Console(highlight=False, markup=False, soft_wrap=True)
        console.width = max(console.width, 200) if not console.is_terminal else console.width
        for concurrency in dict.fromkeys(result.concurrency for result in self.results):
            console.print(_table([result for result in self.results if result.concurrency == concurrency]))
        for line in self._notes():
            console.print(line)

    def _notes(self) -> Iterator[str]:
        machine = self.machine
        yield "Load: {prompts} prompts ({name}), temperature {temperature:g}, {rounds} round(s)".format(**self.workload)
        for name, facts in self.contenders.items():
            yield f"{name}: {', '.join(f'{key} {value}' for key, value in facts.items() if value is not None)}"
        if self.start_up_seconds is not None and self.peak_memory_bytes is not None:
            copies = f" for {self.model_copies} copies of the model" if self.model_copies != 1 else ""
            yield f"Start-up {self.start_up_seconds:.1f} s, peak memory {format_bytes(self.peak_memory_bytes)}{copies}"
        bandwidth = f", reads {format_bytes(self.read_bytes_per_second)}/s" if self.read_bytes_per_second else ""
        versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        yield f"This machine: {machine['processor']}, {machine['cores']} cores{bandwidth}; {versions}"
        if not self.workload["shares_prefix"]:
            for name in dict.fromkeys(result.contender for result in self.results if result.cached_tokens):
                yield f"{name} found prompts in its prefix cache. For a fair race, turn that off."
        for result in self.results:
            for error, count in result.errors.items():
                yield f"{result.contender} failed {count} request(s) at concurrency {result.concurrency}: {error}"


def _table(results: list[Summary]) -> Table:
    table = Table(f"Concurrency {results[0].concurrency}", box=box.SIMPLE_HEAD)
    for result in results:
        table.add_column(result.contender, justify="right", overflow="fold")
    for label, cell in _ROWS:
        cells = [cell(result) for result in results]
        if label in (_AGAINST, _SAME):
            cells[0] = ""
        if any(cells):
            table.add_row(label, *cells)
    return table


def _number(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _times(ratio: Ratio | None) -> str:
    if ratio is None or ratio.lowest == ratio.highest:
        return f"{ratio.overall:.2f}x" if ratio else ""
    return f"{ratio.overall:.2f}x\n{ratio.median:.2f} ({ratio.lowest:.2f} to {ratio.highest:.2f})"


def _percentiles(values: dict[str, float]) -> str:
    return " / ".join(f"{value:.{int(value < 100)}f}" for value in values.values())


_AGAINST = "  against the first\n  pairs: median (range)"
_SAME = "Same output as the first"
_ROWS: list[tuple[str, Callable[[Summary], str]]] = [
    ("Tokens/s, prompts' time included", lambda result: _number(result.tokens_per_second, ".1f")),
    (_AGAINST, lambda result: _times(result.speed_up)),
    ("Tokens/s of a request, after its first", lambda result: _number(result.decode_tokens_per_second, ".1f")),
    (_AGAINST, lambda result: _times(result.decode_speed_up)),
    ("Prompt tokens/s", lambda result: _number(result.prefill_tokens_per_second, ".1f")),
    ("TTFT ms, p50 / p90 / p99", lambda result: _percentiles(result.ttft_ms)),
    ("TPOT ms, p50 / p90 / p99", lambda result: _percentiles(result.tpot_ms)),
    ("Share of the read bandwidth", lambda result: _number(result.bandwidth_share, ".0%")),
    ("Tokens per step", lambda result: _number(result.tokens_per_step, ".2f")),
    ("Drafts verified per step", lambda result: _number(result.mean_draft_length, ".2f")),
    ("Accept length", lambda result: _number(result.accept_length, ".2f")),
    (
        "Accepted by position, %",
        lambda result: " ".join(f"{100 * share:.0f}" for share in result.acceptance_by_position[:_SHOWN_POSITIONS]),
    ),
    ("Draftless steps", lambda result: "\n".join(f"{why} {count}" for why, count in result.draftless_steps.items())),
    (
        "Prompt tokens from the cache",
        lambda result: _number(
            None if result.cached_tokens is None else result.cached_tokens / (result.prompt_tokens or 1), ".0%"
        ),
    ),
    ("Requests / failed / truncated", lambda result: f"{result.requests} / {result.failed} / {result.truncated}"),
    (_SAME, lambda result: f"{result.identical} of {result.compared}"),
]
