"""Laying a plan's computed steps into the loop of a request, whatever its schedule."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from holdover.steps.noise import Noise, Solver
from holdover.steps.schedule import Schedule

Pair = tuple[float, float]  # the weights of a latent and a model output

_NEAR = 0.1  # of its first jump. A plan keeps its own levels for a request that starts no further from its start
_SAME_TIMESTEP = 0.02  # of the highest


@dataclass(frozen=True)
class Stop:
    """One computed step. By default the request is the plan's own, and nothing has to be converted."""

    step: int  # of the request's loop
    shown: dict[str, float] = field(default_factory=dict)  # the timestep and sigma that the pipeline is to see
    stretch: float = 1.0  # of its noise level over the plan's
    scale: float = 1.0  # of the request's latent over the plan's
    latent: Pair = (1, 0)  # these two give the plan's from the request's
    velocity: Pair = (0, 1)
    for_solver: Pair = (1, 0)  # gives the latent at the request's own level for this step
    clean: Pair | None = None  # gives the picture from the plan's latent and velocity


def combine(pair: Pair, latent: Tensor, velocity: Tensor) -> Tensor:
    if pair == (1, 0):
        return latent
    if pair == (0, 1):
        return velocity
    return (pair[0] * latent.float()).add_(velocity, alpha=pair[1])


def _pair(row: np.ndarray) -> Pair:
    first, second = row.round(9).tolist()
    return first, second


def picture(noise: Noise, level: float) -> Pair:
    return _pair(np.array([1, -level]) @ np.linalg.inv(noise.frame(level)))


def _nearest_steps(levels: np.ndarray, wanted: np.ndarray) -> list[int]:
    """Each level takes a step of its own, and the nearest, as pipelines switch guidance by the step's number."""
    steps = [0]
    for at, level in enumerate(wanted[1:], 1):
        nearest = int(np.abs(levels - level).argmin())
        last_possible = len(levels) - (len(wanted) - at)
        steps.append(min(max(nearest, steps[-1] + 1), last_possible))
    return steps


def fitted_levels(noise: Noise, schedule: Schedule, solver: Solver) -> np.ndarray:
    """The levels of a plan's schedule. There are none if the solver is for another model, or stage of one."""
    if not noise.is_of_same_model(solver.noise):
        return np.empty(0)
    levels = solver.levels_of(schedule, noise)
    gap = np.abs(solver.timesteps_at(levels) - schedule.timesteps).max()
    return levels if gap <= _SAME_TIMESTEP * max(map(abs, schedule.timesteps)) else np.empty(0)


def other_route(
    noise: Noise, schedule: Schedule, levels: np.ndarray, computed: tuple[int, ...], solver: Solver, is_opened: bool
) -> list[Stop]:
    """The stops of a plan on another schedule.

    A request that starts at another level, as at another strength, has all levels stretched by one factor. The plan
    runs unchanged on z and on u times that factor, which is exact wherever the path is straight. One that
    `is_opened` has had its first noise taken to be at the plan's own level.
    """
    own = levels[list(computed)]
    start = own[0] if is_opened else solver.levels[0]
    first_jump = own[0] - (own[1] if len(own) > 1 else 0)
    stretch = 1.0 if abs(start - own[0]) <= _NEAR * first_jump else start / own[0]
    real = np.array([start, *(stretch * own[1:])])
    timesteps = np.array(schedule.timesteps)[list(computed)] if stretch == 1 else solver.timesteps_at(real)
    stops = []
    for step, level, fitted, timestep in zip(_nearest_steps(solver.levels, real), real, own, timesteps, strict=True):
        to_line = np.linalg.inv(solver.noise.frame(level))
        if is_opened and not step:
            to_line[:, 0] *= solver.noise.spread(level) / solver.noise.spread(solver.levels[0])
        to_plan = noise.frame(fitted) @ [[1, stretch * fitted - level], [0, stretch]] @ to_line
        expected = solver.levels[step]
        stop = Stop(
            step=step,
            shown={"timestep": float(timestep), "sigma": float(solver.sigma_at(level))} if step else {},
            stretch=float(stretch),
            scale=round(float(solver.noise.scale(level) / noise.scale(fitted)), 9),
            latent=_pair(to_plan[0]),
            velocity=_pair(to_plan[1]),
            for_solver=_pair(solver.noise.scale(expected) * np.array([1, expected - level]) @ to_line),
            clean=picture(noise, fitted) if noise.clip else None,
        )
        stops.append(stop)
    return stops
