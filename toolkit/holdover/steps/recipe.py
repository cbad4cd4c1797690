"""A plan for one schedule, as data."""

import math
from itertools import pairwise
from typing import Self

from pydantic import Field, model_validator

from holdover.exact.keys import digest
from holdover.notes import Mismatch
from holdover.settings import Settings, is_unset
from holdover.steps.basis import Shape
from holdover.steps.offsets import Trained
from holdover.steps.schedule import Schedule
from holdover.steps.terms import Mix

# No fit gives more. Version 1 could give far more to a guidance term that was only rounding error.
_LARGEST_WEIGHT = 1e5
_LARGEST_GUIDANCE_WEIGHT = 1e12


class Plan(Settings):
    """The steps to compute on one schedule, and the mix that ends the jump after each."""

    steps: int = Field(ge=1)
    computed: tuple[int, ...] = Field(min_length=1)
    later: bool = False
    """For the trajectories that follow a call's first on this schedule, such as the later chunks of a video."""
    mixes: tuple[Mix, ...]
    schedule: Schedule
    trained: Trained | None = Field(None, exclude_if=is_unset)
    """Offsets to the denoiser's parameters, and the mixes that go with them. `mixes` serves without."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.computed[0] != 0 or any(a >= b for a, b in pairwise([*self.computed, self.steps])):
            raise ValueError(f"computed must rise from 0 and stay below {self.steps}, got {self.computed!s:.200}")
        if self.steps > len(self.schedule.timesteps):
            raise ValueError(f"steps is {self.steps}, but the schedule has {len(self.schedule.timesteps)}")
        self._check_mixes(self.mixes)
        if self.trained is not None:
            self._check_mixes(self.trained.mixes)
        return self

    def _check_mixes(self, mixes: tuple[Mix, ...]) -> None:
        if len(mixes) != len(self.computed):
            raise ValueError(f"{len(self.computed)} computed steps need as many mixes, got {len(mixes)}")
        for jump, mix in enumerate(mixes):
            if not mix or any(int(age) > jump for name in mix for age in name if age.isdigit()):
                raise ValueError(f"mixes[{jump}] is empty or reaches back before the first step")
            for name, weight in mix.items():
                if abs(weight) > (_LARGEST_GUIDANCE_WEIGHT if name.startswith("guidance") else _LARGEST_WEIGHT):
                    raise ValueError(f"mixes[{jump}] gives {name} a weight of {weight:g}, which no fit does")

    def uses(self, *prefixes: str) -> bool:
        mixes = self.mixes if self.trained is None else self.mixes + self.trained.mixes
        return any(name.startswith(prefixes) for mix in mixes for name in mix)

    @property
    def needs_solver(self) -> bool:
        """Whether any mix takes the scheduler's result, which binds the plan to its schedule."""
        return self.uses("stepped")

    @property
    def is_a_sampler(self) -> bool:
        """Whether it gets from noise to the result by itself."""
        return not self.needs_solver and self.steps == len(self.schedule.timesteps)

    @property
    def is_for_one_frame(self) -> bool:
        """A version 1 fit on one frame split each weight evenly between a term and its mean, which were the same."""
        pairs = [
            (mix["velocity0"], mix["velocity0.mean"])
            for mix in self.mixes
            if "velocity0.mean" in mix and "velocity0" in mix
        ]
        return bool(pairs) and all(math.isclose(a, b, rel_tol=1e-3) for a, b in pairs)

    def check_shape(self, shape: Shape) -> None:
        if len(shape) < 3 and any("." in name for mix in self.mixes for name in mix):
            raise Mismatch("the plan was fitted on latents with rows and columns, and these are packed")
        if self.is_for_one_frame and shape[-3] > 1:
            raise Mismatch(f"the plan was fitted on one frame, and this run has {shape[-3]}")


def checksum_of(plans: tuple[Plan, ...]) -> str:
    fitted = [(plan.steps, plan.computed, plan.later, plan.mixes) for plan in plans]
    trained = [plan.trained.model_dump_json() for plan in plans if plan.trained is not None]
    return digest([*fitted, *trained]).hex()[:16]
