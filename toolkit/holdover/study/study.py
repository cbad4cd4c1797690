"""`Study`: a pipeline, some calls, and every setting tried on them."""

import dataclasses
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from holdover import markup
from holdover.config import Config, Tuned
from holdover.exact.cache import GIB, Bytes
from holdover.exact.keys import digest, hardware
from holdover.files import PathLike
from holdover.pipeline.hooks import check_pipeline, denoisers
from holdover.pipeline.ranks import parallel_groups
from holdover.runtime import model_name
from holdover.steps.plan import FittedPlan
from holdover.steps.policy import StepPolicy, VelocitySkip
from holdover.study import progress, search
from holdover.study.calls import CallSpec, parse_calls, split, step_count
from holdover.study.fit.jumps import METHOD, draft_plan, fit_plan
from holdover.study.folder import Vault
from holdover.study.metrics import SSIM, Metric
from holdover.study.ranks import Ranks
from holdover.study.references import Reference, References
from holdover.study.runner import Runner, model_key
from holdover.study.scoring import Result, Scorer, Setting
from holdover.study.sharing import SharedWork
from holdover.study.trial import FEWER_STEPS, Trial
from holdover.study.workload import Workload, record

Tried = Config | StepPolicy


def _setting(tried: Tried) -> Setting:
    if not isinstance(tried, Config | StepPolicy):
        raise TypeError(f"Expected a Config or a step policy, got {type(tried).__name__}.")
    return Setting(tried.replace(tuned=None) if isinstance(tried, Config) else Config(steps=tried))


class Study:
    """Runs each call once uncached, when first needed, and scores settings against those references.

    A call is a prompt, or a dict of pipeline arguments with an optional "seed". `fit` is the number or the indices
    of the calls that plans are fitted on (by default every third); trials are scored on the others. With a `folder`
    the study resumes after a restart. `time_limit` is in seconds, for each method called.
    """

    def __init__(
        self,
        pipe: Any,
        calls: CallSpec | Iterable[CallSpec],
        *,
        fit: int | Sequence[int] | None = None,
        metrics: Mapping[str, Metric | Callable[[Any, Any], float]] | None = None,
        folder: PathLike | None = None,
        memory_limit: int | str = 2 * GIB,
        time_limit: float | None = None,
        progress: bool = True,
        distributed: bool = True,
    ) -> None:
        check_pipeline(pipe)
        self.pipe, self.time_limit, self._progress = pipe, time_limit, progress
        self.calls, fitted = split(parse_calls(pipe, calls), fit)
        self.fit_calls = [self.calls[index] for index in fitted]
        self.test_calls = [call for call in self.calls if call not in self.fit_calls]
        if metrics is not None and not (isinstance(metrics, Mapping) and all(map(callable, metrics.values()))):
            raise TypeError("metrics must be a dict from names to functions of (reference, output).")
        if "psnr" in (metrics or {}):
            raise ValueError('"psnr" is built in. Give your metric another name.')
        self.metrics = {"ssim": SSIM} | {
            k: m if isinstance(m, Metric) else Metric(m) for k, m in (metrics or {}).items()
        }
        half = TypeAdapter(Bytes).validate_python(memory_limit) // 2
        self._vault = Vault(folder, half)
        self._runner = Runner(pipe, SharedWork(half, str(Path(self._vault.scratch.name, "shared"))))
        # The ranks of a tensor- or context-parallel denoiser must all make the same calls.
        self.ranks = Ranks(distributed and not parallel_groups(denoisers(pipe).values()))
        self._references = References(self._runner, self._vault, self.ranks, [*self.fit_calls, *self.test_calls])
        self._scorer = Scorer(self._references, self.metrics)
        self._ready: dict[str, Reference] = {}
        self._trials: dict[str, Trial] = {}
        self._lock, self._depth = threading.RLock(), 0

    @contextmanager
    def working(self, time_limit: float | None = None) -> Iterator[None]:
        """Hold the study for several calls, which then share one time limit and one check of the model."""
        monitor = progress.Bar() if self._progress and not self.ranks.rank else progress.Monitor()
        with self._lock, progress.watching(monitor, self.time_limit if time_limit is None else time_limit):
            self._depth += 1
            try:
                if self._depth == 1:
                    self._prepare()
                yield
            finally:
                self._depth -= 1

    def _prepare(self) -> None:
        model = model_key(self.pipe)
        if model != self._runner.model:
            names = self._vault.names("reference-")
            if self._runner.model or (names and not any(model in name for name in names)):
                change = (
                    "The model, scheduler, device or numerical settings changed, so references are computed afresh."
                )
                progress.current().warn(change)
            self._ready, self._trials = {}, {}
        self._runner.follow(model)
        if len(self._ready) == len(self.calls):
            return
        if self.ranks.size == 1 and not all(map(self._references.has, self.calls)):
            self._ready = {self.calls[0].key: self._references.get(self.calls[:1])[0]}
            progress.current().say(self._cost())
        self._ready = {reference.call.key: reference for reference in self._references.get(self.calls)}
        for name in self._vault.names(f"trial-{model}-") if self.ranks.size == 1 else ():
            if (saved := self._vault.record(name)) is not None:
                setting = Setting(Config.from_json(saved["config"]), saved["fewer_steps"])
                unseen = self._unseen(setting)
                for timed in (False, True):
                    if unseen and all(self._scorer.saved(setting, reference, timed) for reference in unseen):
                        self._measure(setting, timed)

    def prepare(self) -> "Study":
        """Run the references now, instead of when they are first needed."""
        with self.working():
            return self

    @property
    def references(self) -> list[Reference]:
        """One for each of `calls`."""
        if len(self._ready) < len(self.calls):
            self.prepare()
        return list(self._ready.values())

    @property
    def trials(self) -> list[Trial]:
        return list(self._trials.values())

    @property
    def steps(self) -> int:
        """The steps in the longest uncached trajectory."""
        return max((t["steps"] for reference in self.references for t in reference.trajectories), default=1)

    @property
    def chunked(self) -> bool:
        """Whether a call goes over a schedule more than once, as for each chunk of a video."""
        return any(t["later"] for reference in self.references for t in reference.trajectories)

    @property
    def cosines(self) -> list[float]:
        """Every cosine between the velocities of neighbouring steps in the references."""
        return [c for reference in self.references for t in reference.trajectories for c in t["cosines"]]

    def _cost(self) -> str:
        first = next(iter(self._ready.values()))
        quarter = first.estimate(first.denoiser_calls / 4, first.steps)[0]
        each, all_, trial = map(
            markup.duration, (first.seconds, first.seconds * len(self.calls), quarter * len(self.calls))
        )
        return (
            f"An uncached call takes {each}, so {len(self.calls)} references take about {all_}. Fitting and scoring "
            f"a plan with a quarter of the steps takes about {trial}; a search for a PSNR tries about four."
        )

    def _unseen(self, setting: Setting) -> list[Reference]:
        seen = getattr(setting.config.steps, "fitted_on", ())
        return [self._ready[call.key] for call in self.test_calls if call.key not in seen]

    def _trial(self, label: str, kind: str, setting: Setting | None, results: list[Result], timed: bool) -> Trial:
        values: dict[str, dict[Any, None]] = {}
        for reference in self._ready.values():
            for name, value in reference.conditions.items():
                values.setdefault(name, {})[value] = None
        origin = Tuned(
            pipeline=type(self.pipe).__name__,
            model=model_name(self.pipe),
            hardware=hardware(self.pipe._execution_device),
            conditions={name: tuple(seen) for name, seen in values.items()},
        )
        return Trial(label, kind, setting, results, timed, self.metrics, origin)

    def _score(self, setting: Setting, references: list[Reference], timed: bool) -> Trial:
        policy = setting.config.steps
        label, kind = (str(policy), type(policy).__name__) if policy else ("Exact caches only", "Exact caches")
        if setting.fewer_steps is not None:
            solver = f" of {type(setting.scheduler).__name__}" if setting.scheduler else ""
            label, kind = f"Uncached, {setting.fewer_steps} steps{solver}", FEWER_STEPS
        results = self._scorer.results(setting, references, timed, f"{'Timing' if timed else 'Scoring'} {label}")
        return self._trial(label, kind, setting, results, timed)

    def _measure(self, setting: Setting, timed: bool) -> Trial:
        with self.working():
            known = self._trials.get(setting.key)
            if known is not None and (known.timed or not timed):
                return known
            if not (unseen := self._unseen(setting)):
                raise ValueError("This plan was fitted on all of the study's test calls. Score it on other seeds.")
            # Untimed runs leave out all caches but the encoders', which is right only for the bit-identical ones.
            trial = self._score(setting, unseen, timed or setting.config.prefix is not None)
            name = f"trial-{self._runner.model}-{setting.key}"
            if setting.lasting and setting.scheduler is None and self._vault.record(name) is None:
                self._vault.put(name, {"config": setting.config.to_json(), "fewer_steps": setting.fewer_steps})
            self._trials[setting.key] = trial
            return trial

    def evaluate(self, config: Tried, *, timed: bool = True) -> Trial:
        """Score a config or policy. Untimed, it shares work with other trials and estimates its speed-up."""
        return self._measure(_setting(config), timed)

    def sweep(self, configs: Iterable[Tried]) -> Iterator[Trial]:
        """Score each in turn, untimed, computing each distinct beginning of a run once."""
        for config in configs:
            yield self.evaluate(config, timed=False)

    def preview(self, config: Tried, call: int = 0) -> Trial:
        """A quick look at one of `test_calls`. It is not added to `trials`."""
        with self.working():
            return self._score(_setting(config), [self._ready[self.test_calls[call].key]], timed=False)

    def fewer_steps(self, steps: int, *, scheduler: Any = None, timed: bool = True) -> Trial:
        """The baseline of simply asking for `steps` steps, with the pipeline's scheduler or another."""
        return self._measure(Setting(fewer_steps=search.check_steps(steps), scheduler=scheduler), timed)

    def add_outputs(self, name: str, outputs: Sequence[Any], seconds: float, *, kind: str | None = None) -> Trial:
        """Put another tool on the frontier: its images or videos for each of `test_calls`, and its seconds a call."""
        if len(outputs) != len(self.test_calls):
            raise ValueError(
                f"Expected an output for each of the {len(self.test_calls)} test calls, got {len(outputs)}."
            )
        if not 0 < seconds < math.inf:
            raise ValueError(f"seconds must be the positive time of one call, got {seconds!r}.")
        with self.working():
            references = self._unseen(Setting())
            results = [
                Result(reference, **self._scorer.keep(reference, output), scores={}, seconds=seconds)
                for reference, output in zip(references, outputs, strict=True)
            ]
            self._trials[f"added {name}"] = trial = self._trial(name, kind or name, None, results, timed=True)
            return trial

    def _counts(self, steps: int, later: int | None) -> tuple[int, int]:
        steps = search.check_steps(steps)
        return steps, search.check_steps(later) if later is not None and self.chunked else steps

    def _plan_name(self, counts: tuple[int, int]) -> str:
        return f"plan-{self._runner.model}-{digest(METHOD, counts, [call.saved_as for call in self.fit_calls]).hex()}"

    def has_plan(self, steps: int, later: int | None = None) -> bool:
        """Whether `fit` would return at once."""
        return self._vault.record(self._plan_name(self._counts(steps, later))) is not None

    @property
    def can_shorten(self) -> bool:
        """Whether `fewer_steps` can be tried: the calls have a step count, and do not fix their own timesteps."""
        return all(step_count(self.pipe, call) for call in self.test_calls)

    def fit(self, steps: int, later: int | None = None, *, draft: bool = False) -> FittedPlan:
        """Fit a plan that computes `steps` steps in each trajectory, or `later` in a video's later chunks.

        A `draft` is instant and rougher.
        """
        search.check_steps(steps)  # before the references are run
        with self.working():
            counts = self._counts(steps, later)
            calibration = [self._ready[call.key] for call in self.fit_calls]
            name = self._plan_name(counts)
            saved = self.ranks.gather(lambda: self._vault.record(name))[0]
            if saved is None and draft:
                return draft_plan(self._references, calibration, counts)
            if saved is None:
                saved = self._vault.put(name, fit_plan(self._references, calibration, counts).model_dump(mode="json"))
            return FittedPlan.model_validate({key: value for key, value in saved.items() if key != "kind"})

    def tune(
        self,
        *,
        psnr: float | None = None,
        steps: int | None = None,
        policy: type[StepPolicy] = FittedPlan,
        config: Config | None = None,
        time_limit: float | None = None,
    ) -> Trial:
        """The cheapest setting with a mean of `psnr` dB, or the best within `steps` steps a trajectory, timed.

        `policy` is `FittedPlan` or `VelocitySkip`, and `config` sets the other caches. If the target is out of reach
        or of time, this warns and returns the best found, with `reached` false.
        """
        if policy not in (FittedPlan, VelocitySkip):
            raise ValueError("policy must be FittedPlan or VelocitySkip. Try any other with sweep().")
        target, base = search.Target.checked(psnr, steps), config or Config()
        tried: list[Trial] = []

        def held_out(candidate: StepPolicy, timed: bool = False) -> Trial:
            tried.append(self.evaluate(base.replace(steps=candidate), timed=timed))
            return tried[-1]

        def calibrating(candidate: StepPolicy) -> Trial:
            return self._score(_setting(candidate), [self._ready[call.key] for call in self.fit_calls], timed=False)

        remarks = []
        with self.working(time_limit):
            try:
                if policy is VelocitySkip:
                    candidates = search.velocity_candidates(calibrating, self.cosines, self.steps, target)
                    for candidate in candidates:
                        if target.met(held_out(candidate)):
                            break
                elif psnr is not None:
                    search.cheapest_plan(lambda *counts: held_out(self.fit(*counts)), psnr, self.steps, self.chunked)
                else:
                    held_out(self.fit(steps or 1), timed=True)
                best = target.best(tried)
                best = self.evaluate(best.config)
            except progress.OutOfTime:
                if not tried:
                    raise
                best = target.best(tried)
                remarks.append("The time limit ended the search, and this is the best found by then.")
        if not target.met(best):
            remarks.append(target.shortfall(best))
        if remarks:
            progress.current().warn(" ".join(remarks))
        return dataclasses.replace(best, reached=target.met(best), remarks=tuple(remarks))

    def workloads(self, config: Config | None = None, *, rounds: int = 2) -> dict[str, Workload]:
        """Record each exact cache's lookups over the study's calls, made `rounds` times, to replay under any budget."""
        with self.working():
            workloads = record(self.pipe, self.calls, config)
        return {name: each.reordered([*range(len(self.calls))] * rounds) for name, each in workloads.items()}

    def rows(self) -> list[dict[str, Any]]:
        """One row for each trial and sample, ready for `csv.DictWriter` or a data frame."""
        with self.working():
            return [row for trial in self.trials for row in trial.rows()]

    def __repr__(self) -> str:
        split = f"{len(self.fit_calls)} calls to fit on, {len(self.test_calls)} to score on"
        return f"Study of {type(self.pipe).__name__}: {split}, {len(self._trials)} trials"

    def _repr_html_(self) -> str:
        rows = [(i, "fit" if call in self.fit_calls else "score", call) for i, call in enumerate(self.calls[:50])]
        cost = f"<div>{self._cost()}</div>" if self._ready else ""
        return f"<div><b>{self!r}</b>{markup.table(rows, ['Call', 'Used to', ''])}{cost}</div>"
