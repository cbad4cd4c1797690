"""Choosing each group's path by fitting a few, and measuring the pictures that they give."""

from holdover.study.fit.groups import Group
from holdover.study.fit.jumps import Fit, Score
from holdover.study.fit.path import LADDER


class _Climb:
    """Goes along the ladder from a group's first rung for as long as the score does not fall."""

    def __init__(self, group: Group) -> None:
        self._first = group
        self._paths: dict[int, tuple[int, ...]] = {}  # by rung
        self._fitted: dict[tuple[int, ...], tuple[Score, Group]] = {}  # by path

    def add(self, group: Group, score: Score) -> None:
        self._paths[group.rung] = group.computed
        self._fitted[group.computed] = (score, group)

    @property
    def best(self) -> Group:
        return max(self._fitted.values(), key=lambda each: each[0])[1] if self._fitted else self._first

    def next(self) -> Group | None:
        """A path that has not been fitted, beside the best so far."""
        if not self._fitted:
            return self._first if self._first.is_open else None
        top = [rung for rung, path in self._paths.items() if path == self.best.computed]
        for rung in (max(top) + 1, min(top) - 1):
            if rung in self._paths or not 0 <= rung < len(LADDER):
                continue
            group = self._first.rerouted(rung)
            if group.computed not in self._fitted:
                return group
            self._paths[rung] = group.computed
            return self.next()
        return None


def on_best_paths(fit: Fit, groups: list[Group]) -> list[Group]:
    """The groups, fitted. They climb together, since one run serves them all."""
    climbs = list(map(_Climb, groups))
    while any(tried := [climb.next() for climb in climbs]):
        groups = [group or climb.best for group, climb in zip(tried, climbs, strict=True)]
        fit.jumps(groups)
        for place, climb in enumerate(climbs):
            if tried[place]:
                climb.add(groups[place], fit.score(groups, place))
    return [climb.best for climb in climbs]
