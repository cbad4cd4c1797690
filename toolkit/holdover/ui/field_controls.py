"""Controls for any policy, made from its fields."""

import functools
import inspect
import math
import typing
from typing import Any, Literal, NamedTuple

import ipywidgets as w
import numpy as np
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from holdover.steps.policy import StepPolicy
from holdover.study.fields import bounds_of, searchable
from holdover.ui.controls import Controls, Wiring, is_slider, labelled, set_exactly
from holdover.ui.recipes import Foreign, Recipe
from holdover.ui.widgets import WidgetGroup


class _Range(NamedTuple):
    low: float
    high: float
    step: float


def _slider_range(field: FieldInfo, value: float, steps: int) -> _Range:
    """The field's bounds, or where it has none, a range around its value."""
    whole = field.annotation is int
    bounds = bounds_of(field)
    low = bounds.get("ge", bounds.get("gt"))
    if low is None:
        low = min(0, 2 * value)
    high = bounds.get("le", bounds.get("lt"))
    if high is None:
        if whole:
            high = max(steps, value)
        elif value == 0:
            high = 1
        else:
            high = max(4 * abs(value), low + 1e-3)

    span = (high - low) or 1
    step = 1 if whole else 10 ** math.floor(math.log10(span / 100))
    if "gt" in bounds:
        low += step
    if "lt" in bounds:
        high -= step
    return _Range(min(low, value), max(high, value), step)


def _field_control(widgets: WidgetGroup, name: str, field: FieldInfo, value: Any, steps: int) -> w.ValueWidget | None:
    def control(kind: type[w.ValueWidget], **options: object) -> w.ValueWidget:
        label = name.replace("_", " ").capitalize()
        tooltip = field.description or f"The policy's field “{name}”. A description in its Field shows here"
        return labelled(widgets, kind, label, tooltip, value=value, **options)

    annotation = field.annotation
    if typing.get_origin(annotation) is Literal:
        return control(w.Dropdown, options=typing.get_args(annotation))
    if annotation is bool:
        return control(w.Checkbox)
    if annotation is str:
        return control(w.Text)
    if annotation is int:
        low, high, _ = _slider_range(field, value, steps)
        return control(w.IntSlider, min=low, max=high)
    if annotation is float:
        low, high, step = _slider_range(field, value, steps)
        return control(w.FloatSlider, min=low, max=high, step=step, readout_format=".3g")
    return None


def _validated[Policy: StepPolicy](policy: Policy, **changes: object) -> Policy:
    """A copy with every value checked, which pydantic does not do for defaults."""
    return type(policy)(**dict(policy) | changes)


def _about(kind: type[StepPolicy]) -> str:
    """The first paragraph of the class's own docstring."""
    paragraph = inspect.cleandoc(kind.__doc__ or "").partition("\n\n")[0]
    return " ".join(paragraph.split()) or "Your own policy. Give its class a docstring to describe it here."


class FieldControls[Policy: StepPolicy](Controls[Policy]):
    """A control for each number, switch, choice and text field of a policy. Other fields keep their values."""

    def __init__(self, wiring: Wiring, policy: Policy, steps: int) -> None:
        super().__init__(wiring)
        self.policy = policy
        self.about = _about(type(policy))
        self.fields: dict[str, w.ValueWidget] = {}
        try:
            _validated(policy)
            for name, field in type(policy).model_fields.items():
                control = _field_control(self._widgets, name, field, getattr(policy, name), steps)
                if control is not None:
                    self.fields[name] = control
        except BaseException:
            self.close()
            raise
        self._watch(*self.fields.values())
        self.view = self._widgets.make(w.VBox, list(self.fields.values()))

    def _build(self, **changes: object) -> Policy:
        values = {name: control.value for name, control in self.fields.items()}
        return _validated(self.policy, **values | changes)

    def recipe(self) -> Recipe:
        return self._build()

    def accepts(self, setting: Recipe | Foreign) -> bool:
        if not isinstance(setting, StepPolicy) or type(setting) is not type(self.policy):
            return False
        try:
            _validated(setting)
        except ValidationError:
            return False
        return True

    def restore(self, setting: Policy) -> None:
        self.policy = setting
        for name, control in self.fields.items():
            set_exactly(control, getattr(setting, name))

    @functools.cached_property
    def can_search(self) -> bool:
        return bool(searchable(type(self.policy)))

    def search(self) -> dict[str, Any]:
        """Whatever cannot be searched keeps its value."""
        kind = type(self.policy)
        free = searchable(kind)
        fixed = {name: value for name, value in self._build() if name not in free}
        return {"policy": kind(**fixed) if fixed else kind}

    @property
    def can_sweep(self) -> bool:
        return any(map(is_slider, self.fields.values()))

    def sweep(self) -> list[Recipe]:
        """The first slider, across its range."""
        name, slider = next((name, control) for name, control in self.fields.items() if is_slider(control))
        rounded = [float(f"{value:.3g}") for value in np.linspace(slider.min, slider.max, 7)]
        int_or_float = type(slider.value)
        distinct = dict.fromkeys(map(int_or_float, rounded))
        return [self._build(**{name: value}) for value in distinct]
