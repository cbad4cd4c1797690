"""The order in which a search tries plans and thresholds."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from holdover.steps.velocity import VelocitySkip
from holdover.study.confirm import Gap, Walk
from holdover.study.front import pareto_front
from holdover.study.targets import Quality
from holdover.study.trial import Trial

TrialOf = Callable[[VelocitySkip], Trial]
_MARGINS = (0, 4, 8)  # dB above a target. A few calibration calls miss the tail, and being sure takes room to spare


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


def halved(steps: int) -> int:
    """Steps for the later chunks of a video. Their history settles the layout, so they often need about half."""
    return (steps + 1) // 2


def plan_walk(total: int, chunked: bool) -> Walk[tuple[int, int]]:
    """Plans with the same steps in every chunk, then cheaper ones that spend more on the first."""
    most = max(1, total - 1)
    even = max(2, round(most / 6))  # each walk starts where the last one ended
    uneven = most

    def walk(gap: Gap[tuple[int, int]]) -> None:
        nonlocal even, uneven
        even = _fewest_steps(lambda count: gap((count, count)), most, even)
        cheaper = [count for count in range(2, most + 1) if count + halved(count) < 2 * even]
        if chunked and cheaper:
            uneven = _fewest_steps(lambda count: gap((count, halved(count))), cheaper[-1], uneven)

    return walk


def _fewest_steps(gap: Gap[int], most: int, count: int) -> int:
    """From `count`, try plans until one reaches the target and the plan a step shorter does not, or all fail."""
    count = min(count, most)
    failing = 0
    passing = most + 1
    gaps = {}
    while passing - failing > 1:
        gaps[count] = gap(count)
        if gaps[count] >= 0:
            passing = count
        else:
            failing = count
        # PSNR rises about linearly with the logarithm of the steps, by some 10 dB a doubling until we know better.
        slope = 10 / math.log(2)
        if failing in gaps and passing in gaps:
            slope = (gaps[passing] - gaps[failing]) / math.log(passing / failing)
        reach = float(np.clip(-gaps[count] / slope, -math.log(2), math.log(2)))
        count = min(passing - 1, max(failing + 1, math.ceil(count * math.exp(reach))))
    return passing


def _countdowns(total: int, steps: int | None) -> list[int]:
    if steps is None:
        shortest = max(1, total // 25)
        return [shortest, 2 * shortest, 4 * shortest]
    shortest = max(1, math.ceil((total - 2) / max(1, steps - 2)) - 1)
    return sorted({math.ceil(shortest * factor) for factor in (1, 1.5, 2.5)})


def _calibrate(
    trial_of: TrialOf, cosines: Sequence[float], countdowns: list[int], tests: Sequence[Callable[[Trial], bool]]
) -> dict[VelocitySkip, Trial]:
    """DreamZero's setting, and those met in bisecting one threshold for where each of the `tests` turns true.

    `trial_of` scores on the calibration calls, so that the held-out calls play no part in this choice.
    """
    ladder = [threshold(gap) for gap in np.linspace(*threshold_range(cosines), 15)]  # cautious first
    tried = {VelocitySkip(): trial_of(VelocitySkip())}

    def passes(test: Callable[[Trial], bool], policy: VelocitySkip) -> bool:
        if policy not in tried:
            tried[policy] = trial_of(policy)
        return test(tried[policy])

    for countdown, test in itertools.product(countdowns, tests):
        policies = [VelocitySkip(thresholds=(level,), countdowns=(countdown,)) for level in ladder]
        bisect.bisect_left(policies, True, key=functools.partial(passes, test))
    return tried


def thresholds_within(trial_of: TrialOf, cosines: Sequence[float], total: int, steps: int) -> list[VelocitySkip]:
    """Settings for a number of steps, in the order to try them."""
    tried = _calibrate(trial_of, cosines, _countdowns(total, steps), [lambda trial: trial.steps <= steps])
    return sorted(tried, key=lambda policy: (max(tried[policy].steps, steps), -tried[policy].psnr))


def threshold_walk(trial_of: TrialOf, cosines: Sequence[float], total: int, target: Quality) -> Walk[VelocitySkip]:
    """Along the settings that nothing cheaper beats on the calibration calls."""

    def spare(trial: Trial) -> float:
        return target.level(target.evidence(trial)) - target.decibels

    def is_short(margin: float, trial: Trial) -> bool:
        return spare(trial) < margin

    tests = [functools.partial(is_short, margin) for margin in _MARGINS]
    tried = _calibrate(trial_of, cosines, _countdowns(total, None), tests)
    front = pareto_front(tried, cost=lambda policy: tried[policy].steps, quality=lambda policy: spare(tried[policy]))
    # Start a little below the target: held-out calls may score higher.
    at = min(len(front) - 1, sum(is_short(-3, tried[policy]) for policy in front))

    def walk(gap: Gap[VelocitySkip]) -> None:
        nonlocal at
        while gap(front[at]) < 0 and at < len(front) - 1:
            at += 1
        while at and gap(front[at - 1]) >= 0:
            at -= 1

    return walk
