"""Controls for the settings that are a count of steps: a plan, a mask and the baseline."""

from typing import Any

import ipywidgets as w
import numpy as np
from traitlets import Bunch

from holdover.steps.mask import FixedMask
from holdover.steps.plan import FittedPlan
from holdover.study.masks import spread
from holdover.ui.controls import GROWING, Controls, Wiring, labelled, set_exactly
from holdover.ui.recipes import FewerSteps, PlanCounts, Recipe, usual_count
from holdover.ui.state import Ranges
from holdover.ui.widgets import WidgetGroup

_SAME = 0  # on the slider for later chunks
_LATER_TIP = (
    "Steps to compute in each later chunk of a video, which often need fewer. At the left, as many as in the first"
)
_TRAIN_TIP = "Train this plan for that long in all, on new samples. More minutes go on from where it stopped"


def _counts_to_sweep(steps: int) -> list[int]:
    """From a twelfth to half of the steps."""
    spaced = np.geomspace(0.08, 0.5, 7) * steps
    return list(dict.fromkeys(max(1, round(count)) for count in spaced))


def _steps_slider(widgets: WidgetGroup, tooltip: str, steps: int, value: int) -> w.IntSlider:
    return labelled(widgets, w.IntSlider, "Steps", tooltip, value=value, min=1, max=steps)


class PlanControls(Controls[FittedPlan | PlanCounts]):
    about = (
        "Computes a few steps, and jumps between them by a rule that is fitted to your model. "
        "It is usually the best choice. Fewer steps are faster, and further from the uncached picture."
    )

    def __init__(self, wiring: Wiring, ranges: Ranges) -> None:
        super().__init__(wiring)
        widgets = self._widgets
        steps = ranges.steps
        self.steps = _steps_slider(widgets, f"How many of the {steps} steps to compute", steps, usual_count(steps))
        self.later = labelled(
            widgets, w.IntSlider, "Later chunks", _LATER_TIP, value=_SAME, max=steps, readout=False, layout=GROWING
        )
        self._readout = widgets.make(w.Label, "same", layout={"width": "44px"})
        self.minutes = labelled(
            widgets,
            w.BoundedFloatText,
            "Training",
            "How many minutes to train for",
            value=10,
            min=0.01,
            max=10_000,
            step=None,
            layout={"width": "150px", "flex": "none"},
        )
        self.train = widgets.make(w.Button, description="Train", tooltip=_TRAIN_TIP, layout=GROWING)
        unit = widgets.make(w.Label, "min", layout={"width": "32px", "flex": "none"})
        later_row = [widgets.make(w.HBox, [self.later, self._readout])] if ranges.chunked else []
        self.view = widgets.make(
            w.VBox, [self.steps, *later_row, widgets.make(w.HBox, [self.minutes, unit, self.train])]
        )
        self.later.observe(self._update_readout, "value")
        self._watch(self.steps, self.later)
        wiring.screen.on_click(self.train, lambda: wiring.train(self.recipe(), 60 * self.minutes.value))

    def _update_readout(self, change: Bunch) -> None:
        self._readout.value = "same" if change.new == _SAME else str(change.new)

    def recipe(self) -> PlanCounts:
        first = self.steps.value
        later = first if self.later.value == _SAME else self.later.value
        return PlanCounts(first, later)

    def restore(self, setting: FittedPlan | PlanCounts) -> None:
        counts = PlanCounts(*setting.counts) if isinstance(setting, FittedPlan) else setting
        if counts != self.recipe():
            set_exactly(self.steps, counts.first)
            set_exactly(self.later, _SAME if counts.later == counts.first else counts.later)

    def search(self) -> dict[str, Any]:
        return {"policy": FittedPlan}

    def sweep(self) -> list[Recipe]:
        """Later chunks keep their present proportion."""
        present = self.recipe()
        proportion = present.later / present.first
        return [PlanCounts(first, max(1, round(first * proportion))) for first in _counts_to_sweep(self.steps.max)]


class MaskControls(Controls[FixedMask]):
    about = "Computes the steps marked R, and reuses the last velocity for those marked S. Nothing is fitted."

    def __init__(self, wiring: Wiring, ranges: Ranges) -> None:
        super().__init__(wiring)
        self._total = ranges.steps
        count = max(1, ranges.steps // 3)
        self.steps = _steps_slider(self._widgets, "Compute this many steps, evenly spaced", ranges.steps, count)
        tip = "One letter for each step: R to run it, S to skip it. The first is R"
        self.mask = labelled(self._widgets, w.Text, "Mask", tip, value=spread(count, ranges.steps).mask)
        self.view = self._widgets.make(w.VBox, [self.steps, self.mask])
        self._watch(self.mask)
        wiring.screen.on_move(self.steps, self._space_evenly)

    def _space_evenly(self, count: int) -> None:
        self.mask.value = spread(min(count, self._total), self._total).mask

    def recipe(self) -> FixedMask:
        mask = self.mask.value.strip().upper()
        if len(mask) != self._total or mask[0] != "R" or mask.strip("RS"):
            raise ValueError(f"A mask is {self._total} letters, R or S, and starts with R. “{mask:.200}” is not.")
        return FixedMask(mask=mask)

    def restore(self, setting: FixedMask) -> None:
        self.mask.value = setting.mask
        set_exactly(self.steps, setting.mask.count("R"))

    def search(self) -> dict[str, Any]:
        return {"policy": FixedMask}

    def sweep(self) -> list[Recipe]:
        return [spread(count, self._total) for count in _counts_to_sweep(self._total)]


class BaselineControls(Controls[FewerSteps]):
    about = (
        "No cache: diffusers' best solver with fewer steps, re-spaced for your model. "
        "This is the grey line that a cache must beat. It has no config to export."
    )
    can_search = False

    def __init__(self, wiring: Wiring, ranges: Ranges) -> None:
        super().__init__(wiring)
        tip = "How many steps to ask the solver for"
        self.steps = _steps_slider(self._widgets, tip, ranges.steps, usual_count(ranges.steps))
        self.view = self._widgets.make(w.VBox, [self.steps])
        self._watch(self.steps)

    def recipe(self) -> FewerSteps:
        return FewerSteps(self.steps.value)

    def restore(self, setting: FewerSteps) -> None:
        set_exactly(self.steps, setting.steps)

    def sweep(self) -> list[Recipe]:
        return list(map(FewerSteps, _counts_to_sweep(self.steps.max)))
