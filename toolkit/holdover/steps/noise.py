"""Noise levels, which mean the same under every scheduler of one model.

At level t a latent is a multiple of z = picture + t·u, where u = noise - picture. Level 1 is pure noise.
"""

import math
from typing import Literal

import numpy as np
from pydantic import Field

from holdover.notes import Mismatch
from holdover.pipeline.private import Scheduler
from holdover.settings import Settings, is_unset
from holdover.steps.schedule import Schedule

Space = Literal["flow", "preserving", "exploding"]  # what becomes of the latent's variance

# The solvers that follow the model's ODE, by their class's name without "Scheduler".
_SOLVERS: dict[Space, str] = {
    "flow": "FlowMatchEulerDiscrete FlowMatchHeunDiscrete Helios",
    "preserving": "DDIM CogVideoXDDIM PNDM DEISMultistep DPMSolverMultistep DPMSolverSinglestep UniPCMultistep",
    "exploding": "EulerDiscrete HeunDiscrete KDPM2Discrete LMSDiscrete EDMEuler EDMDPMSolverMultistep",
}
_ADD_NOISE = ("eta", "s_churn", "stochastic_sampling")
_LEAVE_THE_ODE = ("thresholding", "invert_sigmas", "denoising_end", "per_token_timesteps")
_ANOTHER = "Plans carry over between deterministic solvers, such as Euler, DDIM, DPM-Solver++ and UniPC"


class Noise(Settings):
    """How a scheduler's latents and the model's outputs are made of picture and noise."""

    space: Space
    prediction: Literal["flow_prediction", "epsilon", "v_prediction", "sample"]
    training: tuple[float, ...] = Field((), exclude_if=is_unset)
    """Some levels of the training schedule, where there is one."""
    clip: float = Field(0.0, ge=0, exclude_if=is_unset)
    """The limit on the estimate of the picture, if any."""
    sigma_data: float = Field(0.0, ge=0, exclude_if=is_unset)
    """Of a model with EDM's preconditioning."""

    def scale(self, level: float) -> float:
        """The latent over z."""
        if self.space == "flow":
            return 1.0
        return 1 / math.hypot(level, 1 - level) if self.space == "preserving" else 1 / (1 - level)

    def spread(self, level: float) -> float:
        """Of the latent, over that of the model's input."""
        return self.scale(level) * math.hypot(level, 1 - level)

    def _output(self, t: float) -> list[float]:
        if self.sigma_data:
            sigma = t / (1 - t)
            spread = math.hypot(sigma, self.sigma_data)
            gain = sigma * self.sigma_data / spread * (1 if self.prediction == "epsilon" else -1)
            return [(1 - (self.sigma_data / spread) ** 2 / (1 - t)) / gain, -t / gain]
        length = math.hypot(t, 1 - t)
        return {
            "flow_prediction": [0, 1.0],
            "epsilon": [1, max(1 - t, 1e-6)],
            "v_prediction": [(1 - 2 * t) / length, length],
            "sample": [1, -max(t, 1e-6)],
        }[self.prediction]

    def frame(self, level: float) -> np.ndarray:
        """The matrix that takes (z, u) to (latent, model output)."""
        return np.array([[self.scale(level), 0], self._output(level)])

    def is_of_same_model(self, other: "Noise") -> bool:
        ours = (self.prediction, self.sigma_data, len(self.training))
        theirs = (other.prediction, other.sigma_data, len(other.training))
        return ours == theirs and np.allclose(self.training, other.training, rtol=0, atol=1e-3)


def _space(scheduler: Scheduler, schedule: Schedule) -> Space:
    """Raises `Mismatch` unless the schedule is known to follow the model's ODE."""
    settings = schedule.settings
    noisy = [name for name in _ADD_NOISE if settings.get(name)]
    if str(settings.get("algorithm_type")).startswith("sde"):
        noisy.append("algorithm_type")
    if noisy:
        raise Mismatch(f"this sampler adds noise ({noisy[0]}={settings[noisy[0]]!r}). {_ANOTHER}")
    for name in _LEAVE_THE_ODE:
        if settings.get(name):
            raise Mismatch(f"with {name}={settings[name]!r} a plan serves only the schedule that it was fitted on")
    for space, names in _SOLVERS.items():
        is_listed = schedule.scheduler.removesuffix("Scheduler") in names.split()
        if is_listed and type(scheduler).__module__.startswith("diffusers."):
            return "flow" if settings.get("use_flow_sigmas") else space
    raise Mismatch(f"{schedule.scheduler} adds noise, or is not known to be deterministic. {_ANOTHER}")


class Solver:
    """A deterministic scheduler on one schedule, in terms of noise levels. Raises `Mismatch` for any other."""

    def __init__(self, scheduler: Scheduler, schedule: Schedule) -> None:
        space = _space(scheduler, schedule)
        config = scheduler.config
        is_edm = schedule.scheduler.startswith("EDM")
        self._schedule = schedule
        self._is_logarithmic = is_edm or schedule.settings.get("timestep_type") == "continuous"
        self._training = np.empty(0)
        if space != "flow" and not self._is_logarithmic:
            kept = scheduler.alphas_cumprod.cpu().double().numpy()
            self._training = np.sqrt(1 - kept) / (np.sqrt(1 - kept) + np.sqrt(kept))
        is_flow_matching = schedule.scheduler.startswith("FlowMatch")
        self.noise = Noise(
            space=space,
            prediction="flow_prediction" if is_flow_matching else config.prediction_type,
            training=tuple(self._training[:: max(1, len(self._training) // 4)].round(5).tolist()),
            clip=config.clip_sample_range if schedule.clipped and "clip_sample_range" in config else 0.0,
            sigma_data=config.sigma_data if is_edm else 0.0,
        )
        self.levels = self.levels_of(schedule, self.noise)
        if not 0 < self.levels[0] <= 1.001:
            raise Mismatch("the pipeline gives its scheduler noise levels of its own kind")

    def levels_of(self, schedule: Schedule, noise: Noise) -> np.ndarray:
        """The level at each timestep of any schedule of this model."""
        if not schedule.sigmas and len(self._training):
            return np.interp(schedule.timesteps, np.arange(len(self._training)), self._training)
        if not schedule.sigmas:
            raise Mismatch(f"the noise levels of {schedule.scheduler} cannot be read")
        sigmas = np.array(schedule.sigmas[:-1])
        return sigmas if noise.space == "flow" else sigmas / (1 + sigmas)

    def timesteps_at(self, levels: np.ndarray) -> np.ndarray:
        if self._is_logarithmic:
            return np.log(levels / (1 - levels)) / 4
        if len(self._training):
            return np.interp(levels, self._training, np.arange(len(self._training)))
        first, *_, last = self._schedule.timesteps
        return first + (levels - self.levels[0]) * (last - first) / (self.levels[-1] - self.levels[0])

    def sigma_at(self, level: float) -> float:
        return level if self.noise.space == "flow" else level / (1 - level)
