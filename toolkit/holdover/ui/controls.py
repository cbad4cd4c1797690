"""What the controls of all step policies share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import ipywidgets as w

from holdover.ui.recipes import Foreign, PlanCounts, Recipe
from holdover.ui.screen import Screen
from holdover.ui.widgets import WidgetGroup

ROW_STYLE = {"description_width": "88px"}
ROW_LAYOUT = {"width": "auto"}
GROWING = {"flex": "1", "width": "auto", "min_width": "0"}


class Wiring(NamedTuple):
    screen: Screen
    moved: Callable[[], None]  # a person changed the setting
    train: Callable[[PlanCounts, float], None]


class Controls[Setting: Recipe | Foreign](ABC):
    """The widgets that set one kind of policy."""

    about: str  # what the policy does, for a newcomer
    view: w.Box

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._widgets = wiring.screen.widgets.subgroup()

    @abstractmethod
    def recipe(self) -> Recipe | Foreign:
        """What the widgets are set to."""

    @abstractmethod
    def restore(self, setting: Setting) -> None:
        """Set the widgets."""

    def accepts(self, setting: Recipe | Foreign) -> bool:
        """Whether `restore` can show a setting that goes by this policy's name."""
        return True

    @property
    def can_sweep(self) -> bool:
        return True

    def sweep(self) -> list[Recipe]:
        """Settings across the policy's range."""
        raise NotImplementedError

    @property
    def can_search(self) -> bool:
        return True

    def search(self) -> dict[str, Any]:
        """The arguments with which `tune` searches this policy."""
        raise NotImplementedError

    def close(self) -> None:
        self._widgets.close()

    def _watch(self, *controls: w.ValueWidget) -> None:
        for control in controls:
            self._wiring.screen.on_move(control, lambda _: self._wiring.moved())


class NoControls(Controls[Recipe | Foreign]):
    """For a setting that has nothing to move, or whose controls cannot be built."""

    can_sweep = False
    can_search = False

    def __init__(self, wiring: Wiring, setting: Recipe | Foreign, about: str) -> None:
        super().__init__(wiring)
        self._setting = setting
        self.about = about
        self.view = self._widgets.make(w.VBox)

    def recipe(self) -> Recipe | Foreign:
        return self._setting

    def accepts(self, setting: Recipe | Foreign) -> bool:
        return setting == self._setting

    def restore(self, setting: Recipe | Foreign) -> None: ...


def labelled[W: w.DOMWidget](widgets: WidgetGroup, kind: type[W], description: str, tooltip: str, **options: Any) -> W:
    """A control on a row of its own, with its label in line with the others."""
    options.setdefault("layout", ROW_LAYOUT)
    if hasattr(kind, "continuous_update"):
        options["continuous_update"] = False  # each change starts a run
    return widgets.make(kind, description=description, tooltip=tooltip, style=ROW_STYLE, **options)


def is_slider(control: w.ValueWidget) -> bool:
    return isinstance(control, w.IntSlider | w.FloatSlider)


def set_exactly(control: w.ValueWidget, value: Any) -> None:
    """Set a value, widening a slider's range if need be."""
    if is_slider(control):
        control.min = min(control.min, value)
        control.max = max(control.max, value)
    control.value = value
