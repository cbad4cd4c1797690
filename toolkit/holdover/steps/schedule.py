"""What a plan is bound to: the solver, its settings and the noise levels that it visits."""

import inspect
import json
import math

import torch
from pydantic import Field, JsonValue
from torch import Tensor

from holdover.pipeline.private import Scheduler
from holdover.settings import Settings

# Schedules count as one if no noise level differs by more than this share of the highest. See docs/benchmarks.md.
TOLERANCE = 0.002


def _rounded(values: object) -> tuple[float, ...]:
    return tuple(float(f"{value:.6g}") for value in torch.as_tensor(values).flatten().tolist())


def _as_json(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _gap(ours: tuple[float, ...], theirs: tuple[float, ...]) -> float:
    """The largest difference between two lists of noise levels, as a share of our highest."""
    highest = max(map(abs, ours), default=0) or 1
    return max((abs(a - b) / highest for a, b in zip(ours, theirs, strict=False)), default=0.0)


def position(timestep: object, timesteps: object) -> int | None:
    """Where `timestep` lies in `timesteps`, if it is a view of them. This reads no value, so it never waits."""
    if not (isinstance(timestep, Tensor) and isinstance(timesteps, Tensor)) or timesteps.ndim != 1:
        return None
    if timestep.untyped_storage() is not timesteps.untyped_storage():
        return None
    return int(timestep.storage_offset() - timesteps.storage_offset()) // timesteps.stride(0)


class Schedule(Settings):
    scheduler: str
    settings: dict[str, JsonValue] = {}
    timesteps: tuple[float, ...] = Field(min_length=1)
    """From the first one really used."""
    sigmas: tuple[float, ...] = ()

    @classmethod
    def read(cls, scheduler: Scheduler, timestep: object, options: dict[str, object]) -> "Schedule":
        """The schedule of a trajectory that starts at `timestep`. `options` are call arguments that shape it."""
        timesteps = _rounded(scheduler.timesteps)
        start = position(timestep, scheduler.timesteps)
        if start is None:
            start = getattr(scheduler, "begin_index", None)
        if start is None:
            first = _rounded(timestep)[0]
            start = min(range(len(timesteps)), key=lambda i: abs(timesteps[i] - first))
        sigmas = getattr(scheduler, "sigmas", None)
        names = inspect.signature(type(scheduler).__init__).parameters
        settings = {name: value for name, value in scheduler.config.items() if name in names} | options
        text = json.dumps(settings, default=_as_json)
        return cls(
            scheduler=type(scheduler).__name__,
            settings=json.loads(text, parse_constant=str),
            timesteps=timesteps[start:],
            sigmas=_rounded(sigmas)[start:] if sigmas is not None and len(sigmas) == len(timesteps) + 1 else (),
        )

    @property
    def clipped(self) -> bool:
        """Whether the scheduler limits its clean-sample estimate, which makes its steps nonlinear."""
        return bool(self.settings.get("clip_sample") or self.settings.get("thresholding"))

    def compare(self, other: "Schedule") -> tuple[float, str]:
        """How far `other` is from this schedule, and the difference in words."""
        if self.scheduler != other.scheduler:
            return math.inf, f"scheduler {other.scheduler}, not {self.scheduler}"
        # A setting that only one side has comes from another diffusers version, where it had its default.
        shared = sorted(self.settings.keys() & other.settings.keys())
        changes = [
            f"{name} {other.settings[name]!r:.60}, not {self.settings[name]!r:.60}"
            for name in shared
            if self.settings[name] != other.settings[name]
        ]
        if len(self.timesteps) != len(other.timesteps):
            changes.insert(0, f"{len(other.timesteps)} steps, not {len(self.timesteps)}")
        if changes:
            return math.inf, "; ".join(changes)
        gap = max(_gap(self.timesteps, other.timesteps), _gap(self.sigmas, other.sigmas))
        return gap, f"timesteps that differ by up to {gap:.2%}, as with another shift, size or strength"
