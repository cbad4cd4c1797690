import contextlib
import logging
import subprocess
import sys
from pathlib import Path

import accelerate
import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import holdover
import zoo
from conftest import EAGER, EVERYTHING, cached, count_calls, render, study_of
from holdover import Config, FixedMask, VelocitySkip
from holdover.study import progress
from holdover.study.look import model_key


def test_references_run_once_and_uncached_even_with_a_cache_attached(sd):
    pipe, call = sd
    plain = render(pipe, call, seed=1)
    with holdover.attach(pipe, Config(steps=EAGER)) as cache:
        study = study_of(pipe, call).prepare()
        ran = count_calls(pipe.unet)
        trial = study.evaluate(Config())
    assert len(ran) == 1 + 8 and cache.report().calls == 0
    assert np.array_equal(trial.samples[0].reference, np.rint(plain * 255))
    assert (trial.psnr, trial.ssim, trial.denoiser_calls) == (100, 1, 8)


@pytest.mark.parametrize("samples", [2, 3])
@pytest.mark.parametrize(("name", "calls_a_step"), [("ddim", 1), ("helios", 4)])
def test_a_fit_costs_k_steps_a_path_and_chooses_one_only_on_three_samples(name, calls_a_step, samples):
    pipe, call = zoo.build(name)
    ran = count_calls(getattr(pipe, "unet", None) or pipe.transformer)
    study = study_of(pipe, call, seeds=4, fit=samples).prepare()
    with study.working():
        ran.clear()
        study.fit(5)
    a_path = 5 * calls_a_step * len(study.fit_calls)
    assert len(ran) == a_path if samples == 2 else a_path < len(ran) <= 4 * a_path


def test_a_plan_beats_its_draft_which_beats_reuse_on_the_calls_that_it_saw(sd):
    study = study_of(*sd)
    draft, plan, plain = study.fit(4, draft=True), study.fit(4), render(*sd)
    mask = FixedMask(mask=cached(*sd, plan)[1].masks[0])
    errors = [np.square(cached(*sd, policy)[0] - plain).mean() for policy in (plan, draft, mask)]
    assert errors[0] < errors[1] < errors[2]
    assert draft.plans[0].computed == plan.plans[0].computed
    assert study.tune(steps=99).psnr == 100


def test_the_split_is_visible_and_settable(sd):
    pipe, call = sd
    single = holdover.Study(pipe, "a red cat")
    assert (len(single.fit_calls), len(single.test_calls)) == (1, 3) and len({c.seed for c in single.calls}) == 4
    assert [c.seed for c in study_of(pipe, call, 6).fit_calls] == [0, 3]
    assert [c.seed for c in study_of(pipe, call, 6, fit=[1, 5]).test_calls] == [0, 2, 3, 4]
    assert "&lt;b&gt;" in holdover.Study(pipe, ["<b>", "a"])._repr_html_()


def test_a_plan_is_never_scored_on_what_it_was_fitted_on(sd):
    plan = study_of(*sd, 3, fit=[0, 1]).fit(3)
    assert [s.result.reference.call.seed for s in study_of(*sd, 3, fit=[0]).evaluate(plan).samples] == [2]
    with pytest.raises(ValueError, match="fitted on all"):
        study_of(*sd, 2).evaluate(plan)


@pytest.mark.parametrize(
    ("calls", "options", "cause"),
    [
        ([], {}, "at least one"),
        ([3], {}, "prompt or a dict"),
        ([{"promt": "a"}], {}, "promt"),
        ([{"prompt": "a", "generator": torch.Generator()}], {}, "seed"),
        ([{"prompt": "a", "seed": 1.5}], {}, "whole number"),
        ([{"prompt": "a", "seed": 1}] * 2, {}, "are the same"),
        (["a", "the"], {"fit": 2}, "leave some"),
        (["a", "the"], {"fit": [7]}, "fit="),
        (["a"], {"metrics": [abs]}, "dict"),
    ],
)
def test_bad_input_fails_before_anything_runs(sd, calls, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        holdover.Study(sd[0], calls, **options)


@pytest.mark.parametrize("target", [{}, {"psnr": 30, "steps": 3}, {"steps": 0}, {"steps": 2.5}, {"psnr": float("nan")}])
def test_bad_targets(sd, target):
    with pytest.raises(ValueError, match=r"psnr|steps"):
        study_of(*sd).tune(**target)


def test_a_psnr_target_finds_the_cheapest_plan(sd):
    study = study_of(*sd, 3)
    target = study.tune(steps=5).psnr - 0.01
    trial = study.tune(psnr=target)
    assert trial.reached and trial.timed and trial.psnr >= target
    assert study.tune(steps=int(trial.steps) - 1).psnr < target
    assert trial.config.tuned.measured["psnr_worst"] == pytest.approx(trial.worst(), abs=0.01)


def test_later_chunks_may_take_fewer_steps():
    pipe, call = zoo.build("helios")
    call |= {"height": 64, "width": 64}
    study = study_of(pipe, call)
    uneven = study.evaluate(study.fit(5, later=2))
    assert [mask.count("R") for mask in cached(pipe, call, uneven.config, num_frames=20)[1].masks] == [5, 2, 2, 2]
    with pytest.warns(UserWarning, match="cannot be sure"):
        found = study.tune(psnr=uneven.psnr - 0.01, max_seeds=0)
    assert found.denoiser_calls <= uneven.denoiser_calls
    assert found.denoiser_calls == min(t.denoiser_calls for t in study.trials if t.psnr >= uneven.psnr - 0.01)


def test_an_unreachable_target_returns_the_best_found(ddim):
    study = study_of(*ddim)
    with pytest.warns(UserWarning, match="No setting tried reached a mean of 99 dB"):
        trial = study.tune(psnr=99)
    assert trial.reached is False and trial.psnr == max(t.psnr for t in study.trials) and "99 dB" in repr(trial)


@pytest.mark.parametrize("target", [{"steps": 5}, {"psnr": 20}])
def test_tuning_thresholds_only(wan, target):
    trial = study_of(*wan).tune(**target, policy=VelocitySkip)
    assert trial.reached and trial.steps < 8 and trial.config.to_vllm_omni()["cache_backend"] == "step_cache"


def test_an_estimate_counts_only_the_solver_steps_taken(wan):
    study = study_of(*wan).prepare()
    reference = study.references[1].record
    rest = reference.seconds - reference.denoiser_seconds - reference.solver_seconds
    assert reference.solver_seconds > 0 and rest > 0
    for trial, solver_steps in [
        (study.evaluate(study.fit(4), timed=False), 1),
        (study.fewer_steps(4, timed=False), 4),
        (study.evaluate(FixedMask.even(4, 8), timed=False), 8),
    ]:
        assert trial.seconds == pytest.approx(
            rest + reference.denoiser_seconds / 2 + reference.solver_seconds * solver_steps / 8
        )


def test_metrics_are_per_sample_and_on_demand(wan):
    shapes = []

    def error(reference, output):
        shapes.append(reference.shape)
        return np.abs(reference - output).mean()

    trial = study_of(*wan, 3, metrics={"error": holdover.Metric(error, higher_is_better=False)}).evaluate(EAGER)
    assert not shapes
    assert trial.worst("error") == max(trial.scores("error")) > 0 and shapes == [(5, 16, 16, 3)] * 2
    assert len(trial.samples[0].psnr_by_frame) == 5 and "too few" in " ".join(trial.notes)


@pytest.mark.parametrize("memory_limit", ["1 GiB", 0])
def test_a_sweep_computes_each_beginning_once_with_the_same_results(sd, memory_limit):
    pipe, call = sd
    masks = ["RRSSRSSR", "RRSSRSRR", "RRSRSSSR", "RRSSRSSS"]
    ran, encoded, decoded = map(count_calls, (pipe.unet, pipe.text_encoder, pipe.vae.decoder))
    study = study_of(pipe, call, memory_limit=memory_limit).prepare()
    with study.working():
        for counter in (ran, encoded, decoded):
            counter.clear()
        trials = list(study.sweep([*(FixedMask(mask=mask) for mask in masks), EAGER]))
    assert len(ran) == len({mask[: i + 1] for mask in masks for i in range(8) if mask[i] == "R"})
    assert (len(encoded), len(decoded)) == (2, 4)
    for trial in trials:
        timed = study.evaluate(trial.config)
        assert np.array_equal(timed.samples[0].output, trial.samples[0].output)
        assert "estimate" in repr(trial) and "estimated_speedup" in trial.config.tuned.measured
        assert "timed" in repr(timed) and timed.denoiser_calls == trial.denoiser_calls


def test_a_redefined_policy_is_run_again(ddim):
    study, steps = study_of(*ddim), []
    for period in (2, 4):

        class Mine(holdover.StepPolicy):
            def computes(self, run, period=period):
                return run.step % period == 0

        steps.append(study.evaluate(Mine()).steps)
    assert steps == [4, 2]


def test_a_folder_resumes_keeps_other_prompts_and_notices_a_new_model(tmp_path):
    def reopen(prompts):
        pipe, _ = zoo.build("sd")
        calls = [{"prompt": prompt, "num_inference_steps": 8} for prompt in prompts]
        return holdover.Study(pipe, calls, folder=tmp_path, progress=False), count_calls(pipe.unet)

    first = reopen(["a cat", "a dog"])[0].tune(steps=3)
    study, ran = reopen(["a cat", "a dog"])
    assert [trial.psnr for trial in study.prepare().trials] == [first.psnr]
    assert study.tune(steps=3).config == first.config and len(ran) == 2  # each method checks one step
    study, ran = reopen(["the cat", "a cat", "a dog"])
    study.prepare()
    assert len(ran) == 1 + 1 + 8  # a check, a warm-up and one reference
    next(tmp_path.glob("reference-*")).write_bytes(b"cut")
    study, ran = reopen(["the cat", "a cat", "a dog"])
    assert study.prepare() and len(ran) == 1 + 1 + 8
    study.pipe.unet.conv_in.weight.data.mul_(2)
    with pytest.warns(UserWarning, match="model.*changed"):
        assert study.evaluate(Config()).psnr == 100 and len(study.trials) == 1


def test_a_study_notices_options_and_reads_offloaded_weights(sd):
    pipe, _ = sd
    before = model_key(pipe)
    accelerate.cpu_offload(pipe.unet, torch.device("cpu"))
    assert model_key(pipe) == before and study_of(*sd).tune(steps=3).steps == 3
    pipe.enable_freeu(0.9, 0.2, 1.2, 1.4)
    assert model_key(pipe) != before


def test_a_study_notices_pipeline_options_and_a_new_shift():
    wan, flux = zoo.build("wan22")[0], zoo.build("flux")[0]
    before = model_key(wan), model_key(flux)
    wan.register_to_config(boundary_ratio=0.5)
    flux.scheduler.set_shift(2.0)
    assert model_key(wan) != before[0] and model_key(flux) != before[1]


def test_a_change_between_two_runs_is_not_filed_under_the_old_model(sd):
    study = study_of(*sd)
    with study.working(), torch.no_grad():
        sd[0].unet.conv_in.weight.mul_(2)
        with pytest.raises(RuntimeError, match="changed while"):
            study.evaluate(EAGER)


def test_a_study_leaves_the_pipeline_as_it_was(wan):
    pipe, call = zoo.build("sd")
    pag = diffusers.StableDiffusionPAGPipeline.from_pipe(pipe, pag_applied_layers="mid")
    plain = render(pipe, call)
    assert study_of(pag, call).tune(steps=3).steps == 3 and np.array_equal(render(pipe, call), plain)
    study_of(*wan).evaluate(Config(projections={"min_weight_bytes": 0, "offload_weights": True}))
    assert not wan[0].transformer.condition_embedder.time_proj._forward_pre_hooks


def test_references_of_an_edited_callback_are_not_resumed(sd, tmp_path):
    pipe, call = sd
    outputs = []
    for scale in (1.0, 0.5):
        call["callback_on_step_end"] = lambda p, s, t, tensors, scale=scale: {"latents": tensors["latents"] * scale}
        with pytest.warns(UserWarning, match="changed") if outputs else contextlib.nullcontext():
            outputs.append(study_of(pipe, call, folder=tmp_path).references[0].output())
    assert not np.array_equal(*outputs)


def test_the_time_limit_keeps_finished_work(sd, monkeypatch):
    pipe, call = sd
    ran = count_calls(pipe.unet)
    monkeypatch.setattr(progress, "now", lambda: len(ran))
    study = study_of(pipe, call, time_limit=12)
    with pytest.raises(TimeoutError, match="12 s"):
        study.prepare()
    assert len(ran) == 13
    assert len(study.references) == 2 and len(ran) == 13 + 1 + 8
    with pytest.warns(UserWarning, match="time limit"):
        assert study.tune(psnr=99, time_limit=6).reached is False


def test_the_cost_is_estimated_after_the_first_reference(ddim, capsys):
    holdover.Study(*ddim).prepare()
    assert "4 references take about" in capsys.readouterr().out


def test_baselines_rows_and_files(wan, tmp_path):
    pipe, call = wan
    study = study_of(pipe, call)
    fewer = study.fewer_steps(4, respace=False)
    other = study.add_outputs("Other tool", [render(pipe, call, seed=1, num_inference_steps=4)], seconds=0.5)
    assert fewer.denoiser_calls == 8 and other.psnr == fewer.psnr and other.seconds == 0.5
    assert [(row["trial"], row["seed"]) for row in study.rows()] == [("Uncached, 4 steps", 1), ("Other tool", 1)]
    with pytest.raises(ValueError, match="shape"):
        study.add_outputs("Wrong", [np.zeros((1, 5, 8, 8, 3))], seconds=1)
    video = Image.open(fewer.save_outputs(tmp_path)[0])
    assert np.array_equal(video.convert("RGB"), fewer.samples[0].output[0]) and video.n_frames > 1
    with pytest.raises(FileExistsError):
        fewer.save_outputs(tmp_path)


@pytest.mark.parametrize("share", [0.3, 1.0])
def test_a_replayed_budget_gives_the_hits_of_a_real_run(wan, share):
    pipe, call = wan
    study = holdover.Study(pipe, [{**call, "prompt": p} for p in ("a cat", "a dog", "the dog")], progress=False)
    workloads = study.workloads(EVERYTHING)
    budgets = {name: int(share * workload.enough) for name, workload in workloads.items()}
    config = Config(**{name: {**getattr(EVERYTHING, name).model_dump(), "budget": b} for name, b in budgets.items()})
    with holdover.attach(pipe, config) as cache:
        for each in study.calls * 2:
            render(pipe, each)
    for name, workload in workloads.items():
        assert cache.report().caches[name].hits == workload.replay(budgets[name]).hits
        assert (
            workload.replay(workload.enough - 1).hits < workload.replay(workload.enough).hits == workload.unlimited.hits
        )


def test_an_exported_file_gives_the_same_result_in_another_process(wan, tmp_path):
    trial = study_of(*wan).tune(steps=3)
    trial.config.save(tmp_path / "tuned.json")
    code = (
        "import sys, numpy, holdover, zoo, conftest\n"
        "output = conftest.cached(*zoo.build('wan'), holdover.Config.load(sys.argv[1]), seed=1)[0]\n"
        "numpy.save(sys.argv[2], output)"
    )
    subprocess.run(
        [sys.executable, "-c", code, tmp_path / "tuned.json", tmp_path / "o"], cwd=Path(__file__).parent, check=True
    )
    assert np.array_equal(np.rint(np.load(tmp_path / "o.npy")[0] * 255), trial.samples[0].output)


def test_a_pipeline_that_cannot_decode_is_refused_at_once(sd):
    sd[0].vae = None
    with pytest.raises(holdover.UnsupportedPipeline, match="no VAE"):
        study_of(*sd)


def test_a_run_of_one_step_has_a_baseline(ddim):
    pipe, call = ddim
    assert study_of(pipe, {**call, "num_inference_steps": 1}).fewer_steps(1).work == 1


def test_a_librarys_warning_is_logged_once_and_not_for_every_run(sd, caplog):
    pipe, call = sd
    study = study_of(pipe, {**call, "prompt": "a red cat " * 60})
    logger = logging.getLogger("diffusers")
    logger.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.WARNING, "diffusers"):
            study.evaluate(holdover.Config())
    finally:
        logger.removeHandler(caplog.handler)
    assert len({id(record) for record in caplog.records if "truncated" in record.getMessage()}) == 1
