"""`attach`: putting a config to work on a pipeline."""

import copy
import inspect
import math
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from holdover.config import Condition, Config
from holdover.exact.cache import Access, ExactCache, Scope
from holdover.exact.cross_attention import CrossAttentionCache
from holdover.exact.encoders import EncoderCache
from holdover.exact.projections import ProjectionCache
from holdover.files import PathLike
from holdover.pipeline.hooks import Boundary, Forward, Hooks, check_pipeline, denoisers, locked
from holdover.pipeline.ranks import parallel_groups
from holdover.prefix.cache import PrefixCache
from holdover.report import CacheReport, Report
from holdover.steps.plan import FittedPlan
from holdover.steps.policy import Mismatch, Trajectory, VelocitySkip
from holdover.steps.schedule import Schedule
from holdover.steps.stepper import Start, Stepper

# In the order of their hooks, innermost first: a repeated prompt should not reach the prefix cache.
CACHES: dict[str, Any] = {
    "cross_attention": CrossAttentionCache,
    "projections": ProjectionCache,
    "prefix": PrefixCache,
    "encoders": EncoderCache,
}
_NOT_CONDITIONS = re.compile(r".*prompt.*|output_type|return_dict|batch_size|callback.*")
_MAX_NOTES = 50


def model_name(pipe: Any) -> str:
    """A hub name, or the last part of a folder's path: configs get shared, and paths are private."""
    name = str(pipe.config.get("_name_or_path") or "")
    return name if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).exists() else Path(name).name


def conditions(pipe: Any, call: inspect.BoundArguments) -> dict[str, Condition]:
    """The numeric arguments of a call, defaults included, and the denoiser's precision."""
    values = {name: p.default for name, p in call.signature.parameters.items()} | call.arguments
    dtype = str(getattr(next(iter(denoisers(pipe).values())), "dtype", "")).removeprefix("torch.")
    return {"dtype": dtype} | {
        name: value
        for name, value in values.items()
        if isinstance(value, int | float) and math.isfinite(value) and not _NOT_CONDITIONS.fullmatch(name)
    }


def bind(pipe: Any, args: Any, kwargs: dict[str, Any]) -> inspect.BoundArguments:
    try:
        return inspect.signature(pipe.__call__).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{type(pipe).__name__}: {error}") from None


class Engine:
    """The caches of one config, and their running totals. It hooks a pipeline for one call at a time."""

    def __init__(
        self,
        config: Config,
        caches: dict[str, ExactCache] | None = None,
        *,
        profile: bool = False,
        warn: bool = True,
        group: Any = None,
    ) -> None:
        self.config, self._profile, self._warn, self._group = config, profile, warn, group
        chosen = {name: getattr(config, name) for name in CACHES}
        self.caches = caches or {name: CACHES[name](settings) for name, settings in chosen.items() if settings}
        self.totals = Report()
        self._warned: set[str] = set()

    def _note(self, note: str, warn: bool = False) -> None:
        if note not in self.totals.notes:
            self.totals.notes = [*self.totals.notes[1 - _MAX_NOTES :], note]
        if warn and self._warn and note not in self._warned:
            self._warned.add(note)
            warnings.warn(f"Holdover: {note}", stacklevel=2)

    def _start(self, schedule: Schedule, later: bool) -> Trajectory | None:
        policy, steps = self.config.steps, len(schedule.timesteps)
        assert policy is not None
        try:
            return policy.start(steps, schedule, later) if isinstance(policy, FittedPlan) else policy.start(steps)
        except Mismatch as difference:
            if self.config.on_mismatch == "error":
                raise
            self._note(f"Steps were computed in full because {difference}.", warn=True)
            return None

    def run(
        self,
        pipe: Any,
        hooks: Hooks,
        forward: Forward,
        call: inspect.BoundArguments,
        start: Start | None = None,
        observe: Callable[[Tensor], None] | None = None,
    ) -> Any:
        """Make one pipeline call. `start` stands in for the config's policy, and `observe` sees each new latent."""
        check_pipeline(pipe)
        if self.config.tuned is not None and self.config.steps is not None:
            for difference in self.config.tuned.outside(type(pipe).__name__, model_name(pipe), conditions(pipe, call)):
                self._note(f"Outside the tuned conditions: {difference}.")
        groups = parallel_groups(denoisers(pipe).values()) if self._group is None else [self._group]
        scope = Scope(pipe, hooks, groups, self._profile)
        for cache in self.caches.values():
            cache.begin(scope)
        stepper = Stepper(pipe, hooks, start or (self._start if self.config.steps else None), call, groups)
        scope.step, stepper.observe = lambda: stepper.steps, observe or stepper.observe

        def around_callback(callback: Forward, args: Any, kwargs: Any) -> Any:
            scope.doubt()  # takes effect at the next lookup, which is after the callback
            return stepper.around_callback(callback, args, kwargs)

        hooks.around_callbacks(call, around_callback)
        try:
            return hooks.run(forward, call)
        finally:
            self._add(stepper)

    def _add(self, stepper: Stepper) -> None:
        stepper.end_trajectory()
        totals = self.totals
        totals.masks, totals.cosines = ["".join(mask) for mask in stepper.masks], stepper.cosines
        totals.calls += 1
        totals.steps_computed += sum(mask.count("R") for mask in totals.masks)
        totals.steps_skipped += sum(mask.count("S") for mask in totals.masks)
        totals.denoiser_calls += stepper.calls["computed"]
        totals.denoiser_calls_skipped += stepper.calls["skipped"]
        for note in stepper.notes:
            self._note(note, warn=True)

    def close(self) -> None:
        for cache in self.caches.values():
            cache.close()

    def _why_nothing_was_skipped(self) -> str:
        policy, totals = self.config.steps, self.totals
        seen = [cosine for trajectory in totals.cosines for cosine in trajectory.values()]
        if not totals.masks:
            return "the pipeline never called its scheduler's step"
        if isinstance(policy, VelocitySkip) and seen and max(seen) <= policy.thresholds[-1]:
            return f"the highest cosine, {max(seen):.6f}, did not exceed the lowest threshold, {policy.thresholds[-1]}"
        if max(map(len, totals.masks)) <= 3:
            return "there are too few steps"
        return "the policy asked for every step, or the denoiser's inputs changed shape at each"

    def report(self) -> Report:
        report = copy.deepcopy(self.totals)
        explained = any("computed in full" in note for note in report.notes)
        if self.config.steps is not None and report.calls and not report.steps_skipped and not explained:
            report.notes.append(f"No step was skipped: {self._why_nothing_was_skipped()}.")
        for name, cache in self.caches.items():
            store = cache.store
            counts = (len(store), store.bytes, store.budget, store.evicted, store.rejected)
            report.caches[name] = CacheReport(cache.hits, cache.misses, *counts, list(cache.reasons), cache.figures())
        return report


class Attachment:
    """A config at work on a pipeline. Use it as a context manager, or call `detach()`."""

    def __init__(self, pipe: Any, config: Config, group: Any = None) -> None:
        check_pipeline(pipe)
        self.pipe, self.config = pipe, config
        self._engine = Engine(config, group=group)
        if config.projections is not None:
            self._projections().check_names(pipe)
        with locked(pipe):
            self._boundary: Boundary = Boundary.hold(pipe, self)
            earlier, self._boundary.handler = self._boundary.handler, self
            if isinstance(earlier, Attachment):
                earlier.detach()

    def __call__(self, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        with Hooks() as hooks:
            return self._engine.run(self.pipe, hooks, forward, bind(self.pipe, args, kwargs))

    def detach(self) -> None:
        """Leave the pipeline as it was and free every cached byte. The report keeps its counts."""
        with locked(self.pipe):
            boundary = self._boundary
            boundary.handler = None if boundary.handler is self else boundary.handler
            boundary.release(self)
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def report(self) -> Report:
        return self._engine.report()

    def trace(self, cache: str) -> list[Access]:
        """Each lookup that one exact cache made in the latest call."""
        if cache not in self._engine.caches:
            raise ValueError(f"{cache!r} is not one of this config's caches: {', '.join(self._engine.caches)}.")
        return list(self._engine.caches[cache].trace)

    def _projections(self) -> ProjectionCache:
        cache = self._engine.caches.get("projections")
        if not isinstance(cache, ProjectionCache):
            raise ValueError("The projection cache is off in this config.")
        return cache

    def save_projections(self, path: PathLike) -> None:
        """Save the projections computed so far. One call covers its schedule."""
        with locked(self.pipe):
            self._projections().save(path)

    def load_projections(self, path: PathLike) -> None:
        """Start from a saved table. The next call checks it against the weights and settings."""
        with locked(self.pipe):
            self._projections().load(path)

    def __repr__(self) -> str:
        return repr(self.report())

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()


def attach(pipe: Any, config: Config | None = None, *, group: Any = None) -> Attachment:
    """Cache the calls of `pipe` until the result is detached. Attaching again replaces the earlier config.

    `group` names the ranks that compute the denoiser together. It is needed only for collectives written by hand:
    those of DTensor and of diffusers' `enable_parallelism` are found.
    """
    if not isinstance(config, Config | None):
        raise TypeError(f"Expected a Config, got {type(config).__name__}. Use Config(steps=...) or Config.load(path).")
    return Attachment(pipe, config or Config(), group)
