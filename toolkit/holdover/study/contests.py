"""Holdover against the best other method, in the file that the comparison benchmark writes."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, NotRequired, TypedDict

from holdover.study.standings import LEVELS, Point, at_quality, work_ratio_interval

OURS = "Holdover"
TRAINED = "Holdover, trained"
TUNED_RULE = "DreamZero tuned"  # by Holdover, so it is no public alternative


class Result(TypedDict):
    """What compare.py saves for one method on one model."""

    points: list[Point]
    machine: str
    screened: NotRequired[int]  # how many settings were tried
    minutes: NotRequired[float]  # of training, for each plan
    why: NotRequired[str]  # the reason that there are no points
    fit_in_uncached_calls: NotRequired[dict[str, float]]  # by the plan's steps


Methods = dict[str, Result]  # by method
Results = dict[str, Methods]  # by model
Standings = dict[str, dict[str, float]]  # what `at_quality` gives, by method


def standings_at(methods: Methods, level: float) -> Standings:
    """The figures of the methods that reach a mean PSNR, least work first."""
    found = {name: at_quality(result["points"], level) for name, result in methods.items()}
    reached = {name: figures for name, figures in found.items() if figures is not None}
    return dict(sorted(reached.items(), key=lambda item: item[1]["steps"]))


def leanest(standings: Standings, among: Iterable[str]) -> str:
    return min(among, key=lambda name: standings[name]["steps"])


def peers(standings: Standings) -> list[str]:
    return [name for name in standings if name not in (OURS, TRAINED, TUNED_RULE)]


def work_ratio(standings: Standings, among: Iterable[str], ours: str = OURS) -> float:
    """The least work among some methods, over Holdover's."""
    best = leanest(standings, among)
    return standings[best]["steps"] / standings[ours]["steps"]


class Contest(NamedTuple):
    """One of our methods, and the peer that needs the least work, at a level that both reach."""

    model: str
    level: float
    methods: Methods
    standings: Standings
    ours: str
    peer: str

    @property
    def ratio(self) -> float:
        return work_ratio(self.standings, [self.peer], self.ours)

    def interval(self) -> tuple[float, float]:
        return work_ratio_interval(self.methods[self.peer]["points"], self.methods[self.ours]["points"], self.level)


def contests(results: Results, ours: str) -> Iterator[Contest]:
    for (model, methods), level in itertools.product(results.items(), LEVELS):
        standings = standings_at(methods, level)
        if ours in standings and peers(standings):
            yield Contest(model, level, methods, standings, ours, leanest(standings, peers(standings)))
