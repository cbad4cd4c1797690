"""Fitting a plan's jumps, one by one and in closed loop.

Pass j runs every calibration call under the plan so far, up to jump j, and regresses the recorded latent on the
plan's own terms there. Earlier denoiser outputs are shared between passes, so K jumps cost K steps a call.
"""

import dataclasses
import functools
import itertools
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from holdover.config import Config
from holdover.steps.plan import FittedPlan
from holdover.steps.policy import Trajectory
from holdover.steps.request import Request
from holdover.study import progress
from holdover.study.fit.groups import Counts, Group, make_groups, places_of
from holdover.study.fit.path import LADDER, regress
from holdover.study.fit.probes import Played, Probe
from holdover.study.fit.solve import solve
from holdover.study.metrics import frame_errors, pixels, psnr
from holdover.study.ranks import Dealer
from holdover.study.references import Reference
from holdover.study.runner import Execution, Runner, Share, stop

# What one trajectory showed at a jump: its group, the names of its terms, and each sample's products.
Finding = tuple[int, list[str], list[list[list[float]]]]


class Score(NamedTuple):
    """Higher is better."""

    psnr: float
    latent: float  # less the final latent's error. It decides where no picture shows that, as for a pyramid's stage


def _probe(runner: Runner, reference: Reference, groups: list[Group]) -> list[Finding]:
    places = places_of(groups, reference)
    open_indices = [index for index, place in enumerate(places) if groups[place].is_open]
    indices = itertools.count()
    findings: list[Finding] = []

    def found(index: int, terms: list[str], products: Tensor) -> None:
        findings.append((places[index], terms, products.tolist()))
        if index == open_indices[-1]:
            stop(reference.call)

    def start(request: Request) -> Trajectory:
        index = next(indices)
        recorded = functools.partial(reference.latent, index)
        return Probe(groups[places[index]], request, recorded, reference.blank, functools.partial(found, index))

    if open_indices:
        runner.execute(reference.call, runner.untimed_engine(), share=Share.ALWAYS, start=start)
    return findings


def _scores(reference: Reference, done: Execution) -> list[float]:
    errors = frame_errors(reference.output(), pixels(done.output)[0])
    return [psnr(fmean(frames)) for frames, is_blank in zip(errors, reference.blank, strict=True) if not is_blank]


def _play(runner: Runner, reference: Reference, groups: list[Group], place: int) -> tuple[list[float], list[float]]:
    """Each sample's PSNR and final latent errors, when only one group's trajectories leave the recorded run."""
    places = places_of(groups, reference)
    indices = itertools.count()
    final_errors: list[float] = []
    if place not in places:
        return [], []

    def start(request: Request) -> Trajectory:
        index = next(indices)
        recorded = functools.partial(reference.latent, index)
        if places[index] == place:
            return Played(groups[place], request, recorded, final_errors)
        return Probe(groups[places[index]], request, recorded, (), lambda terms, products: None)

    done = runner.execute(reference.call, runner.untimed_engine(), share=Share.ALWAYS, start=start)
    return _scores(reference, done), final_errors


def pooled(findings: list[Finding]) -> tuple[list[str], Tensor]:
    """The terms that every trajectory had, and all samples' products of them."""
    if not findings:
        raise ValueError("A plan cannot be fitted: a callback edits the latents or stops the run.")
    common = [name for name in findings[0][1] if all(name in terms for _, terms, _ in findings)]
    parts = []
    for _, terms, products in findings:
        at = torch.tensor([*map(terms.index, common), len(terms)])
        parts.append(torch.tensor(products, dtype=torch.float64)[:, at[:, None], at])
    every = torch.cat(parts)
    if not every.isfinite().all():
        raise ValueError("A plan cannot be fitted: the latents are not finite. Try another dtype.")
    return common, every


class Fit:
    """Work on the calibration calls, shared among the ranks."""

    def __init__(self, runner: Runner, dealer: Dealer, calibration: list[Reference], label: str) -> None:
        self.runner = runner
        self.ranks = dealer.ranks
        self.calibration = calibration
        self._dealer = dealer
        self._mine = [reference for reference in calibration if dealer.owns(reference.call)]
        self._label = label

    def groups(self, counts: Counts) -> list[Group]:
        return make_groups(self.runner.pipe.scheduler, self._dealer, self.calibration, counts)

    def groups_of(self, policy: FittedPlan) -> list[Group]:
        """Those that a policy's plans were fitted on, as they were then."""
        groups = []
        for group, plan in zip(self.groups(Counts(*policy.counts)), policy.plans, strict=False):
            rung = next((at for at in range(len(LADDER)) if group.rerouted(at).computed == plan.computed), group.rung)
            groups.append(dataclasses.replace(group, computed=plan.computed, mixes=list(plan.mixes), rung=rung))
        return groups

    def samples(self, groups: list[Group], place: int) -> int:
        """Those that a group is fitted on."""
        return sum(each.blank.count(False) for each in self.calibration if place in places_of(groups, each))

    def scores(self, config: Config) -> list[float]:
        """Each calibration sample's PSNR."""

        def own() -> list[float]:
            engine = self.runner.untimed_engine(config)
            return [score for each in self._mine for score in _scores(each, self.runner.execute(each.call, engine))]

        return list(itertools.chain(*self.ranks.gather(own)))

    def jumps(self, groups: list[Group]) -> None:
        """Fit those that are still open."""
        passes = max(len(group.computed) - len(group.mixes) for group in groups)
        progress.current().begin(self._label, passes * len(self._mine))

        def one_pass(number: int) -> list[Finding]:
            findings = []
            for done, reference in enumerate(self._mine, 1):
                findings += _probe(self.runner, reference, groups)
                progress.current().reach(number * len(self._mine) + done)
            return findings

        for number in range(passes):
            findings = list(itertools.chain(*self.ranks.gather(functools.partial(one_pass, number))))
            for place, group in enumerate(groups):
                if group.is_open:
                    terms, products = pooled([finding for finding in findings if finding[0] == place])
                    group.mixes.append(solve(terms, products, group.anchor))

    def score(self, groups: list[Group], place: int) -> Score:
        """Of one fitted group. Its own steps were all computed for the fit, so this costs little but decoding."""
        shares = self.ranks.gather(lambda: [_play(self.runner, each, groups, place) for each in self._mine])
        scores, final_errors = zip(*itertools.chain(*shares), strict=True)
        return Score(fmean(itertools.chain(*scores)), -fmean(itertools.chain(*final_errors)))


def draft_jumps(groups: list[Group]) -> list[Group]:
    """An open-loop fit from the Gram matrix alone. It runs no model, and scores a few decibels below `Fit.jumps`."""
    for group in groups:
        ends = [*group.computed[1:], group.steps]
        for jump in range(len(group.mixes), len(ends)):
            past = group.computed[: jump + 1][::-1][:3]
            rows = {"latent0": past[0], "first": 0}
            rows |= {f"velocity{age}": group.steps + 1 + step for age, step in enumerate(past)}
            at = torch.tensor(list(rows.values()))
            weights = regress(group.products[at[:, None], at], group.products[at, ends[jump], None])
            group.mixes.append(dict(zip(rows, weights[:, 0].tolist(), strict=True)))
    return groups
