"""Fitting a plan's jumps, one by one and in closed loop.

Pass j runs every calibration call under the plan so far, up to jump j, and regresses the recorded latent on the
plan's own terms there. Earlier denoiser outputs are shared between passes, so K jumps cost K steps a call.
"""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from holdover.steps.plan import FittedPlan, PlannedTrajectory
from holdover.steps.policy import Trajectory
from holdover.steps.request import Request
from holdover.steps.route import Stop
from holdover.steps.terms import term, term_names
from holdover.study import progress
from holdover.study.fit.groups import Group, group_of
from holdover.study.fit.path import regress
from holdover.study.fit.solve import solve
from holdover.study.ranks import Dealer
from holdover.study.recording import gram, without_blanks
from holdover.study.references import Reference
from holdover.study.runner import Runner, Share, stop

# What one trajectory showed at a jump: its group, the names of its terms, and each sample's products.
Finding = tuple[int, list[str], list[list[list[float]]]]


def _left_alone(stepped: Tensor, latent: Tensor) -> Tensor | None:
    """The places that the pipeline did not overwrite between two steps, if any. One channel may agree by chance."""
    channels = 1 if latent.ndim > 3 else -1
    places = (latent == stepped.to(latent)).all(channels, keepdim=True)
    return places if places.any() else None


class _Probe(PlannedTrajectory):
    """Runs a group's plan up to its first unfitted jump, and hands over the terms there."""

    def __init__(
        self,
        group: Group,
        request: Request,
        reference: Reference,
        index: int,
        found: Callable[[list[str], Tensor], None],
    ) -> None:
        plan = group.plan()
        policy = FittedPlan(noise=group.noise, plans=(plan,))
        route = policy.own_route(plan, request, group.offset)
        super().__init__(policy, plan, [Stop(0), *route] if group.offset else route, group.offset + plan.steps)
        self._lead_in = int(group.offset > 0)  # a jump that lands on the recorded latent where a tail starts
        self.needs_conditional = True
        self._wanted = len(group.mixes)
        self._is_done = not group.is_open
        self._anchor = group.anchor
        self._recorded = functools.partial(reference.latent, index)
        self._blank = reference.blank
        self._found = found
        self._after_first_step: Tensor | None = None
        self._left_alone: Tensor | None = None  # by the pipeline, which puts back the known part when it inpaints

    def computes(self) -> bool:
        is_needed = not self._is_done or self.step == 0 or self.step in self.forced
        return super().computes() and is_needed

    def next_latent(
        self, latent: Tensor, stepped: Tensor, clean: Tensor | None = None, conditional: Tensor | None = None
    ) -> Tensor:
        if self.step == 2 and self._after_first_step is not None:
            self._left_alone = _left_alone(self._after_first_step, latent)
        if not self._is_done:
            stepped = super().next_latent(latent, stepped, clean, conditional)
        if self.step == 1:
            self._after_first_step = stepped.clone()
        if self.step == self.steps:  # what follows, such as a video's next chunk, starts from the recorded result
            return self._recorded(self.step).to(stepped, copy=True)
        return stepped

    def next_stop(self) -> Stop | None:
        return None if self.step == 1 else super().next_stop()  # the second pass shows what the pipeline overwrites

    def _counted(self, row: Tensor) -> Tensor:
        if self._left_alone is not None:
            row = row * self._left_alone.to(row.device)
        return without_blanks(row, self._blank)

    def _usable(self, name: str) -> bool:
        if name.startswith("clean"):
            return self.plan.schedule.clipped
        return self.needs_solver or name != "stepped"

    def jump(self, index: int, terms: dict[str, Tensor]) -> Tensor:
        index -= self._lead_in
        if index < 0:
            self.forget()
            return self._recorded(self.step).to(terms["stepped"], copy=True)
        if index < self._wanted:
            return super().jump(index, terms)
        self._is_done = True
        error = self._recorded(self.step).float() - terms[self._anchor].cpu().float()
        names = list(filter(self._usable, term_names(terms)))
        rows = list(map(self._counted, [*(term(name, terms) for name in names), error]))
        self._found(names, torch.stack([gram(sample) for sample in zip(*rows, strict=True)]))
        return terms["stepped"]


def _probe(runner: Runner, reference: Reference, groups: list[Group]) -> list[Finding]:
    places = [place for each in reference.trajectories if (place := group_of(groups, each)) is not None]
    open_indices = [index for index, place in enumerate(places) if groups[place].is_open]
    indices = itertools.count()
    findings: list[Finding] = []

    def found(index: int, terms: list[str], products: Tensor) -> None:
        findings.append((places[index], terms, products.tolist()))
        if index == open_indices[-1]:
            stop(reference.call)

    def start(request: Request) -> Trajectory:
        index = next(indices)
        return _Probe(groups[places[index]], request, reference, index, functools.partial(found, index))

    if open_indices:
        runner.execute(reference.call, runner.untimed_engine(), share=Share.ALWAYS, start=start)
    return findings


def _pooled(findings: list[Finding]) -> tuple[list[str], Tensor]:
    """The terms that every trajectory had, and all samples' products of them."""
    if not findings:
        raise ValueError("A plan cannot be fitted: a callback edits the latents or stops the run.")
    common = [name for name in findings[0][1] if all(name in terms for _, terms, _ in findings)]
    parts = []
    for _, terms, products in findings:
        at = torch.tensor([*map(terms.index, common), len(terms)])
        parts.append(torch.tensor(products, dtype=torch.float64)[:, at[:, None], at])
    pooled = torch.cat(parts)
    if not pooled.isfinite().all():
        raise ValueError("A plan cannot be fitted: the latents are not finite. Try another dtype.")
    return common, pooled


def fit_jumps(runner: Runner, dealer: Dealer, calibration: list[Reference], groups: list[Group], label: str) -> None:
    mine = [reference for reference in calibration if dealer.owns(reference.call)]
    passes = max(len(group.computed) - len(group.mixes) for group in groups)
    progress.current().begin(label, passes * len(mine))

    def one_pass(number: int) -> list[Finding]:
        findings = []
        for done, reference in enumerate(mine, 1):
            findings += _probe(runner, reference, groups)
            progress.current().reach(number * len(mine) + done)
        return findings

    for number in range(passes):
        findings = list(itertools.chain(*dealer.ranks.gather(functools.partial(one_pass, number))))
        for place, group in enumerate(groups):
            if group.is_open:
                terms, products = _pooled([finding for finding in findings if finding[0] == place])
                group.mixes.append(solve(terms, products, group.anchor))


def draft_jumps(groups: list[Group]) -> None:
    """An open-loop fit from the Gram matrix alone. It runs no model, and scores a few decibels below `fit_jumps`."""
    for group in groups:
        ends = [*group.computed[1:], group.steps]
        for jump in range(len(group.mixes), len(ends)):
            past = group.computed[: jump + 1][::-1][:3]
            rows = {"latent0": past[0], "first": 0}
            rows |= {f"velocity{age}": group.steps + 1 + step for age, step in enumerate(past)}
            at = torch.tensor(list(rows.values()))
            weights = regress(group.products[at[:, None], at], group.products[at, ends[jump], None])
            group.mixes.append(dict(zip(rows, weights[:, 0].tolist(), strict=True)))
