"""The trial on display, and the plots of every trial so far."""

import textwrap
from collections.abc import Callable
from typing import Any

import ipywidgets as w

from holdover import markup
from holdover import plots as step_plots
from holdover.plots.drawing import Plot, inline, new_plot
from holdover.plots.frontiers import metric_label
from holdover.study.study import Study
from holdover.study.trial import FEWER_STEPS, Trial
from holdover.ui.controls import Quiet
from holdover.ui.viewer import Viewer

_HALF = {"flex": "1 1 340px", "min_width": "0"}
_PICKER = {"style": {"description_width": "52px"}, "layout": {"flex": "1", "width": "auto", "min_width": "0"}}


def advice(trial: Trial, trials: list[Trial]) -> list[str]:
    rivals = [t for t in trials if t.kind == FEWER_STEPS and t.denoiser_calls <= trial.denoiser_calls * 1.02]
    best = max(rivals, key=lambda rival: rival.psnr, default=None)
    if (
        best is None
        or trial.kind == FEWER_STEPS
        or best.psnr < trial.psnr - 0.5
        or "S" not in "".join(trial.results[0].masks)
    ):
        return []
    return [f"Simply asking for {best.steps:.0f} steps does as well or better: {best.psnr:.1f} dB with no cache."]


class Results:
    """Its methods run on the worker. Its own widgets ask for that through `redraw` and `choose`."""

    def __init__(self, study: Study, redraw: Callable[[], None], choose: Callable[[Trial], None]) -> None:
        self._study, self._listed = study, list[Trial]()
        self.trial: Trial | None = None
        self.previewing, self._quiet = False, Quiet()
        self.viewer, self.summary, self.notes = Viewer(), w.HTML(), w.HTML()
        self.frontier, self.trace, self.frames = w.HTML(layout=_HALF), w.HTML(layout=_HALF), w.HTML()
        self.sample = w.Dropdown(description="Sample", **_PICKER)
        self.worst = w.Button(
            description="Worst", tooltip="Show the sample with the lowest PSNR", layout={"width": "72px"}
        )
        self.trials = w.Dropdown(description="Trial", **_PICKER)
        metrics = [(metric_label(name), name) for name in ["psnr", *study.metrics]]
        self.metric = w.Dropdown(description="Axis", options=metrics, style=_PICKER["style"], layout={"width": "190px"})
        self.pictures = w.VBox([w.HBox([self.sample, self.worst]), self.viewer.view, self.frames])
        plots = w.HBox([self.frontier, self.trace], layout={"flex_flow": "row wrap"})
        self.history = w.VBox([self.notes, w.HBox([self.trials, self.metric]), plots])
        self.sample.observe(lambda _: self._quiet.on or redraw(), "index")
        self.metric.observe(lambda _: redraw(), "value")
        self.trials.observe(lambda change: self._quiet.on or choose(self._listed[change.new]), "index")
        self.worst.on_click(self._jump_to_worst)

    def _jump_to_worst(self, _: Any) -> None:
        if self.trial is not None:
            self.sample.index = self.trial.scores().index(self.trial.worst())

    def _fill(self, picker: Any, options: list[str], index: int | None) -> None:
        with self._quiet, picker.hold_sync():
            picker.options = options
            picker.index = index

    @property
    def call(self) -> int:
        """The place among the study's test calls of the sample on display."""
        if self.trial is None:
            return 0
        return self._study.test_calls.index(self.trial.samples[self.sample.index or 0].result.reference.call)

    def preview(self, trial: Trial, name: str) -> None:
        within = self.trial.samples[self.sample.index or 0].within if self.trial else 0
        self.previewing = True
        self.viewer.show(trial.samples[within], name)
        for stale in (self.summary, self.notes, self.frames):
            stale.add_class("holdover-stale")

    def show(self, trial: Trial | None) -> None:
        """The pictures and figures, which are quick. `draw` adds the plots."""
        self.trial, self.previewing = trial, False
        if trial is not None:
            options = [f"{s.psnr:.1f} dB · {textwrap.shorten(s.label, 70)}" for s in trial.samples]
            self._fill(
                self.sample,
                [f"#{n} · {text}" for n, text in enumerate(options, 1)],
                min(self.sample.index or 0, len(options) - 1),
            )
            self.viewer.show(trial.samples[self.sample.index], "Baseline" if trial.kind == FEWER_STEPS else "Cached")
            self.summary.value = markup.table(trial.summary())
            self.notes.value = markup.notes([*trial.notes, *advice(trial, self._study.trials)])
        for stale in (self.summary, self.notes, self.frames):
            stale.remove_class("holdover-stale")

    def draw(self) -> None:
        if not self.previewing:
            self.show(self.trial)
        self.draw_frontier()
        if self.trial is None:
            return
        sample = self.trial.samples[self.sample.index]
        trace = step_plots.cosine_trace(self.trial, self.sample.index, new_plot(4.6, 3.1).subplots())
        self.trace.value = inline(trace, f"Velocity cosines by step. {self.trial.steps:.3g} steps are computed.")
        if len(sample.psnr_by_frame) > 1:
            frames = step_plots.quality_by_frame(sample, new_plot(5.6, 1.15).subplots())
            self.frames.value = inline(frames, f"PSNR by frame, at lowest {min(sample.psnr_by_frame):.1f} dB")
        else:
            self.frames.value = ""

    def draw_frontier(self) -> None:
        self._listed = trials = self._study.trials
        labels = [f"#{n} · {t.speedup:.1f}x, {t.psnr:.1f} dB · {t.label}" for n, t in enumerate(trials, 1)]
        chosen = next((i for i, t in enumerate(trials) if self.trial and t.results is self.trial.results), None)
        self._fill(self.trials, labels, chosen)
        figure = step_plots.frontier(trials, self.metric.value, self.trial, new_plot(4.6, 3.1).subplots())
        self.frontier.value = inline(figure, f"{self.metric.label} against speed-up for {len(trials)} trials")

    def snapshot(self) -> Plot:
        """One picture of the tuner, for a notebook that is read without a kernel."""
        trial = self.trial or next(reversed(self._study.trials), None)
        figure = new_plot(9, 7 if trial else 0.6)
        if trial is None:
            figure.text(0.02, 0.4, "Holdover tuner. Run this cell to use it.")
            return figure
        figure.suptitle(
            f"Tuner (run the cell for its sliders): {trial.label}, {trial.speedup:.1f}x, {trial.psnr:.1f} dB",
            parse_math=False,
        )
        top, bottom = figure.subfigures(2, squeeze=False, height_ratios=[1.15, 1]).flat
        step_plots.comparison(trial, figure=top)
        left, right = bottom.subplots(1, 2)
        step_plots.frontier(self._study.trials, "psnr", trial, left)
        step_plots.cosine_trace(trial, 0, right)
        return figure
