"""The methods of a side-by-side comparison, from the file that the comparison benchmark writes."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from holdover.plots.drawing import BLUE, GREY, ORANGE, figure_of, legend, new_axes, new_plot, style
from holdover.plots.frontiers import LOOKS, log_axis, spare_looks
from holdover.study.contests import OURS, TRAINED, Results, contests
from holdover.study.evidence import CONFIDENCE, Evidence, Interval
from holdover.study.standings import best_points


def _mean_interval(scores: Sequence[float]) -> Interval:
    return Evidence(np.array(scores), [b""] * len(scores)).mean_interval(CONFIDENCE)


def standings(results: Mapping[str, Mapping[str, Any]], cost: str = "speedup") -> Figure:
    """Each method's frontier on each model. A bar is the 90% interval of a mean."""
    every_name = {name for methods in results.values() for name in methods}
    names = sorted(every_name, key=lambda name: (not name.startswith("Holdover"), name))
    every_look = itertools.chain(LOOKS.values(), spare_looks())
    looks = dict(zip(names, every_look, strict=False))
    tick_format = "{x:g}x" if cost == "speedup" else "{x:g}"
    xlabel = "Wall-clock speed-up" if cost == "speedup" else "Steps' worth of denoiser work"

    columns = min(2, len(results))
    rows = -(-len(results) // columns)
    figure = new_plot(5 * columns, 0.9 + 3.7 * rows)
    for place, (model, methods) in enumerate(results.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for name, method in methods.items():
            front = best_points(method["points"], cost)
            costs = [point[cost] for point in front]
            means = [np.mean(point["psnr"]) for point in front]
            colour, marker = looks[name]
            linewidth = 2.2 if name.startswith("Holdover") else 1
            axes.plot(costs, means, color=colour, marker=marker, linewidth=linewidth, markersize=4.5)
            intervals = np.reshape([_mean_interval(point["psnr"]) for point in front], (-1, 2))
            axes.vlines(costs, *intervals.T, color=colour, linewidth=0.8, alpha=0.6)
        log_axis(axes, tick_format)
        style(axes, xlabel, "Mean PSNR (dB)", model)
    handles = [Line2D([], [], color=colour, marker=marker, markersize=4.5) for colour, marker in looks.values()]
    figure.legend(handles, names, loc="outside lower center", ncols=2 * columns, frameon=False, fontsize=8.5)
    return figure


def lead(results: Results) -> Figure:
    """The best peer's work over a plan's, at each model and level of quality. A bar is the 90% interval."""
    found = {ours: list(contests(results, ours)) for ours in (OURS, TRAINED)}
    rows = list(dict.fromkeys((contest.model, contest.level) for each in found.values() for contest in each))
    if not rows:
        raise ValueError("No level of quality was reached both by Holdover and by another method.")
    axes = new_axes(8, 1.2 + 0.3 * len(rows))
    looks = {OURS: (f"{OURS} (a fitted plan)", BLUE, "o", -0.15), TRAINED: (TRAINED, ORANGE, "s", 0.15)}
    for ours, (label, colour, marker, offset) in looks.items():
        if not found[ours]:
            continue
        heights = [rows.index((contest.model, contest.level)) + offset for contest in found[ours]]
        lows, highs = zip(*(contest.interval() for contest in found[ours]), strict=True)
        axes.hlines(heights, lows, highs, color=colour, linewidth=1.2)
        axes.scatter([contest.ratio for contest in found[ours]], heights, s=24, c=colour, marker=marker, label=label)
    axes.axvline(1, color=GREY, linestyle="--", linewidth=1, label="As much work as the best peer")
    axes.set_yticks(range(len(rows)), [f"{model}, {level} dB" for model, level in rows], parse_math=False)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:g}x")
    style(axes, "The best peer's denoiser work over Holdover's", title="Less work at equal quality, with 90% intervals")
    legend(axes, loc="upper left", bbox_to_anchor=(1, 1))
    return figure_of(axes)
