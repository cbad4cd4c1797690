import contextlib
import copy
import importlib.util
import sys
import types
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers

import holdover
import zoo
from holdover.pipeline.parts import pictures_in
from holdover.study import baseline, progress

diffusers.logging.set_verbosity_error()
transformers.logging.set_verbosity_error()
torch.set_num_threads(1)  # the models are too small to gain from more

EVERYTHING = holdover.Config(cross_attention={"always": True}, projections={"min_weight_bytes": 0})
EAGER = holdover.VelocitySkip(thresholds=(-1.0,), countdowns=(2,))  # RRSSRSSR


def render(pipe, call, **changes):
    output = pictures_in(holdover.run(pipe, call, **changes))
    return output.detach().float().cpu().numpy() if torch.is_tensor(output) else output


def cached(pipe, call, config, **changes):
    """The output under a config or policy, and the report."""
    config = config if isinstance(config, holdover.Config) else EVERYTHING.replace(steps=config)
    with holdover.attach(pipe, config) as cache:
        return render(pipe, call, **changes), cache.report()


def uncached(pipe, call, **changes):
    return render(copy.copy(pipe), call, **changes)  # a copy has no cache attached


def same(a, b):
    return bool(np.isfinite(a).all()) and np.array_equal(a, b)


def study_of(pipe, call, seeds=2, **options):
    return holdover.Study(pipe, [{**call, "seed": seed} for seed in range(seeds)], progress=False, **options)


def as_watcher(hook):
    """The same function, passing for one of Holdover's own hooks, which no cache or study minds."""
    return types.FunctionType(
        hook.__code__, {**hook.__globals__, "__name__": "holdover.tests"}, closure=hook.__closure__
    )


def count_calls(module):
    """A list that grows each time the module's arithmetic really runs."""
    calls = []
    module.register_forward_pre_hook(as_watcher(lambda *_: calls.append(1)))
    return calls


@contextlib.contextmanager
def counting_clock():
    """A study's clock on which every denoiser call takes a second, so that a time limit is the same anywhere."""
    seconds = [0]
    check = progress.check

    def tick():
        seconds[0] += 1
        check()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(progress, "now", lambda: seconds[0])
        patch.setattr(progress, "check", tick)  # which comes before each run, and each denoiser call
        yield


def trained_trial(study, steps=3):
    """After a few updates, whether or not they helped."""
    with counting_clock():
        a_call = study.evaluate(study.fit(steps), timed=False).denoiser_calls
        study.train(steps, time_limit=18 * (a_call + 1))
    return next(trial for trial in study.trials if trial.policy is not None and trial.policy.adjusted)


@pytest.fixture(autouse=True)
def policies_of_one_test():
    """A policy that a test defines is not offered by the next test's tuner."""
    known = dict(holdover.StepPolicy.kinds)
    yield
    holdover.StepPolicy.kinds.clear()
    holdover.StepPolicy.kinds.update(known)


@pytest.fixture
def plain_baseline(monkeypatch):
    """Re-spacing the solver would take half of the time of a tuner's test."""
    monkeypatch.setattr(baseline, "can_respace", lambda *_: False)


@pytest.fixture
def export(tmp_path, monkeypatch):
    def export(config, name="my_plan"):
        config.to_diffusers(tmp_path / f"{name}.py")
        spec = importlib.util.spec_from_file_location(name, tmp_path / f"{name}.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        return module

    return export


@pytest.fixture
def sd():
    return zoo.build("sd")


@pytest.fixture
def wan():
    return zoo.build("wan")


@pytest.fixture
def ddim():
    return zoo.build("ddim")


@pytest.fixture(scope="module")
def small_sd():
    """A study on trained weights."""
    folder = Path(__file__).parents[1] / "benchmarks/models"
    prompts = (folder / "prompts.txt").read_text().splitlines()
    pipe, _ = holdover.load(folder / "small-sd")
    call = {"num_inference_steps": 24, "guidance_scale": 3.0}
    calls = [{**call, "prompt": prompts[:6], "seed": 0}, {**call, "prompt": prompts[6:] * 8, "seed": 1}]
    return holdover.Study(pipe, calls, fit=[0], progress=False)
