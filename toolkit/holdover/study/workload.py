"""What each budget would buy, found by replaying recorded lookups through the real store."""

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from holdover.config import Config
from holdover.engine import CACHES, Engine
from holdover.exact.cache import Access
from holdover.exact.store import STORES, Eviction
from holdover.pipeline.private import Pipeline
from holdover.study import progress
from holdover.study.calls import Call, CallSpec
from holdover.study.gauges import new_bar
from holdover.study.runner import Runner

_POINTS = 20
REACH = 1.25  # of the smallest budget that gets every hit, up to which others are worth showing


class Outcome(NamedTuple):
    budget: int
    hits: int
    hit_rate: float
    bytes: int
    """The most that was held."""
    seconds_saved: float
    """The computing that the hits avoid, for a pipeline call. The lookups' own cost is not taken off."""


@dataclass(frozen=True, eq=False)
class Workload:
    """One cache's lookups, call by call, recorded with no budget so that each has its size and time."""

    calls: Sequence[Sequence[Access]]
    eviction: Eviction
    reasons: Sequence[str] = ()
    cache: str = ""
    _replays: dict[tuple[int, Eviction], Outcome] = field(default_factory=dict, init=False, repr=False)

    @functools.cached_property
    def lookups(self) -> int:
        return sum(len(access.keys) for call in self.calls for access in call)

    def reordered(self, order: Sequence[int]) -> "Workload":
        """The workload of making the recorded calls in this order. A call may come many times."""
        return Workload([self.calls[index] for index in order], self.eviction, self.reasons, self.cache)

    def replay(self, budget: int, eviction: Eviction | None = None) -> Outcome:
        asked = (budget, eviction or self.eviction)
        if asked not in self._replays:  # a slider draws the same curve again at each move
            self._replays[asked] = self._replay(*asked)
        return self._replays[asked]

    def _replay(self, budget: int, eviction: Eviction) -> Outcome:
        store = STORES[eviction](budget)
        hits = 0
        most = 0
        seconds = 0.0
        for call in self.calls:
            store.new_cycle()
            for access in call:
                if len(access.keys) == 1 and store.get(access.keys[0]):  # nearly all are, and there may be millions
                    hits += 1
                    seconds += access.seconds
                    continue
                found = sum(itertools.takewhile(bool, map(store.get, access.keys)))
                hits += found
                seconds += found * access.seconds
                for key in reversed(access.keys):
                    if store.get(key) is None:
                        store.put(key, True, access.size)
                most = max(most, store.bytes)
        return Outcome(budget, hits, hits / max(1, self.lookups), most, seconds / max(1, len(self.calls)))

    @functools.cached_property
    def unlimited(self) -> Outcome:
        return self.replay(2**62)

    @functools.cached_property
    def enough(self) -> int:
        """The smallest budget that gets every hit there is to get."""
        every = self.unlimited.hits
        # Every size is a multiple of this, so no budget in between behaves differently.
        unit = math.gcd(*{max(1, access.size) for call in self.calls for access in call}) or 1
        budgets = range(0, self.unlimited.bytes + 1, unit)
        if len(budgets) > 1 and self.replay(budgets[-2]).hits < every:  # as on a schedule, all of which is needed
            return budgets[-1]
        return budgets[bisect.bisect_left(budgets, True, key=lambda budget: self.replay(budget).hits == every)]

    def curve(self, points: int = _POINTS, eviction: Eviction | None = None) -> list[Outcome]:
        """Outcomes from no budget to a quarter more than is enough."""
        return [self.replay(budget, eviction) for budget in self.budgets(points)]

    def budgets(self, points: int = _POINTS) -> list[int]:
        top = REACH * (self.enough or self.unlimited.bytes)
        return sorted({self.enough, *(round(top * i / points) for i in range(points + 1))})


def replay_curves(workloads: Iterable[Workload]) -> None:
    """Ahead of drawing them, which can show no progress and cannot be cancelled."""
    with progress.watching(new_bar()):
        for workload in workloads:
            progress.current().begin("Replaying the lookups", _POINTS)
            for done, budget in enumerate(workload.budgets()):
                progress.check()
                workload.replay(budget)
                progress.current().reach(done)


def record(pipe: Pipeline, calls: Sequence[CallSpec | Call], config: Config | None = None) -> dict[str, Workload]:
    """Make each call once, and return the workload of each of the config's exact caches."""
    runner = Runner(pipe)
    config = config or Config()
    empty = {name: {"budget": 0} for name in CACHES} | {"prefix": {"budget": 0, "host_budget": 0, "disk": None}}
    changes = {name: part.model_copy(update=empty[name]) for name in CACHES if (part := getattr(config, name))}
    engine = Engine(config.replace(**changes), measuring=True, profile=True)
    traces: dict[str, list[list[Access]]] = {name: [] for name in engine.caches}
    with progress.watching(new_bar()), contextlib.closing(engine):
        progress.current().begin("Recording lookups", len(calls))
        for done, call in enumerate(calls, 1):
            runner.execute(call if isinstance(call, Call) else Call.parse(call), engine, output_type=None)
            for name, cache in engine.caches.items():
                traces[name].append(cache.trace)
            progress.current().reach(done)
    caches = engine.caches.items()
    return {name: Workload(traces[name], cache.eviction, list(cache.reasons), name) for name, cache in caches}
