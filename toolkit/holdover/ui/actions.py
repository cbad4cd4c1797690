"""What the tuner does for each request: jobs for the worker, whose results go into the state."""

import enum
from collections import deque
from collections.abc import Mapping
from typing import Any

from holdover.blocks.taylorseer import TaylorSeer
from holdover.config import Config
from holdover.steps.plan import FittedPlan
from holdover.steps.policy import StepPolicy
from holdover.study import progress
from holdover.study.calibration import awaits_calibration
from holdover.study.naming import FEWER_STEPS
from holdover.study.revision import renewed
from holdover.study.study import Study
from holdover.study.targets import as_arguments
from holdover.study.thresholds import threshold_range
from holdover.study.trial import Trial
from holdover.study.workload import replay_curves
from holdover.ui.recipes import ExactOnly, FewerSteps, Foreign, PlanCounts, Recipe, recipe_of, usual_count
from holdover.ui.screen import Screen
from holdover.ui.state import Draft, Ranges, Recording, SampleKey, State, caches_of, key_of, worst_of
from holdover.ui.worker import Job, Worker

_FURTHER = 1.5  # times a trial's work, about where fewer steps reach its quality


class Lane(enum.IntEnum):
    """Work in a later lane gives way to an earlier one, and then goes on from what it had finished."""

    SETTING = 1
    RECORD = 2
    SWEEP = 3
    TIMING = 4


class Actions:
    """The public methods are requests, from any thread. The others run on the worker."""

    def __init__(self, study: Study, start: Config | None) -> None:
        self._study = study
        self._start = start
        self.screen = Screen(State(caches_of(start or Config())), self._repaint, self._report)
        self.worker = Worker(self.screen.widgets, study.pipe, self._between_jobs, self._list_trials)

    @property
    def _state(self) -> State:
        return self.screen.state

    def _repaint(self) -> None:
        self.worker.submit(self.screen.paint)

    def _report(self, error: Exception | None) -> None:
        self.worker.show_refusal(error)

    def _submit(self, job: Job, lane: Lane, **changes: Any) -> None:
        def work() -> None:
            with self._study.working():
                self._take_stock()
                job()

        with self.screen.lock:
            self.worker.submit(work, lane)
            self.screen.change(is_working=True, **changes)

    def _between_jobs(self) -> None:
        """Unless the wanted setting is still to come, the controls go back to the result."""
        lanes = self.worker.lanes
        changes: dict[str, Any] = {} if Lane.SETTING in lanes else {"wanted": None, "draft": None}
        if self._state.is_working and not lanes:
            changes |= self._surroundings(self._state.trial)
        self.screen.change(is_working=bool(lanes), is_sweeping=Lane.SWEEP in lanes, **changes)

    def _list_trials(self) -> None:
        """So that a search's points appear as it goes. After a move, the picture comes first."""
        trials = tuple(self._study.trials)
        if trials != self._state.trials and self._state.wanted is None:
            self.screen.change(trials=trials)

    # Requests

    def open(self) -> None:
        self._submit(self._open, Lane.SETTING)

    def request(self, recipe: Recipe) -> None:
        recipe = renewed(recipe) if isinstance(recipe, StepPolicy) else recipe
        self._submit(lambda: self._try(recipe), Lane.SETTING, wanted=recipe, draft=None)

    def load(self, config: Config) -> None:
        with self.screen.lock:
            self.screen.update(caches=caches_of(config))
            self.request(config.steps or ExactOnly())

    def choose(self, trial: Trial) -> None:
        self._submit(lambda: self._settle(trial), Lane.SETTING, wanted=recipe_of(trial), draft=None)

    def look_at(self, sample: SampleKey) -> None:
        """A draft is of one call, so another sample needs another draft."""
        self.screen.change(sample=sample)
        state = self._state
        if state.draft is not None and state.drafted is None and isinstance(state.wanted, Recipe):
            self.request(state.wanted)

    def run_again(self) -> None:
        """Bring the result up to date with the controls, the code and the pipeline."""
        setting = self._state.setting
        if setting is None:
            self.open()
        elif not isinstance(setting, Foreign):
            self._submit(lambda: self._renew(setting), Lane.SETTING)

    def sweep(self, recipes: list[Recipe]) -> None:
        remaining = deque(recipes)
        self._submit(lambda: self._sweep(remaining), Lane.SWEEP, is_sweeping=True)

    def find(self, search: Mapping[str, Any]) -> None:
        arguments = {**as_arguments(self._state.target), **search, "config": self._state.caches}
        self._submit(lambda: self._settle(self._study.tune(**arguments)), Lane.SETTING, draft=None)

    def train(self, counts: PlanCounts, seconds: float) -> None:
        def work() -> None:
            self._settle(self._study.train(counts.first, counts.later, time_limit=seconds, config=self._state.caches))

        self._submit(work, Lane.SETTING, draft=None)

    def record(self) -> None:
        """If the Budgets tab is open, and what it shows is not current."""
        state = self._state
        has_steps = state.is_working or not state.is_stale
        if state.tab == "Budgets" and has_steps and not state.is_recording_current:
            self._submit(self._record, Lane.RECORD)

    def look_around(self) -> None:
        """Notice what a cell did to the policies, the study or the pipeline."""
        with self.screen.lock:
            self.screen.change(**self._surroundings(self._state.trial))

    # Jobs

    def _surroundings(self, trial: Trial | None) -> dict[str, Any]:
        is_changed = trial is not None and not self._study.stands_by(trial)
        recording = None if is_changed else self._state.recording
        return {"trials": tuple(self._study.trials), "is_pipeline_changed": is_changed, "recording": recording}

    def _publish(self, **changes: Any) -> None:
        with self.screen.lock:
            self.worker.check()  # a newer request may have made this pointless
            self.screen.update(**changes)
        self.screen.paint()

    def _take_stock(self) -> None:
        study = self._study
        ranges = Ranges(study.steps, study.chunked, threshold_range(study.cosines), study.can_plan, study.can_shorten)
        self.screen.update(ranges=ranges, **self._surroundings(self._state.trial))

    def _open(self) -> None:
        study = self._study
        earlier = [trial for trial in study.trials if trial.policy is not None]
        count = usual_count(study.steps)
        recipe: Recipe = PlanCounts(count, count) if study.can_plan else TaylorSeer()
        if self._start is not None and self._start.steps is not None:
            recipe = renewed(self._start.steps)
        elif earlier:
            assert earlier[-1].candidate is not None
            self._publish(caches=caches_of(self._start or earlier[-1].candidate.config))
            self._settle(earlier[-1])
            return
        self._publish(wanted=recipe)
        self._try(recipe)

    def _renew(self, setting: Recipe) -> None:
        state = self._state
        if state.trial is not None and not state.is_stale:
            self._settle(state.trial)
            return
        if isinstance(setting, FittedPlan) and state.is_pipeline_changed:
            setting = PlanCounts(*setting.counts)
        self._publish(wanted=setting)
        self._try(setting)

    def _preview(self, policy: StepPolicy | None, name: str) -> None:
        shown = self._state.scored
        calls = self._study.test_calls
        call = calls[0] if shown is None else shown.sample.result.reference.call
        trial = self._study.preview(self._state.caches.replace(steps=policy), calls.index(call.source or call))
        if shown is not None and call.source is not None:  # a new setting is not scored on added seeds
            self._publish(draft=Draft(trial, name), sample=key_of(trial.samples[0]))
        else:
            self._publish(draft=Draft(trial, name))

    def _plan(self, counts: PlanCounts) -> StepPolicy:
        """The trained one, where training has paid."""
        fitted = self._study.fit(counts.first, counts.later)
        scores = {
            trial.policy: trial.psnr
            for trial in self._study.trials
            if isinstance(trial.policy, FittedPlan) and trial.policy.counts == fitted.counts
        }
        trained = [plan for plan in scores if plan.is_trained and scores[plan] > scores.get(fitted, 0)]
        return max(trained, key=scores.__getitem__, default=fitted)

    def _policy(self, recipe: StepPolicy | PlanCounts | ExactOnly) -> StepPolicy | None:
        if isinstance(recipe, PlanCounts):
            return self._plan(recipe)
        if isinstance(recipe, ExactOnly):
            return None
        return self._study.calibrate(recipe) if awaits_calibration(recipe) else recipe

    def _score(self, recipe: Recipe, with_preview: bool) -> Trial:
        study = self._study
        if isinstance(recipe, FewerSteps):
            return study.fewer_steps(recipe.steps, timed=False)
        if with_preview and isinstance(recipe, PlanCounts) and not study.has_plan(recipe.first, recipe.later):
            self._preview(study.fit(recipe.first, recipe.later, draft=True), "Draft")
        config = self._state.caches.replace(steps=self._policy(recipe))
        scored = [trial.candidate.config for trial in study.trials if trial.candidate is not None]
        if with_preview and config not in scored:
            self._preview(config.steps, "Cached")
        return study.evaluate(config, timed=False)

    def _try(self, recipe: Recipe) -> None:
        self._settle(self._score(recipe, with_preview=True))

    def _show(self, trial: Trial) -> None:
        progress.current().begin("Comparing the pictures", 1)
        list(trial.summary())  # its scores read the pictures, which drawing must not
        keys = list(map(key_of, trial.samples))
        with self.screen.lock:
            self.worker.check()
            sample = self._state.sample if self._state.sample in keys else keys[worst_of(trial)]
            self.screen.update(trial=trial, sample=sample, wanted=None, draft=None, **self._surroundings(trial))

    def _settle(self, trial: Trial) -> None:
        self._show(trial)
        self._submit(self._confirm, Lane.TIMING)
        self.record()

    def _score_baseline(self, trial: Trial, is_alone: bool = False) -> None:
        """At the trial's work and, where that would be the only point of its line, further on."""
        study = self._study
        if trial.kind == FEWER_STEPS or not (study.can_shorten and trial.work < trial.uncached_work - 1):
            return
        steps = max(1, round(trial.work))
        study.fewer_steps(steps, timed=False)
        further = max(steps + 1, round(_FURTHER * steps))
        if is_alone and further < study.steps and sum(each.kind == FEWER_STEPS for each in study.trials) == 1:
            study.fewer_steps(further, timed=False)

    def _confirm(self) -> None:
        """Once a choice has settled: its real time, and what fewer steps would give."""
        state = self._state
        trial = state.trial
        if trial is None or trial.candidate is None or state.is_stale:
            return
        if state.has_other_caches:
            self._show(self._study.with_caches(trial, state.caches))
        elif not trial.timed:
            self._show(self._study.evaluate(trial.candidate))
        self.screen.paint()
        self._score_baseline(trial, is_alone=True)

    def _sweep(self, remaining: deque[Recipe]) -> None:
        while remaining:
            trial = self._score(remaining[0], with_preview=False)
            self._score_baseline(trial)
            remaining.popleft()

    def _record(self) -> None:
        state = self._state
        if state.tab == "Budgets" and not (state.is_stale or state.is_recording_current):
            conditions = state.lookup_conditions
            workloads = self._study.workloads(conditions.config)
            replay_curves(workloads.values())
            self._publish(recording=Recording(conditions, workloads))
