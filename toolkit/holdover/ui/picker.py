"""The list of step policies, above the controls of the chosen one."""

from collections.abc import Callable
from typing import Any

import ipywidgets as w

from holdover import markup
from holdover.steps.policy import StepPolicy
from holdover.study.naming import FEWER_STEPS
from holdover.study.revision import renewed
from holdover.ui.actions import Actions
from holdover.ui.controls import Controls, NoControls, Wiring, labelled
from holdover.ui.count_controls import BaselineControls, MaskControls, PlanControls
from holdover.ui.errors import describe
from holdover.ui.field_controls import FieldControls
from holdover.ui.recipes import ExactOnly, FewerSteps, Foreign, PlanCounts, Recipe
from holdover.ui.state import Ranges, State
from holdover.ui.velocity_controls import VelocityControls
from holdover.ui.widgets import set_options, set_visible

_EXACT_ONLY = "Exact caches only"
_FOREIGN = "Other (no controls)"
_LAST = (FEWER_STEPS, _EXACT_ONLY, _FOREIGN)
_ABOUT_EXACT_ONLY = (
    "Computes every step. Only the caches on the Budgets tab act, which is all that a config then holds."
)
_ABOUT_FOREIGN = "This trial was made outside the tuner, or its policy is not defined here. Choose a policy to go on."


def _name_of(setting: Recipe | Foreign) -> str:
    if isinstance(setting, StepPolicy):
        return setting.shown_name()
    return {PlanCounts: "FittedPlan", FewerSteps: FEWER_STEPS, ExactOnly: _EXACT_ONLY, Foreign: _FOREIGN}[type(setting)]


class PolicyPicker:
    """`problems` says which policies have no controls, and why."""

    def __init__(self, actions: Actions) -> None:
        self._actions = actions
        screen = actions.screen
        widgets = screen.widgets
        self._wiring = Wiring(screen, self._moved, actions.train)
        self._ranges: Ranges | None = None
        self._offered: dict[str, type[StepPolicy]] = {}  # the classes that controls were made from, or failed for
        self._problems: dict[str, str] = {}
        self._shows: object = None
        self.controls: dict[str, Controls[Any]] = {}

        self.dropdown = labelled(widgets, w.Dropdown, "Policy", "The rule for which steps to skip", disabled=True)
        self.about = widgets.make(w.HTML)
        self.sliders = widgets.make(w.VBox)
        self.problems = widgets.make(w.HTML, layout={"display": "none"})
        self.view = widgets.make(w.VBox, [self.dropdown, self.about, self.sliders, self.problems])
        screen.on_move(self.dropdown, lambda _: self._moved())

    @property
    def chosen(self) -> Controls[Any]:
        return self.controls[self.dropdown.value]

    def _moved(self) -> None:
        self._shows = None  # if the setting is refused, the next drawing undoes it
        recipe = self.chosen.recipe()
        assert not isinstance(recipe, Foreign)
        self._actions.request(recipe)

    def draw(self, state: State) -> None:
        if state.ranges is None:
            return
        if state.ranges != self._ranges:
            self._offer_built_in(state.ranges)
        for kind in list(StepPolicy.kinds.values()):  # a cell may define another meanwhile
            self._offer(kind)
        setting = state.setting
        if setting is not None and setting is not self._shows and setting != self._shows:
            self._restore(setting)
            self._shows = setting
        name = (self.dropdown.value or next(iter(self.controls))) if setting is None else _name_of(setting)
        if name != _FOREIGN:
            self._set(_FOREIGN, None)
        self._select(name)

    def _set(self, name: str, controls: Controls[Any] | None) -> None:
        earlier = self.controls.get(name)
        if earlier is not None:
            self.sliders.children = [view for view in self.sliders.children if view is not earlier.view]
            earlier.close()
        if controls is None:
            self.controls.pop(name, None)
        else:
            self.controls[name] = controls

    def _offer_built_in(self, ranges: Ranges) -> None:
        wiring = self._wiring
        self._ranges = ranges
        self._shows = None
        self._set("FittedPlan", PlanControls(wiring, ranges) if ranges.can_plan else None)
        self._set("VelocitySkip", VelocityControls(wiring, ranges))
        self._set("FixedMask", MaskControls(wiring, ranges))
        self._set(FEWER_STEPS, BaselineControls(wiring, ranges) if ranges.can_shorten else None)
        self._set(_EXACT_ONLY, NoControls(wiring, ExactOnly(), _ABOUT_EXACT_ONLY))
        self._offered = {name: StepPolicy.kinds[name] for name in ("FittedPlan", "VelocitySkip", "FixedMask")}

    def _offer(self, kind: type[StepPolicy]) -> None:
        """A class that was defined again keeps its settings."""
        name = kind.shown_name()
        if self._offered.get(name) is kind:
            return
        self._offered[name] = kind
        self._shows = None
        earlier = self.controls.get(name)
        if isinstance(earlier, FieldControls):
            self._make_controls(name, lambda: renewed(earlier.policy), "is unavailable")
        elif not any(field.is_required() for field in kind.model_fields.values()):
            self._make_controls(name, kind, "is unavailable")

    def _make_controls(self, name: str, policy: Callable[[], StepPolicy], failure: str) -> None:
        assert self._ranges is not None
        self._problems.pop(name, None)
        try:
            self._set(name, FieldControls(self._wiring, policy(), self._ranges.steps))
        except Exception as error:  # a user's class can fail in any way
            self._set(name, None)
            self._problems[name] = f"{name} {failure}. {describe(error)}"

    def _restore(self, setting: Recipe | Foreign) -> None:
        name = _name_of(setting)
        controls = self.controls.get(name)
        if controls is not None and controls.accepts(setting):
            controls.restore(setting)
            return
        if isinstance(setting, StepPolicy):
            self._make_controls(name, lambda: setting, "has no controls")
        if isinstance(setting, Foreign) or name not in self.controls:
            self._set(name, NoControls(self._wiring, setting, _ABOUT_FOREIGN if name == _FOREIGN else ""))

    def _select(self, name: str) -> None:
        names = sorted(self.controls, key=lambda each: _LAST.index(each) if each in _LAST else -1)
        name = name if name in names else names[0]
        set_options(self.dropdown, names, names.index(name))
        self.dropdown.disabled = False
        self.about.value = markup.hint(self.controls[name].about)
        self.sliders.children = [self.controls[name].view]
        self.problems.value = markup.notes(self._problems.values())
        set_visible(self.problems, bool(self._problems))
