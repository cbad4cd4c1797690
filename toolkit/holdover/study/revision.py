"""Noticing that a user's policy was edited, as happens when a notebook's cell is run again."""

import contextlib
from collections.abc import Mapping

from pydantic import ValidationError

from holdover.exact.keys import digest
from holdover.pipeline.reach import source_reached
from holdover.steps.policy import StepPolicy, is_built_in
from holdover.study.calibration import can_calibrate


def present_class(kind: type[StepPolicy]) -> type[StepPolicy]:
    """The latest definition of a class."""
    latest = StepPolicy.kinds.get(kind.saved_name(), kind)
    is_its_successor = (latest.__module__, latest.__qualname__) == (kind.__module__, kind.__qualname__)
    return latest if is_its_successor else kind


def revision(kind: type[StepPolicy]) -> bytes:
    """A digest of a user's class: its fields' names, its code, and the helpers and constants that it reads."""
    if is_built_in(kind):
        return b""
    return digest(list(kind.model_fields), repr(source_reached(kind)))


def with_settings(kind: type[StepPolicy], settings: Mapping[str, object]) -> StepPolicy:
    """A policy with as many of an older version's settings as it still accepts."""
    kept = {name: value for name, value in settings.items() if name in kind.model_fields}
    with contextlib.suppress(ValidationError):
        return kind(**kept)
    policy = kind()
    for name, value in kept.items():
        with contextlib.suppress(ValidationError):
            policy = policy.replace(**{name: value})
    return policy


def renewed(policy: StepPolicy, recalibrate: bool = False) -> StepPolicy:
    """The same settings in its class's latest definition. What older code calibrated is left to be fitted again."""
    kind = present_class(type(policy))
    if kind is type(policy) and not recalibrate:
        return policy
    settings = dict(policy)
    if can_calibrate(policy):
        settings = {name: value for name, value in policy if type(policy).model_fields[name].default is not None}
    return with_settings(kind, settings)
