"""One pipeline run on a study's behalf: uncached unless asked, timed, and safe beside the user's own calls."""

import copy
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from holdover.config import Config
from holdover.exact.cache import timed
from holdover.exact.keys import SCALARS, digest, numerics, version
from holdover.exact.weights import adapter_layers, adapter_state, fingerprints
from holdover.pipeline.hooks import Forward, Hooks, denoisers, locked, models, step_models, synchronize, unwrap
from holdover.report import Report
from holdover.runtime import Engine, bind
from holdover.steps.stepper import Start
from holdover.study import progress
from holdover.study.calls import Call
from holdover.study.sharing import SharedWork

UNCACHED = Config(cross_attention=None, projections=None, encoders=None)


class Enough(BaseException):
    """Ends a run whose remainder is not needed."""


@dataclass
class Run:
    output: Any  # None if the run ended early
    seconds: float
    denoiser_seconds: float
    denoiser_calls: int
    solver_seconds: float
    solver_steps: int  # that the scheduler really took
    report: Report


class _Stopwatch:
    """Adds up stretches of device time without making the device wait."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []

    def mark(self) -> None:
        if self._device.type == "cuda":
            self._marks.append(
                torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
            )
        else:
            synchronize(self._device)
            self._marks.append(time.perf_counter())

    def time(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        self.mark()
        output = forward(*args, **kwargs)
        self.mark()
        return output

    @property
    def count(self) -> int:
        return len(self._marks) // 2

    def total(self) -> float:
        pairs = zip(self._marks[::2], self._marks[1::2], strict=False)
        return sum(a.elapsed_time(b) / 1000 if self._device.type == "cuda" else b - a for a, b in pairs)


def _switches(pipe: Any) -> list[Any]:
    """What decides the references besides the models' own content."""
    # Scaling a LoRA for one call and back leaves rounding behind, which is no change.
    adapters = [
        (*switches, [f"{scale:.9g}" for scale in scales])
        for model in models(pipe).values()
        for *switches, scales in adapter_state(adapter_layers(model))
    ]
    options = {name: value for name, value in pipe.config.items() if name[0] != "_" and isinstance(value, SCALARS)}
    scheduler = {name: str(value) for name, value in pipe.scheduler.config.items() if name[0] != "_"}
    # `set_shift` leaves the config alone.
    shift = str(vars(pipe.scheduler).get("_shift", pipe.scheduler.config.get("shift")))
    return [type(pipe).__name__, options, adapters, type(pipe.scheduler).__name__, scheduler, shift]


def _glance(pipe: Any) -> list[Any]:
    """Changes with most edits of the pipeline, and reads no weights."""
    return [_switches(pipe), [(id(model), list(map(version, model.parameters()))) for model in models(pipe).values()]]


def model_key(pipe: Any) -> str:
    """Changes when the pipeline would give other references, or take another time over them."""
    with locked(pipe):
        weights = fingerprints({name: unwrap(model) for name, model in models(pipe).items()}, portable=True)
        return digest(weights, _switches(pipe), numerics(pipe._execution_device)).hex()[:16]


class Runner:
    def __init__(self, pipe: Any, work: SharedWork | None = None) -> None:
        self.pipe, self.model = pipe, ""
        self._work = work
        self._glance: list[Any] = []
        self._encoders = Engine(UNCACHED.replace(encoders=True)).caches

    def _check_model(self) -> None:
        """Another cell may edit the pipeline between two runs, whose results must not then be filed together."""
        if self.model and (glance := _glance(self.pipe)) != self._glance:
            if model_key(self.pipe) != self.model:
                raise RuntimeError("The pipeline changed while the study was working. Start the step again.")
            self._glance = glance

    def follow(self, model: str) -> None:
        self.model, self._glance = model, _glance(self.pipe)

    def sharing_engine(self, config: Config = UNCACHED) -> Engine:
        """For runs that are not timed. They all use one encoder cache, so each prompt is encoded once."""
        return Engine(config, self._encoders, warn=False)

    def run(
        self,
        call: Call,
        engine: Engine,
        *,
        share: bool = False,
        start: Callable[[torch.Generator], Start] | None = None,
        observe: Callable[[Tensor], None] | None = None,
        scheduler: Any = None,
        output_type: str | None = "np",
    ) -> Run:
        progress.check()
        with locked(self.pipe), Hooks() as hooks, torch.no_grad():
            self._check_model()
            # A copy has no cache attached, and keeps the run's state away from the user's pipeline.
            pipe = copy.copy(self.pipe)
            vars(pipe)["scheduler"] = copy.deepcopy(self.pipe.scheduler if scheduler is None else scheduler)
            pipe.set_progress_bar_config(disable=True)
            device = pipe._execution_device
            watch, solver = _Stopwatch(device), _Stopwatch(device)
            hooks.intercept(pipe.scheduler, solver.time, "step")

            def denoise(name: str, forward: Forward, args: Any, kwargs: Any) -> Any:
                progress.check()
                if share and self._work is not None:
                    return watch.time(self._work.call, ((self.model, name), forward, args, kwargs), {})
                return watch.time(forward, args, kwargs)

            for module, name in {module: name for name, module in step_models(pipe).items()}.items():
                hooks.intercept(module, functools.partial(denoise, name))
            kwargs: dict[str, Any] = call.arguments(pipe) | ({"output_type": output_type} if output_type else {})
            bound, before = bind(pipe, (), kwargs), engine.totals.denoiser_calls

            processors = {m: m.attn_processors for m in denoisers(pipe).values() if hasattr(m, "set_attn_processor")}

            def work() -> Any:
                try:
                    return engine.run(pipe, hooks, pipe, bound, start and start(kwargs["generator"]), observe)[0]
                except BaseException as stop:
                    # What the end of the call would have done. PAG pipelines swap attention processors for a call.
                    pipe.maybe_free_model_hooks()
                    for model, own in processors.items():
                        if model.attn_processors != own:
                            model.set_attn_processor(dict(own))
                    if not isinstance(stop, Enough):
                        raise

            output, seconds = timed(work, device)
        calls = engine.totals.denoiser_calls - before
        return Run(output, seconds, watch.total(), calls, solver.total(), solver.count, engine.report())
