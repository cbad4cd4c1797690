"""The sliders of each step policy."""

import math
import threading
import typing
from collections.abc import Callable
from typing import Any, Literal

import ipywidgets as w
import numpy as np
from pydantic.fields import FieldInfo

from holdover.steps.plan import FittedPlan
from holdover.steps.policy import StepPolicy, VelocitySkip
from holdover.study.search import threshold

Recipe = StepPolicy | tuple[int, int]  # the steps of a plan that is still to be fitted: first, and in later chunks
ROW = {"style": {"description_width": "96px"}, "layout": {"width": "auto"}}


class Quiet(threading.local):
    """Marks changes that code makes to widgets. It is per thread, so a person's move meanwhile still counts."""

    on = False

    def __enter__(self) -> None:
        self.on = True

    def __exit__(self, *error: object) -> None:
        self.on = False


def slider(kind: Any, description: str, **options: Any) -> Any:
    return kind(description=description, continuous_update=False, **ROW | options)


def _stretch(control: Any, value: Any) -> None:
    """Set a value exactly, widening a slider's range if need be."""
    if hasattr(control, "max"):
        control.min, control.max = min(control.min, value), max(control.max, value)
    control.value = value


def _field_control(name: str, field: FieldInfo, value: Any, steps: int) -> Any:
    label, kind = name.replace("_", " ").capitalize(), field.annotation
    common = {"value": value, "tooltip": field.description}
    if typing.get_origin(kind) is Literal:
        return w.Dropdown(description=label, options=typing.get_args(kind), **common, **ROW)
    if kind is bool:
        return w.Checkbox(description=label, **common, **ROW)
    if kind is str:
        return slider(w.Text, label, **common)
    if kind not in (int, float):
        return None
    bounds = {
        key: getattr(rule, key) for rule in field.metadata for key in ("ge", "gt", "le", "lt") if hasattr(rule, key)
    }
    low = bounds.get("ge", bounds.get("gt", min(0, 2 * value)))
    high = bounds.get(
        "le", bounds.get("lt", max(steps, value) if kind is int else max(4 * abs(value), low + 1e-3) if value else 1)
    )
    step = 1 if kind is int else 10 ** math.floor(math.log10((high - low or 1) / 100))
    reach = {"min": min(value, low + step * ("gt" in bounds)), "max": max(value, high - step * ("lt" in bounds))}
    if kind is int:
        return slider(w.IntSlider, label, **reach, **common)
    return slider(w.FloatSlider, label, **reach, step=step, readout_format=".3g", **common)


class FieldControls:
    """A control for each number, switch, choice and text field of a policy. Other fields keep their values."""

    def __init__(self, policy: StepPolicy, steps: int, changed: Callable[..., None]) -> None:
        self._policy, self._changed = policy, changed
        made = {
            name: _field_control(name, field, getattr(policy, name), steps)
            for name, field in type(policy).model_fields.items()
        }
        self.fields = {name: control for name, control in made.items() if control is not None}
        for control in self.fields.values():
            control.observe(changed, "value")
        self.view = w.VBox(list(self.fields.values()))

    def _build(self, **changes: Any) -> StepPolicy:
        values = {name: control.value for name, control in self.fields.items()}
        return type(self._policy)(**{**dict(self._policy), **values, **changes})

    def recipe(self) -> Recipe:
        return self._build()

    def restore(self, policy: Any) -> None:
        self._policy = policy
        for name, control in self.fields.items():
            _stretch(control, getattr(policy, name))

    def sweep(self) -> list[Recipe]:
        """The first slider, across its range."""
        name, first = next(((n, c) for n, c in self.fields.items() if hasattr(c, "max")), ("", None))
        if first is None:
            raise ValueError("This policy has no numeric field to sweep.")
        values = [type(first.value)(float(f"{value:.3g}")) for value in np.linspace(first.min, first.max, 7)]
        return [self._build(**{name: value}) for value in dict.fromkeys(values)]


class Tier:
    """A threshold and its countdown. The box holds the exact threshold; the slider is logarithmic in 1 - threshold."""

    def __init__(
        self, span: tuple[float, float], steps: int, level: float, countdown: int, changed: Callable[..., None]
    ) -> None:
        grow = {"flex": "1", "width": "auto"}
        self.slider = slider(
            w.FloatSlider, "Threshold", min=-span[1], max=-span[0], step=0.05, readout=False, layout=grow
        )
        self.threshold = w.FloatText(step=None, tooltip="Skip when the cosine exceeds this", layout={"width": "88px"})
        self.countdown = slider(w.IntSlider, "Countdown", min=1, max=max(2, steps // 2), tooltip="Steps to skip")
        self.view = w.VBox([w.HBox([self.slider, self.threshold]), self.countdown])
        self._typing = Quiet()
        self.slider.observe(self._slid, "value")
        self.threshold.observe(self._typed, "value")
        self.threshold.value = level
        _stretch(self.countdown, countdown)
        for control in (self.threshold, self.countdown):
            control.observe(changed, "value")

    def _slid(self, change: Any) -> None:
        if not self._typing.on:
            self.threshold.value = threshold(-change.new)

    def _typed(self, change: Any) -> None:
        if threshold(-self.slider.value) != change.new:
            with self._typing:
                self.slider.value = -math.log10(max(1 - change.new, 1e-12))


class VelocityControls(FieldControls):
    def __init__(self, span: tuple[float, float], steps: int, changed: Callable[..., None]) -> None:
        super().__init__(VelocitySkip(), steps, changed)
        self._span, self._steps = span, steps
        self.tiers: list[Tier] = []
        self.add, self.remove = (
            w.Button(description=text, layout={"flex": "1"}) for text in ("Add tier", "Remove tier")
        )
        self.add.on_click(self._add)
        self.remove.on_click(self._remove)
        self._rows = w.VBox()
        self.view = w.VBox([self._rows, w.HBox([self.add, self.remove]), self.view])
        self.restore(self._policy)

    def _set_tiers(self, pairs: list[tuple[float, int]]) -> None:
        tiers = [Tier(self._span, self._steps, *pair, self._changed) for pair in pairs]
        old, self.tiers, self._rows.children = self.tiers, tiers, [tier.view for tier in tiers]
        for tier in old:
            tier.view.close()
        self.remove.disabled = len(tiers) == 1

    def _pairs(self) -> list[tuple[float, int]]:
        return sorted(((tier.threshold.value, tier.countdown.value) for tier in self.tiers), reverse=True)

    def _add(self, _: Any) -> None:
        level, countdown = self._pairs()[-1]
        self._set_tiers(
            [*self._pairs(), (max(-1.0, threshold(math.log10(max(2 - 2 * level, 1e-6)))), max(1, countdown // 2))]
        )
        self._changed()

    def _remove(self, _: Any) -> None:
        self._set_tiers(self._pairs()[:-1] or self._pairs())
        self._changed()

    def _with(self, pairs: list[tuple[float, int]]) -> StepPolicy:
        tiers = dict(sorted(pairs))  # of two equal thresholds, the longer countdown stays
        return self._build(thresholds=list(tiers)[::-1], countdowns=list(tiers.values())[::-1])

    def recipe(self) -> Recipe:
        return self._with(self._pairs())

    def restore(self, policy: Any) -> None:
        super().restore(policy)
        if (pairs := list(zip(policy.thresholds, policy.countdowns, strict=True))) != self._pairs():
            self._set_tiers(pairs)

    def sweep(self) -> list[Recipe]:
        """The first threshold across its range, with the others at the same distance from it."""
        gaps = [(math.log10(max(1 - level, 1e-9)), countdown) for level, countdown in self._pairs()]
        return [
            self._with([(threshold(min(0.3, first + gap - gaps[0][0])), countdown) for gap, countdown in gaps])
            for first in np.linspace(*self._span, 9)[:0:-1]
        ]


class PlanControls:
    def __init__(self, steps: int, chunked: bool, changed: Callable[..., None]) -> None:
        self.steps = slider(w.IntSlider, "Steps", value=max(1, round(steps / 5)), min=1, max=steps)
        hint = "Steps in each later chunk of a video. 0 takes as many as in the first"
        self.later = slider(w.IntSlider, "Later chunks", value=0, max=steps, tooltip=hint, readout=False)
        self.later.layout.flex, self._readout = "1", w.Label("same", layout={"width": "44px"})
        self.later.observe(lambda change: setattr(self._readout, "value", str(change.new or "same")), "value")
        for control in (self.steps, self.later):
            control.observe(changed, "value")
        self.view = w.VBox([self.steps, w.HBox([self.later, self._readout])] if chunked else [self.steps])

    def recipe(self) -> Recipe:
        return self.steps.value, self.later.value or self.steps.value

    def restore(self, policy: FittedPlan) -> None:
        first, later = policy.counts
        _stretch(self.steps, first)
        _stretch(self.later, 0 if later == first else later)

    def sweep(self) -> list[Recipe]:
        """From a twelfth to half of the steps, with later chunks in their present proportion."""
        share = (self.later.value or self.steps.value) / self.steps.value
        counts = dict.fromkeys(max(1, round(count)) for count in np.geomspace(0.08, 0.5, 7) * self.steps.max)
        return [(count, max(1, round(count * share))) for count in counts]
