"""Computing a trajectory's first step at a plan's own timestep, before the rest of the request is known."""

from collections.abc import Callable

import torch
from torch import Tensor

from holdover.pipeline.hooks import Args, Kwargs
from holdover.pipeline.values import tensors
from holdover.steps.request import CallFacts, Request
from holdover.steps.schedule import Schedule, position

Ask = Callable[[Request], float | None]


class Opening:
    """For one trajectory. `timestep` is what the models were shown, if it was not the request's own."""

    def __init__(self, facts: CallFacts, ask: Ask | None, earlier: list[Schedule]) -> None:
        self.timestep: float | None = None
        self._facts = facts
        self._ask = ask
        self._earlier = earlier

    def _is_first_timestep(self, value: object) -> bool:
        timesteps = getattr(self._facts.survey.pipe.scheduler, "timesteps", None)
        return value is not timesteps and position(value, timesteps) == 0

    def _decide(self, ask: Ask, given: list[Tensor]) -> float | None:
        if not any(map(self._is_first_timestep, given)):
            return None
        scheduler = self._facts.survey.pipe.scheduler
        schedule = Schedule.read(scheduler, scheduler.timesteps[0], {})
        return ask(Request(schedule, schedule in self._earlier, tuple(given[0].shape[1:]), {}, self._facts, True))

    def arguments(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """Those for a model's call in the first step."""
        if self._ask is not None:
            self.timestep = self._decide(self._ask, tensors(*args, *kwargs.values()))
            self._ask = None
        timestep = self.timestep
        if timestep is None:
            return args, kwargs

        def shown(value: object) -> object:
            if not (isinstance(value, Tensor) and self._is_first_timestep(value)):
                return value
            return torch.full_like(value, timestep if value.is_floating_point() else round(timestep))

        return tuple(map(shown, args)), {name: shown(value) for name, value in kwargs.items()}
