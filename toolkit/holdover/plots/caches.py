"""Plots of the exact caches."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure, SubFigure

from holdover import markup
from holdover.exact.cache import Access
from holdover.plots.drawing import (
    BLUE,
    GREEN,
    GREY,
    INK,
    LEGEND_STYLE,
    ORANGE,
    PALE_BLUE,
    figure_of,
    legend,
    new_axes,
    new_plot,
    style,
    whole_number_ticks,
)
from holdover.plots.fonts import legible
from holdover.study.workload import Workload

TITLES = {
    "cross_attention": "Cross-attention K/V",
    "projections": "Projections",
    "encoders": "Encoder outputs",
    "prefix": "Prefix blocks",
}
_MOST_LABELS = 24  # more modules or blocks than this cannot each have one


def _unit_for(size: int) -> tuple[str, int]:
    if size >= 2**30:
        return "GiB", 2**30
    if size >= 2**20:
        return "MiB", 2**20
    return "KiB", 2**10


def draw_budget_curves(
    figure: Figure | SubFigure, workload: Workload, budget: int | None, title: str, beside_lru: bool = False
) -> None:
    curves = {"Holdover" if beside_lru else None: workload.curve()}
    if beside_lru:
        curves["Plain LRU"] = workload.curve(eviction="lru")
    largest = workload.curve()[-1].budget
    unit_name, unit = _unit_for(largest)
    measures = [
        ("Hit rate (%)", "hit_rate", 100),
        (f"Held ({unit_name})", "bytes", 1 / unit),
        ("Saved a call (ms)", "seconds_saved", 1000),
    ]
    looks = [(BLUE, "o"), (ORANGE, "s")]
    every_hit = f"Every hit: {markup.size(workload.enough)}"

    grid = figure.subplots(1, 3)
    for axes, (ylabel, field, scale) in zip(grid, measures, strict=True):
        for (label, curve), (colour, marker) in zip(curves.items(), looks, strict=False):
            budgets = [point.budget / unit for point in curve]
            values = [getattr(point, field) * scale for point in curve]
            axes.plot(budgets, values, color=colour, marker=marker, markersize=2.5, label=label)
        axes.axvline(workload.enough / unit, color=GREEN, linestyle="--", label=every_hit)
        if budget is not None:
            beyond = ", beyond the axis" if budget > largest else ""
            label = f"Chosen: {markup.size(budget)}{beyond}"
            axes.axvline(
                min(budget, largest) / unit, color=INK, linewidth=1, linestyle=":" if beyond else "-", label=label
            )
        style(axes, f"Budget ({unit_name})", ylabel)
        axes.set_ylim(bottom=0)
    grid[0].set_ylim(-2, 102)
    grid[0].set_title(title or " ", fontsize=10, loc="left", color=INK)
    key = grid[2].legend(
        *grid[0].get_legend_handles_labels(), loc="lower right", bbox_to_anchor=(1, 1), ncols=4, **LEGEND_STYLE
    )
    key.set_in_layout(False)


def budget_curves(
    workload: Workload, budget: int | None = None, beside_lru: bool = False, title: str | None = None
) -> Figure:
    """Hit rate, bytes held and time saved against the budget, with the smallest that gets every hit."""
    figure = new_plot(9, 2.5)
    draw_budget_curves(figure, workload, budget, TITLES.get(workload.cache, "") if title is None else title, beside_lru)
    return figure


def lookups(trace: Sequence[Access], masks: Sequence[str] = ()) -> Figure:
    """Hits and misses by module and step, from `Attachment.trace`. The report's `masks` mark where chunks begin."""
    if not trace:
        raise ValueError("This cache made no lookups in the latest call. Its report says why.")
    modules = list(dict.fromkeys(access.module for access in trace))
    row_of = {module: row for row, module in enumerate(modules)}
    steps = max(access.step for access in trace) + 1
    reused = np.full((len(modules), steps), np.nan)
    for access in trace:
        cell = (row_of[access.module], access.step)
        reused[cell] = np.fmin(reused[cell], access.hits > 0)  # one miss marks the step as computed

    axes = new_axes(8, 1.2 + 0.17 * min(len(modules), _MOST_LABELS))
    colours = ListedColormap([ORANGE, PALE_BLUE])
    axes.imshow(reused, aspect="auto", cmap=colours, vmin=0, vmax=1, interpolation="nearest")
    axes.scatter([], [], s=40, c=ORANGE, marker="s", label="Computed")
    axes.scatter([], [], s=40, c=PALE_BLUE, marker="s", label="Reused")
    for number, start in enumerate(itertools.accumulate(map(len, masks[:-1]))):
        axes.axvline(start - 0.5, color=INK, linewidth=1, label=None if number else "A new chunk or stage")
    labelled = range(0, len(modules), math.ceil(len(modules) / _MOST_LABELS))
    labels = [modules[row].partition(".")[2] for row in labelled]
    axes.set_yticks(labelled, labels, parse_math=False)
    whole_number_ticks(axes)
    style(axes, "Step", title="Lookups")
    axes.grid(False)
    legend(axes, loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0)
    return figure_of(axes)


def block_chains(chains: Mapping[str, Sequence[bytes]]) -> Figure:
    """Each prompt's chain of block keys. Blocks that an earlier prompt already has are filled."""
    axes = new_axes(9, 0.9 + 0.7 * len(chains))
    seen: set[bytes] = set()
    longest = max(map(len, chains.values()))
    for row, (label, keys) in enumerate(chains.items()):
        axes.plot([0, len(keys) - 1], [row, row], color=GREY, linewidth=1, zorder=1)
        legible(axes.text(-0.42, row - 0.28, markup.shorten(label, 110), fontsize=9, color=INK))
        for block, key in enumerate(keys):
            fill = PALE_BLUE if key in seen else "white"
            edge = BLUE if key in seen else ORANGE
            axes.barh(row, width=0.84, height=0.4, left=block - 0.42, color=fill, edgecolor=edge, zorder=2)
            if longest <= _MOST_LABELS:
                axes.text(block, row, key.hex()[:4], ha="center", va="center", fontsize=7, family="monospace")
        seen.update(keys)
    axes.set(yticks=[], ylim=(len(chains) - 0.6, -0.6), xlim=(-0.6, longest - 0.4))
    whole_number_ticks(axes)
    style(axes, "Block (filled: reused; hollow: computed)", title="Chains of block keys")
    axes.grid(False)
    axes.spines["left"].set_visible(False)
    return figure_of(axes)


def load_timeline(times: Sequence[Mapping[str, float | None]]) -> Figure:
    """Loading against compute, from the prefix cache's "load_times". A layer computes until the next is needed."""

    def moments(name: str) -> np.ndarray:
        return np.array([layer[name] for layer in times], float)

    next_needed = np.append(moments("needed")[1:], np.nan)
    phases = [
        ("Loading", moments("started"), moments("loaded"), ORANGE, "////"),
        ("Waiting", moments("needed"), moments("received"), INK, ""),
        ("Computing", moments("received"), next_needed, BLUE, ""),
    ]
    axes = new_axes(8, 3.4)
    for label, starts, ends, colour, hatch in phases:
        axes.barh(
            range(len(times)),
            width=(ends - starts) * 1000,
            height=0.8,
            left=starts * 1000,
            color=colour,
            hatch=hatch,
            edgecolor="white",
            linewidth=0,
            label=label,
        )
    axes.invert_yaxis()
    style(axes, "Milliseconds since the load began", "Layer", "Loading against compute")
    legend(axes, loc="upper right")
    return figure_of(axes)
