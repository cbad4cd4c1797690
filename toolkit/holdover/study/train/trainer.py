"""Training a plan for a given time, which a later call can go on from."""

import random
from collections.abc import Iterator, Sequence
from statistics import fmean

import torch

from holdover.config import Config
from holdover.exact.keys import digest
from holdover.pipeline.parts import denoisers
from holdover.pipeline.placement import offload_obstacle
from holdover.pipeline.ranks import parallel_groups
from holdover.steps.plan import FittedPlan
from holdover.steps.recipe import checksum_of
from holdover.study import progress
from holdover.study.fit.jumps import Fit
from holdover.study.folder import Folder
from holdover.study.records import Checkpoint, Training
from holdover.study.runner import Runner
from holdover.study.train.lessons import Lesson, Lessons
from holdover.study.train.pupil import Pupil, Report
from holdover.study.train.units import Unit, measure_units

TEACHING = 0.35  # of the time, for making samples
_CHECKS = 6  # points on the learning curve, after the first
_CHECKING = 0.05  # of the time, at most


def check_trainable(runner: Runner) -> None:
    models = denoisers(runner.pipe).values()
    survey = runner.survey()
    if any(offload_obstacle(survey.parts(model).values()) for model in models):
        raise ValueError(
            "Training needs the whole denoiser on its device, so use model offload or none. "
            "The trained plan runs under any kind of offload."
        )
    if parallel_groups(models):
        raise ValueError("A denoiser that is split over ranks cannot be trained. Give each rank a whole one.")


class Trainer:
    def __init__(self, fit: Fit, folder: Folder, lineage: str, plan: FittedPlan, prompts: Sequence[str]) -> None:
        self._fit = fit
        self._ranks = fit.ranks
        self._folder = folder
        self._plan = plan
        self._groups = fit.groups_of(plan)
        self._places = [at for at, group in enumerate(self._groups) if group.noise and plan.plans[at].is_a_sampler]
        if not self._places:
            raise ValueError(
                "Only a plan that skips steps of a deterministic solver, such as Euler, DDIM or UniPC, can be trained."
            )
        name = f"{lineage}-{digest(plan.checksum, plan.fitted_on, list(prompts)).hex()[:16]}"
        self._name = f"training-{name}"
        self._lessons = Lessons(fit, folder, name, self._groups, prompts)
        saved = folder.record(self._name, Training) or Training()
        is_agreed = len(set(self._ranks.gather(lambda: digest(saved.model_dump_json()).hex()))) == 1
        self._state = saved if is_agreed else Training()
        self._began = progress.now() - self._state.seconds

    def _elapsed(self) -> float:
        return progress.now() - self._began

    def _save(self, **changes: object) -> None:
        self._state = self._state.model_copy(update=changes)
        self._folder.put(self._name, self._state)

    def plan(self) -> FittedPlan:
        trained = self._state.trained
        plans = tuple(each.model_copy(update={"trained": trained.get(at)}) for at, each in enumerate(self._plan.plans))
        return self._plan.model_copy(update={"plans": plans, "checksum": checksum_of(plans)})

    def _check(self, seen: int) -> None:
        """Add a point to the learning curve."""
        psnr = fmean(self._fit.scores(Config(steps=self.plan())))
        now = max(self._ranks.gather(self._elapsed))
        self._save(seconds=now, curve=[*self._state.curve, Checkpoint(seconds=now, seen=seen, psnr=psnr)])

    def _teach(self, limit: float) -> None:
        def make() -> None:
            while not self._lessons.made or self._elapsed() < end:
                self._lessons.make()
                progress.current().reach(self._elapsed())

        began = self._elapsed()
        wanted = TEACHING * limit - self._state.teaching
        if all(self._ranks.gather(lambda: bool(self._lessons.made))) and wanted <= 0:
            return
        end = began + wanted
        try:
            self._lessons.fit_teachers()
            progress.current().begin("Making samples to train on", round(limit))
            self._ranks.gather(make)
        except BaseException:
            self._save(seconds=self._elapsed(), teaching=self._state.teaching + self._elapsed() - began)
            raise
        self._save(seconds=max(self._ranks.gather(self._elapsed)), teaching=TEACHING * limit)

    def _shuffled(self) -> Iterator[Lesson]:
        draw = random.Random(len(self._state.curve))
        made = self._lessons.made
        while made:
            yield from filter(None, map(self._lessons.get, draw.sample(made, len(made))))
        raise OSError("The samples to train on are damaged. Call train again, which makes new ones.")

    def _learn(self, pupil: Pupil, limit: float, a_check: float) -> None:
        lessons = self._shuffled()
        seen = self._state.curve[-1].seen
        began = self._state.seconds
        now = began
        end = limit - a_check
        spacing = max((end - began) / _CHECKS, a_check / _CHECKING)

        def practise() -> tuple[Report, int, float]:
            lesson = next(lessons)
            return pupil.practise(lesson), lesson.samples, self._elapsed()

        while now < end:
            curve = self._state.curve
            progress.current().begin(f"Training: {curve[-1].psnr - curve[0].psnr:+.1f} dB so far", round(limit))
            next_check = now + spacing if now + 1.5 * spacing < end else end
            try:
                while now < next_check:
                    progress.current().reach(now)
                    reports, samples, times = zip(*self._ranks.gather(practise), strict=True)
                    pupil.learn(self._ranks, list(reports), pace=(end - now) / (end - began))
                    seen += sum(samples)
                    now = max(times)
            finally:
                self._save(seconds=now, trained=pupil.trained())
            self._check(seen)

    def _pupil(self) -> Pupil:
        runner = self._fit.runner
        measured = self._ranks.gather(lambda: measure_units(runner, self._lessons.blank(0)))
        units = {name: Unit(*unit) for name, unit in measured[0].items()}
        return Pupil(runner, self._groups, units, {place: self._state.trained.get(place) for place in self._places})

    def run(self, limit: float) -> Training:
        """Until `limit` seconds have been spent on this plan in all."""
        if self._state.finished >= limit:
            return self._state
        with torch.compiler.set_stance("force_eager"), torch.inference_mode(False):
            if not self._state.curve:
                self._check(seen=0)
            self._teach(limit)
            self._learn(self._pupil(), limit, a_check=self._state.curve[0].seconds)
        self._save(finished=limit, samples=sum(self._ranks.gather(self._lessons.samples)))
        return self._state
