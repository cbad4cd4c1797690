"""Searching for a quality on more and more seeds, until the cheapest setting that meets it is known."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

from holdover.study.evidence import Evidence
from holdover.study.targets import Quality

type Gap[Setting] = Callable[[Setting], float]  # about how many dB a setting has to spare. Below zero it falls short
# It tries settings until it has met the cheapest that does not fall short.
type Walk[Setting] = Callable[[Gap[Setting]], None]
_FEWEST_CALLS = 4  # with fewer, the spread of the scores is anyone's guess
_HAIR = 0.01  # dB


class Finding(NamedTuple):
    """A setting's scores on the test calls and some added seeds."""

    cost: float
    evidence: Evidence | None  # none where the scores say nothing of the setting
    seeds: int


def rounds(calls: int, most: int) -> list[int]:
    """The seeds added by the end of each round. Every look is a chance to be lucky, so each doubles the calls."""
    totals = [0]
    while totals[-1] < most:
        total = max(2 * (calls + totals[-1]), _FEWEST_CALLS)
        is_nearly_all = calls + most < 1.5 * total
        totals.append(most if is_nearly_all else total - calls)
    return totals


class Confirmation[Setting: Hashable]:
    """Each round looks for the cheapest setting that all the seeds allowed would confirm, if they scored like those
    so far. Another round follows only while that setting is in doubt.

    The cheapest setting whose own scores meet a target is apt to be a lucky one, so the low end of its interval must.
    """

    def __init__(self, target: Quality, score: Callable[[Setting, int], Finding], calls: int, most_seeds: int) -> None:
        self._target = target
        self._score = score
        self._calls = calls
        self._most_seeds = most_seeds
        self._finished: dict[Setting, Finding] = {}  # by the last round that ended
        self._current: dict[Setting, Finding] = {}

    @property
    def findings(self) -> dict[Setting, Finding]:
        """The last round's, so no lucky one from an earlier round. A round that was cut short adds to them."""
        return self._finished | self._current

    def _is_promising(self, evidence: Evidence, seeds: int) -> bool:
        growth = (self._calls + self._most_seeds) / (self._calls + seeds)
        return self._target.is_sure(evidence) or self._target.is_promising(evidence, growth)

    def _gap(self, seeds: int, setting: Setting) -> float:
        if setting not in self._current:
            self._current[setting] = self._score(setting, seeds)
        evidence = self._current[setting].evidence
        if evidence is None:  # no picture differed from its reference, so only a cheaper setting can say more
            return 0.0
        gap = self._target.level(evidence) - self._target.decibels
        return max(gap, 0.0) if self._is_promising(evidence, seeds) else min(gap, -_HAIR)

    def _standing(self, setting: Setting) -> tuple[int, float, float]:
        cost, evidence, seeds = self.findings[setting]
        if evidence is None:
            return 4, cost, 0
        target = self._target
        passed = [target.is_sure(evidence), self._is_promising(evidence, seeds), target.is_likely(evidence)]
        if any(passed):
            return passed.index(True), cost, -evidence.mean()
        return 3, -target.level(evidence), cost

    def best(self) -> Setting:
        """The cheapest that is sure to meet the target, or else that seems to. Failing any, the nearest."""
        return min(self.findings, key=self._standing)

    def _is_in_doubt(self, seeds: int) -> bool:
        """Whether more seeds could change the answer."""
        target = self._target
        known = [(cost, evidence) for cost, evidence, _ in self.findings.values() if evidence is not None]
        promising = [(cost, evidence) for cost, evidence in known if self._is_promising(evidence, seeds)]
        if not promising:  # perhaps by bad luck
            return any(target.is_possible(evidence) for _, evidence in known)
        lowest = min(cost for cost, _ in promising)
        return not any(target.is_beyond_doubt(evidence) for cost, evidence in promising if cost == lowest)

    def run(self, walk: Walk[Setting]) -> None:
        for seeds in rounds(self._calls, self._most_seeds):
            walk(functools.partial(self._gap, seeds))
            self._finished = self._current
            self._current = {}
            if not self._is_in_doubt(seeds):
                return
