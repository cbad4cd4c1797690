"""What a trajectory is asked for."""

import functools
import inspect
from dataclasses import dataclass

from holdover.pipeline import private
from holdover.pipeline.survey import Survey
from holdover.steps.basis import LATER, Basis, Condition, Shape, call_conditions
from holdover.steps.identity import architecture, weights_digest
from holdover.steps.schedule import Schedule


def model_basis(survey: Survey) -> Basis:
    """The pipeline as it stands, before any request."""
    weights = "" if private.missing(private.Feature.WEIGHTS) else weights_digest(survey)
    return Basis(pipeline=type(survey.pipe).__name__, architecture=architecture(survey.pipe), weights=weights)


class CallFacts:
    """What the trajectories of one pipeline call have in common. Each is read when a policy first needs it."""

    def __init__(self, survey: Survey, call: inspect.BoundArguments) -> None:
        self.survey = survey
        self.call = call

    @functools.cached_property
    def model(self) -> Basis:
        return model_basis(self.survey)

    @functools.cached_property
    def conditions(self) -> dict[str, Condition]:
        return call_conditions(self.survey.pipe, self.call)


@dataclass(frozen=True)
class Request:
    schedule: Schedule
    later: bool  # whether the call has been on this schedule before
    shape: Shape  # of one sample's latent
    received: dict[str, Condition]  # by the denoiser, in the first step
    facts: CallFacts

    @functools.cached_property
    def basis(self) -> Basis:
        conditions = self.facts.conditions | self.received | {LATER: self.later}
        values = {name: (value,) for name, value in conditions.items()}
        return self.facts.model.model_copy(update={"conditions": values, "shapes": (self.shape,)})
