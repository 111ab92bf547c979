"""Presents a run's results, as tables and as JSON."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from spec_exec.bench.summary import Ratio, Summary
from spec_exec.host import format_bytes

FORMAT_VERSION = 1
_SHOWN_DRAFT_POSITIONS = 8
_PIPED_WIDTH = 200  # columns, so that a table is not folded when it goes to a file


@dataclass
class Report:
    """Everything that a run found. The fields' names are the keys of the JSON report, which is a stored format."""

    machine: dict[str, Any]
    workload: dict[str, Any]
    contenders: dict[str, dict[str, Any]]  # each one's facts, by its name
    results: list[Summary] = field(default_factory=list)  # one for each concurrency and contender

    # These are measured only for a model in this process.
    start_up_seconds: float | None = None
    peak_memory_bytes: int | None = None
    model_copies: int | None = None
    read_bytes_per_second: float | None = None

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n"

    def show(self) -> None:
        """Prints a table for each concurrency, then how the run was set up, then whatever went wrong."""
        console = Console(highlight=False, markup=False, soft_wrap=True)
        if not console.is_terminal:
            console.width = max(console.width, _PIPED_WIDTH)

        concurrencies = dict.fromkeys(result.concurrency for result in self.results)
        for concurrency in concurrencies:
            results = [result for result in self.results if result.concurrency == concurrency]
            console.print(_table(results))
        for line in self._setup_lines():
            console.print(line)
        for line in self._warning_lines():
            console.print(line)

    def _setup_lines(self) -> Iterator[str]:
        """Yields the lines that describe the workload, the contenders and the machine."""
        yield "Load: {prompts} prompts ({name}), temperature {temperature:g}, {rounds} round(s)".format(**self.workload)

        for name, facts in self.contenders.items():
            known_facts = ", ".join(f"{key} {value}" for key, value in facts.items() if value is not None)
            yield f"{name}: {known_facts}"

        if self.start_up_seconds is not None and self.peak_memory_bytes is not None:
            line = f"Start-up {self.start_up_seconds:.1f} s, peak memory {format_bytes(self.peak_memory_bytes)}"
            if self.model_copies != 1:
                line += f" for {self.model_copies} copies of the model"
            yield line

        hardware = f"{self.machine['processor']}, {self.machine['cores']} cores"
        if self.read_bytes_per_second:
            hardware += f", reads {format_bytes(self.read_bytes_per_second)}/s"
        versions = ", ".join(f"{name} {version}" for name, version in self.machine["versions"].items())
        yield f"This machine: {hardware}; {versions}"

    def _warning_lines(self) -> Iterator[str]:
        """Yields the lines that point out unintended cache hits and failed requests."""
        if not self.workload["shares_prefix"]:
            names_with_hits = dict.fromkeys(result.contender for result in self.results if result.cached_tokens)
            for name in names_with_hits:
                yield f"{name} found prompts in its prefix cache. For a fair race, turn that off."
        for result in self.results:
            for error, count in result.errors.items():
                yield f"{result.contender} failed {count} request(s) at concurrency {result.concurrency}: {error}"


def _table(results: list[Summary]) -> Table:
    """Returns the table for one concurrency, with a column for each contender. Empty lines are left out."""
    table = Table(f"Concurrency {results[0].concurrency}", box=box.SIMPLE_HEAD)
    for result in results:
        table.add_column(result.contender, justify="right", overflow="fold")
    for metric in _METRICS:
        cells = [metric.format_cell(result) for result in results]
        if metric.is_relative:
            cells[0] = ""
        if any(cells):
            table.add_row(metric.label, *cells)
    return table


def _format_number(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def _format_ratio(ratio: Ratio | None) -> str:
    """Formats the overall ratio, and below it the median and range of the pairs of turns, if those differ."""
    if ratio is None:
        return ""
    if ratio.lowest == ratio.highest:
        return f"{ratio.overall:.2f}x"
    return f"{ratio.overall:.2f}x\n{ratio.median:.2f} ({ratio.lowest:.2f} to {ratio.highest:.2f})"


def _format_percentiles(milliseconds: dict[str, float]) -> str:
    return " / ".join(f"{value:.1f}" if value < 100 else f"{value:.0f}" for value in milliseconds.values())


def _format_acceptance(result: Summary) -> str:
    rates = result.acceptance_by_position[:_SHOWN_DRAFT_POSITIONS]
    return " ".join(f"{100 * rate:.0f}" for rate in rates)


def _format_draftless_steps(result: Summary) -> str:
    return "\n".join(f"{reason} {count}" for reason, count in result.draftless_steps.items())


def _format_cache_hit_rate(result: Summary) -> str:
    if result.cached_tokens is None:
        return ""
    return format(result.cached_tokens / (result.prompt_tokens or 1), ".0%")


class _Metric(NamedTuple):
    """One line of a table."""

    label: str
    format_cell: Callable[[Summary], str]
    is_relative: bool = False  # it compares with the first contender, whose own cell stays empty


_RATIO_LABEL = "  against the first\n  pairs: median (range)"
_METRICS = [
    _Metric("Tokens/s, prompts' time included", lambda result: _format_number(result.tokens_per_second, ".1f")),
    _Metric(_RATIO_LABEL, lambda result: _format_ratio(result.speed_up), is_relative=True),
    _Metric(
        "Tokens/s of a request, after its first",
        lambda result: _format_number(result.decode_tokens_per_second, ".1f"),
    ),
    _Metric(_RATIO_LABEL, lambda result: _format_ratio(result.decode_speed_up), is_relative=True),
    _Metric("Prompt tokens/s", lambda result: _format_number(result.prefill_tokens_per_second, ".1f")),
    _Metric("TTFT ms, p50 / p90 / p99", lambda result: _format_percentiles(result.ttft_ms)),
    _Metric("TPOT ms, p50 / p90 / p99", lambda result: _format_percentiles(result.tpot_ms)),
    _Metric("Share of the read bandwidth", lambda result: _format_number(result.bandwidth_share, ".0%")),
    _Metric("Tokens per step", lambda result: _format_number(result.tokens_per_step, ".2f")),
    _Metric("Drafts verified per step", lambda result: _format_number(result.mean_draft_length, ".2f")),
    _Metric("Accept length", lambda result: _format_number(result.accept_length, ".2f")),
    _Metric("Accepted by position, %", _format_acceptance),
    _Metric("Draftless steps", _format_draftless_steps),
    _Metric("Prompt tokens from the cache", _format_cache_hit_rate),
    _Metric(
        "Requests / failed / truncated", lambda result: f"{result.requests} / {result.failed} / {result.truncated}"
    ),
    _Metric("Same output as the first", lambda result: f"{result.identical} of {result.compared}", is_relative=True),
]
