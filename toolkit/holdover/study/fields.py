"""Searching any policy over its bounded numbers, switches and choices."""

import bisect
import contextlib
import functools
import itertools
import math
import typing
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from holdover.steps.policy import StepPolicy
from holdover.study.setting_search import A_DOUBLING, SettingSearch, Spare, spent
from holdover.study.trial import Trial

_RUNGS = 49
_MARGINS = (0, 4)  # dB above a target
_FALLBACKS = (8, 14)  # and further above, in case the test calls score much lower
_STRIDES = (0.25, 0.25, 0.12)  # as shares of a ladder
_TRIES_A_FIELD = 14
_STEEPER = 3  # than the frontier is, so that a miss never pays and a surplus pays a little

Ladders = dict[str, list[Any]]  # the values to try, by field
Test = Callable[[Trial], bool]
Loss = Callable[[Trial], float]


def bounds_of(field: FieldInfo) -> dict[str, float]:
    bounds = {}
    for rule in field.metadata:
        for name in ("ge", "gt", "le", "lt"):
            bound = getattr(rule, name, None)
            if bound is not None and math.isfinite(bound):
                bounds[name] = bound
    return bounds


def _numbers(field: FieldInfo) -> list[float]:
    """Half of them lie on each side of the default, since a small threshold needs small changes."""
    bounds = bounds_of(field)
    low = bounds.get("ge", bounds.get("gt"))
    high = bounds.get("le", bounds.get("lt"))
    if low is None or high is None or low >= high:
        return []
    has_default = isinstance(field.default, int | float) and low < field.default < high
    share = (field.default - low) / (high - low) if has_default else 0.5
    rungs = np.linspace(0, 1, _RUNGS) ** -math.log2(min(share, 1 - share))
    values = low + (high - low) * (rungs if share <= 0.5 else 1 - rungs[::-1])
    if field.annotation is int:
        found = set(range(int(low), int(high) + 1) if high - low < _RUNGS else map(round, values))
    else:
        gaps = np.gradient(values)
        found = {
            round(float(value), 1 - math.floor(math.log10(gap or 1))) for value, gap in zip(values, gaps, strict=True)
        }
    excluded = (bounds.get("gt"), bounds.get("lt"))
    return sorted(value for value in found if low <= value <= high and value not in excluded)


def _ladder(field: FieldInfo) -> list[Any]:
    if typing.get_origin(field.annotation) is Literal:
        return list(typing.get_args(field.annotation))
    if field.annotation is bool:
        return [False, True]
    return _numbers(field) if field.annotation in (int, float) else []


def _with(value: Any, ladder: list[Any]) -> list[Any]:
    return ladder if value in ladder else sorted([*ladder, value])


def searchable(kind: type[StepPolicy]) -> Ladders:
    found = {name: _ladder(field) for name, field in kind.model_fields.items()}
    return {name: values for name, values in found.items() if len(values) > 1}


def ladders_of(policy: type[StepPolicy] | StepPolicy) -> Ladders:
    """The fields that an instance was given are left as they are."""
    kind = policy if isinstance(policy, type) else type(policy)
    given = set() if isinstance(policy, type) else policy.model_fields_set
    ladders = {name: values for name, values in searchable(kind).items() if name not in given}
    if not ladders:
        left = " that is left unset" if given else ""
        raise ValueError(
            f"{kind.__name__} has no field to search{left}. "
            "Give a number both bounds, as in Field(0.1, ge=0, le=1), or try settings with sweep()."
        )
    return ladders


def first_setting(policy: type[StepPolicy] | StepPolicy) -> StepPolicy:
    """The defaults, and the middle of any field without one."""
    if not isinstance(policy, type):
        return policy
    ladders = ladders_of(policy)
    required = [name for name, field in policy.model_fields.items() if field.is_required()]
    for name in set(required) - ladders.keys():
        raise ValueError(f"{policy.__name__} needs {name}, which cannot be searched. Pass an instance that has it.")
    return policy(**{name: ladders[name][len(ladders[name]) // 2] for name in required})


def first_true(test: Callable[[int], bool], start: int, count: int) -> int:
    """Of a test that turns true once, or `count` if it never does. It takes few tries if that is near `start`."""
    is_true = test(start)
    direction = -1 if is_true else 1
    near = start
    far = start + direction
    while 0 <= far < count and test(far) == is_true:
        near, far = far, far + 2 * (far - near)
    low, high = sorted([near, max(-1, min(far, count))])
    return bisect.bisect_left(range(count), True, low + 1, high, key=test)


class FieldSearch(SettingSearch):
    """The field that moves the work most is set to meet the target. The others move one at a time, from `first`."""

    def __init__(self, trial_of: Callable[[StepPolicy], Trial], first: StepPolicy, ladders: Ladders) -> None:
        super().__init__(trial_of)
        self._best = first
        self._ladders = {name: _with(getattr(first, name), values) for name, values in ladders.items()}

    def covers(self, policy: StepPolicy | None) -> bool:
        fixed = [(name, value) for name, value in self._best if name not in self._ladders]
        return type(policy) is type(self._best) and all(getattr(policy, name) == value for name, value in fixed)

    def _along(self, policy: StepPolicy, name: str) -> list[StepPolicy]:
        """The valid settings that differ from this one in one field, and itself."""
        found = []
        for value in self._ladders[name]:
            with contextlib.suppress(ValidationError):
                found.append(policy.replace(**{name: value}))
        return found

    def _neighbours(self, name: str, share: float) -> list[StepPolicy]:
        line = self._along(self._best, name)
        at = line.index(self._best)
        stride = max(1, round(share * len(line)))
        return [line[max(0, at - stride)], line[min(at + stride, len(line) - 1)]]

    @functools.cached_property
    def _lever(self) -> tuple[str, bool]:
        """That field, and whether raising it adds work."""
        numbers = [name for name, values in self._ladders.items() if type(values[0]) in (int, float)]
        for share in (_STRIDES[0], 1):  # the defaults may lie where nothing changes
            effects = {}
            for name in numbers or self._ladders:
                lower, higher = (spent(self._trial(policy)) for policy in self._neighbours(name, share))
                effects[name] = math.log(higher / lower)
            if any(effects.values()):
                break
        name = max(effects, key=lambda name: abs(effects[name]))
        return name, effects[name] > 0

    def _settled(self, policy: StepPolicy, is_cheap: Test, loss: Loss) -> StepPolicy:
        """The better of the two settings of the lever between which it turns cheap."""
        name, adds_work = self._lever
        line = self._along(policy, name)[:: -1 if adds_work else 1]
        first = first_true(lambda at: is_cheap(self._trial(line[at])), line.index(policy), len(line))
        return min(line[max(0, first - 1) : first + 1], key=lambda each: loss(self._trial(each)))

    def _descend(self, is_cheap: Test, loss: Loss) -> None:
        if not self._ladders:  # calibration has set them all
            self._trial(self._best)
            return
        most = len(self._tried) + _TRIES_A_FIELD * len(self._ladders)
        self._best = self._settled(self._best, is_cheap, loss)
        others = [name for name in self._ladders if name != self._lever[0]]
        for share, name in itertools.product(_STRIDES, others):
            for neighbour in self._neighbours(name, share):
                if len(self._tried) >= most:
                    return
                settled = self._settled(neighbour, is_cheap, loss)
                self._best = min(self._best, settled, key=lambda each: loss(self._trial(each)))

    def _try_within(self, steps: int) -> None:
        def loss(trial: Trial) -> float:
            return -trial.psnr if spent(trial) <= steps else spent(trial)

        self._descend(lambda trial: spent(trial) <= steps, loss)

    def _try_around(self, spare: Spare) -> None:
        def is_short(margin: float, trial: Trial) -> bool:
            return spare(trial) < margin

        def loss(margin: float, trial: Trial) -> float:
            surplus = min(spare(trial) - margin, A_DOUBLING)
            return A_DOUBLING * math.log2(spent(trial)) - (surplus / _STEEPER if surplus > 0 else surplus * _STEEPER)

        for margin in _MARGINS:
            self._descend(functools.partial(is_short, margin), functools.partial(loss, margin))
        for margin in _FALLBACKS if self._ladders else ():
            self._settled(self._best, functools.partial(is_short, margin), functools.partial(loss, margin))
