"""One config's caches, applied to a pipeline one call at a time."""

import copy
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from holdover.config import Config, Tuned
from holdover.exact.cache import ExactCache, Scope
from holdover.exact.cross_attention import CrossAttentionCache
from holdover.exact.encoders import EncoderCache
from holdover.exact.projections import ProjectionCache
from holdover.notes import Kind, Note, computed_in_full
from holdover.pipeline.hooks import Args, Forward, Hooks, Kwargs
from holdover.pipeline.parts import check_pipeline, denoisers, model_name
from holdover.pipeline.private import Pipeline
from holdover.pipeline.ranks import Group, parallel_groups
from holdover.pipeline.survey import Survey
from holdover.prefix.cache import PrefixCache
from holdover.report import CacheReport, Report
from holdover.steps.basis import Basis
from holdover.steps.policy import Mismatch, Trajectory, may_meddle
from holdover.steps.request import CallFacts, Request
from holdover.steps.stepper import Observer, Start, Stepper
from holdover.steps.trust import check_trusted

# In the order of their hooks, innermost first: a repeated prompt should not reach the prefix cache.
CACHES: dict[str, Callable[[Any], ExactCache]] = {
    "cross_attention": CrossAttentionCache,
    "projections": ProjectionCache,
    "prefix": PrefixCache,
    "encoders": EncoderCache,
}
UNCACHED = Config(cross_attention=None, projections=None, encoders=None)
_MAX_NOTES = 50
_NO_ROOM = "some results did not fit in the budget"


def _differences(basis: Basis, request: Request) -> dict[str, str]:
    found = basis.differences(request.basis)
    if isinstance(basis, Tuned) and not (basis.weights and request.basis.weights):
        name = model_name(request.facts.survey.pipe)
        if name and basis.model and name.rpartition("/")[2] != basis.model.rpartition("/")[2]:
            found["model"] = f"model {name}, tuned on {basis.model}"
    return found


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
        self._measuring = measuring
        self._profile = profile
        self._group = group
        self._warned: set[str] = set()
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

    def _note(self, note: Note) -> None:
        self.notes.append(note)
        self._has_fallen_back |= note.kind is not Kind.OUTSIDE
        if note.text not in self.totals.notes:
            self.totals.notes = [*self.totals.notes, note.text][-_MAX_NOTES:]
        topic = note.topic or note.text
        if not self._measuring and topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(f"Holdover: {note.text}", stacklevel=2)

    def _start(self, request: Request) -> Trajectory | None:
        policy = self.config.steps
        tuned = self.config.tuned
        assert policy is not None
        try:
            run = policy.start(len(request.schedule.timesteps), request)
            if not isinstance(run, Trajectory):
                raise TypeError(f"{type(policy).__name__}.start must return a Trajectory, got {run!r:.80}.")
            if tuned is not None and run.rewrites_latents and run.basis is None:  # a plan of version 1
                check_trusted(tuned, request.basis)
        except Mismatch as reason:
            if self.config.on_mismatch == "error":
                raise
            self._note(computed_in_full(Kind.MISMATCH, reason))
            return None
        basis = tuned or run.basis  # a measurement under other conditions than the fit's vouches for them
        if basis is not None and not self._measuring:
            self._check_conditions(basis, request)
        return run

    def _check_conditions(self, basis: Basis, request: Request) -> None:
        differences = _differences(basis, request)
        if not differences or any(note.kind is Kind.OUTSIDE for note in self.notes):
            return
        text = f"Outside the tuned conditions, so the quality is unmeasured: {'; '.join(differences.values())}."
        if self.config.on_mismatch == "error":
            raise Mismatch(text)
        self._note(Note(Kind.OUTSIDE, text, topic=" ".join(differences)))

    def call(
        self,
        pipe: Pipeline,
        hooks: Hooks,
        forward: Forward,
        call: inspect.BoundArguments,
        start: Start | None = None,
        observe: Observer | None = None,
    ) -> Any:
        """Make one pipeline call. `start` stands in for the config's policy, and `observe` sees each new latent."""
        check_pipeline(pipe)
        self.notes = []
        survey = Survey(pipe, may_meddle(self.config.steps))
        if start is None and self.config.steps is not None:
            start = self._start
        groups = parallel_groups(denoisers(pipe).values()) if self._group is None else [self._group]
        scope = Scope(survey, hooks, lambda: stepper.steps, self._profile)
        for cache in self.caches.values():
            cache.begin(scope)
        stepper = Stepper(CallFacts(survey, call), hooks, start, groups, observe)

        def around_callback(callback: Forward, args: Args, kwargs: Kwargs) -> Any:
            scope.distrust()
            return stepper.around_callback(callback, args, kwargs)

        hooks.around_callbacks(call, around_callback)
        try:
            return hooks.call_pipeline(forward, call)
        finally:
            self._add(stepper)

    def _add(self, stepper: Stepper) -> None:
        stepper.end_trajectory()
        totals = self.totals
        totals.masks = stepper.masks
        totals.cosines = stepper.cosines
        totals.calls += 1
        totals.steps_computed += sum(mask.count("R") for mask in stepper.masks)
        totals.steps_skipped += sum(mask.count("S") for mask in stepper.masks)
        totals.denoiser_calls += stepper.calls_made
        totals.denoiser_calls_skipped += stepper.calls_skipped
        for note in stepper.notes:
            self._note(note)

    def close(self) -> None:
        for cache in self.caches.values():
            cache.close()

    def _why_nothing_was_skipped(self) -> str:
        totals = self.totals
        assert self.config.steps is not None
        if not totals.masks:
            return "the pipeline never called its scheduler's step"
        cosines = [cosine for trajectory in totals.cosines for cosine in trajectory.values()]
        if reason := self.config.steps.why_nothing_is_skipped(cosines):
            return reason
        if max(map(len, totals.masks)) <= 3:
            return "there are too few steps"
        return "the policy asked for every step, or the denoiser's inputs changed at each"

    def report(self) -> Report:
        report = copy.deepcopy(self.totals)
        is_unexplained = bool(report.calls) and not (report.steps_skipped or self._has_fallen_back)
        if self.config.steps is not None and is_unexplained:
            report.notes.append(f"No step was skipped: {self._why_nothing_was_skipped()}.")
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
    )
