"""What a measured path gains and costs, and what trained offsets add to a call."""

import functools
import tempfile
from collections import defaultdict
from typing import Any
from unittest import mock

import torch

import holdover
import subjects
from common import race, run_parts, table
from holdover.engine import UNCACHED
from holdover.pipeline.devices import timed
from holdover.pipeline.private import Pipeline, execution_device
from holdover.steps.noise import Solver
from holdover.study.calls import Call
from holdover.study.fit import fitter
from holdover.study.fit.groups import Group
from holdover.study.fit.jumps import Fit
from holdover.study.ranks import Ranks
from holdover.study.runner import Runner
from holdover.study.train.lessons import Lesson
from holdover.study.train.pupil import Pupil
from holdover.study.train.units import measure_units

MODELS = ["demo", "small-sd", "small-flux"]


def one_lesson(pipe: Pipeline, call: dict[str, Any], policy: holdover.FittedPlan) -> holdover.FittedPlan:
    """The policy after one update towards made-up latents. That costs what a real one does, and needs no decoder."""
    runner = Runner(pipe)
    (plan,) = policy.plans
    noise = Solver(pipe.scheduler, plan.schedule).noise
    group = Group(plan.schedule, False, plan.steps, plan.computed, torch.empty(0), noise, "latent0", [], [*plan.mixes])
    lesson = Lesson(Call.parse(call), [0], plan.steps, defaultdict(lambda: torch.zeros(1)))
    pupil = Pupil(runner, [group], measure_units(runner, lesson), {0: None})
    pupil.learn(Ranks(share=False), [pupil.practise(lesson)], pace=1)
    return policy.model_copy(update={"plans": (plan.model_copy(update={"trained": pupil.trained()[0]}),)})


def added_time(pipe: Pipeline, call: dict[str, Any], policy: holdover.FittedPlan, rounds: int) -> float:
    """A call's time with a trained plan, over its time with the same plan untrained."""
    plans = tuple(plan.model_copy(update={"trained": None}) for plan in policy.plans)
    policies = {"trained": policy, "untrained": policy.model_copy(update={"plans": plans})}

    def run(each: holdover.FittedPlan) -> None:
        with cache.using(each):
            holdover.run(pipe, call)

    with holdover.attach(pipe, UNCACHED) as cache:
        runs = {name: functools.partial(run, each) for name, each in policies.items()}
        seconds = race(runs, rounds, execution_device(pipe))
    assert not cache.report().notes, cache.report().notes
    return seconds["trained"] / seconds["untrained"]


def fitted(study: holdover.Study, steps: int) -> tuple[float, float]:
    """A plan's PSNR, and the seconds of its fit."""
    with study.working():
        plan, seconds = timed(functools.partial(study.fit, steps), None)
        return study.evaluate(plan, timed=False).psnr, seconds


def paths() -> None:
    scratch = tempfile.TemporaryDirectory()
    folder = scratch.name  # each fit has a new study, which finds the references here and shares no other work
    rows = []
    for model in MODELS:
        pipe, calibration, unseen, _ = subjects.load(model, 32)
        batch = {**unseen[0], "prompt": [call["prompt"] for call in unseen]}
        calls = [*calibration, batch]
        new_study = functools.partial(holdover.Study, pipe, calls, fit=range(len(calibration)), progress=False)
        gains = []
        costs = []
        for steps in (4, 6, 8):
            psnr, seconds = fitted(new_study(folder=folder), steps)
            with mock.patch.object(fitter, "METHOD", None), mock.patch.object(fitter, "on_best_paths", one_path):
                first_psnr, first_seconds = fitted(new_study(folder=folder), steps)
            gains.append(psnr - first_psnr)
            costs.append(seconds / first_seconds)
        rows.append([model, ", ".join(f"{gain:+.1f}" for gain in gains), ", ".join(f"{cost:.1f}" for cost in costs)])
    scratch.cleanup()
    table(["Model", "Gain in dB at 4, 6 and 8 steps", "Time over one path's"], rows)


def one_path(fit: Fit, groups: list[Group]) -> list[Group]:
    fit.jumps(groups)
    return groups


def offsets() -> None:
    rows = []
    for model in [*MODELS, "google/ddpm-cifar10-32"]:
        pipe, calibration, _, _ = subjects.load(model, 0)
        call = {**calibration[0], "num_inference_steps": 12} | ({"num_frames": 4} if model == "demo" else {})
        study = holdover.Study(pipe, [call, {**call, "seed": 99}], progress=False)
        policy = one_lesson(pipe, call, study.fit(6))
        size = len(holdover.Config(steps=policy).to_json()) / 1024
        rounds = 9 if "cifar" in model else 101
        rows.append([model, f"{added_time(pipe, call, policy, rounds):.3f}", f"{size:.0f}"])
    table(["A 6-step plan", "Time over the untrained plan's", "Config, KiB"], rows)


if __name__ == "__main__":
    run_parts(paths, offsets)
