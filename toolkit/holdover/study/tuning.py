"""`Study.tune`: searching for a target, then timing the winner."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from holdover.config import Config
from holdover.steps.plan import FittedPlan
from holdover.steps.policy import StepPolicy
from holdover.steps.velocity import VelocitySkip
from holdover.study import progress, search
from holdover.study.search import Target
from holdover.study.trial import Trial

if TYPE_CHECKING:
    from holdover.study.study import Study


class Tuning:
    """One search. `calibrate` scores a policy on the calls to fit on."""

    def __init__(self, study: "Study", target: Target, base: Config, calibrate: Callable[[StepPolicy], Trial]) -> None:
        self._study = study
        self._target = target
        self._base = base
        self._calibrate = calibrate
        self._tried: list[Trial] = []

    def _try(self, policy: StepPolicy, timed: bool = False) -> Trial:
        self._tried.append(self._study.evaluate(self._base.replace(steps=policy), timed=timed))
        return self._tried[-1]

    def search_plans(self) -> None:
        study = self._study
        psnr, steps = self._target
        if psnr is None:
            self._try(study.fit(steps or 1), timed=True)
        else:
            search.cheapest_plan(lambda *counts: self._try(study.fit(*counts)), psnr, study.steps, study.chunked)

    def search_thresholds(self) -> None:
        study = self._study
        for policy in search.velocity_candidates(self._calibrate, study.cosines, study.steps, self._target):
            if self._target.met(self._try(policy)):
                return

    def run(self, policy: type[StepPolicy]) -> Trial:
        target = self._target
        remarks = []
        try:
            SEARCHES[policy](self)
            best = self._study.evaluate(target.best(self._tried).config)
        except progress.OutOfTime:
            if not self._tried:
                raise
            best = target.best(self._tried)
            remarks.append("The time limit ended the search, and this is the best found by then.")
        if not target.met(best):
            remarks.append(target.shortfall(best))
        if remarks:
            progress.current().warn(" ".join(remarks), progress.TargetMissed)
        return dataclasses.replace(best, reached=target.met(best), remarks=(*remarks, *best.remarks))


SEARCHES: dict[type[StepPolicy], Callable[[Tuning], None]] = {
    FittedPlan: Tuning.search_plans,
    VelocitySkip: Tuning.search_thresholds,
}
