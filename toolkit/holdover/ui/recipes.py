"""What the tuner's controls can be set to."""

import contextlib
from dataclasses import dataclass

from holdover.steps.policy import StepPolicy
from holdover.study.revision import renewed, with_settings
from holdover.study.trial import Trial


@dataclass(frozen=True)
class PlanCounts:
    """The steps of a plan that is still to be fitted."""

    first: int
    later: int  # in each later chunk of a video


@dataclass(frozen=True)
class FewerSteps:
    steps: int


@dataclass(frozen=True)
class ExactOnly:
    """No step policy."""


@dataclass(frozen=True)
class Foreign:
    """A trial that the tuner can show, but not make."""

    label: str


Recipe = StepPolicy | PlanCounts | FewerSteps | ExactOnly


def usual_count(steps: int) -> int:
    """Of computed steps, to begin with."""
    return max(1, round(steps / 5))


def _of_own_policy(trial: Trial) -> StepPolicy | None:
    if trial.policy is not None:
        return renewed(trial.policy, recalibrate=trial.outdated)
    kinds = {kind.shown_name(): kind for kind in list(StepPolicy.kinds.values())}
    return with_settings(kinds[trial.kind], trial.settings) if trial.outdated and trial.kind in kinds else None


def recipe_of(trial: Trial) -> Recipe | Foreign:
    """What would make this trial again, with today's code."""
    candidate = trial.candidate
    if candidate is not None and candidate.fewer_steps is not None:
        return FewerSteps(candidate.fewer_steps)
    if candidate is not None and candidate.peer is None and trial.policy is None:
        return ExactOnly()
    policy = None
    with contextlib.suppress(Exception):  # a user's class can fail in any way, which the list of policies says
        policy = _of_own_policy(trial)
    return Foreign(trial.label) if policy is None else policy
