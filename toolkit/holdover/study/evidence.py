"""What some scores say of requests that were not scored."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy import special

from holdover import markup

CONFIDENCE = 0.9  # of the intervals that a trial shows


class Interval(NamedTuple):
    low: float
    high: float


def _deviations(confidence: float, freedom: float = math.inf) -> float:
    """The standard errors that an interval reaches to each side."""
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be above 0 and below 1, such as 0.9, got {confidence!r}.")
    return float(special.stdtrit(freedom, (1 + confidence) / 2))


def _correlation(values: np.ndarray, groups: np.ndarray, size: float) -> float:
    """Between two values of one group, where the group of a typical value has `size` members."""
    residuals = values - np.mean(values)
    if size == 1 or not residuals.any():
        return 0.0
    totals = np.bincount(groups, residuals)
    found = len(totals) * np.var(totals, ddof=1)
    if_independent = len(values) * np.var(values, ddof=1)
    return float(np.clip((found / if_independent - 1) / (size - 1), 0, 1))


def _lowest_share(share: float, count: float, confidence: float) -> float:
    """Wilson's bound. It is too bold when nearly all pass, so the exact bound for an unbroken run caps it."""
    spread = _deviations(confidence) ** 2 / count
    wilson = (share + spread / 2 - math.sqrt(spread * share * (1 - share) + spread**2 / 4)) / (1 + spread)
    unbroken = ((1 - confidence) / 2) ** (1 / count)
    return max(0.0, min(wilson, unbroken))


@dataclass(frozen=True)
class Evidence:
    """Scores, with the prompt of each. Seeds of one prompt tend to score alike, and so count for less.

    An interval is for new prompts like these or, where there is only one, for new seeds of it. With `growth`, it is
    the interval to expect from that many times the seeds.
    """

    scores: np.ndarray
    prompts: Sequence[Hashable]

    @property
    def prompt_count(self) -> int:
        return len(set(self.prompts))

    def __str__(self) -> str:
        samples = markup.count(len(self.scores), "sample")
        return f"{samples} of {self.prompt_count} prompts" if self.prompt_count > 1 else samples

    def _worth(self, values: np.ndarray, confidence: float, growth: float) -> float:
        """In independent samples: by Kish's design effect, with Korn and Graubard's allowance for few groups."""
        count = len(values) * growth
        freedom = count - 1
        if self.prompt_count > 1:
            numbers = {prompt: number for number, prompt in enumerate(dict.fromkeys(self.prompts))}
            groups = np.array([numbers[prompt] for prompt in self.prompts])
            size = float(np.mean(np.bincount(groups)[groups]))
            count /= 1 + _correlation(values, groups, size) * (size * growth - 1)
            freedom = self.prompt_count - 1
        allowance = (_deviations(confidence) / _deviations(confidence, freedom)) ** 2
        return count * allowance if len(values) > 1 else 0.0

    def mean(self) -> float:
        return fmean(self.scores)

    def mean_interval(self, confidence: float = CONFIDENCE, growth: float = 1) -> Interval:
        """Student's. It is unbounded for a single sample."""
        count = self._worth(self.scores, confidence, growth) if np.isfinite(self.scores).all() else 0
        if not count:
            return Interval(-math.inf, math.inf)
        margin = _deviations(confidence) * float(np.std(self.scores, ddof=1)) / math.sqrt(count)
        return Interval(self.mean() - margin, self.mean() + margin)

    def share(self, floor: float) -> float:
        return float(np.mean(self.scores >= floor))

    def share_interval(self, floor: float, confidence: float = CONFIDENCE, growth: float = 1) -> Interval:
        """It counts passes, and so assumes no shape for the scores' tail."""
        # A few misses cannot show whether they go by prompt, but the lowest quarter of the scores can.
        marks = (floor, float(np.quantile(self.scores, 0.25)))
        count = min(self._worth(self.scores >= mark, confidence, growth) for mark in marks)
        if not count:
            return Interval(0.0, 1.0)
        share = self.share(floor)
        return Interval(_lowest_share(share, count, confidence), 1 - _lowest_share(1 - share, count, confidence))
