"""Why steps were skipped: the cosines between velocities, step by step."""

from collections.abc import Iterable

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from holdover.plots.drawing import BLUE, GREY, INK, ORANGE, figure_of, legend, new_axes, style, whole_number_ticks
from holdover.steps.velocity import VelocitySkip
from holdover.study.trial import Trial


def _gaps(cosines: Iterable[float]) -> np.ndarray:
    """1 - cosine, kept positive for a log scale."""
    return np.clip(1 - np.array(list(cosines), float), 1e-7, 2)


def _draw_thresholds(axes: Axes, trial: Trial) -> None:
    policy = trial.candidate.config.steps if trial.candidate else None
    if not isinstance(policy, VelocitySkip):
        return
    for tier, gap in enumerate(_gaps(policy.thresholds)):
        label = "Thresholds" if tier == 0 else None
        axes.axhline(gap, color=ORANGE, linewidth=0.9, linestyle=":", label=label)


def _draw_mask(axes: Axes, mask: str) -> None:
    along_the_bottom = axes.get_xaxis_transform()
    marks = [("R", "Computed", BLUE, "|", 70), ("P", "In part", BLUE, "|", 18), ("S", "Skipped", GREY, ".", 4)]
    for letter, label, colour, marker, size in marks:
        steps = [step for step, mark in enumerate(mask) if mark == letter]
        if not steps and letter == "P":
            continue
        heights = [0.05] * len(steps)
        axes.scatter(steps, heights, s=size, c=colour, marker=marker, transform=along_the_bottom, label=label)


def cosine_trace(trial: Trial, sample: int = 0, axes: Axes | None = None) -> Figure:
    """How fast the uncached velocity turns, what the policy compared, and which steps it skipped."""
    axes = axes or new_axes()
    result = trial.samples[sample].result

    start = 0  # a call's trajectories are laid end to end
    compared: dict[int, float] = {}
    for index, trajectory in enumerate(result.reference.trajectories):
        steps = start + np.arange(1, trajectory.steps)
        label = "Uncached" if index == 0 else None
        axes.plot(steps, _gaps(trajectory.cosines), color=GREY, label=label)
        if index > 0:
            axes.axvline(start - 0.5, color=INK, linewidth=0.6, alpha=0.5)
        if index < len(result.record.cosines):
            for step, cosine in result.record.cosines[index].items():
                compared[start + int(step)] = cosine
        start += trajectory.steps
    if compared:
        axes.scatter(list(compared), _gaps(compared.values()), s=14, c=ORANGE, marker="s", label="Compared", zorder=3)
    _draw_thresholds(axes, trial)

    axes.set_yscale("log")
    low, high = axes.get_ylim()
    span = high / low
    axes.set_ylim(high * span**0.12, low / span**0.3)  # room for the steps and the legend
    mask = "".join(result.masks)
    if len(mask) == start:
        _draw_mask(axes, mask)
    axes.set_xlim(-1, max(1, start))
    whole_number_ticks(axes)
    axes.yaxis.set_major_formatter(lambda gap, _: f"{1 - gap:.8g}")
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    style(axes, "Step", "Cosine (log scale in 1 - cosine)", "Velocity cosines and skipped steps")
    legend(axes, loc="upper center", ncols=3, columnspacing=1, handletextpad=0.4, handlelength=1.4, borderaxespad=0)
    return figure_of(axes)
