"""Searching DreamZero's rule."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from holdover.steps.policy import StepPolicy
from holdover.steps.velocity import VelocitySkip
from holdover.study.setting_search import A_DOUBLING, SettingSearch, Spare
from holdover.study.trial import Trial

_MARGINS = (0, 4, 8)  # dB above a target
_ROUNDING = 1e-6  # smaller gaps differ between machines, so they all count as one value
_OPTIONS: dict[str, list[object]] = {"extrapolate": [True], "compute_last": [1, 2, 4]}


def threshold_range(cosines: Sequence[float]) -> tuple[float, float]:
    """The range of log10(1 - threshold) that matters, given the cosines between a reference's neighbouring steps.

    After a skip the compared velocities are further apart, so the range reaches well past the largest gap seen.
    """
    gaps = 1 - np.asarray(cosines or [0.99])
    gaps = np.log10(np.where(gaps < _ROUNDING, _ROUNDING / 10, gaps))
    lowest = math.floor(gaps.min() * 10 - 1) / 10
    highest = math.ceil(max(gaps.max() + 1, -1) * 10) / 10
    return lowest, min(0.0, highest)


def threshold(log_gap: float) -> float:
    """1 - 10 ** log_gap, with two significant digits in the gap."""
    return round(1 - float(f"{10**log_gap:.2g}"), 10)


class Thresholds(SettingSearch):
    """`cosines` are those in the references of `total` steps. With `vllm_omni`, the options stay off."""

    def __init__(
        self, trial_of: Callable[[StepPolicy], Trial], cosines: Sequence[float], total: int, vllm_omni: bool
    ) -> None:
        super().__init__(trial_of)
        self._ladder = [threshold(gap) for gap in np.linspace(*threshold_range(cosines), 15)]  # cautious first
        self._total = total
        self._options = {} if vllm_omni else _OPTIONS

    def covers(self, policy: StepPolicy | None) -> bool:
        return type(policy) is VelocitySkip and self._options.keys() >= set(policy.beyond_vllm_omni)

    def _worth(self, policy: VelocitySkip) -> float:
        trial = self._trial(policy)
        return trial.psnr - A_DOUBLING * math.log2(trial.steps)

    def _with_best_options(self, policy: VelocitySkip) -> VelocitySkip:
        """Each is raised for as long as it buys more than the steps that it costs."""
        for name, values in self._options.items():
            for value in values:
                changed = policy.model_copy(update={name: value})
                if self._worth(changed) <= self._worth(policy):
                    break
                policy = changed
        return policy

    def _bisect(self, like: VelocitySkip, countdown: int, test: Callable[[Trial], bool]) -> VelocitySkip:
        """The most cautious threshold that passes the test, or else the boldest."""
        policies = [like.model_copy(update={"thresholds": (at,), "countdowns": (countdown,)}) for at in self._ladder]
        first = bisect.bisect_left(policies, True, key=lambda policy: test(self._trial(policy)))
        return policies[min(first, len(policies) - 1)]

    def _calibrate(self, countdowns: list[int], tests: Sequence[Callable[[Trial], bool]]) -> None:
        """Try DreamZero's setting. Find where each of the `tests` turns true, and again with any options that help."""
        self._trial(VelocitySkip())
        for test in tests:
            found = [self._bisect(VelocitySkip(), countdown, test) for countdown in countdowns]
            best = max(found, key=self._worth)
            if (like := self._with_best_options(best)) != best:
                for countdown in countdowns:
                    self._bisect(like, countdown, test)

    def _try_within(self, steps: int) -> None:
        shortest = max(1, math.ceil((self._total - 2) / max(1, steps - 2)) - 1)
        countdowns = sorted({math.ceil(shortest * factor) for factor in (1, 1.5, 2.5)})
        self._calibrate(countdowns, [lambda trial: trial.steps <= steps])

    def _try_around(self, spare: Spare) -> None:
        def is_short(margin: float, trial: Trial) -> bool:
            return spare(trial) < margin

        shortest = max(1, self._total // 25)
        tests = [functools.partial(is_short, margin) for margin in _MARGINS]
        self._calibrate([shortest, 2 * shortest, 4 * shortest], tests)
