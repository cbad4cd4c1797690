"""The figures of the trial on display, and the plots of every trial so far."""

from collections.abc import Sequence
from typing import Literal

import ipywidgets as w

from holdover import markup, plots
from holdover.plots.drawing import Plot, inline, new_axes, new_plot
from holdover.plots.fonts import legible
from holdover.steps.velocity import VelocitySkip
from holdover.study.metrics import metric_label
from holdover.study.naming import FEWER_STEPS
from holdover.study.targets import as_arguments
from holdover.study.trial import Trial
from holdover.study.verdicts import Target, Verdict, best_for, describe_target, verdict
from holdover.ui.actions import Actions
from holdover.ui.screen import Panel, set_stale
from holdover.ui.state import Listing, Shown, State
from holdover.ui.widgets import set_options, set_visible

_HALF = {"flex": "1 1 300px", "min_width": "0", "max_width": "560px"}
_SMALL = _HALF | {"max_width": "440px"}
_DETAIL = (4, 2.7)  # inches
_A_LEGEND_ENTRY = 0.09  # inches, in two columns
_LIST_STYLE = {"description_width": "44px"}
_LIST_LAYOUT = {"flex": "1", "width": "auto", "min_width": "0"}
_COSTS = [("against speed-up", "speedup"), ("against work", "work")]
_COST_TIP = "Work counts the arithmetic that ran, so it does not vary with the machine's load"
_TRIAL_TIP = "Every setting tried so far. Choose one to go back to it. A star marks the best for the target"
_VERDICTS = {
    Verdict.MISSED: "Not met",
    Verdict.LIKELY: "Met on these samples, but not surely on new ones",
    Verdict.MET: "Met",
}


def advice(trial: Trial, trials: Sequence[Trial]) -> list[str]:
    """Says so if a baseline of no greater cost is as good."""
    if trial.kind == FEWER_STEPS or not trial.has_skipped:
        return []
    baselines = [other for other in trials if other.kind == FEWER_STEPS]
    rivals = [baseline for baseline in baselines if baseline.work <= trial.work * 1.02]
    best = max(rivals, key=lambda rival: rival.psnr, default=None)
    if best is None or best.psnr < trial.psnr - 0.5:
        return []
    how = "better" if best.psnr > trial.psnr + 0.5 else "about as well"
    return [f"Fewer steps do {how} with no cache: {best.psnr:.1f} dB from “{best.label}”."]


def snapshot(state: State) -> Plot:
    shown = state.scored
    if shown is None:
        figure = new_plot(9, 0.6)
        figure.text(0.02, 0.4, "Holdover tuner. Run this cell to use it.")
        return figure
    trial = shown.trial
    figure = new_plot(9, 7.4)
    title = f"Tuner (run the cell for its sliders): {trial.label}, {trial.speedup:.1f}x, {trial.psnr:.1f} dB"
    legible(figure.suptitle(title))
    top, bottom = figure.subfigures(2, squeeze=False).flat
    plots.comparison(trial, figure=top)
    left, right = bottom.subplots(1, 2)
    plots.frontier(state.listing.trials, "psnr", trial, left, state.cost, as_arguments(state.target))
    plots.cosine_trace(trial, shown.index, right)
    return figure


class Results:
    def __init__(self, actions: Actions, metrics: Sequence[str]) -> None:
        screen = actions.screen
        widgets = screen.widgets
        self._shows: object = None

        self.frontier = widgets.make(w.HTML)
        self.metric = widgets.make(
            w.Dropdown,
            description="Plot",
            tooltip="The measure of quality to plot",
            options=[(metric_label(name), name) for name in metrics],
            style=_LIST_STYLE,
            layout=_LIST_LAYOUT,
        )
        self.cost = widgets.make(w.Dropdown, options=_COSTS, tooltip=_COST_TIP, layout=_LIST_LAYOUT)
        axis_row = widgets.make(w.HBox, [self.metric, self.cost])
        self.overview = widgets.make(w.VBox, [axis_row, self.frontier], layout=_HALF)

        self.trials = widgets.make(
            w.Dropdown, description="Trial", tooltip=_TRIAL_TIP, style=_LIST_STYLE, layout={"width": "auto"}
        )
        self.summary = widgets.make(w.HTML, layout={"flex": "2 1 280px", "min_width": "0"})
        self.notes = widgets.make(w.HTML)
        self.trace = widgets.make(w.HTML, layout=_SMALL)
        self.frames = widgets.make(w.HTML, layout=_SMALL)
        self.learning = widgets.make(w.HTML, layout=_SMALL)
        self.details = widgets.make(w.HBox, [self.trace, self.frames, self.learning], layout={"flex_flow": "row wrap"})

        screen.on_move(self.trials, lambda index: actions.choose(screen.state.listing.trials[index]), "index")
        screen.on_move(self.metric, lambda metric: screen.change(metric=metric))
        screen.on_move(self.cost, lambda cost: screen.change(cost=cost))
        screen.panels += [
            Panel(
                self.frontier,
                lambda state: (state.listing, state.metric, state.cost, state.target),
                self._plot_frontier,
            ),
            Panel(self.trace, lambda state: (state.scored,), self._plot_trace),
            Panel(self.frames, lambda state: (state.scored,), self._plot_frames),
            Panel(self.learning, lambda state: (state.trial,), self._plot_learning),
        ]

    def draw(self, state: State) -> None:
        self.metric.value = state.metric
        self.cost.value = state.cost
        shows = (state.trial, state.trials, state.target, state.is_of_older_code)
        if shows != self._shows:
            self._shows = shows
            self._write(state)
        if not state.is_working:  # a choice may have been cancelled
            self.trials.index = state.listing.chosen
        self._place_trace(state)
        set_visible(self.notes, bool(self.notes.value))
        for text in (self.summary, self.notes, self.trials):
            set_stale(text, state.is_stale)

    def _place_trace(self, state: State) -> None:
        """Thresholds are drawn on it, so it goes beside their sliders."""
        is_beside = isinstance(state.setting, VelocitySkip)
        above = [self.trace] if is_beside else []
        below = [] if is_beside else [self.trace]
        self.overview.children = [*self.overview.children[:2], *above]
        self.details.children = [*below, self.frames, self.learning]
        self.trace.layout.flex = "none" if is_beside else _HALF["flex"]

    def _write(self, state: State) -> None:
        trials, chosen = state.listing
        best = best_for(trials, state.target)
        labels = [
            f"{'★ ' * (trial is best)}#{number} · {trial.speedup:.1f}x, {trial.psnr:.1f} dB · {trial.label}"
            for number, trial in enumerate(trials, 1)
        ]
        set_options(self.trials, labels, chosen)
        trial = state.trial
        if trial is not None:
            target = ("Target", f"{_VERDICTS[verdict(trial, state.target)]}: {describe_target(state.target)}")
            self.summary.value = markup.table([target, *trial.summary()])
            self.notes.value = markup.notes([*trial.notes, *advice(trial, state.trials)])

    def _plot_frontier(self, listing: Listing, metric: str, cost: Literal["speedup", "work"], target: Target) -> None:
        trials, index = listing
        if not trials:
            self.frontier.value = markup.hint("Quality against speed will be plotted here.")
            return
        chosen = None if index is None else trials[index]
        kinds = len({(trial.kind, trial.outdated) for trial in trials})
        axes = new_axes(3.8, 3.3 + _A_LEGEND_ENTRY * kinds)
        figure = plots.frontier(trials, metric, chosen, axes, cost, as_arguments(target))
        against = {value: label for label, value in _COSTS}[cost]
        self.frontier.value = inline(figure, f"{metric_label(metric)} {against} for {len(trials)} trials")

    def _plot_trace(self, shown: Shown | None) -> None:
        if shown is not None:
            figure = plots.cosine_trace(shown.trial, shown.index, new_axes(*_DETAIL))
            self.trace.value = inline(figure, f"Velocity cosines by step. {shown.trial.steps:.3g} steps are computed.")

    def _plot_frames(self, shown: Shown | None) -> None:
        scores = [] if shown is None else shown.sample.psnr_by_frame
        set_visible(self.frames, len(scores) > 1)
        if shown is not None and len(scores) > 1:
            figure = plots.quality_by_frame(shown.sample, new_axes(*_DETAIL))
            self.frames.value = inline(figure, f"PSNR by frame, at lowest {min(scores):.1f} dB")

    def _plot_learning(self, trial: Trial | None) -> None:
        set_visible(self.learning, trial is not None and trial.training is not None)
        if trial is not None and trial.training is not None:
            self.learning.value = inline(plots.learning_curve(trial, new_axes(*_DETAIL)), "PSNR against training time")
