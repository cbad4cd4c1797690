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
from torch.nn.functional import pad

from holdover.steps.plan import FittedPlan, Mix, Plan, PlannedTrajectory, term, term_names
from holdover.steps.policy import Trajectory
from holdover.steps.schedule import Schedule
from holdover.study import progress
from holdover.study.fit.path import choose_steps, is_linear, regress
from holdover.study.recording import gram
from holdover.study.references import Reference, References
from holdover.study.runner import Enough

METHOD = 2  # in the names of a study's saved plans, so that a better fit replaces them
_REWEIGHTINGS = 5


@dataclass
class _Group:
    """The trajectories that will share a plan."""

    schedule: Schedule
    later: bool
    steps: int
    computed: tuple[int, ...]
    products: Tensor
    anchor: str  # the term that the fit corrects
    mixes: list[Mix] = field(default_factory=list)

    @property
    def open(self) -> bool:
        return len(self.mixes) < len(self.computed)

    def plan(self) -> Plan:
        unfitted: list[Mix] = [{self.anchor: 1.0}] * (len(self.computed) - len(self.mixes))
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
        schedule, forced = Schedule(**first["schedule"]), [step for *_, t in each for step in t["forced"]]
        computed = choose_steps(products, counts[first["later"]], forced, schedule.clipped)
        # Over a long jump, a linear solver adds nothing to the other terms, and a plan without it runs faster.
        # One that draws noise, however faint, must keep stepping, or whatever is drawn next would differ.
        linear = not (schedule.clipped or any(t["stochastic"] for *_, t in each)) and is_linear(products)
        anchor = "latent0" if linear and 2 * len(computed) <= first["steps"] else "stepped"
        groups[name] = group = _Group(schedule, first["later"], first["steps"], computed, products, anchor)
        if len(computed) == group.steps:
            group.mixes = list(group.plan().mixes)
    return groups


class _Probe(PlannedTrajectory):
    """Runs a group's plan up to its first unfitted jump, and hands over the terms there."""

    def __init__(self, group: _Group, recorded: Callable[[int], Tensor], found: Callable[[list[str], Tensor], None]):
        plan = group.plan()
        super().__init__(FittedPlan(plans=(plan,)), plan)
        self._wanted, self._done, self._anchor = len(group.mixes), not group.open, group.anchor
        self._recorded, self._found = recorded, found

    def computes(self) -> bool:
        return super().computes() and (not self._done or self.step == 0 or self.step in self.forced)

    def next_latent(
        self, latent: Tensor, stepped: Tensor, clean: Tensor | None = None, conditional: Tensor | None = None
    ) -> Tensor:
        if not self._done:
            stepped = super().next_latent(latent, stepped, clean, conditional)
        # What follows, such as a video's next chunk, starts from the recorded result.
        return self._recorded(self.step).to(stepped, copy=True) if self.step == self.steps else stepped

    def jump(self, index: int, terms: dict[str, Tensor]) -> Tensor:
        if index < self._wanted:
            return super().jump(index, terms)
        self._done = True
        error = self._recorded(self.step).float() - terms[self._anchor].cpu().float()
        unwanted = () if self.plan.schedule.clipped else "clean" if self.needs_solver else "stepped"
        names = [name for name in term_names(terms) if not name.startswith(unwanted)]
        rows = [*(term(name, terms) for name in names), error]
        self._found(names, torch.stack([gram(list(sample)) for sample in zip(*rows, strict=True)]))
        return terms["stepped"]


def _probe(
    references: References, reference: Reference, groups: dict[str, _Group], found_so_far: dict[str, Any]
) -> None:
    names = list(map(_name, reference.trajectories))
    last = max((index for index, name in enumerate(names) if groups[name].open), default=None)
    indices = iter(range(len(names)))

    def begin(schedule: Schedule, later: bool) -> Trajectory:
        index = next(indices)

        def found(terms: list[str], products: Tensor) -> None:
            found_so_far.setdefault(names[index], (terms, []))[1].extend(products.tolist())
            if index == last:
                raise Enough

        return _Probe(groups[names[index]], lambda step: reference.tensor(f"{index}.{step}"), found)

    if last is not None:
        runner = references.runner
        runner.run(reference.call, runner.sharing_engine(), share=True, start=lambda _: begin)


def _solve(terms: list[str], products: Tensor, anchor: str) -> Mix:
    """The mix with the best mean PSNR, given each sample's products of the terms and the anchor's error.

    That is least squares with each sample weighted by the inverse of its own error, so a sample that went to
    another picture, or has a higher guidance scale, does not decide for the rest.
    """
    shares = torch.ones(len(products), dtype=products.dtype)
    for _ in range(1 + _REWEIGHTINGS):
        pooled = torch.tensordot(shares / shares.sum(), products, 1)
        correction = regress(pooled[:-1, :-1], pooled[:-1, -1:])[:, 0]
        residual = pad(correction, (0, 1), value=-1)
        errors = (products @ residual @ residual).clamp_min(1e-30)
        shares = 1 / (errors + errors.median() / 100)
    weights = dict(zip(terms, correction.tolist(), strict=True))
    weights[anchor] += 1
    return {name: float(f"{weight:.9g}") for name, weight in weights.items() if weight}


def fit_plan(references: References, calibration: list[Reference], counts: tuple[int, int]) -> FittedPlan:
    groups = _groups(references, calibration, counts)
    mine = [reference for reference in calibration if references.owns(reference.call)]
    passes = max(len(group.computed) - len(group.mixes) for group in groups.values())
    progress.current().begin(f"Fitting a {counts[0]}-step plan", passes * len(mine))

    def one_pass(number: int) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for done, reference in enumerate(mine, 1):
            _probe(references, reference, groups, found)
            progress.current().reach(number * len(mine) + done)
        return found

    for number in range(passes):
        shares = references.ranks.gather(functools.partial(one_pass, number))
        for name, group in groups.items():
            if group.open:
                found = [share[name] for share in shares if name in share]
                products = torch.tensor([sample for _, each in found for sample in each], dtype=torch.float64)
                if not found:
                    raise ValueError("A plan cannot be fitted: a callback edits the latents or stops the run.")
                if not products.isfinite().all():
                    raise ValueError("A plan cannot be fitted: the latents are not finite. Try another dtype.")
                group.mixes.append(_solve(found[0][0], products, group.anchor))
    return _finish(groups, calibration)


def draft_plan(references: References, calibration: list[Reference], counts: tuple[int, int]) -> FittedPlan:
    """An open-loop fit from the Gram matrix alone. It runs no model, and scores a few decibels below `fit_plan`."""
    groups = _groups(references, calibration, counts)
    for group in groups.values():
        for jump, end in enumerate([*group.computed[1:], group.steps][len(group.mixes) :]):
            past = group.computed[: jump + 1][::-1][:3]
            rows = {"latent0": past[0], "first": 0} | {f"velocity{n}": group.steps + 1 + s for n, s in enumerate(past)}
            at = torch.tensor(list(rows.values()))
            weights = regress(group.products[at[:, None], at], group.products[at, end, None])
            group.mixes.append(dict(zip(rows, weights[:, 0].tolist(), strict=True)))
    return _finish(groups, calibration)


def _finish(groups: dict[str, _Group], calibration: list[Reference]) -> FittedPlan:
    plans = tuple(group.plan() for group in groups.values())
    return FittedPlan(plans=plans, fitted_on=tuple(reference.call.key for reference in calibration))
