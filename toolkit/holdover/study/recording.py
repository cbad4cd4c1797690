"""Recording an uncached run: its latents, their Gram matrix with the velocities, and its cosines."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from holdover.exact.cache import timed
from holdover.steps.policy import FixedMask, Trajectory, cosines
from holdover.steps.schedule import Schedule
from holdover.steps.stepper import Start

_CHUNK = 2**22  # values held in float64 at a time


def gram(rows: list[Tensor]) -> Tensor:
    """The mean products of equally shaped tensors, in float64."""
    flat, total = [row.reshape(-1) for row in rows], torch.zeros(len(rows), len(rows), dtype=torch.float64)
    width = max(1, _CHUNK // len(rows))
    for at in range(0, len(flat[0]), width):
        block = torch.stack([row[at : at + width].cpu().double() for row in flat])
        total += block @ block.T
    return total / len(flat[0])


class _Recorded(Trajectory):
    def __init__(self, schedule: Schedule, later: bool, generator: torch.Generator) -> None:
        super().__init__(FixedMask(mask="R" * len(schedule.timesteps)), len(schedule.timesteps))
        self.schedule, self.later, self.seconds = schedule, later, 0.0
        self.latents: list[Tensor] = []
        self.history: list[Tensor] = []
        self._generator, self._states = generator, {generator.get_state().numpy().tobytes()}

    def next_latent(
        self, latent: Tensor, stepped: Tensor, clean: Tensor | None = None, conditional: Tensor | None = None
    ) -> Tensor:
        def keep() -> None:
            self.latents += [
                x.to("cpu", copy=True).contiguous() for x in ([stepped] if self.latents else [latent, stepped])
            ]
            self.history.append(self.velocities[-1][:, : latent.shape[1]].cpu())
            self._states.add(self._generator.get_state().numpy().tobytes())

        self.seconds += timed(keep, latent.device)[1]
        return stepped

    def record(self) -> dict[str, Any]:
        steps = min(self.step, self.steps)
        return {
            "schedule": self.schedule.model_dump(mode="json"),
            "later": self.later,
            "steps": steps,
            "forced": [step for step in self.forced if step < steps],
            "cosines": [float(cosines(a, b).min()) for a, b in pairwise(self.history)],
            "stochastic": len(self._states) > 1,
        }


class Recording:
    def __init__(self) -> None:
        self._runs: list[_Recorded] = []

    def start(self, generator: torch.Generator) -> Start:
        def begin(schedule: Schedule, later: bool) -> Trajectory:
            self._runs.append(_Recorded(schedule, later, generator))
            return self._runs[-1]

        return begin

    @property
    def seconds(self) -> float:
        """The time that recording took, which is not the pipeline's."""
        return sum(run.seconds for run in self._runs)

    def result(self) -> tuple[list[dict[str, Any]], dict[str, Tensor]]:
        """A record of each trajectory, and tensors named "<trajectory>.gram" and "<trajectory>.<step>"."""
        records, tensors = [run.record() for run in self._runs], dict[str, Tensor]()
        for index, (run, record) in enumerate(zip(self._runs, records, strict=True)):
            latents = run.latents[: record["steps"] + 1]
            tensors |= {f"{index}.{step}": latent for step, latent in enumerate(latents)}
            tensors[f"{index}.gram"] = gram([*latents, *run.history[: record["steps"]]])
        return records, tensors
