"""`Study.tune`: searching for a target, then timing the winner."""

import dataclasses
import itertools
from abc import ABC, abstractmethod
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from holdover import markup
from holdover.config import Config
from holdover.steps.mask import FixedMask
from holdover.steps.plan import FittedPlan
from holdover.steps.policy import StepPolicy
from holdover.steps.velocity import VelocitySkip
from holdover.study import progress, search
from holdover.study.calibration import awaits_calibration, can_calibrate
from holdover.study.calls import Call, reseeded
from holdover.study.confirm import Confirmation, Finding
from holdover.study.fields import FieldSearch, first_setting, ladders_of
from holdover.study.masks import MaskSearch
from holdover.study.scoring import Candidate
from holdover.study.setting_search import SettingSearch, spent
from holdover.study.targets import Floor, Quality
from holdover.study.thresholds import Thresholds
from holdover.study.trial import Trial
from holdover.study.workbench import Workbench

if TYPE_CHECKING:
    from holdover.study.study import Study

_NO_EVIDENCE = "No setting could be measured on these test calls. Add calls like those that are fitted on."


class Options(NamedTuple):
    policy: type[StepPolicy] | StepPolicy
    config: Config | None  # sets the other caches
    vllm_omni: bool

    def checked(self) -> "Options":
        policy = self.policy
        if not (isinstance(policy, StepPolicy) or (isinstance(policy, type) and issubclass(policy, StepPolicy))):
            raise TypeError(f"policy must be a step or block policy, or its class, got {policy!r:.80}.")
        if self.vllm_omni and policy is not VelocitySkip:
            raise ValueError("vLLM-Omni runs only DreamZero's rule, so vllm_omni=True needs policy=VelocitySkip.")
        if policy not in (FittedPlan, VelocitySkip, FixedMask):
            ladders_of(policy)
            first_setting(policy)
        return self


class Tuning(ABC):
    """One search."""

    def __init__(self, study: "Study", bench: Workbench, options: Options) -> None:
        self._study = study
        assert bench.ledger is not None
        self._bench = bench
        self._ledger = bench.ledger
        self._options = options
        self._base = options.config or Config()
        self._tried: list[Trial] = []

    @abstractmethod
    def _search(self) -> None: ...

    @abstractmethod
    def _best(self) -> Trial:
        """Of those tried, the best that meets the target. Failing any, the nearest."""

    @abstractmethod
    def _shortfall(self, best: Trial) -> str | None: ...

    def _calibrate(self, policy: StepPolicy) -> Trial:
        return self._ledger.score(Candidate(Config(steps=policy)), self._ledger.split.calibration(), timed=False)

    def _settings(self) -> SettingSearch:
        policy = self._options.policy
        if policy is VelocitySkip:
            return Thresholds(self._calibrate, self._study.cosines, self._study.steps, self._options.vllm_omni)
        if policy is FixedMask:
            return MaskSearch(self._calibrate, self._study.steps)
        ladders = ladders_of(policy)
        first = first_setting(policy)
        if awaits_calibration(first) or (isinstance(policy, type) and can_calibrate(first)):
            calibrated = self._study.calibrate(first)
            ladders = {
                name: each for name, each in ladders.items() if getattr(calibrated, name) == getattr(first, name)
            }
            first = calibrated
        return FieldSearch(self._calibrate, first, ladders)

    def _held(self, settings: SettingSearch) -> list[Trial]:
        """The study's trials that this search may return."""
        return [trial for trial in self._study.trials if settings.covers(trial.policy) and trial.has_evidence]

    def _measure(self, policy: StepPolicy, timed: bool = False, added: tuple[Call, ...] | None = None) -> Trial:
        return self._ledger.measure(Candidate(self._base.replace(steps=policy, tuned=None)), timed, added)

    def run(self) -> Trial:
        remarks = []
        try:
            self._search()
            best = self._best()
            assert best.candidate is not None
            best = self._ledger.measure(best.candidate, timed=True, added=best.added_calls)
        except progress.OutOfTime:
            if not self._tried:
                raise
            best = self._best()
            remarks.append("The time limit ended the search, and this is the best found by then.")
        shortfall = self._shortfall(best)
        if shortfall:
            remarks.append(shortfall if best.has_evidence else _NO_EVIDENCE)
        if remarks:
            progress.current().warn(" ".join(remarks), progress.TargetMissed)
        if self._options.config is None:
            best = best.without_idle_caches()
        return dataclasses.replace(best, reached=not shortfall, remarks=(*remarks, *best.remarks))


class StepsTuning(Tuning):
    def __init__(self, study: "Study", bench: Workbench, options: Options, steps: int) -> None:
        super().__init__(study, bench, options)
        self._steps = steps

    def _fits(self, trial: Trial) -> bool:
        # A call that the plan declines costs the same whatever the setting, so it does not judge one.
        served = [result for result in trial.test_results if not result.record.declined] or trial.results
        return spent(dataclasses.replace(trial, results=served)) <= self._steps

    def _search(self) -> None:
        if self._options.policy is FittedPlan:
            self._tried.append(self._measure(self._study.fit(self._steps), timed=True))
            return
        settings = self._settings()
        held = max(filter(self._fits, self._held(settings)), key=lambda trial: trial.psnr, default=None)
        if held is not None and held.policy is not None:
            self._tried.append(self._measure(held.policy))
        for setting in settings.within(self._steps):
            self._tried.append(self._measure(setting))
            if self._fits(self._tried[-1]):
                return

    def _best(self) -> Trial:
        trials = [trial for trial in self._tried if trial.has_evidence] or self._tried
        if fitting := list(filter(self._fits, trials)):
            return max(fitting, key=lambda trial: (trial.psnr, -trial.work))
        return min(trials, key=lambda trial: (trial.work, -trial.psnr))

    def _shortfall(self, best: Trial) -> str | None:
        return None if self._fits(best) else _nearest(f"{self._steps} steps", f"{best.psnr:.1f} dB", best)


def _nearest(wanted: object, found: str, best: Trial) -> str:
    return f"No setting tried reached {wanted}. The nearest gives {found} from {spent(best):.3g} steps."


class QualityTuning(Tuning):
    """Its settings are a plan's step counts, or policies. For plans, what a study knows already saves work and
    nothing more, so a search that is resumed takes the same path.
    """

    def __init__(
        self, study: "Study", bench: Workbench, options: Options, target: Quality, max_seeds: int | None
    ) -> None:
        super().__init__(study, bench, options)
        self._target = target
        calls = [each.reference.call for each in self._ledger.split.unseen()]
        self._sources = [call for call in calls if call.takes_seeds]
        allowed = target.most_seeds if max_seeds is None else max_seeds
        self._most_seeds = allowed if self._sources else 0
        self._added: tuple[Call, ...] = ()
        self._latest: dict[object, Trial] = {}  # by setting
        self._confirmation: Confirmation[Any] = Confirmation(target, self._score, len(calls), self._most_seeds)

    def _say_cost(self, missing: int) -> None:
        trials = [self._latest[setting] for setting in self._confirmation.findings]
        a_seed = fmean(result.reference.seconds for result in trials[0].results) + sum(each.seconds for each in trials)
        a_seed /= self._study.ranks.size
        seeds = markup.count(missing, "more seed")
        text = f"To be sure of {self._target}, scoring {seeds} takes about {markup.duration(missing * a_seed)}."
        if left := self._most_seeds - len(self._added):
            longest = markup.duration(left * a_seed)
            text += f" Up to {left} more may follow, in about {longest}; the study's max_seeds limits that."
        progress.current().say(text)

    def _add_seeds(self, count: int) -> None:
        if not self._added:  # more of a call that is computed in full would tell nothing
            served = {each.reference.call for each in self._best().results if not each.record.declined}
            self._sources = [call for call in self._sources if call in served] or self._sources
        self._added = tuple(itertools.islice(reseeded(self._sources), count))
        if missing := self._bench.count_missing(self._added):
            self._say_cost(missing)

    def _score(self, setting: tuple[int, int] | StepPolicy, seeds: int) -> Finding:
        if seeds > len(self._added):
            self._add_seeds(seeds)
        policy = setting if isinstance(setting, StepPolicy) else self._study.fit(*setting)
        trial = self._measure(policy, added=self._added)
        self._tried.append(trial)
        self._latest[setting] = trial
        return Finding(trial.work, self._target.evidence(trial) if trial.has_evidence else None, seeds)

    def _search(self) -> None:
        study = self._study
        if self._options.policy is FittedPlan:
            self._confirmation.run(search.plan_walk(study.steps, study.chunked))
        else:
            settings = self._settings()
            self._confirmation.run(settings.walk(self._target, self._held(settings)))

    def _best(self) -> Trial:
        return self._latest[self._confirmation.best()]

    def _remedy(self, best: Trial) -> str:
        if not self._sources:
            return "The test calls fix their latents, so they take no seeds. Add more calls."
        if len(best.added_calls) < self._most_seeds:
            return "Give it more time, or add prompts."
        return f"Add prompts, or raise max_seeds from {self._most_seeds}."

    def _shortfall(self, best: Trial) -> str | None:
        if not best.has_evidence:
            return _NO_EVIDENCE
        target = self._target
        evidence = target.evidence(best)
        if target.is_sure(evidence):
            return None
        if not target.is_likely(evidence):
            return _nearest(target, target.describe(evidence), best)
        return (
            f"The study cannot be sure of {target}. This setting gives {target.describe(evidence)} "
            f"on only {evidence}. {self._remedy(best)}"
        )

    def run(self) -> Trial:
        floor = self._target.decibels if isinstance(self._target, Floor) else None
        return dataclasses.replace(super().run(), floor=floor)
