"""Choosing each group's path by fitting a few, and measuring the pictures that they give."""

from holdover.study.fit.groups import Group
from holdover.study.fit.jumps import Fit, Score
from holdover.study.fit.path import LADDER

FEWEST_SAMPLES = 3  # a plan learns one or two by heart on any path, so their scores cannot choose
_ENOUGH_SAMPLES = 8  # for each one fewer, another path must win by a decibel more


class _Climb:
    """Goes along the ladder from a fitted group's rung for as long as the score does not fall."""

    def __init__(self, group: Group, score: Score) -> None:
        self._paths: dict[int, tuple[int, ...]] = {}  # by rung
        self._fitted: dict[tuple[int, ...], tuple[Score, Group]] = {}  # by path
        self.add(group, score)

    def add(self, group: Group, score: Score) -> None:
        self._paths[group.rung] = group.computed
        self._fitted[group.computed] = (score, group)

    @property
    def best(self) -> Group:
        return max(self._fitted.values(), key=lambda each: each[0])[1]

    def choice(self, samples: int) -> Group:
        first_score, first = next(iter(self._fitted.values()))
        gain = self._fitted[self.best.computed][0].psnr - first_score.psnr
        return self.best if gain >= _ENOUGH_SAMPLES - samples else first

    def next(self) -> Group | None:
        """A path that has not been fitted, beside the best so far."""
        top = [rung for rung, path in self._paths.items() if path == self.best.computed]
        for rung in (max(top) + 1, min(top) - 1):
            if rung in self._paths or not 0 <= rung < len(LADDER):
                continue
            group = self.best.rerouted(rung)
            if group.computed not in self._fitted:
                return group
            self._paths[rung] = group.computed
            return self.next()
        return None


def on_best_paths(fit: Fit, groups: list[Group]) -> list[Group]:
    """The groups, fitted. They climb together, since one run serves them all."""
    samples = [fit.samples(groups, place) for place in range(len(groups))]
    places = [place for place, group in enumerate(groups) if group.is_open and samples[place] >= FEWEST_SAMPLES]
    fit.jumps(groups)
    climbs = {place: _Climb(groups[place], fit.score(groups, place)) for place in places}
    while tried := {place: group for place, climb in climbs.items() if (group := climb.next())}:
        groups = [tried.get(place, group) for place, group in enumerate(groups)]
        fit.jumps(groups)
        for place, group in tried.items():
            climbs[place].add(group, fit.score(groups, place))
    return [climbs[place].choice(samples[place]) if place in climbs else group for place, group in enumerate(groups)]
