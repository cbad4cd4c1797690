"""Controls for `VelocitySkip`: tiers of a threshold and a countdown."""

import math
from typing import Any, NamedTuple

import ipywidgets as w
import numpy as np
from traitlets import Bunch

from holdover.steps.velocity import VelocitySkip
from holdover.study.thresholds import threshold
from holdover.ui.controls import GROWING, Wiring, labelled, set_exactly
from holdover.ui.field_controls import FieldControls
from holdover.ui.recipes import Recipe
from holdover.ui.state import Ranges
from holdover.ui.widgets import Quiet, WidgetGroup

LogGaps = tuple[float, float]  # the lowest and highest log10(1 - threshold) worth trying
_THRESHOLD_TIP = "Skip when the cosine between the last two velocities exceeds this. A lower one skips more"
_ABOUT = (
    "DreamZero's rule. When the last two computed velocities point the same way, by a cosine above the threshold, "
    "it skips as many steps as the countdown. Lower thresholds and longer countdowns are faster."
)


class Tier(NamedTuple):
    threshold: float
    countdown: int


def _log_gap(level: float, smallest_gap: float) -> float:
    return math.log10(max(1 - level, smallest_gap))


class TierRow:
    """The box holds the exact threshold. The slider is logarithmic in 1 - threshold."""

    def __init__(self, widgets: WidgetGroup, tier: Tier, log_gaps: LogGaps, steps: int) -> None:
        self.widgets = widgets
        self._typing = Quiet()
        lowest, highest = log_gaps
        self.slider = labelled(
            widgets,
            w.FloatSlider,
            "Threshold",
            _THRESHOLD_TIP,
            min=-highest,
            max=-lowest,
            step=0.05,
            readout=False,
            layout=GROWING,
        )
        self.threshold = widgets.make(w.FloatText, step=None, tooltip=_THRESHOLD_TIP, layout={"width": "88px"})
        self.countdown = labelled(
            widgets, w.IntSlider, "Countdown", "How many steps to skip each time", min=1, max=max(2, steps // 2)
        )
        threshold_row = widgets.make(w.HBox, [self.slider, self.threshold])
        self.view = widgets.make(w.VBox, [threshold_row, self.countdown])
        self.slider.observe(self._slid, "value")
        self.threshold.observe(self._typed, "value")
        self.threshold.value = tier.threshold
        set_exactly(self.countdown, tier.countdown)

    @property
    def tier(self) -> Tier:
        return Tier(self.threshold.value, self.countdown.value)

    def _slid(self, change: Bunch) -> None:
        if not self._typing.on:
            self.threshold.value = threshold(-change.new)

    def _typed(self, change: Bunch) -> None:
        if threshold(-self.slider.value) != change.new:
            with self._typing:
                self.slider.value = -_log_gap(change.new, 1e-12)


class VelocityControls(FieldControls[VelocitySkip]):
    def __init__(self, wiring: Wiring, ranges: Ranges) -> None:
        super().__init__(wiring, VelocitySkip(), ranges.steps)
        widgets = self._widgets
        self.about = _ABOUT
        self._log_gaps = ranges.log_gaps
        self._steps = ranges.steps
        self.tiers: list[TierRow] = []
        self.add = widgets.make(
            w.Button,
            description="Add tier",
            tooltip="Add a lower threshold, with a shorter countdown",
            layout={"flex": "1"},
        )
        self.remove = widgets.make(
            w.Button, description="Remove tier", tooltip="Remove the lowest threshold", layout={"flex": "1"}
        )
        self._rows = widgets.make(w.VBox)
        buttons = widgets.make(w.HBox, [self.add, self.remove])
        self.vllm_omni = labelled(
            widgets, w.Checkbox, "Search for vLLM-Omni", "Search only the settings that this server can run"
        )
        other_fields = self.view
        options = widgets.make(w.Accordion, [widgets.make(w.VBox, [other_fields, self.vllm_omni])], titles=["Options"])
        self.view = widgets.make(w.VBox, [self._rows, buttons, options])
        wiring.screen.on_click(self.add, self._add)
        wiring.screen.on_click(self.remove, self._remove)
        self.restore(self.policy)

    def _read(self) -> list[Tier]:
        """Highest threshold first."""
        return sorted((row.tier for row in self.tiers), reverse=True)

    def _show(self, tiers: list[Tier]) -> None:
        rows = [TierRow(self._widgets.subgroup(), tier, self._log_gaps, self._steps) for tier in tiers]
        for row in rows:
            self._watch(row.threshold, row.countdown)
        replaced = self.tiers
        self.tiers = rows
        self._rows.children = [row.view for row in rows]
        self.remove.disabled = len(rows) == 1
        for row in replaced:
            row.widgets.close()

    def _add(self) -> None:
        tiers = self._read()
        last = tiers[-1]
        twice_the_gap = max(2 - 2 * last.threshold, 1e-6)
        level = max(-1.0, threshold(math.log10(twice_the_gap)))
        countdown = max(1, last.countdown // 2)
        self._show([*tiers, Tier(level, countdown)])
        self._wiring.moved()

    def _remove(self) -> None:
        tiers = self._read()
        if len(tiers) > 1:
            tiers.pop()
        self._show(tiers)
        self._wiring.moved()

    def _policy_with(self, tiers: list[Tier]) -> VelocitySkip:
        countdown_of = dict(sorted(tiers))  # of two equal thresholds, the longer countdown stays
        thresholds = sorted(countdown_of, reverse=True)
        countdowns = [countdown_of[level] for level in thresholds]
        return self._build(thresholds=thresholds, countdowns=countdowns)

    def recipe(self) -> Recipe:
        tiers = self._read()
        if any(abs(tier.threshold) > 1 for tier in tiers):
            raise ValueError("A threshold is a cosine, so it lies between -1 and 1.")
        return self._policy_with(tiers)

    def restore(self, setting: VelocitySkip) -> None:
        super().restore(setting)
        tiers = list(map(Tier, setting.thresholds, setting.countdowns))
        if tiers != self._read():
            self._show(tiers)

    def search(self) -> dict[str, Any]:
        return {"policy": VelocitySkip, "vllm_omni": self.vllm_omni.value}

    def sweep(self) -> list[Recipe]:
        """The first threshold across its range, with the others at the same distance from it."""
        tiers = self._read()
        present = _log_gap(tiers[0].threshold, 1e-9)
        widest_first = np.linspace(*self._log_gaps, 9)[::-1]
        recipes: list[Recipe] = []
        for first in widest_first[:-1]:  # the narrowest gap would skip nothing
            moved = []
            for tier in tiers:
                log_gap = first + _log_gap(tier.threshold, 1e-9) - present
                level = threshold(min(0.3, log_gap))  # a cosine's gap is at most 2
                moved.append(Tier(level, tier.countdown))
            recipes.append(self._policy_with(moved))
        return recipes
