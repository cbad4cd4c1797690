"""Quality against speed: a study's trials, and the methods of a side-by-side comparison."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from holdover.plots.drawing import BLUE, GREEN, GREY, INK, ORANGE, PINK, figure_of, legend, new_axes, new_plot, style
from holdover.study.front import pareto_front
from holdover.study.standings import best_points
from holdover.study.trial import FEWER_STEPS, Trial

# A look is a colour and a marker.
_LOOKS = {"FittedPlan": (BLUE, "o"), "VelocitySkip": (ORANGE, "s"), FEWER_STEPS: (GREY, "v")}
_SPARE_LOOKS = [(GREEN, "D"), (PINK, "^"), ("#b5a300", "P"), ("#8c6bd9", "X"), ("#d6452b", "h"), ("#27b3c4", "*")]


def metric_label(metric: str) -> str:
    return {"psnr": "PSNR (dB)", "ssim": "SSIM"}.get(metric, metric)


def _log_axis(axes: Axes, tick_format: str) -> None:
    axes.set_xscale("log")
    is_narrow = axes.get_xlim()[1] < 35
    ticks_in_a_decade = (1, 1.5, 2, 3, 4, 6) if is_narrow else (1, 2, 5)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=ticks_in_a_decade))
    axes.xaxis.set_major_formatter(tick_format)
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def _draw_kind(axes: Axes, trials: Sequence[Trial], metric: str, colour: str, marker: str) -> None:
    kind = trials[0].kind
    trials = sorted(trials, key=lambda trial: -trial.speedup)
    speedups = [trial.speedup for trial in trials]

    lowest = [min(trial.scores(metric)) for trial in trials]
    highest = [max(trial.scores(metric)) for trial in trials]
    axes.vlines(speedups, lowest, highest, color=colour, alpha=0.3, linewidth=1.5)

    sign = 1 if trials[0].higher_is_better(metric) else -1
    front = pareto_front(trials, cost=lambda trial: -trial.speedup, quality=lambda trial: sign * trial.mean(metric))
    front_speedups = [trial.speedup for trial in front]
    front_means = [trial.mean(metric) for trial in front]
    linestyle = "--" if kind == FEWER_STEPS else "-"
    axes.plot(front_speedups, front_means, color=colour, linewidth=1.2, linestyle=linestyle)

    means = [trial.mean(metric) for trial in trials]
    fills = [colour if trial.timed else "none" for trial in trials]
    axes.scatter(speedups, means, s=28, c=fills, marker=marker, edgecolors=colour, zorder=3)
    axes.plot([], [], color=colour, marker=marker, markersize=5, linewidth=1.2, label=kind)  # for the legend


def frontier(
    trials: Sequence[Trial], metric: str = "psnr", chosen: Trial | None = None, axes: Axes | None = None
) -> Figure:
    """Mean quality against speed-up. A bar spans the samples, and a line joins each kind's best trials."""
    axes = axes or new_axes()
    spare_looks = itertools.cycle(_SPARE_LOOKS)
    for kind in dict.fromkeys(trial.kind for trial in trials):
        colour, marker = _LOOKS[kind] if kind in _LOOKS else next(spare_looks)
        of_kind = [trial for trial in trials if trial.kind == kind]
        _draw_kind(axes, of_kind, metric, colour, marker)
    if chosen is not None:
        axes.scatter(chosen.speedup, chosen.mean(metric), s=190, c="none", edgecolors=INK, zorder=4)

    speedups = [trial.speedup for trial in trials]
    axes.set_xlim(min([1.0, *speedups]) / 1.08, max([2.0, *speedups]) * 1.15)
    _log_axis(axes, "{x:g}x")
    xlabel = "Speed-up, end to end"
    if not all(trial.timed for trial in trials):
        xlabel += " (hollow: estimated)"
    style(axes, xlabel, metric_label(metric), "Mean quality and range of samples")
    is_higher_better = not trials or trials[0].higher_is_better(metric)
    legend(axes, loc="lower left" if is_higher_better else "upper left")
    return figure_of(axes)


def standings(results: Mapping[str, Mapping[str, Any]], cost: str = "speedup") -> Figure:
    """Each method's frontier on each model, from the file that the comparison benchmark writes."""
    every_name = {name for methods in results.values() for name in methods}
    names = sorted(every_name, key=lambda name: (not name.startswith("Holdover"), name))
    every_look = itertools.cycle([*_LOOKS.values(), *_SPARE_LOOKS, (INK, "<"), ("#8b5a2b", ">"), ("#5f7f1f", "d")])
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
        _log_axis(axes, tick_format)
        style(axes, xlabel, "Mean PSNR (dB)", model)
    handles = [Line2D([], [], color=colour, marker=marker, markersize=4.5) for colour, marker in looks.values()]
    figure.legend(handles, names, loc="outside lower center", ncols=2 * columns, frameon=False, fontsize=8.5)
    return figure
