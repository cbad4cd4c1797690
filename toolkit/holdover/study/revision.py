"""Noticing that a user's policy was edited, as happens when a notebook's cell is run again."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pydantic import ValidationError

from holdover.exact.keys import digest
from holdover.pipeline.source import Source
from holdover.steps.policy import StepPolicy, is_built_in
from holdover.study.calibration import can_calibrate

# The containers that each class writes to, such as a log. A change in those is no edit.
_filled: weakref.WeakKeyDictionary[type[StepPolicy], set[str]] = weakref.WeakKeyDictionary()


def present_class(kind: type[StepPolicy]) -> type[StepPolicy]:
    """The latest definition of a class."""
    latest = StepPolicy.kinds.get(kind.saved_name(), kind)
    is_its_successor = (latest.__module__, latest.__qualname__) == (kind.__module__, kind.__qualname__)
    return latest if is_its_successor else kind


class Revision(NamedTuple):
    """Digests of a user's class: its fields' names and its code, with the helpers and values that it reads."""

    fixed: bytes = b""
    containers: frozenset[tuple[str, bytes]] = frozenset()

    @classmethod
    def of(cls, kind: type[StepPolicy]) -> "Revision":
        if is_built_in(kind):
            return cls()
        source = Source(kind)
        containers = frozenset((name, digest(repr(items))) for name, items in source.containers.items())
        return cls(digest(list(kind.model_fields), repr(source.fixed)), containers)

    def other_containers(self, other: "Revision") -> set[str]:
        return {name for name, _ in self.containers ^ other.containers}

    def is_present(self, kind: type[StepPolicy]) -> bool:
        """Whether the latest definition of the class that this was taken from is still the same."""
        now = Revision.of(present_class(kind))
        return self.fixed == now.fixed and self.other_containers(now) <= _filled.get(kind, set())


@contextlib.contextmanager
def running(policy: StepPolicy | None) -> Iterator[Revision]:
    """Gives the revision from before a policy runs, so that an edit meanwhile shows, and notes what it fills."""
    if policy is None:
        yield Revision()
        return
    kind = type(policy)
    before = Revision.of(kind)
    try:
        yield before
    finally:
        _filled.setdefault(kind, set()).update(before.other_containers(Revision.of(kind)))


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
