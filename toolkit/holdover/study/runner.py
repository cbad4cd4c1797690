"""One pipeline run on a study's behalf: uncached unless asked, timed, and safe beside the user's own calls."""

import copy
import enum
import functools
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from holdover.config import Config
from holdover.engine import UNCACHED, Engine
from holdover.notes import Note
from holdover.pipeline import private
from holdover.pipeline.devices import timed
from holdover.pipeline.hooks import Args, Forward, Hooks, Kwargs, locked, plain_class
from holdover.pipeline.parts import (
    UnsupportedPipeline,
    bind,
    check_pipeline,
    denoisers,
    guiders,
    is_modular,
    pictures_in,
    step_models,
)
from holdover.pipeline.private import Feature, Pipeline, Scheduler
from holdover.pipeline.snapshot import lent
from holdover.pipeline.survey import Survey
from holdover.steps.estimate import Trail
from holdover.steps.opening import Ask
from holdover.steps.policy import may_meddle
from holdover.steps.stepper import Observer, Start
from holdover.study import progress
from holdover.study.calls import Call
from holdover.study.logs import LibraryLogs
from holdover.study.peers import Peer, call_changes
from holdover.study.sharing import SharedWork
from holdover.study.sound import sound_in
from holdover.study.stopwatch import Stopwatch


class StopRun(BaseException):
    """Ends a run whose remainder is not needed."""


class Share(enum.Enum):
    """Whether a run may take denoiser outputs from earlier runs of its call."""

    NEVER = enum.auto()
    IF_EXACT = enum.auto()  # the user's code could make the denoiser depend on more than its inputs
    ALWAYS = enum.auto()  # for fitting, which is scored afterwards


@dataclass
class Execution:
    output: Any  # None if the run ended early
    sound: torch.Tensor | None
    seconds: float
    denoiser_seconds: float
    denoiser_calls: int
    solver_seconds: float
    solver_steps: int  # that the scheduler really took
    masks: list[str]
    cosines: list[dict[int, float]]
    notes: list[Note]
    trails: list[Trail]


def stop(call: Call) -> None:
    """End the call's run, unless it has a callback, which may have something to undo at the last step."""
    if not call.opaque:
        raise StopRun


@contextmanager
def _tidying_up(pipe: Pipeline) -> Iterator[None]:
    """If the call is cut short, do what its end would have done. PAG pipelines swap attention processors for a call."""
    models: list[Any] = [model for model in denoisers(pipe).values() if hasattr(model, "set_attn_processor")]
    processors = [model.attn_processors for model in models]
    try:
        yield
    except BaseException:
        if not is_modular(pipe):
            pipe.maybe_free_model_hooks()
        for model, own in zip(models, processors, strict=True):
            if model.attn_processors != own:
                model.set_attn_processor(dict(own))
        raise


class Runner:
    def __init__(self, pipe: Pipeline, work: SharedWork | None = None) -> None:
        check_pipeline(pipe)
        if reason := private.missing(Feature.WEIGHTS) or private.missing(Feature.STUDIES):
            raise UnsupportedPipeline(f"A study cannot run, because {reason}.")
        self.pipe = pipe
        self.after_run: Callable[[], None] = lambda: None
        self.has_users_code = True
        self._work = work
        self._logs = LibraryLogs()
        self._peers_arguments: dict[str, Any] | None = None  # while a peer is on
        self._encoders = Engine(UNCACHED.replace(encoders=True)).caches
        self.forget_shared_work()
        self.survey()

    @property
    def device(self) -> torch.device:
        return private.execution_device(self.pipe)

    def survey(self) -> Survey:
        survey = Survey(self.pipe)
        self.has_users_code = survey.has_users_code
        return survey

    def forget_shared_work(self) -> None:
        self._era = uuid.uuid4().hex

    def is_pure(self, call: Call, config: Config = UNCACHED) -> bool:
        """Whether only library code can touch the pipeline, so that equal inputs are sure to give equal outputs."""
        has_peer = self._peers_arguments is not None
        return not (self.has_users_code or has_peer or call.opaque or may_meddle(config.steps))

    @contextmanager
    def beside(self, peer: Peer, notes: list[str]) -> Iterator[None]:
        """Make the runs in this block under a peer. The pipeline is checked once that is undone."""
        try:
            with lent(self.pipe), peer.open(self.pipe, notes) as yielded:
                self._peers_arguments = call_changes(yielded)
                yield
        finally:
            self._peers_arguments = None
        self.after_run()

    def untimed_engine(self, config: Config = UNCACHED) -> Engine:
        """They all use one encoder cache, so each prompt is encoded once."""
        return Engine(config, self._encoders, measuring=True)

    def _subject(self, is_pure: bool, scheduler: Scheduler) -> Pipeline:
        """The user's code may read the pipeline as it runs, so it must then be the pipeline itself that does.

        Otherwise a copy runs, which no other cell can disturb.
        """
        if scheduler is None and not is_pure:
            return self.pipe
        pipe = copy.copy(self.pipe)
        vars(pipe)["scheduler"] = copy.deepcopy(self.pipe.scheduler if scheduler is None else scheduler)
        return pipe

    def _hook_denoisers(
        self, pipe: Pipeline, hooks: Hooks, context: object | None, stopwatch: Stopwatch, pauses: list[float]
    ) -> None:
        """Runs with the same `context` share work. `pauses` gets the seconds that were not the run's."""
        device = self.device
        work = None if context is None else self._work
        has_guider = bool(guiders(pipe))

        def denoise(name: str, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
            progress.check()
            if progress.current().has_chores:
                pauses.append(timed(progress.current().do_chores, device)[1])
            if work is None:
                return stopwatch.time(forward, args, kwargs)
            turn = stopwatch.count if has_guider else None  # a guider may hook the model for one of two equal calls
            return stopwatch.time(work.call, ((context, name, turn), device, forward, args, kwargs), {})

        names = {module: name for name, module in step_models(pipe).items()}
        for module, name in names.items():
            hooks.intercept(module, functools.partial(denoise, name))

    def execute(
        self,
        call: Call,
        engine: Engine,
        *,
        share: Share = Share.NEVER,
        start: Start | None = None,
        ask: Ask | None = None,
        observe: Observer | None = None,
        scheduler: Scheduler = None,
        output_type: str | None = "np",
        install: Callable[[Pipeline, Hooks], None] | None = None,
    ) -> Execution:
        """`install` adds hooks of the caller's, beneath all others."""
        progress.check()
        with locked(self.pipe):
            has_peer = self._peers_arguments is not None
            if not has_peer:
                check_pipeline(self.pipe)
            policy = engine.config.steps
            is_pure = self.is_pure(call, engine.config)
            is_shared = share is Share.ALWAYS or (share is Share.IF_EXACT and is_pure)
            if policy is not None and (policy.adjusted or policy.skips_blocks):
                is_shared = False  # the denoiser's inputs no longer settle its output
            context = (self._era, call.key, is_pure) if is_shared else None
            pipe = self._subject(is_pure, scheduler)
            device = self.device
            in_denoiser = Stopwatch(device)
            in_solver = Stopwatch(device)
            pauses: list[float] = []
            arguments = call.arguments(pipe) | (self._peers_arguments or {})
            arguments.pop("output", None)  # a modular pipeline then returns its whole state
            arguments |= {"output_type": output_type} if output_type else {}
            bound = bind(pipe, (), arguments)
            uncached = functools.partial(plain_class(pipe).__call__, pipe)  # past any cache that is attached
            forward = pipe if has_peer else uncached
            calls_before = engine.totals.denoiser_calls

            def work() -> Any:
                with suppress(StopRun), _tidying_up(pipe), self._logs.filtered():
                    return engine.call(pipe, hooks, forward, bound, start, observe, ask=ask)
                return None

            with Hooks() as hooks, torch.no_grad(), private.no_progress_bar(pipe):
                if install is not None:
                    install(pipe, hooks)
                hooks.intercept(pipe.scheduler, in_solver.time, "step")
                self._hook_denoisers(pipe, hooks, context, in_denoiser, pauses)
                result, seconds = timed(work, device)
            if not has_peer:
                self.after_run()
        return Execution(
            output=None if result is None else pictures_in(result),
            sound=sound_in(result),
            seconds=seconds - sum(pauses),
            denoiser_seconds=in_denoiser.total(),
            denoiser_calls=engine.totals.denoiser_calls - calls_before,
            solver_seconds=in_solver.total(),
            solver_steps=in_solver.count,
            masks=engine.totals.masks,
            cosines=engine.totals.cosines,
            notes=engine.notes,
            trails=engine.trails,
        )
