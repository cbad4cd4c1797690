"""Plans for the strengths between those of the calls.

A run that starts at a high noise level passes through every lower one, so its tail stands in for a run that starts
there, and no further reference is needed.
"""

import dataclasses
from collections.abc import Iterator

import torch

from holdover.pipeline.private import Scheduler
from holdover.steps.noise import Solver
from holdover.study.fit.groups import Group

_SHORTER = 0.87  # times the steps of the tail before. See docs/benchmarks.md


def _tail(group: Group, offset: int, count: int) -> Group:
    schedule = group.schedule
    rest = {"timesteps": schedule.timesteps[offset:], "sigmas": schedule.sigmas[offset:]}
    latents = torch.arange(offset, group.steps + 1)
    rows = torch.cat([latents, latents[:-1] + group.steps + 1])
    products = group.products[rows[:, None], rows]
    tail = dataclasses.replace(
        group,
        schedule=schedule.model_copy(update=rest),
        steps=group.steps - offset,
        products=products,
        forced=[step - offset for step in group.forced if step > offset],
        source=group,
    )
    return tail.rerouted(group.rung, count)


def tails_between(scheduler: Scheduler, groups: list[Group], count: int) -> Iterator[Group]:
    """From each group down to the start of the next. Only for calls of one trajectory."""
    levels = [(group, Solver(scheduler, group.schedule).levels) for group in groups if group.noise]
    starts = [own[0] for _, own in levels]
    for group, own in levels:
        below = max((start for start in starts if start < own[0]), default=own[0])
        left = group.steps
        while (left := min(left - 1, round(left * _SHORTER))) > count and own[-left] > below + 1e-6:
            yield _tail(group, group.steps - left, count)
