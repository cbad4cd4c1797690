"""The order in which a search tries plans."""

import math

import numpy as np

from holdover.study.confirm import Gap, Walk


def halved(steps: int) -> int:
    """Steps for the later chunks of a video. Their history settles the layout, so they often need about half."""
    return max(1, steps // 2)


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
