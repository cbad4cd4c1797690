"""The target, and the buttons that search or sweep the chosen policy."""

import ipywidgets as w

from holdover.study.metrics import PSNR_CAP
from holdover.study.targets import Floor, Mean
from holdover.study.verdicts import Target
from holdover.ui.actions import Actions
from holdover.ui.controls import GROWING
from holdover.ui.picker import PolicyPicker
from holdover.ui.recipes import usual_count
from holdover.ui.state import State
from holdover.ui.widgets import set_visible

_MEAN = "Mean PSNR"
_FLOORS = {f"Floor for {share:.0%}": share for share in (0.8, 0.9, 0.95)}
_STEPS = "Step budget"
_AIM_TIP = "A mean quality, a floor that this share of requests must reach, or the most steps to compute"
_PSNR_TIP = "PSNR against the uncached picture. At 35 dB the two are hard to tell apart, and at 25 details differ"
_SWEEP_TIP = "Score settings across this policy's range, and draw its curve"
_BOX = {"width": "64px", "flex": "none"}


class SearchControls:
    def __init__(self, actions: Actions, picker: PolicyPicker) -> None:
        self._screen = screen = actions.screen
        self._picker = picker
        widgets = screen.widgets
        aims = [_MEAN, *_FLOORS, _STEPS]
        self.aim = widgets.make(
            w.Dropdown,
            description="Target",
            tooltip=_AIM_TIP,
            options=aims,
            style={"description_width": "44px"},
            layout=GROWING,
        )
        self.decibels = widgets.make(
            w.BoundedFloatText, value=35, min=1, max=PSNR_CAP, step=None, tooltip=_PSNR_TIP, layout=_BOX
        )
        self.steps = widgets.make(
            w.BoundedIntText, value=1, min=1, max=1, tooltip="The most steps to compute", layout=_BOX
        )
        self._unit = widgets.make(w.Label, layout={"width": "38px", "flex": "none"})
        self.find = widgets.make(w.Button, button_style="primary", layout=GROWING)
        self.sweep = widgets.make(w.Button, description="Sweep", layout=GROWING)
        target_row = widgets.make(w.HBox, [self.aim, self.decibels, self.steps, self._unit])
        buttons = widgets.make(w.HBox, [self.find, self.sweep])
        self.view = widgets.make(w.VBox, [target_row, buttons], layout={"margin": "10px 0 0 0"})

        for control in (self.aim, self.decibels, self.steps):
            screen.on_move(control, lambda _: self._retarget())
        screen.on_click(self.find, lambda: actions.find(picker.chosen.search()))
        screen.on_click(self.sweep, lambda: actions.sweep(picker.chosen.sweep()))

    def _target(self) -> Target:
        if self.aim.value == _STEPS:
            return self.steps.value
        if self.aim.value == _MEAN:
            return Mean(self.decibels.value)
        return Floor(self.decibels.value, _FLOORS[self.aim.value])

    def _retarget(self) -> None:
        """A step budget can be drawn only against work, and a quality only against PSNR."""
        target = self._target()
        axis = {"cost": "work"} if isinstance(target, int) else {"metric": "psnr"}
        self._screen.change(target=target, **axis)

    def draw(self, state: State) -> None:
        is_budget = isinstance(state.target, int)
        if state.ranges is not None and self.steps.max != state.ranges.steps:
            self.steps.max = state.ranges.steps
            self.steps.value = state.target if is_budget else usual_count(state.ranges.steps)
        set_visible(self.decibels, not is_budget)
        set_visible(self.steps, is_budget)
        self._unit.value = "steps" if is_budget else "dB"

        is_ready = state.ranges is not None
        self.aim.disabled = not is_ready
        self.find.description = "Find best" if is_budget else "Find fastest"
        self.find.disabled = not (is_ready and self._picker.chosen.can_search)
        goal = "best setting of this policy within" if is_budget else "cheapest setting of this policy that meets"
        refusal = "There is nothing to search. A policy needs a number with both bounds, a switch or a choice"
        self.find.tooltip = refusal if is_ready and self.find.disabled else f"Search for the {goal} the target"
        can_sweep = is_ready and self._picker.chosen.can_sweep
        self.sweep.disabled = not can_sweep
        self.sweep.description = "Sweeping…" if state.is_sweeping else "Sweep"
        self.sweep.tooltip = "There is no slider to sweep" if is_ready and not can_sweep else _SWEEP_TIP
