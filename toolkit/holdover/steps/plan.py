"""Fitted plans: a few computed steps, joined by fitted linear jumps."""

import math
from collections import deque
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from holdover.exact.keys import digest
from holdover.notes import Mismatch
from holdover.settings import Settings, is_unset
from holdover.steps.basis import Basis, Shape
from holdover.steps.noise import Noise
from holdover.steps.policy import StepPolicy, Trajectory
from holdover.steps.request import Request
from holdover.steps.route import Stop, combine, fitted_levels, other_route, picture
from holdover.steps.schedule import TOLERANCE, Schedule
from holdover.steps.terms import Mix, base_of, term
from holdover.steps.trust import check_start, check_trusted, may_be_declined_later

# No fit gives more. Version 1 could give far more to a guidance term that was only rounding error.
_LARGEST_WEIGHT = 1e5
_LARGEST_GUIDANCE_WEIGHT = 1e12
_SAME_START = 0.02  # as a ratio of noise levels
_BOTH_FROM_NOISE = 0.15  # the most that first timesteps differ by, between spacings and step counts


class Plan(Settings):
    """The steps to compute on one schedule, and the mix that ends the jump after each."""

    steps: int = Field(ge=1)
    computed: tuple[int, ...] = Field(min_length=1)
    later: bool = False
    """For the trajectories that follow a call's first on this schedule, such as the later chunks of a video."""
    mixes: tuple[Mix, ...]
    schedule: Schedule

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.computed[0] != 0 or any(a >= b for a, b in pairwise([*self.computed, self.steps])):
            raise ValueError(f"computed must rise from 0 and stay below {self.steps}, got {self.computed!s:.200}")
        if len(self.mixes) != len(self.computed):
            raise ValueError(f"{len(self.computed)} computed steps need as many mixes, got {len(self.mixes)}")
        if self.steps > len(self.schedule.timesteps):
            raise ValueError(f"steps is {self.steps}, but the schedule has {len(self.schedule.timesteps)}")
        for jump, mix in enumerate(self.mixes):
            if not mix or any(int(age) > jump for name in mix for age in name if age.isdigit()):
                raise ValueError(f"mixes[{jump}] is empty or reaches back before the first step")
            for name, weight in mix.items():
                if abs(weight) > (_LARGEST_GUIDANCE_WEIGHT if name.startswith("guidance") else _LARGEST_WEIGHT):
                    raise ValueError(f"mixes[{jump}] gives {name} a weight of {weight:g}, which no fit does")
        return self

    def uses(self, *prefixes: str) -> bool:
        return any(name.startswith(prefixes) for mix in self.mixes for name in mix)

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


class PlannedTrajectory(Trajectory):
    """Holds a fixed number of latents, and reads no value back from the device."""

    rewrites_latents = True  # until it gives way. From then on every step is computed and none is mixed
    is_fixed = True

    def __init__(self, policy: "FittedPlan", plan: Plan, route: list[Stop], steps: int) -> None:
        super().__init__(policy, steps)
        self.plan = plan
        self.basis = policy.basis
        self.needs_solver = plan.needs_solver
        self.needs_conditional = plan.uses("guidance")
        self.has_own_levels = policy.noise is not None and plan.is_a_sampler
        self.is_as_measured = route[0].stretch == 1
        self.plan_name = f"{policy.checksum[:8] or 'plan'}#{policy.plans.index(plan)}"
        self.stops = {stop.step: stop for stop in route}
        self._clip = 0.0 if policy.noise is None else policy.noise.clip
        self._ends = [*route[1:], Stop(steps)]
        self._jumps = 0  # made so far
        self._reached: Stop | None = None  # by the latest jump, until the solver has had that latent
        self._latents: dict[str, Tensor] = {}
        self._past: deque[dict[str, Tensor]] = deque(maxlen=3)

    def _remember(self, stop: Stop, latent: Tensor, clean: Tensor | None, conditional: Tensor | None) -> None:
        channels = latent.shape[1]  # models that also predict a variance put it after these
        given = self.velocities[-1][:, :channels]
        own_latent = combine(stop.latent, latent, given).clone()
        now = {"velocity": combine(stop.velocity, latent, given)}
        if stop.clean is not None:
            now["clean"] = combine(stop.clean, own_latent, now["velocity"]).clamp(-self._clip, self._clip)
        elif clean is not None:
            now["clean"] = clean.clone()
        if conditional is not None:
            now["guidance"] = (given.float() - conditional[:, :channels]).mul_(stop.velocity[1])
        self._past.appendleft(now)
        self._latents["latent0"] = own_latent
        self._latents.setdefault("first", own_latent)
        if self.watch is not None:
            self.watch(own_latent, now["velocity"])

    def forget(self) -> None:
        """Go on as if the next computed step were the first."""
        self._latents.clear()
        self._past.clear()

    def next_latent(
        self, latent: Tensor, stepped: Tensor, clean: Tensor | None = None, conditional: Tensor | None = None
    ) -> Tensor:
        if not self.rewrites_latents or self.step > self.steps:
            return stepped
        if self.step == 1:
            self.plan.check_shape(tuple(latent.shape[1:]))  # a hand-written loop shows it only now
        if self.step - 1 in self.stops:
            self._remember(self.stops[self.step - 1], latent, clean, conditional)
        end = self._ends[self._jumps]
        if self.step != end.step:
            return stepped
        terms = {f"{name}{age}": value for age, past in enumerate(self._past) for name, value in past.items()}
        mixed = self.jump(self._jumps, {"stepped": stepped, **self._latents, **terms})
        self._jumps += 1
        self._reached = end
        return (mixed if end.scale == 1 else mixed * end.scale).to(stepped.dtype)

    def jump(self, index: int, terms: dict[str, Tensor]) -> Tensor:
        mix = self.plan.mixes[index]
        if missing := set(map(base_of, mix)) - terms.keys():
            argument = "clean" if min(missing).startswith("clean") else "conditional"
            raise Mismatch(f"The plan mixes in {min(missing)}, so next_latent() needs its `{argument}` argument.")
        total = torch.zeros_like(terms["stepped"], dtype=torch.float32)
        for name, weight in mix.items():
            total.add_(term(name, terms), alpha=weight)
        return total

    def for_solver(self, latent: Tensor, velocity: Tensor) -> Tensor:
        reached = self._reached
        self._reached = None
        if reached is None:
            return latent
        return combine(reached.for_solver, latent, velocity[:, : latent.shape[1]]).to(latent.dtype)

    def next_stop(self) -> Stop | None:
        if self.needs_solver or not self.rewrites_latents or self.step >= self.steps:
            return None
        return next(end for end in self._ends if end.step >= self.step)

    def give_way(self) -> None:
        self.rewrites_latents = False

    def deviations(self) -> list[str]:
        found: list[str] = []
        if not self.rewrites_latents:
            return found
        if self.step < self.steps:
            found.append(f"The run stopped after {self.step} of the plan's {self.steps} steps.")
        if extra := [step for step in self.forced if step not in self.stops and step < self.step]:
            found.append(f"The denoiser's inputs changed at step {extra[0]}, which the plan did not foresee.")
        return found


def checksum_of(plans: tuple[Plan, ...]) -> str:
    return digest([(plan.steps, plan.computed, plan.later, plan.mixes) for plan in plans]).hex()[:16]


class FittedPlan(StepPolicy):
    """Compute a few chosen steps. Before each, and at the end, replace the latent by a fitted linear mix.

    `Study.tune` makes one. A plan that computes every step and mixes only "stepped" is the uncached run.
    """

    history: ClassVar[int] = 1
    basis: Basis | None = Field(None, exclude_if=is_unset)
    """The model and the requests that it was fitted on."""
    checksum: str = Field("", exclude_if=is_unset)
    """Of the steps and weights as they were fitted."""
    noise: Noise | None = Field(None, exclude_if=is_unset)
    """Of the scheduler that it was fitted with. With this, a plan serves other schedules at its own noise levels."""
    plans: tuple[Plan, ...] = Field(min_length=1)
    fitted_on: tuple[str, ...] = ()
    """Digests of the calibration calls and samples, which a study then never scores the plan on."""

    @model_validator(mode="after")
    def _check_unedited(self) -> Self:
        if self.checksum and self.checksum != checksum_of(self.plans):
            raise ValueError(
                "the plan's steps or weights were changed after it was fitted. "
                'To run it all the same, delete its "checksum", and score it again'
            )
        return self

    def was_fitted_on(self, schedule: Schedule) -> bool:
        return any(plan.schedule.compare(schedule)[0] <= TOLERANCE for plan in self.plans)

    def _nearest(self, steps: int, request: Request | None) -> tuple[Plan, str | None]:
        """The plan for the most similar schedule, and how that differs unless it counts as the same."""

        def gap(plan: Plan) -> tuple[float, str]:
            if request is not None:
                return plan.schedule.compare(request.schedule)
            return abs(plan.steps - steps), f"{steps} steps, not {plan.steps}"

        later = request is not None and request.later
        plan = min(self.plans, key=lambda plan: (gap(plan)[0], plan.later != later, abs(plan.steps - steps)))
        distance, difference = gap(plan)
        return plan, difference if distance > TOLERANCE else None

    def _on_another_schedule(self, noise: Noise, samplers: list[Plan], request: Request) -> PlannedTrajectory:
        solver = request.solver
        steps = len(solver.levels)
        if not request.can_be_retimed:
            raise Mismatch("the plan was fitted on another schedule, and this pipeline keeps a copy of its timesteps")
        if steps <= min(len(plan.computed) for plan in samplers):
            raise Mismatch(f"this run has {steps} steps, which is no more than the plan computes")
        fitting = [(plan, fitted_levels(noise, plan.schedule, solver)) for plan in samplers]
        candidates = [(plan, levels) for plan, levels in fitting if len(levels) and len(plan.computed) < steps]
        if not candidates:
            raise Mismatch("this scheduler is set up for another model: its prediction type or noise levels differ")
        check_start([levels[0] for _, levels in candidates], solver.levels[0])

        def distance(candidate: tuple[Plan, np.ndarray]) -> tuple[float, ...]:
            """By where the schedule starts, and then by its shift, which may stand for the picture's size."""
            plan, levels = candidate
            start = round(abs(math.log(levels[0] / solver.levels[0])) / _SAME_START)
            return start, plan.later != request.later, abs(levels.mean() - solver.levels.mean())

        plan, levels = min(candidates, key=distance)
        route = other_route(noise, plan.schedule, levels, plan.computed, solver, request.is_opened)
        return PlannedTrajectory(self, plan, route, steps)

    def start(self, steps: int, request: Request | None = None) -> PlannedTrajectory:
        if request is not None and self.basis is not None:
            if request.facts.survey.unreadable:
                raise Mismatch(request.facts.survey.unreadable)
            check_trusted(self.basis, request.basis)
        plan, difference = self._nearest(steps, request)
        samplers = [plan for plan in self.plans if plan.is_a_sampler]
        if difference is None:
            run = PlannedTrajectory(self, plan, self.own_route(plan, request), plan.steps)
        elif request is not None and self.noise is not None and samplers:
            run = self._on_another_schedule(self.noise, samplers, request)
        else:
            raise Mismatch(f"the plan was fitted on another schedule (this run has {difference})")
        if request is not None:
            run.plan.check_shape(request.shape)
        return run

    @property
    def may_open(self) -> bool:
        """Flow schedules all start at pure noise. The others start a little short of it, each at its own level."""
        return self.noise is not None and self.noise.space != "flow"

    def opening(self, request: Request) -> float | None:
        if self.was_fitted_on(request.schedule):
            return None
        if self.basis is None or may_be_declined_later(self.basis, request.basis):  # it must then be untouched
            return None
        own = self.start(len(request.schedule.timesteps), request).plan.schedule.timesteps[0]
        return own if math.isclose(own, request.schedule.timesteps[0], rel_tol=_BOTH_FROM_NOISE) else None

    def own_route(self, plan: Plan, request: Request | None, offset: int = 0) -> list[Stop]:
        """A plan that does without the solver makes the clipped estimate of the picture itself."""
        steps = [offset + step for step in plan.computed]
        if request is None or self.noise is None or not self.noise.clip or plan.needs_solver:
            return list(map(Stop, steps))
        return [Stop(step, clean=picture(self.noise, request.solver.levels[step])) for step in steps]

    @property
    def counts(self) -> tuple[int, int]:
        """The steps computed in a call's first trajectory on a schedule, and in each later one."""
        first = [len(plan.computed) for plan in self.plans if not plan.later]
        later = [len(plan.computed) for plan in self.plans if plan.later]
        return max(first or later), max(later or first)

    def most_computed(self, steps: int) -> int:
        return self.counts[0]

    def computes(self, run: Trajectory) -> bool:
        assert isinstance(run, PlannedTrajectory)
        return not run.rewrites_latents or run.step in run.stops

    def __str__(self) -> str:
        sizes = dict.fromkeys(f"{len(plan.computed)} of {plan.steps}" for plan in self.plans if not plan.later)
        first, later = self.counts
        if len(sizes) > 3:
            lengths = [plan.steps for plan in self.plans]
            sizes = {f"{first} of {min(lengths)} to {max(lengths)}": None}
        then = f", then {later}" if later != first else ""
        return f"FittedPlan({', '.join(sizes)} steps{then})"
