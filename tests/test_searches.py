"""What `tune` searches and leaves out, and the baseline that it is compared with."""

import math
import random

import pytest

import holdover
import zoo
from conftest import EVERYTHING, cached, same, study_of
from holdover import VelocitySkip
from holdover.study.fit.jumps import Fit, Score
from holdover.study.records import Spacing
from holdover.study.respacing import best_spacing, respaced
from holdover.study.thresholds import threshold_range


def test_on_trained_weights_a_measured_path_beats_the_first_one(small_sd, monkeypatch):
    measured = small_sd.evaluate(small_sd.fit(5), timed=False)
    monkeypatch.setattr("holdover.study.fit.choice.LADDER", [])
    monkeypatch.setattr("holdover.study.fit.fitter.METHOD", None)
    assert measured.psnr > small_sd.evaluate(small_sd.fit(5), timed=False).psnr + 1


@pytest.mark.parametrize(
    ("samples", "gain", "moves"), [(3, 4.4, False), (3, 5.2, True), (7, 0.9, False), (8, 0.1, True)]
)
def test_the_fewer_the_samples_the_more_another_path_must_win_by(wan, monkeypatch, samples, gain, moves):
    study = study_of(*wan, samples + 1, fit=samples)
    first = study.fit(4, draft=True).plans[0].computed

    def score(self, groups, place):
        return Score(40 + gain * (groups[place].computed != first), 0)

    monkeypatch.setattr(Fit, "score", score)
    assert (study.fit(4).plans[0].computed != first) == moves


def test_on_trained_weights_the_respaced_baseline_beats_plain_fewer_steps(small_sd):
    respaced = small_sd.fewer_steps(8, timed=False)
    assert respaced.psnr > small_sd.fewer_steps(8, respace=False, timed=False).psnr + 3
    assert respaced.steps == 8 and "shift" in respaced.label


def test_dreamzeros_options_are_searched_unless_vllm_omni_is_to_run_it(small_sd):
    free = small_sd.tune(steps=10, policy=VelocitySkip)
    bound = small_sd.tune(steps=10, policy=VelocitySkip, vllm_omni=True)
    assert free.psnr > bound.psnr and max(free.steps, bound.steps) <= 10
    assert bound.config.to_vllm_omni()["cache_backend"] == "step_cache"
    with pytest.raises(ValueError, match="vllm_omni=True"):
        free.config.to_vllm_omni()
    with pytest.raises(ValueError, match="needs policy=VelocitySkip"):
        small_sd.tune(steps=10, vllm_omni=True)


def test_a_search_returns_no_less_than_a_trial_that_the_study_holds(wan, monkeypatch):
    study = study_of(*wan, 4)
    held = study.evaluate(VelocitySkip(thresholds=(0.5, -1.0), countdowns=(1, 1), compute_last=1), timed=False)
    monkeypatch.setattr("holdover.study.thresholds.threshold", lambda log_gap: 1.0)  # so it finds nothing itself
    monkeypatch.setattr("holdover.study.thresholds.Thresholds.within", lambda self, steps: [])
    assert study.tune(steps=math.ceil(held.steps), policy=VelocitySkip).policy == held.policy
    assert study.tune(psnr=held.worst() - 10, policy=VelocitySkip).steps <= held.steps


def test_tune_leaves_out_the_caches_that_did_nothing_unless_they_were_asked_for(sd):
    study = study_of(*sd)
    trial = study.tune(steps=3)
    config = trial.config
    assert (config.cross_attention, config.projections) == (None, None) and config.encoders is not None
    assert "cross_attention, projections" in repr(trial)
    assert same(cached(*sd, config)[0], cached(*sd, EVERYTHING.replace(steps=config.steps))[0])
    assert study.evaluate(config).config == config and len(study.trials) == 1
    assert study.tune(steps=3, config=holdover.Config()).config.projections is not None


@pytest.mark.parametrize("seed", range(8))
def test_the_search_for_a_spacing_finds_the_top_of_one_hill(seed):
    draw = random.Random(seed)
    top = Spacing(
        solver=draw.choice(["UniPC", "DPM-Solver++"]), order=draw.choice([1, 2]), shift=2 ** draw.uniform(-3, 3)
    )
    asked = []

    def psnr(spacing):
        asked.append(spacing)
        return (spacing.solver == top.solver and spacing.order == top.order) - abs(math.log(spacing.shift / top.shift))

    found = best_spacing(psnr)
    assert (found.solver, found.order) == (top.solver, top.order) and 0.8 < found.shift / top.shift < 1.25
    assert len(asked) == len(set(asked)) <= 12


@pytest.mark.parametrize("name", ["sd", "sdxl", "flux", "flux_fill", "sd3", "qwen_image"])
def test_a_first_order_solver_at_every_step_is_the_uncached_run(name):
    pipe, call = zoo.build(name)
    study = study_of(pipe, call)
    solver = respaced(pipe.scheduler, study.references[0].record, 8, Spacing(solver="DPM-Solver++", order=1, shift=1))
    assert study.fewer_steps(8, scheduler=solver).psnr > 45


@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_every_pipeline_has_a_baseline_that_costs_what_it_says(name):
    study = study_of(*zoo.build(name))
    trial = study.fewer_steps(4, timed=False)
    plain = study.fewer_steps(4, respace=False, timed=False)
    assert trial.steps == plain.steps == 4 and trial.kind == plain.kind and not trial.notes


def test_the_range_of_thresholds_does_not_depend_on_rounding():
    ranges = {threshold_range([1 - ulps * 2**-24, 0.91]) for ulps in range(-2, 12)}
    assert ranges == {(-7.1, 0.0)}


def test_a_pipeline_that_needs_its_own_scheduler_keeps_it():
    pipe, call = zoo.build("flux")

    def read_shift(pipe, *_):
        assert pipe.scheduler.config.max_shift
        return {}

    study = study_of(pipe, {**call, "callback_on_step_end": read_shift})
    assert study.fewer_steps(4, timed=False).psnr == study.fewer_steps(4, respace=False, timed=False).psnr


def test_a_respaced_baseline_is_kept_in_the_folder(sd, tmp_path):
    trial = study_of(*sd, folder=tmp_path).fewer_steps(3)
    (restored,) = study_of(*sd, folder=tmp_path).prepare().trials
    assert trial.candidate.spacing is not None and (restored.candidate, restored.psnr) == (trial.candidate, trial.psnr)
