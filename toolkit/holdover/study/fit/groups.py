"""The calibration trajectories that will share a plan, and that plan as far as it is fitted."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from holdover.notes import Mismatch
from holdover.pipeline.private import Scheduler
from holdover.steps.noise import Noise, Solver
from holdover.steps.recipe import Plan
from holdover.steps.schedule import Schedule
from holdover.steps.terms import Mix
from holdover.study.fit.path import FIRST_RUNG, choose_steps
from holdover.study.ranks import Dealer
from holdover.study.records import TrajectoryRecord
from holdover.study.references import Reference


class Counts(NamedTuple):
    """The steps to compute in a call's first trajectory on a schedule, and in each later one."""

    first: int
    later: int


@dataclass
class Group:
    schedule: Schedule
    later: bool
    steps: int
    computed: tuple[int, ...]
    products: Tensor  # the Gram matrix of the recorded runs
    noise: Noise | None  # where the plan is to be a sampler of its own
    anchor: str  # the term that the fit corrects
    forced: list[int]
    mixes: list[Mix] = field(default_factory=list)
    source: "Group | None" = None  # whose recorded runs this is the tail of
    rung: int = FIRST_RUNG  # that its path was chosen on

    def __post_init__(self) -> None:
        if len(self.computed) == self.steps and not self.mixes:  # the uncached run, which has nothing to fit
            self.mixes = [{"stepped": 1.0}] * self.steps

    @property
    def offset(self) -> int:
        """The steps of the recorded runs that come before this plan."""
        return 0 if self.source is None else self.source.steps - self.steps

    @property
    def is_open(self) -> bool:
        return len(self.mixes) < len(self.computed)

    def rerouted(self, rung: int, count: int | None = None, through: Sequence[int] = ()) -> "Group":
        """The same runs on another path, which is yet to be fitted."""
        forced = [*self.forced, *through]
        computed = choose_steps(self.products, count or len(self.computed), forced, self.schedule.clipped, rung)
        return replace(self, computed=computed, rung=rung, mixes=[])

    def plan(self) -> Plan:
        unfitted: list[Mix] = [{self.anchor: 1.0}] * (len(self.computed) - len(self.mixes))
        mixes = (*self.mixes, *unfitted)
        return Plan(steps=self.steps, computed=self.computed, later=self.later, mixes=mixes, schedule=self.schedule)


def _is_alike(ours: TrajectoryRecord | Group, theirs: TrajectoryRecord) -> bool:
    return (ours.later, ours.steps, ours.schedule) == (theirs.later, theirs.steps, theirs.schedule)


def places_of(groups: list[Group], reference: Reference) -> list[int]:
    """Which group each of a call's trajectories belongs to, if any."""
    pairs = itertools.product(reference.trajectories, enumerate(groups))
    return [place for trajectory, (place, group) in pairs if _is_alike(group.source or group, trajectory)]


def noise_of(scheduler: Scheduler, trajectory: TrajectoryRecord) -> Noise | None:
    """None unless a deterministic solver took the trajectory all the way."""
    if trajectory.stochastic or trajectory.steps < len(trajectory.schedule.timesteps):
        return None
    try:
        return Solver(scheduler, trajectory.schedule).noise
    except Mismatch:
        return None


def _new_group(scheduler: Scheduler, members: list[TrajectoryRecord], products: Tensor, counts: Counts) -> Group:
    first = members[0]
    forced = [step for member in members for step in member.forced]
    computed = choose_steps(products, counts.later if first.later else counts.first, forced, first.schedule.clipped)
    noises = [noise_of(scheduler, member) for member in members]
    noise = noises[0] if all(noises) and len(computed) < first.steps else None
    anchor = "stepped" if noise is None else "latent0"
    return Group(first.schedule, first.later, first.steps, computed, products, noise, anchor, forced)


def make_groups(scheduler: Scheduler, dealer: Dealer, calibration: list[Reference], counts: Counts) -> list[Group]:
    members: list[list[tuple[Reference, int, TrajectoryRecord]]] = []
    for reference in calibration:
        for index, trajectory in enumerate(reference.trajectories):
            alike = next((each for each in members if _is_alike(each[0][2], trajectory)), None)
            if alike is None:
                alike = []
                members.append(alike)
            alike.append((reference, index, trajectory))

    def own_sums() -> list[list[list[float]] | None]:
        grams = [[reference.gram(at) for reference, at, _ in each if dealer.owns(reference.call)] for each in members]
        return [torch.stack(each).sum(0).tolist() if each else None for each in grams]

    groups = []
    for each, sums in zip(members, zip(*dealer.ranks.gather(own_sums), strict=True), strict=True):
        products = torch.tensor([share for share in sums if share is not None], dtype=torch.float64).sum(0)
        groups.append(_new_group(scheduler, [trajectory for *_, trajectory in each], products, counts))
    return groups
