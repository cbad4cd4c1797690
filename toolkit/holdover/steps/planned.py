"""A plan at work on one trajectory."""

from collections import deque
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from holdover.notes import Mismatch
from holdover.pipeline.hooks import Args, Forward, Kwargs
from holdover.steps.offsets import Offsets
from holdover.steps.policy import Trajectory
from holdover.steps.recipe import Plan
from holdover.steps.route import Stop, combine
from holdover.steps.terms import base_of, term

if TYPE_CHECKING:
    from holdover.steps.plan import FittedPlan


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
        self.mixes = plan.mixes
        self._remarks: list[str] = []
        self._clip = 0.0 if policy.noise is None else policy.noise.clip
        self._ends = [*route[1:], Stop(steps)]
        self._jumps = 0  # made so far
        self._reached: Stop | None = None  # by the latest jump, until the solver has had that latent
        self._latents: dict[str, Tensor] = {}
        self._past: deque[dict[str, Tensor]] = deque(maxlen=3)

    def use_training(self, offsets: Offsets) -> None:
        self.adjuster = offsets
        self.mixes = offsets.trained.mixes

    def leave_out_training(self, reason: object) -> None:
        self.is_as_measured = False
        self._remarks.append(f"The plan ran untrained, which scores lower, because {reason}.")

    def denoise(self, model: nn.Module, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        if self.adjuster is None or not self.rewrites_latents or self.step not in self.stops:
            return forward(*args, **kwargs)
        return self.adjuster(self._jumps, model, forward, args, kwargs)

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
        mix = self.mixes[index]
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
        found = list(self._remarks)
        if not self.rewrites_latents:
            return found
        if self.step < self.steps:
            found.append(f"The run stopped after {self.step} of the plan's {self.steps} steps.")
        if extra := [step for step in self.forced if step not in self.stops and step < self.step]:
            found.append(f"The denoiser's inputs changed at step {extra[0]}, which the plan did not foresee.")
        return found
