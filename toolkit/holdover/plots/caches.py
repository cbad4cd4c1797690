"""Plots of the exact caches."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.colors import ListedColormap

from holdover import markup
from holdover.exact.cache import Access
from holdover.plots.drawing import BLUE, GREEN, GREY, INK, ORANGE, Plot, legend, new_plot, style
from holdover.study.workload import Workload


def budget_curves(workload: Workload, budget: int | None = None, beside_lru: bool = False) -> Plot:
    """Hit rate, bytes held and time saved against the budget, with the smallest that gets every hit."""
    figure = new_plot(9, 2.5)
    curves = {workload.eviction: workload.curve()} | ({"lru": workload.curve(eviction="lru")} if beside_lru else {})
    top = curves[workload.eviction][-1].budget
    name, unit = next(
        (name, 2**bits) for name, bits in [("GiB", 30), ("MiB", 20), ("KiB", 10)] if top >> bits or bits == 10
    )
    measures = [
        ("Hit rate (%)", "hit_rate", 100),
        (f"Held ({name})", "bytes", 1 / unit),
        ("Saved a call (ms)", "seconds_saved", 1000),
    ]
    grid = figure.subplots(1, 3)
    for axes, (label, field, scale) in zip(grid, measures, strict=True):
        for (eviction, curve), colour, marker in zip(curves.items(), (BLUE, ORANGE), "os", strict=False):
            x, y = [point.budget / unit for point in curve], [getattr(point, field) * scale for point in curve]
            axes.plot(x, y, color=colour, marker=marker, markersize=2.5, label=eviction if beside_lru else None)
        axes.axvline(
            workload.enough / unit, color=GREEN, linestyle="--", label=f"Every hit: {markup.size(workload.enough)}"
        )
        if budget is not None and budget <= top:
            axes.axvline(budget / unit, color=INK, linewidth=1, label="Chosen")
        style(axes, f"Budget ({name})", label)
        axes.set_ylim(bottom=0)
    grid[0].set_ylim(-2, 102)
    legend(grid[0], loc="lower left", bbox_to_anchor=(0, 1), ncols=4, borderaxespad=0.2).set_in_layout(False)
    figure.get_layout_engine().set(rect=(0, 0, 1, 0.9))
    return figure


def lookups(trace: Sequence[Access]) -> Plot:
    """Hits and misses by module and step, from `Attachment.trace`."""
    modules = {name: row for row, name in enumerate(dict.fromkeys(access.module for access in trace))}
    if not modules:
        raise ValueError("This cache made no lookups in the latest call. Its report says why.")
    grid = np.full((len(modules), max(access.step for access in trace) + 1), np.nan)
    for access in trace:
        at = modules[access.module], access.step
        grid[at] = np.fmin(grid[at], access.hits > 0)
    axes = new_plot(8, 1.2 + 0.17 * min(len(modules), 24)).subplots()
    axes.imshow(grid, aspect="auto", cmap=ListedColormap([ORANGE, "#bcd9f3"]), vmin=0, vmax=1, interpolation="nearest")
    axes.scatter(*np.nonzero(grid == 0)[::-1], 10, INK, marker="x", linewidths=0.7, label="Computed")
    axes.scatter([], [], 40, "#bcd9f3", marker="s", label="Reused")
    every = -(-len(modules) // 24)
    axes.set_yticks(
        range(0, len(modules), every), [name.partition(".")[2] for name in modules][::every], parse_math=False
    )
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    style(axes, "Step")
    axes.grid(False)
    legend(axes, loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0)
    return axes.figure


def block_chains(chains: Mapping[str, Sequence[bytes]]) -> Plot:
    """Each prompt's chain of block keys. Blocks that an earlier prompt already has are filled."""
    axes = new_plot(9, 0.9 + 0.7 * len(chains)).subplots()
    seen: set[bytes] = set()
    longest = max(map(len, chains.values()))
    for row, (label, keys) in enumerate(chains.items()):
        axes.plot([0, len(keys) - 1], [row, row], color=GREY, linewidth=1, zorder=1)
        axes.text(-0.42, row - 0.28, textwrap.shorten(label, 110), fontsize=9, color=INK, parse_math=False)
        for at, key in enumerate(keys):
            fill, edge = ("#bcd9f3", BLUE) if key in seen else ("white", ORANGE)
            axes.barh(row, 0.84, 0.4, at - 0.42, color=fill, edgecolor=edge, zorder=2)
            if longest <= 24:
                axes.text(at, row, key.hex()[:4], ha="center", va="center", fontsize=7, family="monospace")
        seen.update(keys)
    axes.set(yticks=[], ylim=(len(chains) - 0.6, -0.6), xlim=(-0.6, longest - 0.4))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    style(axes, "Block (filled: reused; hollow: computed)")
    axes.grid(False)
    axes.spines["left"].set_visible(False)
    return axes.figure


def load_timeline(times: Sequence[Mapping[str, Any]]) -> Plot:
    """Loading against compute, from the prefix cache's "load_times". A layer computes until the next is needed."""
    axes = new_plot(8, 3.4).subplots()
    spans: dict[str, list[Any]] = {"Loading": [], "Waiting": [], "Computing": []}
    for layer, (now, following) in enumerate(zip(times, [*times[1:], {}], strict=True)):
        spans["Loading"].append((layer, now["started"], now["loaded"]))
        spans["Waiting"].append((layer, now["needed"], now["received"]))
        spans["Computing"].append((layer, now["received"], following.get("needed")))
    for (label, rows), colour, hatch in zip(spans.items(), (ORANGE, INK, BLUE), ("////", "", ""), strict=True):
        layers, starts, ends = np.array(rows, float).T
        axes.barh(
            layers,
            (ends - starts) * 1000,
            0.8,
            starts * 1000,
            color=colour,
            hatch=hatch,
            edgecolor="white",
            lw=0,
            label=label,
        )
    axes.invert_yaxis()
    style(axes, "Milliseconds since the load began", "Layer")
    legend(axes, loc="upper right")
    return axes.figure
