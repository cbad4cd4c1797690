"""What a trial is called, and which settings a table shows for it."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from holdover import markup
from holdover.config import Config
from holdover.engine import CACHES
from holdover.steps.plan import FittedPlan
from holdover.steps.policy import StepPolicy
from holdover.study.records import Setting, plain_settings
from holdover.study.scoring import Candidate

FEWER_STEPS = "Fewer steps"


class Name(NamedTuple):
    label: str
    kind: str
    settings: dict[str, Setting]


def _policy_settings(policy: StepPolicy) -> dict[str, Setting]:
    if isinstance(policy, FittedPlan):
        first, later = policy.counts
        then = {"later": later} if later != first else {}
        return {"steps": first, **then, "trained": policy.is_trained}
    fields = type(policy).model_fields
    return plain_settings({name: value for name, value in policy if fields[name].repr})


def _baseline_name(candidate: Candidate, steps: int) -> Name:
    settings: dict[str, Setting] = {"steps": steps}
    solver = ""
    if candidate.spacing is not None:
        settings |= candidate.spacing.model_dump()
        solver = f" of {candidate.spacing}"
    elif candidate.scheduler is not None:
        settings["solver"] = type(candidate.scheduler).__name__
        solver = f" of {settings['solver']}"
    return Name(f"Uncached, {markup.count(steps, 'step')}{solver}", FEWER_STEPS, settings)


def name_of(candidate: Candidate) -> Name:
    policy = candidate.config.steps
    if candidate.peer is not None:
        return Name(candidate.peer.label, candidate.peer.kind, candidate.peer.settings)
    if candidate.fewer_steps is not None:
        return _baseline_name(candidate, candidate.fewer_steps)
    if policy is None:
        return Name("Exact caches only", "Exact caches", {})
    return Name(str(policy), policy.shown_name(), _policy_settings(policy))


def _cache_differences(config: Config, other: Config) -> Iterator[str]:
    for name in CACHES:
        ours, theirs = getattr(config, name), getattr(other, name)
        if ours is None or theirs is None:
            yield from [f"{name} {'off' if ours is None else 'on'}"] * (ours != theirs)
            continue
        shown = ours.model_dump(mode="json")
        yield from (f"{name} {key} {shown.get(key, value)}" for key, value in ours if value != getattr(theirs, key))


def distinct_label(label: str, candidate: Candidate | None, taken: dict[str, Candidate | None]) -> str:
    """The label and, if another trial has it, what the exact caches differ in or else a number."""
    other = taken.get(label)
    if candidate is not None and other is not None:
        label = ", ".join([label, *_cache_differences(candidate.config, other.config)])
    numbered = (f"{label} #{number}" for number in itertools.count(2))
    return next(each for each in itertools.chain([label], numbered) if each not in taken)
