"""Searching DreamZero's rule. It is scored on the calibration calls, so the held-out ones play no part in this."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from holdover.steps.velocity import VelocitySkip
from holdover.study.confirm import Gap, Walk
from holdover.study.front import pareto_front
from holdover.study.targets import Quality
from holdover.study.trial import Trial

_MARGINS = (0, 4, 8)  # dB above a target. A few calibration calls miss the tail, and being sure takes room to spare
_A_DOUBLING = 10  # the dB that twice the steps usually buy
_OPTIONS: dict[str, list[object]] = {"extrapolate": [True], "compute_last": [1, 2, 4]}


def threshold_range(cosines: Sequence[float]) -> tuple[float, float]:
    """The range of log10(1 - threshold) that matters, given the cosines between a reference's neighbouring steps.

    After a skip the compared velocities are further apart, so the range reaches well past the largest gap seen.
    """
    gaps = np.log10(np.clip(1 - np.asarray(cosines or [0.99]), 1e-7, 2))
    lowest = math.floor(gaps.min() * 10 - 1) / 10
    highest = math.ceil(max(gaps.max() + 1, -1) * 10) / 10
    return lowest, min(0.0, highest)


def threshold(log_gap: float) -> float:
    """1 - 10 ** log_gap, with two significant digits in the gap."""
    return round(1 - float(f"{10**log_gap:.2g}"), 10)


class Thresholds:
    """`cosines` are those in the references of `total` steps. With `vllm_omni`, the options stay off."""

    def __init__(
        self, trial_of: Callable[[VelocitySkip], Trial], cosines: Sequence[float], total: int, vllm_omni: bool
    ) -> None:
        self._trial_of = trial_of
        self._ladder = [threshold(gap) for gap in np.linspace(*threshold_range(cosines), 15)]  # cautious first
        self._total = total
        self._options = {} if vllm_omni else _OPTIONS
        self._tried: dict[VelocitySkip, Trial] = {}

    def _trial(self, policy: VelocitySkip) -> Trial:
        if policy not in self._tried:
            self._tried[policy] = self._trial_of(policy)
        return self._tried[policy]

    def _worth(self, policy: VelocitySkip) -> float:
        trial = self._trial(policy)
        return trial.psnr - _A_DOUBLING * math.log2(trial.steps)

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

    def within(self, steps: int) -> list[VelocitySkip]:
        """Settings for a number of steps, in the order to try them."""
        shortest = max(1, math.ceil((self._total - 2) / max(1, steps - 2)) - 1)
        countdowns = sorted({math.ceil(shortest * factor) for factor in (1, 1.5, 2.5)})
        self._calibrate(countdowns, [lambda trial: trial.steps <= steps])
        tried = self._tried
        return sorted(tried, key=lambda policy: (max(tried[policy].steps, steps), -tried[policy].psnr))

    def walk(self, target: Quality, held: Sequence[Trial]) -> Walk[VelocitySkip]:
        """Along the settings that nothing cheaper beats, and then over the `held` trials that meet the target."""
        tried = self._tried

        def spare(trial: Trial) -> float:
            return target.level(target.evidence(trial)) - target.decibels

        def is_short(margin: float, trial: Trial) -> bool:
            return spare(trial) < margin

        shortest = max(1, self._total // 25)
        tests = [functools.partial(is_short, margin) for margin in _MARGINS]
        self._calibrate([shortest, 2 * shortest, 4 * shortest], tests)
        front = pareto_front(tried, cost=lambda each: tried[each].steps, quality=lambda each: spare(tried[each]))
        # Start a little below the target: held-out calls may score higher.
        at = min(len(front) - 1, sum(is_short(-3, tried[policy]) for policy in front))
        passing = sorted((trial for trial in held if spare(trial) >= 0), key=lambda trial: trial.steps)

        def walk(gap: Gap[VelocitySkip]) -> None:
            nonlocal at
            while gap(front[at]) < 0 and at < len(front) - 1:
                at += 1
            while at and gap(front[at - 1]) >= 0:
                at -= 1
            for trial in passing:
                assert isinstance(trial.policy, VelocitySkip)
                if gap(trial.policy) >= 0:
                    return

        return walk
