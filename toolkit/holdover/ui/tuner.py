"""`Tuner`: the widget. It lays out the parts, and is what a notebook's code talks to."""

import warnings
from typing import Any, Self

import ipywidgets as w

from holdover import markup
from holdover.config import Config
from holdover.plots.caches import TITLES
from holdover.plots.drawing import Plot
from holdover.steps.policy import StepPolicy
from holdover.study.gauges import new_bar
from holdover.study.study import Study
from holdover.study.trial import Trial
from holdover.ui.actions import Actions
from holdover.ui.banner import Banner, recording_notice, result_notice
from holdover.ui.budgets import BudgetRow
from holdover.ui.cells import CellOutput
from holdover.ui.export_tab import ExportTab
from holdover.ui.gallery import Gallery
from holdover.ui.picker import PolicyPicker
from holdover.ui.results import Results, snapshot
from holdover.ui.search_controls import SearchControls
from holdover.ui.widgets import TunerClosed

_TABS = ("Steps", "Budgets", "Export")
_WRAPPING = {"flex_flow": "row wrap", "grid_gap": "0 14px"}
_ABOUT_BUDGETS = (
    "A budget is the most memory that a cache may hold. The curves replay the study's calls twice over, under the "
    "steps on display. Leave room for longer prompts and larger batches."
)


class _Parts:
    """Each can lead to the pipeline, so a closed tuner drops them: a notebook's output history keeps the tuner."""

    def __init__(self, study: Study, start: Config | None) -> None:
        self.study = study
        self.actions = actions = Actions(study, start)
        screen = actions.screen
        self.worker = actions.worker
        self.banner = Banner(screen, result_notice, actions.run_again)
        self.picker = PolicyPicker(actions)
        self.policy = self.picker.dropdown
        self.controls = self.picker.controls
        self.search = SearchControls(actions, self.picker)
        self.gallery = Gallery(screen, actions.look_at)
        self.results = Results(actions, ["psnr", *study.metrics])
        self.recording = Banner(screen, recording_notice, actions.record)
        self.budgets = {name: BudgetRow(screen, name, actions.record) for name in TITLES}
        self.export = ExportTab(actions, study)
        screen.views += [self.banner, self.picker, self.search, self.gallery, self.results]
        screen.views += [self.recording, *self.budgets.values(), self.export]
        self.tabs = screen.widgets.make(w.Tab, [self._steps_tab(), self._budgets_tab(), self.export.view], titles=_TABS)
        screen.on_move(self.tabs, self._open_tab, "selected_index")

    def _steps_tab(self) -> w.VBox:
        make = self.actions.screen.widgets.make
        results = self.results
        narrow = {"flex": "1 1 290px", "min_width": "0", "max_width": "440px"}
        settings = make(w.VBox, [self.picker.view, self.search.view], layout=narrow)
        top = make(w.HBox, [settings, results.overview], layout=_WRAPPING)
        middle = make(w.HBox, [self.gallery.view, results.summary], layout=_WRAPPING)
        return make(w.VBox, [top, results.trials, results.notes, middle, results.details])

    def _budgets_tab(self) -> w.VBox:
        make = self.actions.screen.widgets.make
        about = make(w.HTML, markup.hint(_ABOUT_BUDGETS))
        return make(w.VBox, [about, self.recording.view, *(row.view for row in self.budgets.values())])

    def _open_tab(self, index: int) -> None:
        self.actions.screen.update(tab=_TABS[index])
        self.actions.look_around()
        self.actions.record()


class Tuner(CellOutput):
    """Sliders for a study's step policy and budgets, beside pictures and plots. All work runs in the background.

    `start` is the config or policy to open with. Without one, it opens on the study's latest trial, or on a plan.
    """

    _parts: _Parts | None = None
    _part_names: frozenset[str] = frozenset()

    def __init__(self, study: Study, start: Config | StepPolicy | None = None) -> None:
        if not isinstance(study, Study) or not isinstance(start, Config | StepPolicy | None):
            raise TypeError("Tuner takes a Study, and optionally a Config or a step policy to start from.")
        for other in self._open:
            if isinstance(other, Tuner) and other.study.pipe is study.pipe:
                other.worker.cancel()  # it would hold up this one, and spoil its timings
        parts = _Parts(study, Config(steps=start) if isinstance(start, StepPolicy) else start)
        self._parts = parts
        self._part_names = frozenset(vars(parts))
        super().__init__(parts.actions.screen, [parts.worker.view, parts.banner.view, parts.tabs])
        self._listen("pre_run_cell", self._before_cell)
        self._listen("post_run_cell", self._after_cell)
        parts.actions.open()
        parts.worker.works_for_code = True

    def _before_cell(self, info: Any) -> None:
        self.worker.forget_error()
        if info.cell_id is not None and info.cell_id == self._made_in.cell:
            self.worker.cancel()

    def _after_cell(self, _: object) -> None:
        if self._is_open:
            self.actions.look_around()

    @property
    def trial(self) -> Trial | None:
        """The trial on display."""
        return self.actions.screen.state.trial

    @property
    def config(self) -> Config:
        """The config on display, with the budgets of the sliders."""
        self.actions.look_around()
        state = self.actions.screen.state
        config = state.config
        if state.why_stale is not None:
            warnings.warn(f"Holdover: {state.why_stale} The config records the earlier one.", stacklevel=2)
        return config

    def wait(self, timeout: float | None = None) -> Self:
        """Block until the background work ends, and raise its error if it failed. An interrupt cancels the work."""
        bar = new_bar()
        try:
            self.worker.wait(timeout, bar if self.study.shows_progress else None)
        except KeyboardInterrupt:
            self.worker.cancel()
            raise
        finally:
            bar.end()
        return self

    def load(self, config: Config) -> None:
        """Put a config's settings on the sliders, and score it."""
        if not isinstance(config, Config):
            raise TypeError(f"Expected a Config, got {type(config).__name__}. Use Config.load(path) for a file.")
        self.actions.load(config)
        self.worker.works_for_code = True

    def is_of(self, study: Study) -> bool:
        return self._is_open and self.study is study

    def _stop(self) -> None:
        worker = self.worker
        self._parts = None
        worker.close()

    def _still(self) -> Plot:
        return snapshot(self._screen.state)

    def __getattr__(self, name: str) -> Any:
        if name not in self._part_names:
            return super().__getattribute__(name)  # raises the usual error
        if self._parts is None:
            raise TunerClosed
        return getattr(self._parts, name)

    def __repr__(self) -> str:
        return f"Tuner({self.study!r})" if self._is_open else "Tuner(closed)"
