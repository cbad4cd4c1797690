"""Quality against speed, for a study's trials."""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy

from holdover import markup
from holdover.plots.drawing import BLUE, GREEN, GREY, INK, ORANGE, PINK, figure_of, legend, new_axes, style
from holdover.study.front import pareto_front
from holdover.study.metrics import PSNR_CAP, metric_label
from holdover.study.naming import FEWER_STEPS
from holdover.study.targets import checked_target
from holdover.study.trial import Trial
from holdover.study.verdicts import Target, Verdict, best_for, describe_target

Look = tuple[str, str]  # a colour and a marker
LOOKS = {"FittedPlan": (BLUE, "o"), "VelocitySkip": (ORANGE, "s"), FEWER_STEPS: (GREY, "v")}
_SPARE_COLOURS = [
    GREEN,
    PINK,
    "#b5a300",
    "#8c6bd9",
    "#d6452b",
    "#27b3c4",
    INK,
    "#8b5a2b",
    "#5f7f1f",
    "#a0175c",
    "#3b4cc0",
]
_SPARE_MARKERS = "D^PXh*<>dp"  # one fewer than the colours, so that the pairs do not repeat
_USUAL_KINDS = ("FixedMask", "TeaCache", "TaylorSeer", "FirstBlockCache")
_OLDER = " (older code)"
_GOLD = "#f5c518"
_FEW_KINDS = 4  # with more, the ranges of samples are left out
_COSTS = {"speedup": ("Speed-up, end to end", "{x:g}x"), "work": ("Denoiser work, in full steps", "{x:g}")}


def spare_looks() -> Iterator[Look]:
    return zip(itertools.cycle(_SPARE_COLOURS), itertools.cycle(_SPARE_MARKERS))


def _looks(kinds: Sequence[str]) -> dict[str, Look]:
    """A kind keeps its look as others come and go, unless two of the user's ask for the same."""
    spare = spare_looks()
    looks = LOOKS | dict(zip(_USUAL_KINDS, spare, strict=False))
    free: list[Look] = []
    for kind in sorted(set(kinds) - looks.keys(), key=lambda kind: (kind.endswith(_OLDER), kind)):
        free = free or list(itertools.islice(spare, len(_SPARE_COLOURS) - len(_USUAL_KINDS)))
        looks[kind] = free.pop(zlib.crc32(kind.encode()) % len(free))
    return {kind: looks[kind] for kind in kinds}


def log_axis(axes: Axes, tick_format: str) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    is_narrow = high / low < 35
    ticks_in_a_decade = (1, 1.5, 2, 3, 4, 6) if is_narrow else (1, 2, 5)
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=ticks_in_a_decade))
    axes.xaxis.set_major_formatter(tick_format)
    axes.xaxis.set_minor_locator(ticker.NullLocator())


class _Scene(NamedTuple):
    metric: str
    cost: str
    ceiling: float  # where identical pictures are drawn
    is_crowded: bool

    def place(self, trial: Trial) -> float:
        return getattr(trial, self.cost)

    def height(self, trial: Trial) -> float:
        return min(trial.mean(self.metric), self.ceiling)


def _ceiling(trials: Sequence[Trial], metric: str) -> float:
    """Identical pictures score the cap of PSNR, which would squeeze every other trial into the bottom of the plot."""
    scores = [score for trial in trials for score in trial.scores()] if metric == "psnr" else []
    below = [score for score in scores if score < PSNR_CAP]
    if len(below) in (0, len(scores)):
        return math.inf
    return max(below) + 1 + 0.1 * (max(below) - min(below))


def _kind(trial: Trial) -> str:
    return trial.kind + _OLDER if trial.outdated else trial.kind


def _draw_target(axes: Axes, trials: Sequence[Trial], scene: _Scene, target: Target) -> None:
    line: dict[str, Any] = {"color": INK, "linewidth": 0.9, "linestyle": "-.", "zorder": 1}
    label = f"Target: {describe_target(target)}"
    if isinstance(target, int) and scene.cost == "work":
        axes.axvline(target, label=label, **line)
    elif not isinstance(target, int) and scene.metric == "psnr":
        axes.axhline(target.decibels, label=label, **line)
    best = best_for(trials, target)
    likely = best_for(trials, target, Verdict.LIKELY)
    stars = [(best, _GOLD, "Best for the target"), (None if likely is best else likely, "none", "Meets it, not surely")]
    for trial, fill, label in stars:
        if trial is not None:
            place = (scene.place(trial), scene.height(trial))
            axes.scatter(*place, s=130, c=fill, marker="*", edgecolors=INK, linewidths=0.6, zorder=5, label=label)


def _draw_kind(axes: Axes, trials: Sequence[Trial], scene: _Scene, look: Look) -> None:
    kind = _kind(trials[0])
    metric = scene.metric
    colour, marker = look
    places = list(map(scene.place, trials))
    if not (scene.is_crowded or trials[0].is_of_whole_set(metric)):
        scores = [np.minimum(trial.scores(metric), scene.ceiling) for trial in trials]
        axes.vlines(places, list(map(min, scores)), list(map(max, scores)), color=colour, alpha=0.3, linewidth=1.5)

    dearer = -1 if scene.cost == "speedup" else 1
    better = 1 if trials[0].higher_is_better(metric) else -1
    front = pareto_front(trials, lambda trial: dearer * scene.place(trial), lambda trial: better * trial.mean(metric))
    line: dict[str, Any] = {"color": colour, "linewidth": 1.2, "linestyle": "--" if kind == FEWER_STEPS else "-"}
    axes.plot(list(map(scene.place, front)), list(map(scene.height, front)), **line)

    edges = [to_rgba(colour, 0.25 if scene.is_crowded and trial not in front else 1) for trial in trials]
    fills = [edge if trial.timed or scene.cost == "work" else "none" for trial, edge in zip(trials, edges, strict=True)]
    axes.scatter(places, list(map(scene.height, trials)), s=28, c=fills, marker=marker, edgecolors=edges, zorder=3)
    axes.plot([], [], marker=marker, markersize=5, label=markup.shorten(kind, 32), **line)  # for the legend


def frontier(
    trials: Sequence[Trial],
    metric: str = "psnr",
    chosen: Trial | None = None,
    axes: Axes | None = None,
    cost: Literal["speedup", "work"] = "speedup",
    target: Mapping[str, Any] | None = None,
) -> Figure:
    """Mean quality against speed-up or work. A line joins each kind's best trials, and a bar spans the samples.

    `target` holds what `tune` takes, such as {"psnr": 35}.
    """
    if cost not in _COSTS:
        raise ValueError(f'cost must be "speedup" or "work", not {cost!r}.')
    kinds = list(dict.fromkeys(map(_kind, trials)))
    is_crowded = len(kinds) > _FEW_KINDS
    beside = axes is None
    axes = axes or new_axes(8.4, 4.6 if is_crowded else 3.8)
    drawn = [trial for trial in trials if getattr(trial, cost) > 0]
    scene = _Scene(metric, cost, _ceiling(drawn, metric), is_crowded)
    for kind, look in _looks(kinds).items():
        if of_kind := [trial for trial in drawn if _kind(trial) == kind]:
            _draw_kind(axes, of_kind, scene, look)
    if chosen is not None:
        axes.scatter(scene.place(chosen), scene.height(chosen), s=230, c="none", edgecolors=INK, zorder=4)
        axes.scatter([], [], s=70, c="none", edgecolors=INK, label="Chosen")
    aim = None if target is None else checked_target(**target)
    if aim is not None:
        _draw_target(axes, drawn, scene, aim)
    if math.isfinite(scene.ceiling):
        axes.axhline(scene.ceiling, color=INK, linewidth=0.6, linestyle=":", label="Identical to uncached")

    places = list(map(scene.place, drawn))
    places += [1.0, 2.0] if cost == "speedup" or not places else []
    places += [aim] if isinstance(aim, int) and cost == "work" else []
    axes.set_xlim(min(places) / 1.08, max(places) * 1.15)
    xlabel, tick_format = _COSTS[cost]
    log_axis(axes, tick_format)
    if cost == "speedup" and not all(trial.timed for trial in trials):
        xlabel += " (hollow: estimated)"
    if len(drawn) < len(trials):
        xlabel += f" (unknown for {markup.count(len(trials) - len(drawn), 'trial')})"
    has_bars = bool(trials) and not (is_crowded or trials[0].is_of_whole_set(metric))
    style(axes, xlabel, metric_label(metric), "Mean quality and range of samples" if has_bars else "Quality by method")
    if beside:
        legend(axes, loc="upper left", bbox_to_anchor=(1, 1))
    else:
        below = offset_copy(axes.transAxes, figure_of(axes), y=-28, units="points")
        legend(axes, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=below, ncols=2, columnspacing=1)
    return figure_of(axes)
