"""A slider for each exact cache's budget, beside what that budget buys."""

import math
from collections.abc import Callable
from typing import Any

import ipywidgets as w

from holdover import markup
from holdover.config import Config
from holdover.exact.cache import MIB
from holdover.plots.caches import budget_curves
from holdover.plots.drawing import inline
from holdover.study.workload import Workload
from holdover.ui.controls import Quiet

TITLES = {
    "cross_attention": "Cross-attention K/V",
    "projections": "Projections",
    "encoders": "Encoder outputs",
    "prefix": "Prefix blocks",
}


class Budget:
    """`bytes` is exact. The slider is logarithmic, and sets it only when moved."""

    def __init__(self, name: str, budget: int, changed: Callable[[], None]) -> None:
        self.name, self.bytes, self._changed, self._quiet = name, budget, changed, Quiet()
        self.workload: Workload | None = None
        self._drawn = (0, 0)
        self.slider = w.FloatLogSlider(
            description=TITLES[name], base=2, min=0, max=14, step=0.1, readout=False, continuous_update=False,
            style={"description_width": "130px"}, layout={"flex": "1", "width": "auto"},
        )  # fmt: skip
        self.readout, self.text, self.plot = w.Label(layout={"width": "80px"}), w.HTML(), w.HTML()
        self.smallest = w.Button(description="Smallest with every hit", disabled=True, layout={"width": "180px"})
        self.view = w.VBox(
            [w.HBox([self.slider, self.readout, self.smallest]), self.text, self.plot], layout={"margin": "0 0 14px 0"}
        )
        self.place()
        self.slider.observe(lambda change: self._quiet.on or self._set(round(change.new * MIB)), "value")
        self.smallest.on_click(lambda _: self.workload and self._set(self.workload.enough))

    def _set(self, budget: int) -> None:
        self.bytes = budget
        self.place()
        self._changed()

    def place(self) -> None:
        sizes = [
            max(1, self.bytes),
            *([self.workload.enough // 32 + 1, self.workload.enough * 2 + 1] if self.workload else []),
        ]
        with self._quiet:
            self.slider.min = min(self.slider.min, math.floor(math.log2(min(sizes) / MIB)))
            self.slider.max = max(self.slider.max, math.ceil(math.log2(max(sizes) / MIB)))
            self.slider.value, self.readout.value = sizes[0] / MIB, markup.size(self.bytes)

    def draw(self) -> None:
        workload = self.workload
        if workload is None or self._drawn == (id(workload), self.bytes):
            return
        self._drawn = (id(workload), self.bytes)
        self.smallest.disabled = not workload.unlimited.hits
        self.text.value, self.plot.value = markup.notes([f"Stepped aside: {r}." for r in workload.reasons], "info"), ""
        if workload.lookups:
            now = workload.replay(self.bytes)
            figures = f"{now.hit_rate:.1%} of lookups hit, {markup.size(now.bytes)} is held"
            self.text.value += f"{figures}, and {now.seconds_saved * 1000:.3g} ms of computing is saved a call."
            self.plot.value = inline(
                budget_curves(workload, self.bytes), f"{TITLES[self.name]} against budget. {figures}"
            )
        elif not workload.reasons:
            self.text.value = "These calls make no lookups."


class BudgetsTab:
    def __init__(self, config: Config, changed: Callable[[], None]) -> None:
        self._changed = changed
        self.view = w.VBox()
        self.restore(config)

    def restore(self, config: Config) -> None:
        self.budgets = {
            name: Budget(name, part.budget, self._changed) for name in TITLES if (part := getattr(config, name))
        }
        self.recorded: Any = None
        intro = (
            "The study's calls are recorded once under the current steps, then replayed twice over through the real "
            "store. Leave room for longer prompts and larger batches."
        )
        self.view.children = [w.HTML(markup.notes([intro], "info")), *(budget.view for budget in self.budgets.values())]

    def show(self, workloads: dict[str, Workload]) -> None:
        for name, budget in self.budgets.items():
            budget.workload = workloads.get(name)
            budget.place()
        self.draw()

    def draw(self) -> None:
        for budget in self.budgets.values():
            budget.draw()

    def apply(self, config: Config, base: Config) -> Config:
        """`config` with the caches of `base` and the sliders' budgets."""
        caches = {name: getattr(base, name) for name in TITLES}
        caches |= {name: caches[name].model_copy(update={"budget": b.bytes}) for name, b in self.budgets.items()}
        changed = config.replace(**caches, on_mismatch=base.on_mismatch)
        if config.tuned is None or all(getattr(config, name) == cache for name, cache in caches.items()):
            return changed
        # The time was measured under other budgets.
        measured = {"estimated_speedup" if k == "speedup" else k: v for k, v in config.tuned.measured.items()}
        return changed.replace(tuned=config.tuned.model_copy(update={"measured": measured}))
