"""A slider for each exact cache's budget, beside what that budget buys."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import ipywidgets as w

from holdover import markup
from holdover.config import Config
from holdover.plots.caches import TITLES, budget_curves, draw_budget_curves
from holdover.plots.drawing import Plot, inline, new_plot
from holdover.settings import read_size
from holdover.study.workload import REACH, Workload, replay_curves
from holdover.ui.cells import CellOutput
from holdover.ui.errors import describe
from holdover.ui.screen import Panel, Screen
from holdover.ui.state import Recording, State, with_cache
from holdover.ui.widgets import set_visible

_ABOUT = {
    "cross_attention": "Projects the prompt once, not at every step.",
    "projections": "Computes each timestep's projections once, for all requests.",
    "encoders": "Encodes a repeated prompt or image once.",
    "prefix": "Resumes a causal text encoder after a repeated system prompt. It changes rounding.",
}
_PERCENT = 100  # the slider's place for the smallest budget that gets every hit


class _Override(NamedTuple):
    """The setting that makes a cache act where it would not pay."""

    field: str
    on: object


_OVERRIDES = {"cross_attention": _Override("always", True), "projections": _Override("min_weight_bytes", 0)}


class BudgetRow:
    """`switched` hears of changes that call for a new recording. Without it, only the budget can be changed."""

    def __init__(self, screen: Screen, name: str, switched: Callable[[], None] | None = None) -> None:
        self._screen = screen
        self._name = name
        self._switched = switched
        self._latest = getattr(screen.state.caches, name) or True  # for when it is switched on again
        widgets = screen.widgets

        self.is_on = widgets.make(
            w.Checkbox,
            description=TITLES[name],
            tooltip="Whether the config uses this cache",
            indent=False,
            disabled=switched is None,
            layout={"width": "170px", "flex": "none"},
        )
        about = widgets.make(w.HTML, markup.hint(_ABOUT[name]), layout={"flex": "1", "min_width": "0"})
        self.always = widgets.make(
            w.Checkbox,
            description="Even if small",
            tooltip="Cache even where a lookup would cost more than it saves",
            indent=False,
            layout={"width": "120px", "flex": "none"},
        )
        self.slider = widgets.make(
            w.IntSlider,
            description="Budget",
            tooltip="From nothing to a quarter more than these calls can use. Type any other size in the box",
            max=round(REACH * _PERCENT),
            readout=False,
            continuous_update=False,
            style={"description_width": "52px"},
            layout={"flex": "1", "width": "auto"},
        )
        self.size = widgets.make(
            w.Text, tooltip="A size, such as 256 MiB or 1.5 GB", continuous_update=False, layout={"width": "100px"}
        )
        self.smallest = widgets.make(
            w.Button,
            description="Smallest with every hit",
            tooltip="The least that loses no hit on these calls",
            layout={"width": "170px", "flex": "none"},
        )
        self.text = widgets.make(w.HTML)
        self.plot = widgets.make(w.HTML)
        outcome = widgets.make(w.VBox, [self.text, self.plot])
        self._body = widgets.make(w.VBox, [widgets.make(w.HBox, [self.slider, self.size, self.smallest]), outcome])
        heading = widgets.make(w.HBox, [self.is_on, about, self.always], layout={"align_items": "center"})
        self.view = widgets.make(w.VBox, [heading, self._body], layout={"margin": "0 0 12px 0"})

        screen.on_move(self.is_on, self._switch)
        screen.on_move(self.always, self._override)
        screen.on_move(self.slider, self._slide)
        screen.on_move(self.size, lambda text: self._set(read_size(text)))
        screen.on_click(self.smallest, lambda: self._slide(_PERCENT))
        screen.panels.append(Panel(outcome, self._select, self._render, lambda state: not state.is_recording_current))

    def _workload(self, state: State) -> Workload | None:
        return None if state.recording is None else state.recording.workloads.get(self._name)

    def _enough(self, state: State) -> int:
        workload = self._workload(state)
        return 0 if workload is None else workload.enough

    def _set(self, budget: int) -> None:
        self._screen.change(caches=with_cache(self._screen.state.caches, self._name, budget=budget))

    def _slide(self, percent: int) -> None:
        self._set(math.ceil(self._enough(self._screen.state) * percent / _PERCENT))

    def _reconfigure(self, caches: Config) -> None:
        self._screen.change(caches=caches)
        if self._switched is not None:
            self._switched()

    def _switch(self, is_on: bool) -> None:
        self._reconfigure(self._screen.state.caches.replace(**{self._name: self._latest if is_on else None}))

    def _override(self, is_on: bool) -> None:
        caches = self._screen.state.caches
        field, on = _OVERRIDES[self._name]
        off = type(getattr(caches, self._name)).model_fields[field].default
        self._reconfigure(with_cache(caches, self._name, **{field: on if is_on else off}))

    def draw(self, state: State) -> None:
        cache = getattr(state.caches, self._name)
        override = _OVERRIDES.get(self._name)
        self.is_on.value = cache is not None
        set_visible(self._body, cache is not None)
        set_visible(self.always, cache is not None and override is not None and self._switched is not None)
        if cache is None:
            return
        self._latest = cache
        self.always.value = override is not None and getattr(cache, override.field) == override.on
        self.size.value = markup.size(cache.budget)
        enough = self._enough(state)
        self.slider.value = cache.budget * _PERCENT // enough if enough else self.slider.max
        self.slider.disabled = not enough
        self.smallest.disabled = not (enough and state.is_recording_current)

    def _select(self, state: State) -> tuple[Workload | None, int]:
        cache = getattr(state.caches, self._name)
        workload = self._workload(state)
        return (None, 0) if cache is None or workload is None else (workload, cache.budget)

    def _explain(self, reason: str) -> str:
        cause, _, setting = reason.partition(" (see ")
        has_switch = self._switched is not None and self._name in _OVERRIDES and _OVERRIDES[self._name].field in setting
        return f"Stepped aside: {cause}. “Even if small” overrides that." if has_switch else f"Stepped aside: {reason}."

    def _render(self, workload: Workload | None, budget: int) -> None:
        reasons = [] if workload is None else list(map(self._explain, workload.reasons))
        set_visible(self.plot, workload is not None and workload.lookups > 0)
        if workload is None or not workload.lookups:
            nothing = [] if workload is None else ["These calls make no lookups."]
            self.text.value = markup.notes(reasons or nothing, "info")
            return
        outcome = workload.replay(budget)
        figures = f"{outcome.hit_rate:.1%} of lookups hit, {markup.size(outcome.bytes)} is held"
        saving = f"{outcome.seconds_saved * 1000:.3g} ms of computing is saved a call"
        self.text.value = f"{markup.notes(reasons, 'info')}{figures}, and {saving}."
        curves = budget_curves(workload, budget, title="")
        self.plot.value = inline(curves, f"{TITLES[self._name]} against budget. {figures}")


class Budgets(CellOutput):
    """Budget sliders for the workloads from `record` or `Study.workloads`, and the config that they ran under."""

    def __init__(self, workloads: Mapping[str, Workload], config: Config | None = None) -> None:
        config = Config() if config is None else config
        is_recording = isinstance(workloads, Mapping) and all(isinstance(each, Workload) for each in workloads.values())
        if not (is_recording and workloads and isinstance(config, Config)):
            raise TypeError("Budgets takes workloads by the name of their cache, as `record` gives them, and a Config.")
        for name in workloads:
            if name not in TITLES or getattr(config, name) is None:
                raise ValueError(
                    f"The config has no cache {name!r}. Pass the one that the workloads were recorded with."
                )
        replay_curves(workloads.values())
        screen = Screen(State(config, recording=Recording(None, dict(workloads))), self._paint, self._report)
        self.rows = {name: BudgetRow(screen, name) for name in workloads}
        self.message = screen.widgets.make(w.HTML)
        super().__init__(screen, [*(row.view for row in self.rows.values()), self.message])
        screen.views += self.rows.values()
        screen.change()

    def _paint(self) -> None:
        self._screen.paint()

    def _report(self, error: Exception | None) -> None:
        self.message.value = markup.notes([] if error is None else [describe(error)], "error")

    @property
    def config(self) -> Config:
        """The config, with the budgets on display."""
        return self._screen.state.caches

    def _still(self) -> Plot:
        recording = self._screen.state.recording
        assert recording is not None
        used = {name: workload for name, workload in recording.workloads.items() if workload.lookups}
        figure = new_plot(9, 0.4 + 2.7 * len(used))
        figure.suptitle("Run the cell for its sliders", fontsize=10)
        parts = figure.subfigures(max(1, len(used)), squeeze=False).flat
        for part, (name, workload) in zip(parts, used.items(), strict=False):
            draw_budget_curves(part, workload, getattr(self.config, name).budget, title=TITLES[name])
        return figure

    def __repr__(self) -> str:
        sizes = [f"{name}: {markup.size(getattr(self.config, name).budget)}" for name in self.rows]
        return f"Budgets({', '.join(sizes)})"
