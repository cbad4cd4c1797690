"""A slider for each exact cache's budget, beside what that budget buys."""

import math
from collections.abc import Callable

import ipywidgets as w
from traitlets import Bunch

from holdover import markup
from holdover.config import Config
from holdover.plots.caches import budget_curves
from holdover.plots.drawing import inline
from holdover.settings import MIB
from holdover.study.workload import Workload
from holdover.ui.widgets import Quiet, WidgetGroup

TITLES = {
    "cross_attention": "Cross-attention K/V",
    "projections": "Projections",
    "encoders": "Encoder outputs",
    "prefix": "Prefix blocks",
}
_INTRO = (
    "The study's calls are recorded once under the current steps, then replayed twice over through the real "
    "store. Leave room for longer prompts and larger batches."
)


def budgets_of(config: Config) -> dict[str, int]:
    """The budget of each cache that is on."""
    caches = {name: getattr(config, name) for name in TITLES}
    return {name: cache.budget for name, cache in caches.items() if cache is not None}


class Budget:
    """`bytes` is exact. The slider is logarithmic, and sets it only when moved."""

    def __init__(self, widgets: WidgetGroup, name: str, budget: int, changed: Callable[[], None]) -> None:
        self.widgets = widgets
        self.name = name
        self.bytes = budget
        self.workload: Workload | None = None
        self._changed = changed
        self._quiet = Quiet()
        self._drawn: tuple[int, int] | None = None  # the workload's id, and the budget

        self.slider = widgets.make(
            w.FloatLogSlider,
            description=TITLES[name],
            base=2,
            min=0,
            max=14,
            step=0.1,
            readout=False,
            continuous_update=False,
            style={"description_width": "130px"},
            layout={"flex": "1", "width": "auto"},
        )
        self.readout = widgets.make(w.Label, layout={"width": "80px"})
        self.smallest = widgets.make(
            w.Button, description="Smallest with every hit", disabled=True, layout={"width": "180px"}
        )
        self.text = widgets.make(w.HTML)
        self.plot = widgets.make(w.HTML)
        slider_row = widgets.make(w.HBox, [self.slider, self.readout, self.smallest])
        self.view = widgets.make(w.VBox, [slider_row, self.text, self.plot], layout={"margin": "0 0 14px 0"})
        self.place_slider()
        self.slider.observe(self._slid, "value")
        self.smallest.on_click(self._take_smallest)

    def _slid(self, change: Bunch) -> None:
        if not self._quiet.on:
            self._set(round(change.new * MIB))

    def _take_smallest(self, _: w.Button) -> None:
        if self.workload is not None:
            self._set(self.workload.enough)

    def _set(self, budget: int) -> None:
        self.bytes = budget
        self.place_slider()
        self._changed()

    def place_slider(self) -> None:
        """Move it to `bytes`, in a range that also covers what the workload needs."""
        position = max(1, self.bytes)
        in_range = [position]
        if self.workload is not None:
            in_range.append(self.workload.enough // 32 + 1)
            in_range.append(self.workload.enough * 2 + 1)
        lowest_power = math.floor(math.log2(min(in_range) / MIB))
        highest_power = math.ceil(math.log2(max(in_range) / MIB))
        with self._quiet:
            self.slider.min = min(self.slider.min, lowest_power)
            self.slider.max = max(self.slider.max, highest_power)
            self.slider.value = position / MIB
            self.readout.value = markup.size(self.bytes)

    def draw(self) -> None:
        workload = self.workload
        if workload is None or self._drawn == (id(workload), self.bytes):
            return
        self._drawn = (id(workload), self.bytes)
        self.smallest.disabled = workload.unlimited.hits == 0
        reasons = markup.notes([f"Stepped aside: {reason}." for reason in workload.reasons], "info")
        if not workload.lookups:
            self.text.value = reasons or "These calls make no lookups."
            self.plot.value = ""
            return
        outcome = workload.replay(self.bytes)
        figures = f"{outcome.hit_rate:.1%} of lookups hit, {markup.size(outcome.bytes)} is held"
        saving = f"{outcome.seconds_saved * 1000:.3g} ms of computing is saved a call"
        self.text.value = f"{reasons}{figures}, and {saving}."
        curves = budget_curves(workload, self.bytes)
        self.plot.value = inline(curves, f"{TITLES[self.name]} against budget. {figures}")


class BudgetsTab:
    def __init__(self, widgets: WidgetGroup, config: Config, changed: Callable[[], None]) -> None:
        self._widgets = widgets
        self._changed = changed
        self.budgets: dict[str, Budget] = {}
        self.recorded: Config | None = None  # what the workloads on display were recorded under
        self._intro = widgets.make(w.HTML, markup.notes([_INTRO], "info"))
        self.view = widgets.make(w.VBox)
        self.restore(config)

    def restore(self, config: Config) -> None:
        rows = {}
        for name, budget in budgets_of(config).items():
            rows[name] = Budget(self._widgets.subgroup(), name, budget, self._changed)
        replaced = self.budgets
        self.budgets = rows
        self.recorded = None
        self.view.children = [self._intro, *(row.view for row in rows.values())]
        for row in replaced.values():
            row.widgets.close()

    def show(self, workloads: dict[str, Workload]) -> None:
        for name, budget in self.budgets.items():
            budget.workload = workloads.get(name)
            budget.place_slider()
        self.draw()

    def draw(self) -> None:
        for budget in self.budgets.values():
            budget.draw()

    def apply(self, config: Config, base: Config) -> Config:
        """`config` with the caches of `base` and the sliders' budgets."""
        caches = {name: getattr(base, name) for name in TITLES}
        for name, budget in self.budgets.items():
            caches[name] = caches[name].model_copy(update={"budget": budget.bytes})
        applied = config.replace(**caches, on_mismatch=base.on_mismatch)
        same_caches = all(getattr(config, name) == cache for name, cache in caches.items())
        if config.tuned is None or same_caches:
            return applied
        renamed = {"speedup": "estimated_speedup"}  # the time was measured under other budgets
        measured = {renamed.get(name, name): value for name, value in config.tuned.measured.items()}
        return applied.replace(tuned=config.tuned.model_copy(update={"measured": measured}))
