"""New samples to train on. A longer plan through the same steps stands in for their uncached runs."""

import functools
import itertools
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from holdover.exact.keys import digest
from holdover.steps.request import Request
from holdover.study.calls import Call
from holdover.study.fit.groups import Group, places_of
from holdover.study.fit.jumps import Fit
from holdover.study.fit.probes import Compared
from holdover.study.folder import Folder
from holdover.study.references import Reference
from holdover.study.runner import stop
from holdover.study.train.prompts import prompts_of

_LARGEST_BATCH = 8
_BATCH_VALUES = 2**15  # in its latents. A larger latent fills a device alone
_LONGER = 3  # times the steps, which is about 15 dB better
_FEWEST_STEPS = 8


class Lesson(NamedTuple):
    call: Call
    places: list[int]  # the group of each of its trajectories
    steps: int  # in all of them
    latents: dict[str, Tensor]  # by "<trajectory>.<step>"

    def latent(self, trajectory: int, step: int) -> Tensor:
        return self.latents[f"{trajectory}.{step}"]

    @property
    def samples(self) -> int:
        return len(next(iter(self.latents.values())))

    def stop_at_end(self, latent: Tensor, steps: int) -> None:
        """As an observer, it spares the decoder."""
        if steps == self.steps:
            stop(self.call)


def _batched(
    reference: Reference, takes_batch_size: bool, prompts: Sequence[str], draw: random.Random
) -> dict[str, Any]:
    """A call's arguments with other prompts, and more of them where nothing else has to match their number."""
    kwargs = {name: value for name, value in reference.call.kwargs.items() if name != "latents"}
    own = prompts_of([reference.call])
    latent = reference.latent(0, 0)
    copies = max(1, min(_LARGEST_BATCH // len(latent), _BATCH_VALUES // latent.numel()))
    if not all(isinstance(value, str | int | float | None) for name, value in kwargs.items() if name != "prompt"):
        copies = 1
    if not own:
        return kwargs | ({"batch_size": copies * len(latent)} if takes_batch_size else {})
    chosen = draw.choices(prompts or own, k=copies * len(own))
    if isinstance(kwargs["prompt"], str) and copies == 1:
        return kwargs | {"prompt": chosen[0]}
    others = {name: [text] * len(chosen) for name, text in kwargs.items() if "prompt" in name and isinstance(text, str)}
    return kwargs | others | {"prompt": chosen}


class _Taught(Compared):
    def __init__(self, group: Group, request: Request, lesson: Lesson, index: int, pupil: Group) -> None:
        super().__init__(group, request, functools.partial(lesson.latent, index))
        self._lesson = lesson
        self._index = index
        self._wanted = {*pupil.computed, pupil.steps}

    def jump(self, index: int, terms: dict[str, Tensor]) -> Tensor:
        mixed = super().jump(index, terms)
        if self.step in self._wanted:
            self._lesson.latents[f"{self._index}.{self.step}"] = mixed.to("cpu", copy=True).contiguous()
        return mixed


class Lessons:
    """This rank's share of them. They are kept in the study's folder under `name`."""

    def __init__(self, fit: Fit, folder: Folder, name: str, groups: list[Group], prompts: Sequence[str]) -> None:
        self._fit = fit
        self._folder = folder
        self._name = name
        self._groups = groups
        self._prompts = prompts
        self._teachers: list[Group] = []
        ranks = fit.ranks
        saved = {int(file.rpartition("-")[2]) for file in folder.names(self._file(""))}
        self.made = sorted(number for number in saved if number % ranks.size == ranks.rank)
        self._numbers = (number for number in itertools.count(ranks.rank, ranks.size) if number not in saved)

    def _file(self, number: int | str) -> str:
        return f"lesson-{self._name}-{number}"

    def blank(self, number: int) -> Lesson:
        """Its call, without the latents to aim at."""
        calibration = self._fit.calibration
        source = calibration[number % len(calibration)]
        seed = int.from_bytes(digest(source.call.key, "lesson", number)[:6])
        takes_batch_size = "batch_size" in source.call.bound(self._fit.runner.pipe).signature.parameters
        call = Call(_batched(source, takes_batch_size, self._prompts, random.Random(seed)), seed)
        return Lesson(call, places_of(self._groups, source), source.record.steps, {})

    def fit_teachers(self) -> None:
        """Every rank takes part."""
        for group in self._groups:
            count = max(_LONGER * len(group.computed), _FEWEST_STEPS)
            self._teachers.append(group.rerouted(group.rung, count, group.computed))
        self._fit.jumps(self._teachers)

    def make(self) -> None:
        number = next(self._numbers)
        lesson = self.blank(number)
        indices = itertools.count()

        def start(request: Request) -> _Taught:
            index = next(indices)
            place = lesson.places[index]
            return _Taught(self._teachers[place], request, lesson, index, self._groups[place])

        runner = self._fit.runner
        runner.execute(lesson.call, runner.untimed_engine(), start=start, observe=lesson.stop_at_end)
        self._folder.put(self._file(number), tensors=lesson.latents)
        self.made.append(number)

    def get(self, number: int) -> Lesson | None:
        """None if its file is damaged, and it is then left out."""
        name = self._file(number)
        if not self._folder.is_intact(name):
            self.made.remove(number)
            return None
        return self.blank(number)._replace(latents=dict(self._folder.tensors(name)))

    def samples(self) -> int:
        return sum(lesson.samples for lesson in map(self.get, list(self.made)) if lesson is not None)
