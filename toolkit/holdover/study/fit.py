"""Fitting a plan, jump by jump and in closed loop.

Pass j runs every calibration call under the plan so far, up to jump j, and regresses the recorded latent on the
plan's own terms there. Earlier denoiser outputs are shared between passes, so K jumps cost K steps a call.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from holdover.caches.plan import FittedPlan, Mix, Plan, PlannedTrajectory, term, term_names
from holdover.caches.policies import Trajectory
from holdover.caches.schedule import Schedule
from holdover.study import progress
from holdover.study.path import choose_steps, regress
from holdover.study.recording import gram
from holdover.study.references import Reference, References
from holdover.study.runner import Enough

RIDGE = 1e-6


@dataclass
class _Group:
    """The trajectories that will share a plan."""

    schedule: Schedule
    later: bool
    steps: int
    computed: tuple[int, ...]
    products: Tensor
    mixes: list[Mix] = field(default_factory=list)

    @property
    def open(self) -> bool:
        return len(self.mixes) < len(self.computed)

    def plan(self) -> Plan:
        unfitted: list[Mix] = [{"stepped": 1.0}] * (len(self.computed) - len(self.mixes))
        mixes = (*self.mixes, *unfitted)
        return Plan(steps=self.steps, computed=self.computed, later=self.later, mixes=mixes, schedule=self.schedule)


def _name(trajectory: dict[str, Any]) -> str:
    return json.dumps([trajectory[part] for part in ("schedule", "later", "steps")], sort_keys=True)


def _groups(references: References, calibration: list[Reference], counts: tuple[int, int]) -> dict[str, _Group]:
    members = defaultdict(list)
    for reference in calibration:
        if not reference.trajectories:
            raise ValueError("A plan cannot be fitted to this pipeline. " + " ".join(reference.notes))
        for index, trajectory in enumerate(reference.trajectories):
            members[_name(trajectory)].append((reference, index, trajectory))

    def own_sums() -> dict[str, Any]:
        mine = {
            name: [r.tensor(f"{i}.gram") for r, i, _ in each if references.owns(r.call)]
            for name, each in members.items()
        }
        return {name: torch.stack(each).sum(0).tolist() for name, each in mine.items() if each}

    shares, groups = references.ranks.gather(own_sums), {}
    for name, each in members.items():
        first = each[0][2]
        products = torch.tensor([share[name] for share in shares if name in share], dtype=torch.float64).sum(0)
        computed = choose_steps(
            products, counts[first["later"]], [step for *_, trajectory in each for step in trajectory["forced"]]
        )
        groups[name] = group = _Group(Schedule(**first["schedule"]), first["later"], first["steps"], computed, products)
        if len(computed) == group.steps:
            group.mixes = list(group.plan().mixes)
    return groups


class _Probe(PlannedTrajectory):
    """Runs a group's plan up to its first unfitted jump, and hands over the terms there."""

    def __init__(self, group: _Group, recorded: Callable[[int], Tensor], found: Callable[[list[str], Tensor], None]):
        plan = group.plan()
        super().__init__(FittedPlan(plans=(plan,)), plan)
        self._wanted, self._done = len(group.mixes), not group.open
        self._recorded, self._found = recorded, found

    def computes(self) -> bool:
        return super().computes() and (not self._done or self.step == 0 or self.step in self.forced)

    def next_latent(self, latent: Tensor, stepped: Tensor, clean: Tensor | None = None) -> Tensor:
        if not self._done:
            stepped = super().next_latent(latent, stepped, clean)
        # What follows, such as a video's next chunk, starts from the recorded result.
        return self._recorded(self.step).to(stepped, copy=True) if self.step == self.steps else stepped

    def jump(self, index: int, terms: dict[str, Tensor]) -> Tensor:
        if index < self._wanted:
            return super().jump(index, terms)
        self._done = True
        error = self._recorded(self.step).float() - terms["stepped"].cpu().float()
        names = term_names(terms)
        self._found(names, gram([*(term(name, terms) for name in names), error]))
        return terms["stepped"]


def _probe(references: References, reference: Reference, groups: dict[str, _Group], sums: dict[str, Any]) -> None:
    names = list(map(_name, reference.trajectories))
    last = max((index for index, name in enumerate(names) if groups[name].open), default=None)
    indices = iter(range(len(names)))

    def begin(schedule: Schedule, later: bool) -> Trajectory:
        index = next(indices)

        def found(terms: list[str], products: Tensor) -> None:
            sums[names[index]] = (terms, products + sums.get(names[index], (terms, 0))[1])
            if index == last:
                raise Enough

        return _Probe(groups[names[index]], lambda step: reference.tensor(f"{index}.{step}"), found)

    if last is not None:
        runner = references.runner
        runner.run(reference.call, runner.sharing_engine(), share=True, start=lambda _: begin)


def _solve(terms: list[str], products: Tensor) -> Mix:
    # The fit is of a correction to the scheduler's own result, so the ridge leans towards leaving that alone.
    weights = dict(zip(terms, regress(products[:-1, :-1], products[:-1, -1:], RIDGE)[:, 0].tolist(), strict=True))
    weights["stepped"] += 1
    return {name: float(f"{weight:.9g}") for name, weight in weights.items()}


def fit_plan(references: References, calibration: list[Reference], counts: tuple[int, int]) -> FittedPlan:
    groups = _groups(references, calibration, counts)
    mine = [reference for reference in calibration if references.owns(reference.call)]
    passes = max(len(group.computed) - len(group.mixes) for group in groups.values())
    progress.current().begin(f"Fitting a {counts[0]}-step plan", passes * len(mine))

    def one_pass(number: int) -> dict[str, Any]:
        sums: dict[str, Any] = {}
        for done, reference in enumerate(mine, 1):
            _probe(references, reference, groups, sums)
            progress.current().reach(number * len(mine) + done)
        return {name: (terms, products.tolist()) for name, (terms, products) in sums.items()}

    for number in range(passes):
        shares = references.ranks.gather(functools.partial(one_pass, number))
        for name, group in groups.items():
            if group.open:
                found = [share[name] for share in shares if name in share]
                products = torch.tensor([each for _, each in found], dtype=torch.float64).sum(0)
                if not found or not products.isfinite().all():
                    raise ValueError("A plan cannot be fitted: a callback edits the latents, or they are not finite.")
                group.mixes.append(_solve(found[0][0], products))
    return _finish(groups, calibration)


def draft_plan(references: References, calibration: list[Reference], counts: tuple[int, int]) -> FittedPlan:
    """An open-loop fit from the Gram matrix alone. It runs no model, and scores a few decibels below `fit_plan`."""
    groups = _groups(references, calibration, counts)
    for group in groups.values():
        for jump, end in enumerate([*group.computed[1:], group.steps][len(group.mixes) :]):
            past = group.computed[: jump + 1][::-1][:3]
            rows = {"latent0": past[0], "first": 0} | {f"velocity{n}": group.steps + 1 + s for n, s in enumerate(past)}
            at = torch.tensor(list(rows.values()))
            weights = regress(group.products[at[:, None], at], group.products[at, end, None], RIDGE)
            group.mixes.append(dict(zip(rows, weights[:, 0].tolist(), strict=True)))
    return _finish(groups, calibration)


def _finish(groups: dict[str, _Group], calibration: list[Reference]) -> FittedPlan:
    plans = tuple(group.plan() for group in groups.values())
    return FittedPlan(plans=plans, fitted_on=tuple(reference.call.key for reference in calibration))
