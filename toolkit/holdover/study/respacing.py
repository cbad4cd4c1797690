"""The best public way to take fewer steps: a multistep solver of diffusers, with its steps moved where they help."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from diffusers import DPMSolverMultistepScheduler, UniPCMultistepScheduler
from torch import Tensor

from holdover.pipeline.private import Scheduler
from holdover.steps.basis import starts_part_way
from holdover.steps.noise import Solver
from holdover.study.fit.groups import noise_of
from holdover.study.records import ReferenceRecord, Spacing

_METHODS = [("UniPC", 2), ("UniPC", 3), ("UniPC", 1), ("DPM-Solver++", 2), ("DPM-Solver++", 1)]
_WIDEST = 16  # shift, or its inverse
_TRAINING = ("num_train_timesteps", "beta_start", "beta_end", "beta_schedule", "trained_betas")


class _OnGivenLevels:
    """Whatever a pipeline asks of its own scheduler, this one keeps to `given`."""

    given: tuple[Tensor, Tensor]  # timesteps and sigmas

    def set_timesteps(
        self, num_inference_steps: object = None, device: Any = None, sigmas: object = None, **others: object
    ) -> None:
        timesteps, own_sigmas = self.given
        super().set_timesteps(len(timesteps), device)  # type: ignore[misc]
        self.sigmas = own_sigmas.clone()
        self.timesteps = timesteps.to(device, copy=True)

    def step(
        self, model_output: Tensor, timestep: Tensor, sample: Tensor, return_dict: bool = True, **others: object
    ) -> object:
        return super().step(model_output, timestep, sample, return_dict=return_dict)  # type: ignore[misc]

    def scale_noise(self, sample: Tensor, timestep: Tensor, noise: Tensor) -> Tensor:
        """What flow pipelines that start from a picture call `add_noise`."""
        return self.add_noise(sample, noise, timestep)  # type: ignore[attr-defined]


class _UniPC(_OnGivenLevels, UniPCMultistepScheduler): ...


class _DPMSolver(_OnGivenLevels, DPMSolverMultistepScheduler): ...


def can_respace(scheduler: Scheduler, record: ReferenceRecord) -> bool:
    """Whether the call follows one ODE from pure noise, on a model that both solvers know."""
    trajectories = record.trajectories
    if not trajectories or any(each.schedule != trajectories[0].schedule for each in trajectories):
        return False
    if starts_part_way(record.conditions) or trajectories[0].streams > 1 or trajectories[0].steps < 2:
        return False
    noise = noise_of(scheduler, trajectories[0])
    return noise is not None and (noise.space == "flow" or bool(noise.training))


def respaced(scheduler: Scheduler, record: ReferenceRecord, steps: int, spacing: Spacing) -> Scheduler:
    """It starts where the recorded run does. With a shift of 1 its steps lie evenly among that run's."""
    solver = Solver(scheduler, record.trajectories[0].schedule)
    left = np.linspace(1, 0, steps + 1)[:-1]
    places = 1 - spacing.shift * left / (1 + (spacing.shift - 1) * left)
    own = np.append(solver.levels, 0)
    levels = np.interp(places, np.linspace(0, 1, len(own)), own).clip(max=1 - 1e-6)
    made = (_UniPC if spacing.solver == "UniPC" else _DPMSolver)(
        **{name: scheduler.config[name] for name in _TRAINING if name in scheduler.config},
        solver_order=spacing.order,
        prediction_type=solver.noise.prediction,
        use_flow_sigmas=solver.noise.space == "flow",
        thresholding=bool(solver.noise.clip),  # which clips to 1, at its default limit
    )
    sigmas = [*map(solver.sigma_at, levels), 0]
    made.given = (torch.tensor(solver.timesteps_at(levels)).float(), torch.tensor(sigmas).float())
    return made


def best_spacing(psnr: Callable[[Spacing], float]) -> Spacing:
    """Climb along the shift, then try each solver and order, and last a shift in between."""
    scores: dict[Spacing, float] = {}

    def best(*more: Spacing) -> Spacing:
        for spacing in more:
            if spacing not in scores and 1 / _WIDEST <= spacing.shift <= _WIDEST:
                scores[spacing] = psnr(spacing)
        return max(scores, key=scores.__getitem__)

    def shifted(factor: float) -> Spacing:
        return best().model_copy(update={"shift": round(best().shift * factor, 3)})

    best(Spacing(solver="UniPC", order=2, shift=1))
    for factor in (2, 1 / 2):
        while best() != best(shifted(factor)):
            pass
    best(*(Spacing(solver=solver, order=order, shift=best().shift) for solver, order in _METHODS))
    return best(shifted(1.4), shifted(1 / 1.4))
