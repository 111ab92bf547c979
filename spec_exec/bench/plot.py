"""A run's results as a picture. Only this file needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spec_exec.bench.summary import Summary

_PANELS = {
    "decode_tokens_per_second": "Tokens/s of a request, after its first",
    "tokens_per_second": "Tokens/s of all requests, prompts' time included",
}


def save_plot(results: Sequence[Summary], title: str, path: Path) -> None:
    names = list(dict.fromkeys(result.contender for result in results))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "spec_exec", "text.parse_math": False}):
        figure = Figure(figsize=(11, 3.8), layout="constrained")
        for index, (field, label) in enumerate(_PANELS.items(), 1):
            _bars(axes := figure.add_subplot(1, len(_PANELS), index), results, names, field)
            axes.set_title(label, fontsize=10)
        figure.legend(
            *axes.get_legend_handles_labels(), loc="outside lower center", ncols=min(4, len(names)), frameon=False
        )
        figure.suptitle(title)
        figure.savefig(path, dpi=130)


def _bars(axes: Axes, results: Sequence[Summary], names: list[str], field: str) -> None:
    levels = sorted({result.concurrency for result in results})
    width = 0.85 / len(names)
    for index, name in enumerate(names):
        own = [result for result in results if result.contender == name]
        places = [levels.index(result.concurrency) + (index - (len(names) - 1) / 2) * width for result in own]
        bars = axes.bar(places, [getattr(result, field) or 0 for result in own], width, label=name)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set_xticks(range(len(levels)), map(str, levels))
    axes.set_xlabel("Concurrent requests")
    axes.spines[["top", "right"]].set_visible(False)
