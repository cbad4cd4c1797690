"""Running a fitted plan: a few computed steps, joined by fitted linear jumps."""

from collections import deque
from itertools import pairwise
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor
from torch.nn.functional import avg_pool2d

from holdover.steps.policy import Mismatch, Settings, StepPolicy, Trajectory
from holdover.steps.schedule import TOLERANCE, Schedule

# "stepped" is where the scheduler got to, and a number counts computed steps back from the last.
Term = Annotated[str, Field(pattern=r"^(stepped|first|latent0|(velocity|guidance|clean)[012])(\.blur|\.mean)?$")]
Mix = dict[Term, float]
_FILTERED = ("latent0", "velocity0", "velocity1", "guidance0", "clean0")


def _blur(x: Tensor) -> Tensor:
    return avg_pool2d(x.flatten(0, -3), 3, stride=1, padding=1, count_include_pad=False).view(x.shape)


def term(name: str, plain: dict[str, Tensor]) -> Tensor:
    """A plain term, its 3x3 blur, or its mean over the third axis from the end (frames, or an image's channels)."""
    base, _, view = name.partition(".")
    x = plain[base]
    return x if not view else _blur(x.float()) if view == "blur" else x.float().mean(-3, keepdim=True).expand(x.shape)


def term_names(plain: dict[str, Tensor]) -> list[str]:
    """Every term that a fit may use. Latents that are packed into a sequence have no neighbours to filter over."""
    spatial = [name for name in _FILTERED if name in plain and plain[name].ndim >= 4]
    return [*plain, *(f"{name}.{view}" for name in spatial for view in ("blur", "mean"))]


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
            raise ValueError(f"computed must rise from 0 and stay below {self.steps}, got {self.computed}")
        if len(self.mixes) != len(self.computed):
            raise ValueError(f"{len(self.computed)} computed steps need as many mixes, got {len(self.mixes)}")
        if self.steps > len(self.schedule.timesteps):
            raise ValueError(f"steps is {self.steps}, but the schedule has {len(self.schedule.timesteps)}")
        for jump, mix in enumerate(self.mixes):
            if not mix or any(int(age) > jump for name in mix for age in name if age.isdigit()):
                raise ValueError(f"mixes[{jump}] is empty or reaches back before the first step")
        return self

    @property
    def needs_solver(self) -> bool:
        """Whether any mix takes a result of the scheduler's."""
        return any(name.startswith(("stepped", "clean")) for mix in self.mixes for name in mix)


class PlannedTrajectory(Trajectory):
    """Holds a fixed number of latents, and reads no value back from the device."""

    def __init__(self, policy: "FittedPlan", plan: Plan) -> None:
        super().__init__(policy, plan.steps)
        self.plan = plan
        self.needs_solver = plan.needs_solver
        self.abandoned = False  # from then on every step is computed and none is mixed
        self._jumps = {end: jump for jump, end in enumerate([*plan.computed[1:], plan.steps])}
        self._latents: dict[str, Tensor] = {}
        self._past: deque[dict[str, Tensor]] = deque(maxlen=3)

    def next_latent(
        self, latent: Tensor, stepped: Tensor, clean: Tensor | None = None, conditional: Tensor | None = None
    ) -> Tensor:
        if self.abandoned:
            return stepped
        if self.step - 1 in self.plan.computed:
            # Models that also predict a variance put it after the velocity's channels.
            now = {"velocity": self.velocities[-1][:, : latent.shape[1]]}
            if clean is not None:
                now["clean"] = clean.clone()
            if conditional is not None:
                now["guidance"] = now["velocity"].float() - conditional[:, : latent.shape[1]]
            self._past.appendleft(now)
            self._latents["latent0"] = latent.clone()
            self._latents.setdefault("first", self._latents["latent0"])
        if self.step not in self._jumps:
            return stepped
        terms = {f"{name}{age}": value for age, past in enumerate(self._past) for name, value in past.items()}
        return self.jump(self._jumps[self.step], {"stepped": stepped, **self._latents, **terms})

    def jump(self, index: int, terms: dict[str, Tensor]) -> Tensor:
        mix = self.plan.mixes[index]
        if missing := {name.partition(".")[0] for name in mix} - terms.keys():
            argument = "clean" if min(missing).startswith("clean") else "conditional"
            raise Mismatch(f"The plan mixes in {min(missing)}, so next_latent() needs its `{argument}` argument.")
        total = torch.zeros_like(terms["stepped"], dtype=torch.float32)
        for name, weight in mix.items():
            total.add_(term(name, terms), alpha=weight)
        return total.to(terms["stepped"].dtype)


class FittedPlan(StepPolicy):
    """Compute a few chosen steps. Before each, and at the end, replace the latent by a fitted linear mix.

    `Study.tune` makes one. A plan that computes every step and mixes only "stepped" is the uncached run.
    """

    history: ClassVar[int] = 1
    plans: tuple[Plan, ...] = Field(min_length=1)
    fitted_on: tuple[str, ...] = ()
    """Digests of the calibration calls, which a study then never scores the plan on."""

    def start(self, steps: int, schedule: Schedule | None = None, later: bool = False) -> PlannedTrajectory:
        """A hand-written loop may leave out `schedule`, and then answers for using the right one."""

        def gap(plan: Plan) -> tuple[float, str]:
            if schedule is not None:
                return plan.schedule.compare(schedule)
            return abs(plan.steps - steps), f"{steps} steps, not {plan.steps}"

        plan = min(self.plans, key=lambda plan: (gap(plan)[0], plan.later != later, abs(plan.steps - steps)))
        distance, difference = gap(plan)
        if distance > TOLERANCE:
            raise Mismatch(f"the plan was fitted on another schedule (this run has {difference})")
        return PlannedTrajectory(self, plan)

    @property
    def counts(self) -> tuple[int, int]:
        """The steps computed in a call's first trajectory on a schedule, and in each later one."""
        first, later = ([len(plan.computed) for plan in self.plans if plan.later == side] for side in (False, True))
        return max(first or later), max(later or first)

    def computes(self, run: Trajectory) -> bool:
        assert isinstance(run, PlannedTrajectory)
        return run.abandoned or run.step in run.plan.computed

    def __str__(self) -> str:
        sizes = dict.fromkeys(f"{len(plan.computed)} of {plan.steps}" for plan in self.plans if not plan.later)
        first, later = self.counts
        return f"FittedPlan({', '.join(sizes)} steps{f', then {later}' if later != first else ''})"
