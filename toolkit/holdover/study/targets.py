"""What `tune` may be asked for, and how sure some scores make it."""

import math
import numbers
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from holdover.study.evidence import CONFIDENCE, Evidence, Interval
from holdover.study.metrics import PSNR_CAP
from holdover.study.trial import Trial

SHARE = 0.9
_SURE = 0.6  # each end of such an interval is right four times in five


def check_count(name: str, count: int, least: int) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < least:
        raise ValueError(f"{name} must be a whole number from {least} up, got {count!r}.")
    return int(count)


def check_steps(steps: int) -> int:
    return check_count("steps", steps, 1)


def check_seeds(max_seeds: int | None) -> int | None:
    return None if max_seeds is None else check_count("max_seeds", max_seeds, 0)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _decibels(name: str, value: float) -> float:
    if not (_is_number(value) and 0 < value <= PSNR_CAP):
        raise ValueError(f"{name} must be above 0 and at most {PSNR_CAP:g} dB, got {value!r}.")
    return float(value)


@dataclass(frozen=True)
class Quality(ABC):
    """A figure of the PSNR of new requests, which is to reach a goal."""

    decibels: float
    most_seeds: ClassVar[int]  # to add, unless the user says otherwise

    @property
    @abstractmethod
    def goal(self) -> float: ...

    @abstractmethod
    def evidence(self, trial: Trial) -> Evidence: ...

    @abstractmethod
    def estimate(self, evidence: Evidence) -> float: ...

    @abstractmethod
    def interval(self, evidence: Evidence, confidence: float, growth: float = 1) -> Interval: ...

    @abstractmethod
    def level(self, evidence: Evidence) -> float:
        """The `decibels` that these very scores would just meet."""

    @abstractmethod
    def describe(self, evidence: Evidence) -> str: ...

    @abstractmethod
    def is_promising(self, evidence: Evidence, growth: float) -> bool:
        """Whether `growth` times the calls, scoring like these, would make it sure, or as sure as it can be."""

    def is_sure(self, evidence: Evidence) -> bool:
        return self.interval(evidence, _SURE).low >= self.goal

    def is_beyond_doubt(self, evidence: Evidence) -> bool:
        """Sure enough to stop early. Each look at more seeds is another chance to be lucky, so this asks for more."""
        return self.interval(evidence, CONFIDENCE).low >= self.goal

    def is_likely(self, evidence: Evidence) -> bool:
        return self.estimate(evidence) >= self.goal

    def is_possible(self, evidence: Evidence) -> bool:
        return self.interval(evidence, _SURE).high >= self.goal


@dataclass(frozen=True)
class Mean(Quality):
    most_seeds = 8  # eight times as many saved 3% of the steps

    @property
    def goal(self) -> float:
        return self.decibels

    def evidence(self, trial: Trial) -> Evidence:
        return trial.mean_evidence()

    def estimate(self, evidence: Evidence) -> float:
        return evidence.mean()

    def interval(self, evidence: Evidence, confidence: float, growth: float = 1) -> Interval:
        return evidence.mean_interval(confidence, growth)

    def level(self, evidence: Evidence) -> float:
        return evidence.mean()

    def describe(self, evidence: Evidence) -> str:
        return f"{evidence.mean():.1f} dB"

    def is_promising(self, evidence: Evidence, growth: float) -> bool:
        low = self.interval(evidence, _SURE, growth).low
        return low >= self.goal if math.isfinite(low) else self.is_likely(evidence)

    def __str__(self) -> str:
        return f"a mean of {self.decibels:g} dB"


@dataclass(frozen=True)
class Floor(Quality):
    share: float
    most_seeds = 64

    @property
    def goal(self) -> float:
        return self.share

    def evidence(self, trial: Trial) -> Evidence:
        return trial.share_evidence()

    def estimate(self, evidence: Evidence) -> float:
        return evidence.share(self.decibels)

    def interval(self, evidence: Evidence, confidence: float, growth: float = 1) -> Interval:
        return evidence.share_interval(self.decibels, confidence, growth)

    def level(self, evidence: Evidence) -> float:
        return float(np.quantile(evidence.scores, 1 - self.share, method="lower"))

    def describe(self, evidence: Evidence) -> str:
        return f"{self.decibels:g} dB in {100 * self.estimate(evidence):.3g}%"

    def is_promising(self, evidence: Evidence, growth: float) -> bool:
        return self.estimate(evidence) == 1 or self.interval(evidence, _SURE, growth).low >= self.goal

    def __str__(self) -> str:
        return f"{self.decibels:g} dB in {100 * self.share:g}% of requests"


def as_arguments(target: Quality | int) -> dict[str, float]:
    """Those of `tune` that name this target."""
    if isinstance(target, int):
        return {"steps": target}
    return {"floor": target.decibels, "share": target.share} if isinstance(target, Floor) else {"psnr": target.decibels}


def checked_target(
    psnr: float | None = None, floor: float | None = None, share: float | None = None, steps: int | None = None
) -> Quality | int:
    """A quality to reach, or the steps to stay within."""
    if share is not None and floor is None:
        raise ValueError("share is the share of requests that reach a floor, so give a floor in dB too.")
    given = {name: value for name, value in dict(psnr=psnr, floor=floor, steps=steps).items() if value is not None}
    if len(given) != 1:
        raise ValueError(f"Give one target of psnr, floor and steps, got {' and '.join(given) or 'none'}.")
    if steps is not None:
        return check_steps(steps)
    name, decibels = given.popitem()
    if name == "psnr":
        return Mean(_decibels(name, decibels))
    share = SHARE if share is None else share
    if not (_is_number(share) and 0 < share < 1):
        raise ValueError(f"share must be above 0 and below 1, such as 0.9 for nine requests in ten, got {share!r}.")
    return Floor(_decibels(name, decibels), float(share))
