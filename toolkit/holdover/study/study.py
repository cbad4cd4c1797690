"""`Study`: a pipeline, some calls, and every setting tried on them."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

from holdover.config import Config
from holdover.pipeline.private import Scheduler
from holdover.steps.plan import FittedPlan
from holdover.steps.policy import StepPolicy
from holdover.study import progress, targets
from holdover.study.base import StudyBase
from holdover.study.baseline import best_baseline
from holdover.study.calibration import awaits_calibration, can_calibrate
from holdover.study.changes import ChangeMap, SkipCosts, skip_costs
from holdover.study.fit.fitter import check_followed, check_plannable
from holdover.study.fit.groups import Counts
from holdover.study.peers import peer_of
from holdover.study.revision import running
from holdover.study.scoring import Candidate
from holdover.study.table import Table
from holdover.study.train.verdict import better_of, check_training
from holdover.study.trial import Trial
from holdover.study.tuning import Options, QualityTuning, StepsTuning
from holdover.study.workload import Workload, record


def _candidate(tried: object, label: str | None = None) -> Candidate:
    if isinstance(tried, Candidate):
        return tried
    if peer := peer_of(tried):
        return Candidate(peer=peer if label is None else dataclasses.replace(peer, label=str(label)))
    if label is not None:
        raise ValueError("Only another library's cache takes a label. A policy is named by its settings.")
    if isinstance(tried, StepPolicy):
        return Candidate(Config(steps=tried))
    if not isinstance(tried, Config):
        expected = "a Config, a step policy, one of diffusers' cache configs or a context manager"
        raise TypeError(f"Expected {expected}, got {type(tried).__name__}.")
    return Candidate(tried.replace(tuned=None))


class Study(StudyBase):
    """Runs each call once uncached, when first needed, and scores settings against those references.

    A call is a prompt, or a dict of pipeline arguments with an optional "seed". `fit` is the number or the indices
    of the calls that plans are fitted on (by default every third); trials are scored on the others. With a `folder`
    the study resumes after a restart. `time_limit` is in seconds, for each method called. `max_seeds` is the
    most seeds that a search may add to the test calls: by default 8 for a mean, and 64 for a floor.
    """

    def calibrate[Policy: StepPolicy](self, policy: Policy) -> Policy:
        """The policy, with the fields that it fits to the calls to fit on."""
        if not can_calibrate(policy):
            raise TypeError(f"Expected a policy that defines measure and calibrate, got {policy!r:.80}.")
        with self._working(self._limit(), check=check_followed), running(policy):
            references = [each.reference for each in self._ledger.split.calibration()]
            return self._bench.calibrator.calibrated(policy, references)

    def _ready(self, candidate: Candidate) -> Candidate:
        policy = candidate.config.steps
        if policy is None or not awaits_calibration(policy):
            return candidate
        return Candidate(candidate.config.replace(steps=self.calibrate(policy)))

    def evaluate(self, config: object, *, timed: bool = True, label: str | None = None) -> Trial:
        """Score a config or policy. Untimed, it shares work with other trials and estimates its speed-up.

        It also takes one of diffusers' cache configs, or a context manager that changes the pipeline. Those are always
        timed, take a `label`, and are undone afterwards.
        """
        candidate = _candidate(config, label)
        with self.working():
            return self._ledger.measure(self._ready(candidate), timed)

    def drop(self, trial: Trial | str) -> None:
        """Take a trial, or the one with this label, out of the study and its folder."""
        with self._working(self._limit(), probe=False):
            self._ledger.drop(self._ledger.key_of(trial))

    def rerun(self, trial: Trial | str) -> Trial:
        """Run and time a trial again, as after the machine was busy."""
        with self.working():
            return self._ledger.run_again(self._ledger.key_of(trial))

    def with_caches(self, trial: Trial, config: Config) -> Trial:
        """Time a trial's policy beside a config's exact caches. It keeps the seeds and findings of its search."""
        candidate = Candidate(config.replace(steps=trial.config.steps, tuned=None))
        with self.working():
            timed = self._ledger.measure(candidate, timed=True, added=trial.added_calls)
        findings = {name: getattr(trial, name) for name in ("reached", "remarks", "floor", "training")}
        return dataclasses.replace(timed, **findings)

    def sweep(self, configs: Iterable[object]) -> Iterator[Trial]:
        """Score each in turn, untimed, computing each distinct beginning of a run once. They share one time limit."""
        limit = self._limit()
        for done, config in enumerate(configs):
            began = progress.now()
            with self._working(limit, probe=not done):
                trial = self.evaluate(config, timed=False)
            if limit is not None:
                limit = progress.TimeLimit(limit.seconds, limit.spent + progress.now() - began)
            yield trial

    def preview(self, config: Config | StepPolicy, call: int = 0) -> Trial:
        """A quick look at one of `test_calls`, or another if that one does not count. It is not added to `trials`."""
        with self.working():
            unseen = self._ledger.split.unseen()
            chosen = [each for each in unseen if each.reference.call is self.test_calls[call]]
            return self._ledger.score(self._ready(_candidate(config)), chosen or unseen[:1], timed=False)

    def screen(self, config: object, calls: int | None = None) -> Trial:
        """Score on the calls to fit on, or the first few, so as to choose settings without using up the test calls.

        It takes what `evaluate` does, and is not added to `trials`.
        """
        candidate = _candidate(config)
        calls = None if calls is None else targets.check_count("calls", calls, 1)
        with self.working():
            trial = self._ledger.score(self._ready(candidate), self._ledger.split.calibration()[:calls], timed=False)
        return dataclasses.replace(trial, is_unseen=False)

    def fewer_steps(
        self, steps: int, *, scheduler: Scheduler = None, respace: bool = True, timed: bool = True
    ) -> Trial:
        """The baseline of asking for `steps` steps, with the solver, order and shift that suit the calls to fit on.

        With a `scheduler`, or without `respace`, it takes that scheduler or the pipeline's as it is.
        """
        candidate = Candidate(fewer_steps=targets.check_steps(steps), scheduler=scheduler)
        with self.working():
            if respace and scheduler is None and self.can_shorten:
                candidate = best_baseline(self._ledger, self.pipe.scheduler, steps)
            return self._ledger.measure(candidate, timed)

    def add_outputs(
        self,
        name: str,
        outputs: Sequence[object],
        seconds: float,
        *,
        kind: str | None = None,
        work: float | None = None,
    ) -> Trial:
        """Put another tool on the frontier: what it returned for each of `test_calls`, and its seconds a call."""
        calls = self.test_calls
        if len(outputs) != len(calls):
            raise ValueError(f"Expected an output for each of the {len(calls)} test calls, got {len(outputs)}.")
        if not 0 < seconds < math.inf:
            raise ValueError(f"seconds must be the positive time of one call, got {seconds!r}.")
        if work is not None and not 0 < work < math.inf:
            raise ValueError(f"work must be a positive number of steps, got {work!r}.")
        by_call = {call.key: output for call, output in zip(calls, outputs, strict=True)}
        with self.working():
            return self._ledger.add(name, kind or name, by_call, seconds, work)

    def _counts(self, steps: int, later: int | None) -> Counts:
        steps = targets.check_steps(steps)
        if later is None or not self.chunked:
            return Counts(steps, steps)
        return Counts(steps, targets.check_steps(later))

    def has_plan(self, steps: int, later: int | None = None) -> bool:
        """Whether `fit` would have nothing to fit."""
        if self._bench.ledger is None:
            return False
        counts = self._counts(steps, later)
        return self._bench.fitter.saved(self._bench.lineage.name, self._ledger.split, counts) is not None

    def fit(self, steps: int, later: int | None = None, *, draft: bool = False) -> FittedPlan:
        """Fit a plan that computes `steps` steps in each trajectory, or `later` in a video's later chunks.

        A `draft` is instant and rougher.
        """
        targets.check_steps(steps)  # before the references are run
        with self._working(self._limit(), check=check_plannable):
            counts = self._counts(steps, later)
            return self._bench.fitter.plan(self._bench.lineage.name, self._ledger.split, counts, draft)

    def tune(
        self,
        *,
        psnr: float | None = None,
        floor: float | None = None,
        share: float | None = None,
        steps: int | None = None,
        policy: type[StepPolicy] | StepPolicy = FittedPlan,
        config: Config | None = None,
        time_limit: float | None = None,
        max_seeds: int | None = None,
        vllm_omni: bool = False,
    ) -> Trial:
        """The cheapest setting under which new requests have a mean of `psnr` dB, or a `share` of them (by default
        0.9) reach `floor` dB; or the best within `steps` steps a trajectory. It is timed.

        `policy` is a built-in class, one with bounded fields, or an instance whose given fields are kept.
        `vllm_omni` keeps `VelocitySkip` to what that server can run. `config` sets the other caches; without it, those
        that the calls have no use for are left out. While the samples are too few to tell, this adds seeds to the test
        calls, up to `max_seeds`. If it cannot be sure even so, or the target is out of reach or of time, it warns and
        returns the best found, with `reached` false.
        """
        target = targets.checked_target(psnr, floor, share, steps)
        max_seeds = targets.check_seeds(self.max_seeds if max_seeds is None else max_seeds)
        options = Options(policy, config, vllm_omni).checked()
        check = check_plannable if policy is FittedPlan else check_followed
        with self._working(self._limit(time_limit), check=check):
            self._ledger.split.unseen()  # raises before the fit if there will be nothing to score it on
            if isinstance(target, int):
                return StepsTuning(self, self._bench, options, target).run()
            return QualityTuning(self, self._bench, options, target, max_seeds).run()

    def train(
        self,
        steps: int,
        later: int | None = None,
        *,
        time_limit: float = 600,
        prompts: Sequence[str] | None = None,
        config: Config | None = None,
    ) -> Trial:
        """Fit a plan as `fit` does, and train offsets to the denoiser's small parameters for each of its steps.

        `time_limit` is the seconds of training that this plan is to have had in all, so a higher one goes on from
        before. It trains on new seeds, and on `prompts` or else a stock of its own, but never on a test call's prompt.
        The result is timed, and is the untrained plan if that scores as well.
        """
        targets.check_steps(steps)
        check_training(time_limit, prompts)
        with self._working(self._limit(), check=check_plannable):
            self._ledger.split.unseen()
            trainer = self._bench.trainer(lambda: self.fit(steps, later), prompts)
            training = trainer.run(time_limit)
            return better_of(self._ledger, config, self.fit(steps, later), trainer.plan(), training)

    def workloads(self, config: Config | None = None, *, rounds: int = 2) -> dict[str, Workload]:
        """Record each exact cache's lookups over the study's calls, made `rounds` times, to replay under any budget."""
        with self.working():
            workloads = record(self.pipe, self.calls, config)
        order = [*range(len(self._calls))] * rounds
        return {name: each.reordered(order) for name, each in workloads.items()}

    def change_map(self, calls: int = 1) -> ChangeMap:
        """How much each block changes from step to step, over this many of the calls to fit on. Each is run once."""
        calls = targets.check_count("calls", calls, 1)
        with self.working():
            return self._bench.change_map([each.reference for each in self._ledger.split.calibration()[:calls]])

    def skip_costs(self, calls: int = 1, *, every: int = 1) -> SkipCosts:
        """What skipping each step alone costs, or each `every`th. A step takes half of an uncached call, on average."""
        calls = targets.check_count("calls", calls, 1)
        every = targets.check_count("every", every, 1)
        with self._working(self._limit(), check=check_followed):
            return skip_costs(self._ledger, self._ledger.split.calibration()[:calls], range(1, self.steps, every))

    def table(
        self,
        trials: Sequence[Trial] | None = None,
        *,
        metrics: Sequence[str] | None = None,
        settings: Sequence[str] | None = None,
        against: Trial | None = None,
    ) -> Table:
        """These trials or all, with paired differences from `against` or the first. By default it has every column."""
        with self._working(self._limit(), probe=False):
            trials = self.trials if trials is None else list(trials)
            if not trials:
                raise ValueError("There is no trial to put in a table. Evaluate something first.")
            return Table(trials, metrics or ["psnr", *self._metrics], against or trials[0], settings)

    def rows(self) -> list[dict[str, object]]:
        """One row for each trial and sample, ready for `csv.DictWriter` or a data frame."""
        with self.working():
            return [row for trial in self.trials for row in trial.rows()]
