"""Plots of step skipping."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, ticker
from matplotlib.lines import Line2D

from holdover.plots.drawing import BLUE, GREEN, GREY, INK, ORANGE, PINK, Plot, legend, new_plot, style
from holdover.steps.policy import VelocitySkip
from holdover.study.standings import best_points
from holdover.study.trial import FEWER_STEPS, Sample, Trial

DIFFERENCE_RANGE = 64  # of 255. Fixed, so that two trials' maps can be compared
_LOOKS = {"FittedPlan": (BLUE, "o"), "VelocitySkip": (ORANGE, "s"), FEWER_STEPS: (GREY, "v")}
_OTHERS = [(GREEN, "D"), (PINK, "^"), ("#b5a300", "P"), ("#8c6bd9", "X"), ("#d6452b", "h"), ("#27b3c4", "*")]
_PANELS = ("Uncached", "Cached", "Difference")


def metric_label(metric: str) -> str:
    return {"psnr": "PSNR (dB)", "ssim": "SSIM"}.get(metric, metric)


def _log_axis(axes: Any, form: str) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 4, 6) if axes.get_xlim()[1] < 35 else (1, 2, 5)))
    axes.xaxis.set_major_formatter(form)
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def frontier(trials: Sequence[Trial], metric: str = "psnr", chosen: Trial | None = None, axes: Any = None) -> Plot:
    """Mean quality against speed-up. A bar spans the samples, and a line joins each kind's best trials."""
    axes = axes or new_plot().subplots()
    others = itertools.cycle(_OTHERS)
    sign = 1 if metric == "psnr" or not trials or trials[0].metrics[metric].higher_is_better else -1
    for kind in dict.fromkeys(trial.kind for trial in trials):
        colour, marker = _LOOKS.get(kind) or next(others)
        group = sorted((trial for trial in trials if trial.kind == kind), key=lambda trial: -trial.speedup)
        x, y = np.array([[trial.speedup, trial.mean(metric)] for trial in group]).T
        best = sign * y >= np.maximum.accumulate(sign * y)
        spread = np.array([[min(trial.scores(metric)), max(trial.scores(metric))] for trial in group])
        axes.vlines(x, *spread.T, color=colour, alpha=0.3, linewidth=1.5)
        axes.plot(x[best], y[best], color=colour, linewidth=1.2, linestyle="--" if kind == FEWER_STEPS else "-")
        axes.scatter(
            x, y, 28, [colour if t.timed else "none" for t in group], marker=marker, edgecolors=colour, zorder=3
        )
        axes.plot([], [], color=colour, marker=marker, markersize=5, linewidth=1.2, label=kind)
    if chosen is not None:
        axes.scatter(chosen.speedup, chosen.mean(metric), 190, "none", edgecolors=INK, zorder=4)
    speedups = [1.0, *(trial.speedup for trial in trials)]
    axes.set_xlim(min(speedups) / 1.08, max(2.0, *speedups) * 1.15)
    _log_axis(axes, "{x:g}x")
    estimates = "" if all(trial.timed for trial in trials) else " (hollow: estimated)"
    style(axes, f"Speed-up, end to end{estimates}", metric_label(metric), "Mean quality and range of samples")
    legend(axes, loc="lower left" if sign > 0 else "upper left")
    return axes.figure


def standings(results: Mapping[str, Mapping[str, Any]], cost: str = "speedup") -> Plot:
    """Each method's frontier on each model, from the file that the comparison benchmark writes."""
    figure = new_plot(5 * len(results), 4.6)
    names = sorted(
        {name for methods in results.values() for name in methods}, key=lambda name: (name != "Holdover", name)
    )
    looks = dict(zip(names, itertools.cycle([*_LOOKS.values(), *_OTHERS, (INK, "<")]), strict=False))
    grid = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (model, methods) in zip(grid, results.items(), strict=True):
        for name, method in methods.items():
            front = best_points(method["points"], cost)
            line = {"linewidth": 2.2 if name == "Holdover" else 1, "markersize": 4.5}
            x, y = [point[cost] for point in front], [np.mean(point["psnr"]) for point in front]
            axes.plot(x, y, color=looks[name][0], marker=looks[name][1], **line)
        _log_axis(axes, "{x:g}x" if cost == "speedup" else "{x:g}")
        style(
            axes,
            "Wall-clock speed-up" if cost == "speedup" else "Steps' worth of denoiser work",
            "Mean PSNR (dB)",
            model,
        )
    handles = [Line2D([], [], color=colour, marker=marker, markersize=4.5) for colour, marker in looks.values()]
    figure.legend(handles, names, loc="outside lower center", ncols=5, frameon=False, fontsize=8.5)
    return figure


def cosine_trace(trial: Trial, sample: int = 0, axes: Any = None) -> Plot:
    """How fast the uncached velocity turns, what the policy compared, and which steps it skipped."""
    axes = axes or new_plot().subplots()
    result, start = trial.samples[sample].result, 0

    def gaps(cosines: Any) -> Any:
        return np.clip(1 - np.array(list(cosines), float), 1e-7, 2)

    compared: dict[int, float] = {}
    for index, trajectory in enumerate(result.reference.trajectories):
        steps = start + np.arange(1, trajectory["steps"])
        axes.plot(steps, gaps(trajectory["cosines"]), color=GREY, label=None if index else "Uncached neighbours")
        if index:
            axes.axvline(start - 0.5, color=INK, linewidth=0.6, alpha=0.5)
        if index < len(result.cosines):
            compared |= {start + int(step): cosine for step, cosine in result.cosines[index].items()}
        start += trajectory["steps"]
    if compared:
        axes.scatter(list(compared), gaps(compared.values()), 14, ORANGE, marker="s", label="Compared", zorder=3)
    policy = trial.setting and trial.setting.config.steps
    for tier, gap in enumerate(gaps(policy.thresholds) if isinstance(policy, VelocitySkip) else []):
        axes.axhline(gap, color=ORANGE, linewidth=0.9, linestyle=":", label=None if tier else "Thresholds")
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.set_ylim(high * (high / low) ** 0.12, low / (high / low) ** 0.3)  # room for the steps and the legend
    if len(mask := "".join(result.masks)) == start:
        for letter, colour, marker, label in [("R", BLUE, "|", "Computed"), ("S", GREY, ".", "Skipped")]:
            steps = np.flatnonzero([mark == letter for mark in mask])
            size, place = 70 if letter == "R" else 4, axes.get_xaxis_transform()
            axes.scatter(steps, [0.05] * len(steps), size, colour, marker=marker, transform=place, label=label)
    axes.yaxis.set_major_formatter(lambda gap, _: f"{1 - gap:.8g}")
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    style(axes, "Step", "Cosine (log scale in 1 - cosine)", "Velocity cosines and skipped steps")
    legend(axes, loc="upper center", ncols=3, columnspacing=1, handletextpad=0.4, handlelength=1.4, borderaxespad=0)
    return axes.figure


def quality_by_frame(sample: Sample, axes: Any = None) -> Plot:
    axes = axes or new_plot(height=2.2).subplots()
    scores = sample.psnr_by_frame
    axes.plot(range(1, len(scores) + 1), scores, color=BLUE, marker="o", markersize=3)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    style(axes, "Frame", "PSNR (dB)")
    return axes.figure


def panels(reference: np.ndarray, output: np.ndarray) -> dict[str, np.ndarray]:
    """One frame as three RGB pictures."""
    error = np.abs(reference.astype(np.int16) - output).max(-1)
    rgb = [frame[..., :3] if frame.shape[-1] >= 3 else frame[..., :1].repeat(3, -1) for frame in (reference, output)]
    return dict(zip(_PANELS, [*rgb, colormaps["magma"](error / DIFFERENCE_RANGE, bytes=True)[..., :3]], strict=True))


def comparison(samples: Trial | Sample, columns: int = 8, figure: Any = None) -> Plot:
    """Uncached, cached and their difference: a video's frames, or a trial's images. A trial shows its worst first."""
    shown = sorted(samples.samples, key=lambda sample: sample.psnr) if isinstance(samples, Trial) else [samples]
    first, pairs = shown[0], []
    if len(first.psnr_by_frame) > 1:
        reference, output, scores = first.reference, first.output, first.psnr_by_frame
        for at in np.unique(np.linspace(0, len(scores) - 1, columns).round().astype(int)):
            pairs.append((reference[at], output[at], f"frame {at + 1}\n{scores[at]:.1f} dB"))
        title = f"{'Worst sample: ' if len(shown) > 1 else ''}{textwrap.shorten(first.label, 90)}"
    else:
        for at in np.unique(np.linspace(0, len(shown) - 1, columns).round().astype(int)):
            pairs.append((shown[at].reference[0], shown[at].output[0], f"{shown[at].psnr:.1f} dB"))
        title = "From worst to best" if len(shown) > 1 else textwrap.shorten(first.label, 60)
    height, width = pairs[0][0].shape[:2]
    side = min(2.4, 8.4 / len(pairs))
    figure = figure or new_plot(max(4.0, side * len(pairs) + 0.4), 3 * side * height / width + 0.7)
    grid = figure.subplots(3, len(pairs), squeeze=False)
    for column, (before, after, caption) in enumerate(pairs):
        for row, (name, picture) in enumerate(panels(before, after).items()):
            axes = grid[row, column]
            axes.imshow(picture, interpolation="nearest" if width <= 128 else "auto")
            axes.set(xticks=[], yticks=[], frame_on=False)
            axes.set_ylabel("" if column else name, fontsize=9, color=INK)
            axes.set_title("" if row else caption, fontsize=8, color=INK)
    figure.suptitle(title, fontsize=10, color=INK, parse_math=False)
    return figure
