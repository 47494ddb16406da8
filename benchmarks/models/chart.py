"""Draw the GPT's step times and peak memory, with one column for each size."""

from collections.abc import Mapping

from matplotlib.figure import Figure

from benchmarks.models.race import OURS, Results

_TITLES = {"small": "small", "long": "long", "gpt2": "GPT-2 124M"}


def draw(sizes: Mapping[str, Results], path: str) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    columns = figure.subplots(2, len(sizes), sharey=True, squeeze=False).T
    for (top, bottom), (size, results) in zip(columns, sizes.items(), strict=True):
        top.set_title(_TITLES[size])
        names = list(dict.fromkeys(entry.contender for entry in results))
        labels = ["PyTorch eager" if name == "torch" else name for name in names]
        colours = ["#1f6feb" if name == OURS else "#aab2bd" for name in names]
        for axes, field, unit in ((top, "ms", "ms a step"), (bottom, "peak", "peak MiB")):
            best = [
                min(getattr(x, field) for entry, x in results.items() if entry.contender == name)
                for name in names
            ]
            axes.bar_label(axes.barh(labels, best, color=colours), fmt="{:,.0f}", padding=3)
            axes.set(xlim=(0, 1.25 * max(best)), xticks=[], ylim=(len(names) - 0.5, -0.5))
            axes.set_xlabel(unit, loc="left")
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
