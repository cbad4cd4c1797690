"""Running one setting on one call, and scoring it against the reference."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from holdover.config import Config
from holdover.exact.keys import chain, content, digest
from holdover.pipeline.hooks import locked
from holdover.runtime import Engine
from holdover.study.calls import Call, step_count
from holdover.study.metrics import Metric, frame_errors, pixels
from holdover.study.references import Reference, References
from holdover.study.runner import UNCACHED, Enough


@dataclass(frozen=True)
class Setting:
    """What a trial tries: a config, or the uncached pipeline with fewer steps."""

    config: Config = UNCACHED
    fewer_steps: int | None = None
    scheduler: Any = None

    @property
    def lasting(self) -> bool:
        """Whether the key means the same in another process. A user's policy may be redefined under its name."""
        return self.config.steps is None or type(self.config.steps).__module__.startswith("holdover.")

    @functools.cached_property
    def key(self) -> str:
        scheduler = self.scheduler and (type(self.scheduler).__name__, self.scheduler.to_json_string())
        version = None if self.lasting else getattr(self.config.steps, "definition", None)
        return digest(self.config.model_dump_json(exclude={"tuned"}), self.fewer_steps, scheduler, version).hex()[:16]


@dataclass(frozen=True)
class Result:
    reference: Reference
    output: str  # its name in the vault
    errors: list[list[float]]  # by sample and frame
    scores: dict[str, list[float]]  # other metrics by sample, as far as they are known
    seconds: float
    denoiser_seconds: float | None = None
    denoiser_calls: int | None = None
    masks: tuple[str, ...] = ()
    cosines: tuple[dict[str, float], ...] = ()
    notes: tuple[str, ...] = ()

    def pixels(self) -> np.ndarray:
        return self.reference.vault.tensor(self.output, "output").numpy()

    def score(self, name: str, metric: Metric) -> list[float]:
        if name not in self.scores:
            self.scores[name] = list(map(metric, self.reference.output(), self.pixels()))
        return self.scores[name]


def _result_name(setting: Setting, reference: Reference, timed: bool) -> str:
    return f"result-{setting.key}-{timed:d}-{reference.name}"


class Scorer:
    def __init__(self, references: References, metrics: dict[str, Metric]) -> None:
        self._references, self._metrics = references, metrics
        self._endings: dict[bytes, dict[str, Any]] = {}

    def keep(self, reference: Reference, output: Any) -> dict[str, Any]:
        """Store an output, once for equal pixels, and return its part of a result."""
        array, finite = pixels(output)
        errors, name = frame_errors(reference.output(), array), f"output-{digest(array).hex()}"
        if reference.vault.record(name) is None:
            reference.vault.put(name, {}, {"output": torch.from_numpy(array.copy())})
        return {"output": name, "errors": errors, "notes": [] if finite else ["An output held NaN or infinity."]}

    def _shortened(self, reference: Reference, steps: int) -> Call:
        if (count := step_count(self._references.runner.pipe, reference.call)) is None:
            raise ValueError("Fewer steps cannot be tried: the call has no step count, or fixes its own timesteps.")
        name, asked = count
        if isinstance(asked, int) and reference.trajectories:  # img2img runs only part of the steps asked for
            steps = max(1, round(steps * asked / reference.trajectories[0]["steps"]))
        fewer = [steps] * len(asked) if isinstance(asked, list | tuple) else steps
        return Call({**reference.call.kwargs, name: fewer}, reference.call.seed)

    def _run(
        self, setting: Setting, engine: Engine | None, reference: Reference, reach: Callable[[float], None]
    ) -> Any:
        runner, steps, timed = self._references.runner, itertools.count(1), engine is not None
        call = reference.call if setting.fewer_steps is None else self._shortened(reference, setting.fewer_steps)
        ending = digest(reference.name)

        def observe(latent: Tensor) -> None:
            nonlocal ending
            step = next(steps)
            reach(step / reference.steps)
            if not timed:
                ending = chain(ending, content(latent))
                if ending in self._endings:  # the same latents decode to the same output
                    raise Enough

        if timed:
            self._references.warm_up(reference.call)
        engine = engine or runner.sharing_engine(setting.config)
        run = runner.run(call, engine, share=not timed, observe=observe, scheduler=setting.scheduler)
        kept = self._endings[ending] if run.output is None else self.keep(reference, run.output)
        if not timed:
            self._endings[ending] = kept
        estimate = reference.estimate(run.denoiser_calls, run.solver_steps)
        seconds, in_denoiser = (run.seconds, run.denoiser_seconds) if timed else estimate
        return {
            **kept,
            "seconds": seconds,
            "denoiser_seconds": in_denoiser,
            "denoiser_calls": run.denoiser_calls,
            "masks": run.report.masks,
            "cosines": run.report.cosines,
            "notes": [*kept["notes"], *(note for note in run.report.notes if not note.startswith("No step"))],
        }

    def saved(self, setting: Setting, reference: Reference, timed: bool) -> Any:
        return reference.vault.record(_result_name(setting, reference, timed))

    def results(self, setting: Setting, references: list[Reference], timed: bool, label: str) -> list[Result]:
        by_call = {reference.call.key: reference for reference in references}
        # A timed trial starts with empty caches and shares no work, as a fresh process would.
        engine = Engine(setting.config, warn=False) if timed else None

        def with_scores(reference: Reference, record: Any) -> Any:
            if record is None or self._references.ranks.size == 1:
                return record and {**record, "scores": {}}
            result = Result(reference, **record, scores={})  # only this rank has the pixels, so it scores now
            return {**record, "scores": {name: result.score(name, metric) for name, metric in self._metrics.items()}}

        def known(call: Call) -> Any:
            return with_scores(by_call[call.key], self.saved(setting, by_call[call.key], timed))

        def work(call: Call, reach: Callable[[float], None]) -> Any:
            reference = by_call[call.key]
            reference.vault.put(_result_name(setting, reference, timed), self._run(setting, engine, reference, reach))
            return known(call)

        try:
            records = self._references.each([reference.call for reference in references], label, known, work)
        finally:
            if engine is not None:
                with locked(self._references.runner.pipe):
                    engine.close()  # it may have offloaded weights
        return [Result(reference, **record) for reference, record in zip(references, records, strict=True)]
