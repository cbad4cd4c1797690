"""Finding the cheapest setting that meets a target."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from holdover.steps.velocity import VelocitySkip
from holdover.study.front import pareto_front
from holdover.study.metrics import PSNR_CAP
from holdover.study.trial import Trial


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


def check_steps(steps: int) -> int:
    if isinstance(steps, bool) or not hasattr(steps, "__index__") or steps < 1:
        raise ValueError(f"steps must be a whole number from 1 up, got {steps!r}.")
    return int(steps)


class Target(NamedTuple):
    psnr: float | None
    steps: int | None

    @classmethod
    def checked(cls, psnr: float | None, steps: int | None) -> "Target":
        if (psnr is None) == (steps is None):
            raise ValueError("Give either psnr or steps.")
        if psnr is not None and not 0 < psnr <= PSNR_CAP:
            raise ValueError(f"psnr must be above 0 and at most {PSNR_CAP:g} dB, got {psnr!r}.")
        return cls(psnr, None if steps is None else check_steps(steps))

    def met(self, trial: Trial) -> bool:
        if self.psnr is not None:
            return trial.has_evidence and trial.psnr >= self.psnr
        # A call that the plan declines costs the same whatever the setting, so it does not judge one.
        served = [result for result in trial.results if not result.record.declined] or trial.results
        return dataclasses.replace(trial, results=served).steps <= (self.steps or math.inf)

    def best(self, trials: list[Trial]) -> Trial:
        """Of the trials that meet the target, the best on the other axis. Failing any, the nearest."""
        trials = [trial for trial in trials if trial.has_evidence] or trials
        met = [trial for trial in trials if self.met(trial)]
        cheapest = min(met or trials, key=lambda trial: (trial.denoiser_calls, -trial.psnr))
        finest = max(met or trials, key=lambda trial: (trial.psnr, -trial.denoiser_calls))
        if self.psnr is not None:
            return cheapest if met else finest
        return finest if met else cheapest

    def shortfall(self, best: Trial) -> str:
        if not best.has_evidence:
            return "No setting could be measured on these test calls. Add calls like those that are fitted on."
        wanted = f"a mean of {self.psnr:g} dB" if self.psnr else f"{self.steps} steps"
        return f"No setting tried reached {wanted}. The nearest gives {best.psnr:.1f} dB from {best.steps:.3g} steps."


def halved(steps: int) -> int:
    """Steps for the later chunks of a video. Their history settles the layout, so they often need about half."""
    return (steps + 1) // 2


def cheapest_plan(trial_at: Callable[[int, int], Trial], target: float, total: int, chunked: bool) -> None:
    """Search plans with the same steps in every chunk, then cheaper ones that spend more on the first."""
    most = max(1, total - 1)
    guess = min(most, max(2, round(most / 6)))
    even = _fewest_steps(lambda count: trial_at(count, count), target, most, guess)
    cheaper = [count for count in range(2, most + 1) if count + halved(count) < 2 * even]
    if chunked and cheaper:
        _fewest_steps(lambda count: trial_at(count, halved(count)), target, cheaper[-1], cheaper[-1])


def _fewest_steps(trial_at: Callable[[int], Trial], target: float, most: int, count: int) -> int:
    """From `count`, try plans until one reaches the target and the plan a step shorter does not, or all fail."""
    failing = 0
    passing = most + 1
    scores = {}
    while passing - failing > 1:
        scores[count] = trial_at(count).psnr
        if scores[count] >= target:
            passing = count
        else:
            failing = count
        # PSNR rises about linearly with the logarithm of the steps, by some 10 dB a doubling until we know better.
        slope = 10 / math.log(2)
        if failing in scores and passing in scores:
            slope = (scores[passing] - scores[failing]) / math.log(passing / failing)
        reach = float(np.clip((target - scores[count]) / slope, -math.log(2), math.log(2)))
        count = min(passing - 1, max(failing + 1, math.ceil(count * math.exp(reach))))
    return passing


def _countdowns(total: int, steps: int | None) -> list[int]:
    if steps is None:
        shortest = max(1, total // 25)
        return [shortest, 2 * shortest, 4 * shortest]
    shortest = max(1, math.ceil((total - 2) / max(1, steps - 2)) - 1)
    return sorted({math.ceil(shortest * factor) for factor in (1, 1.5, 2.5)})


def velocity_candidates(
    trial_of: Callable[[VelocitySkip], Trial], cosines: Sequence[float], total: int, target: Target
) -> Iterator[VelocitySkip]:
    """Settings in the order to try them: DreamZero's, and those met in bisecting one threshold for a few countdowns.

    `trial_of` scores on the calibration calls, so that the held-out calls play no part in this choice.
    """
    psnr, steps = target
    ladder = [threshold(gap) for gap in np.linspace(*threshold_range(cosines), 15)]  # cautious first
    tried = {VelocitySkip(): trial_of(VelocitySkip())}
    for countdown in _countdowns(total, steps):

        def passed(level: float, countdown: int = countdown) -> bool:
            policy = VelocitySkip(thresholds=(level,), countdowns=(countdown,))
            trial = trial_of(policy)
            tried[policy] = trial
            return trial.steps <= steps if steps else trial.psnr < (psnr or 0)

        bisect.bisect_left(ladder, True, key=passed)
    if steps:
        yield from sorted(tried, key=lambda policy: (max(tried[policy].steps, steps), -tried[policy].psnr))
        return
    # Of the settings that nothing cheaper beats, start a little below the target: held-out calls may score higher.
    front = pareto_front(tried, cost=lambda policy: tried[policy].steps, quality=lambda policy: tried[policy].psnr)
    floor = min((psnr or 0) - 3, tried[front[-1]].psnr)
    yield from (policy for policy in front if tried[policy].psnr >= floor)
