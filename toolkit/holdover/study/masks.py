"""Searching fixed masks: how many steps to compute, and where to crowd them."""

import itertools
from collections.abc import Callable

import numpy as np
from scipy.special import betaincinv

from holdover.steps.mask import FixedMask
from holdover.steps.policy import StepPolicy
from holdover.study.fields import first_true
from holdover.study.setting_search import SettingSearch, Spare
from holdover.study.trial import Trial

Shape = tuple[float, float]  # of a beta distribution. Below 1, steps crowd at the start or the end
_EVEN = (1.0, 1.0)
_SHAPES = list(itertools.product((1.0, 0.7, 0.5), (1.0, 0.7, 1.4)))
_MARGINS = (0, 4, 8, 14)  # dB above a target


def spread(computed: int, steps: int, shape: Shape = _EVEN) -> FixedMask:
    """A mask that computes exactly `computed` of `steps`."""
    order = np.arange(computed)
    skipped_before = np.rint((steps - computed) * betaincinv(*shape, order / computed))
    chosen = set(order + skipped_before)
    return FixedMask(mask="".join("R" if step in chosen else "S" for step in range(steps)))


class MaskSearch(SettingSearch):
    def __init__(self, trial_of: Callable[[StepPolicy], Trial], total: int) -> None:
        super().__init__(trial_of)
        self._total = total

    def covers(self, policy: StepPolicy | None) -> bool:
        return type(policy) is FixedMask

    def _best_shape(self, count: int) -> Shape:
        return max(_SHAPES, key=lambda shape: self._trial(spread(count, self._total, shape)).psnr)

    def _fewest(self, shape: Shape, spare: Spare, margin: float, start: int) -> int:
        def is_enough(index: int) -> bool:
            return spare(self._trial(spread(index + 1, self._total, shape))) >= margin

        return min(self._total, first_true(is_enough, start - 1, self._total) + 1)

    def _try_within(self, steps: int) -> None:
        self._best_shape(min(steps, self._total))

    def _try_around(self, spare: Spare) -> None:
        count = self._fewest(_EVEN, spare, 0, start=max(1, self._total // 3))
        shape = self._best_shape(min(count, max(1, self._total // 2)))  # with more, the shapes hardly differ
        for margin in _MARGINS:
            count = self._fewest(shape, spare, margin, start=count)
