"""The uncached runs that everything is compared with."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from holdover.exact.cache import random_state
from holdover.runtime import Engine, conditions
from holdover.steps.policy import FixedMask
from holdover.study import progress
from holdover.study.calls import Call
from holdover.study.folder import Vault
from holdover.study.metrics import pixels
from holdover.study.ranks import Ranks
from holdover.study.recording import Recording
from holdover.study.runner import UNCACHED, Runner


@dataclass(frozen=True)
class Reference:
    call: Call
    name: str
    vault: Vault
    seconds: float
    denoiser_seconds: float
    denoiser_calls: int
    steps: int
    size: int  # values in the output
    trajectories: list[dict[str, Any]]
    conditions: dict[str, Any]
    notes: list[str]
    solver_seconds: float = 0.0

    def tensor(self, part: str) -> Tensor:
        return self.vault.tensor(self.name, part)

    def output(self) -> np.ndarray:
        return self.tensor("output").numpy()

    def estimate(self, denoiser_calls: float, solver_steps: float) -> tuple[float, float]:
        """The seconds that this call would take with that much work, and the denoiser's part of them."""
        denoiser = self.denoiser_seconds * denoiser_calls / max(1, self.denoiser_calls)
        solver = self.solver_seconds * solver_steps / max(1, self.steps)
        return self.seconds - self.denoiser_seconds - self.solver_seconds + denoiser + solver, denoiser


class References:
    """Runs each once, on the rank that owns its call."""

    def __init__(self, runner: Runner, vault: Vault, ranks: Ranks, calls: Sequence[Call]) -> None:
        self.runner, self.vault, self.ranks = runner, vault, ranks
        self._owners = {call.key: index % ranks.size for index, call in enumerate(calls)}
        self._warm: dict[tuple[str, bytes], int] = {}

    def owns(self, call: Call) -> bool:
        return self._owners[call.key] == self.ranks.rank

    def each(
        self, calls: Sequence[Call], label: str, known: Callable[[Call], Any], work: Callable[..., Any]
    ) -> list[Any]:
        """A record for every call: `known(call)`, or else `work(call, reach)`, where `reach` takes the share done."""

        def own() -> dict[str, Any]:
            records = {call.key: known(call) for call in calls if self.owns(call)}
            missing = [call for call in calls if records.get(call.key, True) is None]
            if missing:
                progress.current().begin(label, len(missing))
            for done, call in enumerate(missing):
                records[call.key] = work(call, lambda share, done=done: progress.current().reach(done + share))
            return records

        merged = {key: record for records in self.ranks.gather(own) for key, record in records.items()}
        return [merged[call.key] for call in calls]

    def warm_up(self, call: Call) -> int:
        """Run every model once at this call's sizes, so that no timing holds first-use costs. Returns its steps."""
        key = (self.runner.model, call.group)
        if key not in self._warm:

            def first_step_only(schedule: Any, later: bool) -> Any:
                return FixedMask.even(1, len(schedule.timesteps)).start(len(schedule.timesteps))

            with np.errstate(invalid="ignore"):
                run = self.runner.run(call, Engine(UNCACHED, warn=False), start=lambda _: first_step_only)
            self._warm[key] = sum(map(len, run.report.masks))
        return self._warm[key]

    def _name(self, call: Call) -> str:
        return f"reference-{self.runner.model}-{call.saved_as}"

    def _compute(self, call: Call, reach: Callable[[float], None]) -> Any:
        pipe, recording = self.runner.pipe, Recording()
        total, steps, random = self.warm_up(call), itertools.count(1), random_state(pipe._execution_device)
        engine = Engine(UNCACHED, warn=False)
        run = self.runner.run(call, engine, start=recording.start, observe=lambda _: reach(next(steps) / total))
        output, finite = pixels(run.output)
        if not finite:
            raise ValueError(f"The uncached pipeline gives NaN or infinity for {call}. Try another dtype.")
        notes = run.report.notes
        trajectories, tensors = ([], {}) if notes else recording.result()
        if random != random_state(pipe._execution_device):
            notes.append("The global random generator moved during a reference, so seeds may not fix the output.")
        record = {
            "seconds": run.seconds - recording.seconds,
            "denoiser_seconds": run.denoiser_seconds,
            "denoiser_calls": run.denoiser_calls,
            "solver_seconds": run.solver_seconds,
            "steps": total,
            "size": output.size,
            "trajectories": trajectories,
            "conditions": conditions(pipe, call.bound(pipe)),
            "notes": notes,
        }
        return self.vault.put(self._name(call), record, {**tensors, "output": torch.from_numpy(output)})

    def has(self, call: Call) -> bool:
        return self.vault.record(self._name(call)) is not None

    def get(self, calls: Sequence[Call]) -> list[Reference]:
        records = self.each(
            calls, "Uncached references", lambda call: self.vault.record(self._name(call)), self._compute
        )
        return [Reference(call, self._name(call), self.vault, **r) for call, r in zip(calls, records, strict=True)]
