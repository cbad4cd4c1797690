"""`Study.train`: its samples, its time limit, and what it gains."""

import diffusers
import pytest
import torch

import holdover
import zoo
from conftest import count_calls, counting_clock, study_of, trained_trial
from holdover import cli, plots
from holdover.study import progress
from holdover.study.calls import Call
from holdover.study.train import practice, pupil, units
from holdover.study.train.prompts import training_prompts
from test_attach import OFFLOADS


def test_on_trained_weights_it_gains_on_unseen_prompts(small_sd, plain_baseline):
    with counting_clock():
        trial = small_sd.train(3, time_limit=300)
    assert trial.config.steps.is_trained and trial.timed and "Training added" in trial.notes[0]
    assert trial.psnr > small_sd.evaluate(small_sd.fit(3), timed=False).psnr + 1
    line = plots.learning_curve(trial).axes[0].lines[0]
    assert list(line.get_ydata()) == [point.psnr for point in trial.training.curve]

    tuner = holdover.Tuner(small_sd, holdover.FixedMask.even(24, 24)).wait(120)
    tuner.controls["FittedPlan"].steps.value = 3
    tuner.policy.value = "FittedPlan"
    assert tuner.wait(120).trial.policy == trial.policy
    tuner.close()


def test_if_training_does_harm_the_untrained_plan_is_returned(wan, monkeypatch):
    monkeypatch.setattr(pupil, "NOISE", 300)
    study = study_of(*wan)
    with counting_clock():
        trial = study.train(3, time_limit=150)
    assert trial.config.steps == study.fit(3) and trial.timed and "this is the untrained plan" in trial.notes[0]
    with pytest.raises(ValueError, match=r"study\.train"):
        plots.learning_curve(study.evaluate(study.fit(3)))


def test_it_stops_at_its_limit_and_a_higher_one_goes_on(wan, tmp_path):
    pipe, call = wan
    with counting_clock():
        first = study_of(pipe, call, folder=tmp_path).train(3, time_limit=200)
        study = study_of(pipe, call, folder=tmp_path).prepare()
        assert sum("trained" in trial.label for trial in study.trials) == 1
        began = progress.now()
        assert study.train(3, time_limit=200).config == first.config and progress.now() - began <= 3
        longer = study.train(3, time_limit=400).training
    assert 200 <= first.training.seconds <= 212 and 400 <= longer.seconds <= 412
    assert longer.curve[: len(first.training.curve)] == first.training.curve
    assert longer.samples > first.training.samples and longer.curve[-1].seen > first.training.curve[-1].seen


@pytest.mark.parametrize("after", [90, 220])
def test_an_interrupted_training_is_resumed(wan, tmp_path, after):
    pipe, call = wan
    study = study_of(pipe, call, folder=tmp_path)
    study.fit(3)
    with counting_clock():
        with pytest.raises(progress.OutOfTime), study.working(after):
            study.train(3, time_limit=300)
        assert torch.is_grad_enabled() and "bias" not in vars(pipe.transformer.proj_out)
        next(tmp_path.glob("lesson-*")).write_bytes(b"damaged")
        began = progress.now()
        training = study_of(pipe, call, folder=tmp_path).train(3, time_limit=300).training
        assert 300 <= training.seconds <= 312 and progress.now() - began < 300 - after + 50


def test_recomputing_blocks_gives_the_same_plan_and_is_turned_off_again(monkeypatch):
    kept = trained_trial(study_of(*zoo.build("wan")))
    monkeypatch.setattr(practice, "CHECKPOINT_ABOVE", 0)
    pipe, call = zoo.build("wan")
    blocks, steps = count_calls(pipe.transformer.blocks[0].ffn), count_calls(pipe.transformer)
    assert trained_trial(study_of(pipe, call)).config.steps.plans == kept.config.steps.plans
    assert len(blocks) > len(steps) and not pipe.transformer.is_gradient_checkpointing


def test_past_the_limit_on_size_the_widest_parameters_are_left_out(wan, monkeypatch):
    monkeypatch.setattr(units, "MOST_VALUES", 200)
    sizes = trained_trial(study_of(*wan)).config.steps.plans[0].trained.sizes
    assert 176 < sum(sizes.values()) <= 200 and max(sizes.values()) == 24


@pytest.mark.parametrize("change", [OFFLOADS["model"], lambda pipe: pipe.transformer.compile(backend="eager")])
def test_it_trains_under_model_offload_and_compile(wan, change):
    expected = trained_trial(study_of(*zoo.build("wan"))).config.steps.plans[0].trained
    change(wan[0])
    assert trained_trial(study_of(*wan)).config.steps.plans[0].trained == expected


def test_a_callback_sees_no_gradients(sd):
    pipe, call = sd
    seen = set()

    def preview(pipe, step, timestep, tensors):
        seen.add(torch.is_grad_enabled() or tensors["latents"].requires_grad)
        return {}

    trial = trained_trial(study_of(pipe, {**call, "callback_on_step_end": preview}))
    assert seen == {False} and trial.policy.plans[0].trained.offsets(torch.device("cpu")).any()


def test_it_trains_in_bfloat16():
    trained = trained_trial(study_of(*zoo.build("flux", torch.bfloat16))).config.steps.plans[0].trained
    assert trained.offsets(torch.device("cpu")).any(1).all()


def test_no_test_prompt_is_trained_on_and_a_stock_is_used_if_the_model_knows_its_words(sd):
    pipe, _ = sd
    fit = [Call.parse(prompt) for prompt in ("a red cat", "the blue dog")]
    test = [Call.parse("A red  dog")]
    prompts = set(training_prompts(pipe, fit, test, None))
    assert "a blue cat" in prompts and "a red dog" not in prompts and len(prompts) == 7
    assert training_prompts(pipe, fit, test, ["a red dog", "green"]) == ["a red cat", "the blue dog", "green"]
    pipe.tokenizer = zoo.t.ByT5Tokenizer()
    assert len(set(training_prompts(pipe, fit, test, None))) > 900


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"time_limit": 0}, ValueError, "positive number of seconds"),
        ({"time_limit": None}, ValueError, "positive number of seconds"),
        ({"prompts": "a cat"}, TypeError, "list of strings"),
        ({"steps": 0}, ValueError, "steps"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(sd, options, error, words):
    ran = count_calls(sd[0].unet)
    with pytest.raises(error, match=words):
        study_of(*sd).train(**{"steps": 3} | options)
    assert not ran


def test_what_cannot_be_trained_says_why(sd, wan, ddim):
    with pytest.raises(ValueError, match="skips steps"):
        study_of(*sd).train(8)
    with pytest.raises(ValueError, match='calls that have a "prompt"'):
        study_of(*ddim).train(3, prompts=["a cat"])
    sd[0].scheduler = diffusers.EulerAncestralDiscreteScheduler()
    with pytest.raises(ValueError, match="deterministic solver"):
        study_of(*sd).train(3)
    OFFLOADS["group"](wan[0])
    with pytest.raises(ValueError, match="model offload or none"):
        study_of(*wan).train(3)


def test_the_command_trains(ddim, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ddim[0].save_pretrained("model")
    job = ["tune", "model", "--set", "num_inference_steps=8", "--train", "0.01"]
    assert cli.main([*job, "--psnr", "30"]) == 1 and "--train needs --steps" in capsys.readouterr().err
    assert cli.main([*job, "--steps", "3"]) == 0 and "new samples" in capsys.readouterr().out
    assert holdover.Config.load("tuned.json").steps.counts == (3, 3)
