"""`Tuner`: the widget. It turns events into jobs for the worker, and the jobs into results."""

import base64
from collections.abc import Callable
from typing import Any

import ipywidgets as w

from holdover.config import Config
from holdover.steps.plan import FittedPlan
from holdover.steps.policy import FixedMask, StepPolicy, VelocitySkip
from holdover.study.metrics import PSNR_CAP
from holdover.study.search import threshold_range
from holdover.study.study import Study
from holdover.study.trial import FEWER_STEPS, Trial
from holdover.ui.budgets_tab import BudgetsTab
from holdover.ui.controls import ROW, FieldControls, PlanControls, Quiet, Recipe, VelocityControls
from holdover.ui.export_tab import ExportTab
from holdover.ui.results import Results
from holdover.ui.worker import Worker

# The worker's lanes. Long work gives way to a redraw, and then goes on from what it had finished.
REDRAW, BUDGET, STEPS, RECORD, TIMING = range(5)
_STYLE = """<style>
.holdover-tuner { color: var(--jp-ui-font-color1); }
.holdover-tuner .widget-box { overflow: visible; }
.holdover-tuner .widget-html-content { min-width: 0; }
.holdover-tuner .widget-readout { min-width: 44px; }
.holdover-tuner td:first-child { white-space: nowrap; }
.holdover-stale { opacity: 0.4; }
</style>"""


class Tuner(w.VBox):
    """Sliders for a study's step policy and budgets, beside pictures and plots. All work runs in the background.

    `start` is the config or policy to open with. Without one, it opens on the study's latest trial, or on a plan.
    """

    def __init__(self, study: Study, start: Config | StepPolicy | None = None) -> None:
        if not isinstance(study, Study) or not isinstance(start, Config | StepPolicy | None):
            raise TypeError("Tuner takes a Study, and optionally a Config or a step policy to start from.")
        self.study, self.controls = study, dict[str, Any]()
        self._start = Config(steps=start) if isinstance(start, StepPolicy) else start
        self._base, self._quiet = (self._start or Config()).replace(steps=None, tuned=None), Quiet()
        self.worker = Worker(study.pipe, self._show_last)
        self.results = Results(study, lambda: self.worker.submit(self.results.draw, REDRAW), self._choose)
        self.budgets = BudgetsTab(self._base, lambda: self.worker.submit(self.budgets.draw, BUDGET))
        self.export = ExportTab(lambda: self.config, self.load, self.worker.showing_errors)
        self.policy = w.Dropdown(description="Policy", disabled=True, **ROW)
        self.target = w.BoundedFloatText(
            35, min=1, max=PSNR_CAP, step=1, description="PSNR (dB)", **ROW | {"layout": {"width": "170px"}}
        )
        self.find = w.Button(
            description="Find fastest",
            tooltip="Find the fastest setting at this quality",
            layout={"flex": "1", "width": "auto"},
        )
        self.sweep = w.Button(description="Sweep", tooltip="Try this policy across its range", layout={"width": "auto"})
        self._sliders = w.VBox()
        left = [self.policy, self._sliders, w.HBox([self.target, self.find]), self.sweep, self.results.summary]
        self.results.pictures.layout = w.Layout(flex="3 1 380px", min_width="0")
        top = w.HBox(
            [
                w.VBox(left, layout={"flex": "1 1 320px", "max_width": "420px", "margin": "0 14px 0 0"}),
                self.results.pictures,
            ]
        )
        top.layout.flex_flow = "row wrap"
        pages = [w.VBox([top, self.results.history]), self.budgets.view, self.export.view]
        self.tabs = w.Tab(pages, titles=["Steps", "Budgets", "Export"])
        super().__init__(
            [w.HTML(_STYLE, layout={"display": "none"}), self.worker.view, self.tabs], layout={"max_width": "1200px"}
        )
        self.add_class("holdover-tuner")
        self.policy.observe(self._changed, "value")
        self.find.on_click(lambda _: self._submit(self._find))
        self.sweep.on_click(lambda _: self._submit(self._sweep))
        self.tabs.observe(lambda _: self._tab_opened(), "selected_index")
        self._submit(self._open)

    @property
    def trial(self) -> Trial | None:
        """The trial on display."""
        return self.results.trial

    @property
    def config(self) -> Config:
        """The config on display, with the budgets of the sliders."""
        if self.trial is None or self.results.previewing:
            raise ValueError("No finished trial is on display yet. Wait for this one, or cancel it.")
        return self.budgets.apply(self.trial.config, self._base)

    def wait(self, timeout: float | None = None) -> "Tuner":
        """Block until the background work ends, and raise its error if it failed."""
        self.worker.wait(timeout)
        return self

    def load(self, config: Config) -> None:
        """Put a config's settings on the sliders, and score it."""
        self._base = config.replace(steps=None, tuned=None)
        self.budgets.restore(config)
        self._submit(lambda: self._try(config.steps, restore=True))

    def close(self) -> None:
        if hasattr(self, "worker"):
            self.worker.cancel()
        super().close()

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, Any]:
        picture = base64.b64encode(self.results.snapshot()._repr_png_()).decode()
        return {**super()._repr_mimebundle_(**kwargs), "text/plain": f"Tuner({self.study!r})", "image/png": picture}

    # Events, on the kernel's thread

    def _submit(self, job: Callable[[], object], lane: int = STEPS) -> None:
        def work() -> None:
            with self.study.working():
                self._build_controls()
                job()

        self.worker.submit(work, lane)

    def _changed(self, _: Any = None) -> None:
        if not self._quiet.on:
            controls = self.controls[self.policy.value]
            self._sliders.children = [controls.view]
            self._submit(lambda: self._try(controls.recipe()))

    def _choose(self, trial: Trial) -> None:
        self._submit(lambda: self._settle(trial, restore=True))

    def _tab_opened(self) -> None:
        self.export.refresh()
        if self.tabs.selected_index == 1:
            self._submit(self._record, RECORD)

    # Jobs, on the worker

    def _build_controls(self) -> None:
        if self.controls:
            return
        steps = self.study.steps
        self.controls = {
            "FittedPlan": PlanControls(steps, self.study.chunked, self._changed),
            "VelocitySkip": VelocityControls(threshold_range(self.study.cosines), steps, self._changed),
            "FixedMask": FieldControls(FixedMask.even(max(1, steps // 3), steps), steps, self._changed),
        }
        for name, kind in StepPolicy.kinds.items():
            if name not in self.controls and not any(field.is_required() for field in kind.model_fields.values()):
                self.controls[name] = FieldControls(kind(), steps, self._changed)
        self._restore(None)

    def _restore(self, policy: StepPolicy | None) -> None:
        name = type(policy).__name__ if policy else self.policy.value or "FittedPlan"
        with self._quiet:
            if policy is not None:
                if name not in self.controls:
                    self.controls[name] = FieldControls(policy, self.study.steps, self._changed)
                self.controls[name].restore(policy)
            self.policy.options, self.policy.disabled = list(self.controls), False
            self.policy.value, self._sliders.children = name, [self.controls[name].view]

    def _open(self) -> None:
        earlier = [trial for trial in self.study.trials if trial.setting and trial.setting.config.steps]
        if self._start is not None and self._start.steps is not None:
            self._try(self._start.steps, restore=True)
        elif earlier:
            self._settle(earlier[-1], restore=True)
        else:
            self._try(self.controls["FittedPlan"].recipe())

    def _with(self, policy: StepPolicy | None) -> Config:
        return self._base.replace(steps=policy)

    def _try(self, recipe: Recipe | None, restore: bool = False) -> None:
        study = self.study
        if isinstance(recipe, tuple):
            if not study.has_plan(*recipe):
                self.results.preview(
                    study.preview(self._with(study.fit(*recipe, draft=True)), self.results.call), "Draft"
                )
            recipe = study.fit(*recipe)
        if restore:
            self._restore(recipe)
        config = self._with(recipe)
        if not any(trial.setting and trial.setting.config == config for trial in study.trials):
            self.results.preview(study.preview(config, self.results.call), "Cached")
        self._settle(study.evaluate(config, timed=False))

    def _show(self, trial: Trial | None) -> None:
        self.results.show(trial)
        self.export.refresh()
        self.worker.check()
        self.results.draw()

    def _show_last(self) -> None:
        self.results.show(self.trial)
        self.export.refresh()

    def _settle(self, trial: Trial, restore: bool = False) -> None:
        if restore and trial.setting is not None:
            self._restore(trial.setting.config.steps)
        self._show(trial)
        self._submit(self._confirm, TIMING)

    def _baseline(self, trial: Trial) -> None:
        if trial.kind != FEWER_STEPS and trial.steps < self.study.steps - 1 and self.study.can_shorten:
            self.study.fewer_steps(max(1, round(trial.steps)), timed=False)

    def _confirm(self) -> None:
        """Once a choice has settled: what fewer steps would give, and its real time."""
        trial = self.trial
        if trial is None or self.results.previewing or trial.setting is None or trial.kind == FEWER_STEPS:
            return
        known = len(self.study.trials)
        self._baseline(trial)
        if len(self.study.trials) > known:
            self._show(trial)
        if not trial.timed:
            self._show(self.study.evaluate(trial.setting.config))

    def _sweep(self) -> None:
        for recipe in self.controls[self.policy.value].sweep():
            policy = self.study.fit(*recipe) if isinstance(recipe, tuple) else recipe
            self._baseline(self.study.evaluate(self._with(policy), timed=False))
            self.results.draw_frontier()
        self._try(self.controls[self.policy.value].recipe())

    def _find(self) -> None:
        kind = VelocitySkip if self.policy.value == "VelocitySkip" else FittedPlan
        self._settle(self.study.tune(psnr=self.target.value, policy=kind, config=self._base), restore=True)

    def _record(self) -> None:
        config = self._with(self.trial.setting.config.steps if self.trial and self.trial.setting else None)
        if self.budgets.recorded != config:
            self.budgets.show(self.study.workloads(config))
            self.budgets.recorded = config
