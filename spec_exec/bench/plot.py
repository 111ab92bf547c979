"""Draws a run's results as bar charts. Only this file needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spec_exec.bench.summary import Summary

# The field of `Summary` that each panel shows, and the panel's title.
_PANELS = {
    "decode_tokens_per_second": "Tokens/s of a request, after its first",
    "tokens_per_second": "Tokens/s of all requests, prompts' time included",
}
_GROUP_WIDTH = 0.85  # of the bars of one concurrency; the groups are 1 apart


def save_plot(results: Sequence[Summary], title: str, path: Path) -> None:
    """Writes the picture to `path`, whose suffix chooses the format."""
    contenders = list(dict.fromkeys(result.contender for result in results))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "spec_exec", "text.parse_math": False}):
        figure = Figure(figsize=(11, 3.8), layout="constrained")
        for number, (field, panel_title) in enumerate(_PANELS.items(), start=1):
            axes = figure.add_subplot(1, len(_PANELS), number)
            _draw_bars(axes, results, contenders, field)
            axes.set_title(panel_title, fontsize=10)

        handles, labels = axes.get_legend_handles_labels()  # every panel has the same
        figure.legend(handles, labels, loc="outside lower center", ncols=min(4, len(contenders)), frameon=False)
        figure.suptitle(title)
        figure.savefig(path, dpi=130)


def _draw_bars(axes: Axes, results: Sequence[Summary], contenders: list[str], field: str) -> None:
    """Draws one panel: a group of bars for each concurrency, with one bar for each contender."""
    concurrencies = sorted({result.concurrency for result in results})
    bar_width = _GROUP_WIDTH / len(contenders)
    middle = (len(contenders) - 1) / 2
    for index, contender in enumerate(contenders):
        own_results = [result for result in results if result.contender == contender]
        offset = (index - middle) * bar_width
        positions = [concurrencies.index(result.concurrency) + offset for result in own_results]
        heights = [getattr(result, field) or 0 for result in own_results]
        bars = axes.bar(positions, heights, bar_width, label=contender)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)

    axes.set_xticks(range(len(concurrencies)), map(str, concurrencies))
    axes.set_xlabel("Concurrent requests")
    axes.spines[["top", "right"]].set_visible(False)
