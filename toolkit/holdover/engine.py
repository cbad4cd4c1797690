"""One config's caches, applied to a pipeline one call at a time."""

import copy
import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

from holdover.config import Config
from holdover.exact.cache import ExactCache, Scope
from holdover.exact.cross_attention import CrossAttentionCache
from holdover.exact.encoders import EncoderCache
from holdover.exact.projections import ProjectionCache
from holdover.notes import Kind, Note
from holdover.pipeline import private
from holdover.pipeline.demand import Demand
from holdover.pipeline.hooks import Args, Forward, Hooks, Kwargs
from holdover.pipeline.parts import denoisers
from holdover.pipeline.private import Pipeline
from holdover.pipeline.ranks import Group, any_rank, is_distributed, parallel_groups
from holdover.pipeline.survey import Survey
from holdover.prefix.cache import PrefixCache
from holdover.report import CacheReport, CallRecord, Report
from holdover.steps.basis import Basis
from holdover.steps.estimate import Estimator, Trail
from holdover.steps.guard import Guard
from holdover.steps.identity import is_version_2_digest, version_2_digest, weights_digest
from holdover.steps.opening import Ask
from holdover.steps.policy import StepPolicy, Trajectory, may_meddle
from holdover.steps.request import CallFacts, Digest, Request
from holdover.steps.stepper import Observer, Start, Stepper

# In the order of their hooks, innermost first: a repeated prompt should not reach the prefix cache.
CACHES: dict[str, Callable[[Any], ExactCache]] = {
    "cross_attention": CrossAttentionCache,
    "projections": ProjectionCache,
    "prefix": PrefixCache,
    "encoders": EncoderCache,
}
UNCACHED = Config(cross_attention=None, projections=None, encoders=None)
_NO_ROOM = "some results did not fit in the budget"


def _digest_for(config: Config) -> Digest:
    basis = config.tuned or getattr(config.steps, "basis", None)
    return version_2_digest if isinstance(basis, Basis) and is_version_2_digest(basis.weights) else weights_digest


def _estimator_of(config: Config) -> Estimator | None:
    return None if config.tuned is None else config.tuned.estimator


def _demand(call: inspect.BoundArguments, policy: StepPolicy | None) -> Demand:
    demand = Demand.of(call)
    return demand if policy is None else demand._replace(steps=policy.most_computed(demand.steps))


class Engine:
    """The caches of one config, and their running totals.

    An engine that is `measuring` serves a study: it gives no warning, and finds no call to be outside what was
    measured. With `profile` it also waits for the device around each miss.
    """

    def __init__(
        self,
        config: Config,
        caches: dict[str, ExactCache] | None = None,
        *,
        measuring: bool = False,
        profile: bool = False,
        group: Group | None = None,
    ) -> None:
        self.config = config
        self.caches = _make_caches(config) if caches is None else caches
        self.totals = Report()
        self.notes: list[Note] = []  # of the latest call
        self.trails: list[Trail] = []  # of the same, if it went as planned and something will read them
        self._profile = profile
        self._group = group
        self._measuring = measuring
        self._warned: set[str] = set()
        self._latest_policy: StepPolicy | None = None
        self._has_fallen_back = False

    def reconfigure(self, config: Config) -> None:
        """Go on under another config. A cache whose settings are the same keeps what it holds."""
        kept = {
            name: cache for name, cache in self.caches.items() if getattr(config, name) == getattr(self.config, name)
        }
        caches = _make_caches(config, kept)
        for name, cache in self.caches.items():
            if name not in kept:
                cache.close()
        self.config = config
        self.caches = caches
        self._warned.clear()

    def call(
        self,
        pipe: Pipeline,
        hooks: Hooks,
        forward: Forward,
        call: inspect.BoundArguments,
        start: Start | None = None,
        observe: Observer | None = None,
        steps_from: Config | None = None,
        ask: Ask | None = None,
    ) -> Any:
        """Make one pipeline call. `start` and `ask` stand in for the config's policy; `observe` sees each new latent.

        `steps_from` is another config, whose policy is to run beside this one's exact caches.
        """
        began = time.perf_counter()
        config = steps_from or self.config
        warned = None if self._measuring else self._warned
        guard = Guard(config.steps, config.tuned, config.on_mismatch == "error", warned)
        survey = Survey(pipe, may_meddle(config.steps))
        keeps_trails = self._measuring or _estimator_of(config) is not None
        trails: list[Trail] = []

        def start_policy(request: Request) -> Trajectory | None:
            run = guard.start(request)
            if run is not None and run.is_as_measured and keeps_trails:
                trails.append(Trail())
                run.watch = trails[-1].add
            return run

        if start is None and config.steps is not None:
            start = start_policy
            ask = guard.opening
        groups = parallel_groups(denoisers(pipe).values()) if self._group is None else [self._group]
        adjusted = () if config.steps is None else config.steps.adjusted
        scope = Scope(survey, hooks, _demand(call, config.steps), lambda: stepper.steps, self._profile, adjusted)
        for cache in self.caches.values():
            cache.begin(scope)
        facts = CallFacts(survey, call, _digest_for(config))
        stepper = Stepper(facts, hooks, start, lambda wants, device: any_rank(wants, groups, device), observe, ask)
        if is_distributed() and (reason := private.missing(private.Feature.RANKS)):
            stepper.give_up(reason)

        def around_callback(callback: Forward, args: Args, kwargs: Kwargs) -> Any:
            scope.distrust()
            return stepper.around_callback(callback, args, kwargs)

        hooks.around_callbacks(call, around_callback)
        error = None
        try:
            return stepper.follow(forward)
        except BaseException as raised:
            error = type(raised).__name__
            raise
        finally:
            guard.note(*stepper.notes)
            is_measured = not (guard.notes or error) and len(trails) == len(stepper.masks)
            self.trails = trails if is_measured else []
            self._add(config, stepper, guard.notes, time.perf_counter() - began, error)

    def _add(self, config: Config, stepper: Stepper, notes: list[Note], seconds: float, error: str | None) -> None:
        estimator = _estimator_of(config)
        record = CallRecord(
            policy=None if config.steps is None else str(config.steps),
            plans=stepper.plans,
            masks=stepper.masks,
            denoiser_calls=stepper.calls_made,
            denoiser_calls_skipped=stepper.calls_skipped,
            seconds=round(seconds, 4),
            fallback=next((note.text for note in notes if note.kind is not Kind.OUTSIDE), None),
            notes=[note.text for note in notes],
            error=error,
            estimate=functools.partial(estimator, self.trails) if estimator and self.trails else None,
        )
        self.notes = notes
        self._has_fallen_back |= record.fallback is not None
        self._latest_policy = config.steps
        self.totals.add(record, stepper.cosines)

    def close(self) -> None:
        for cache in self.caches.values():
            cache.close()

    def _why_nothing_was_skipped(self, policy: StepPolicy) -> str:
        totals = self.totals
        if not totals.masks:
            return "the pipeline never called its scheduler's step"
        cosines = [cosine for trajectory in totals.cosines for cosine in trajectory.values()]
        if reason := policy.why_nothing_is_skipped(cosines):
            return reason
        if max(map(len, totals.masks)) <= 3:
            return "there are too few steps"
        return "the policy asked for every step, or the denoiser's inputs changed at each"

    def report(self) -> Report:
        report = copy.deepcopy(self.totals)
        if self._latest_policy is not None and not (report.steps_skipped or self._has_fallen_back):
            report.notes.append(f"No step was skipped: {self._why_nothing_was_skipped(self._latest_policy)}.")
        report.caches = {name: _cache_report(cache) for name, cache in self.caches.items()}
        return report


def _make_caches(config: Config, kept: dict[str, ExactCache] | None = None) -> dict[str, ExactCache]:
    kept = kept or {}
    chosen = {name: getattr(config, name) for name in CACHES}
    return {name: kept.get(name) or CACHES[name](settings) for name, settings in chosen.items() if settings}


def _cache_report(cache: ExactCache) -> CacheReport:
    store = cache.store
    return CacheReport(
        hits=cache.hits,
        misses=cache.misses,
        entries=len(store),
        bytes=store.bytes,
        budget=store.budget,
        evicted=store.evicted,
        rejected=store.rejected,
        reasons=[*cache.reasons, _NO_ROOM] if cache.overflowed else list(cache.reasons),
        extra=cache.figures(),
        freed=cache.freed,
    )
