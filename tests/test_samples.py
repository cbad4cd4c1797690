"""A study counts only samples that mean something."""

import numpy as np
import pytest
import torch

import holdover
from conftest import EAGER, render, study_of


def flagging(pipe, call, seeds, placeholder=0):
    """Blacks out the pictures of some seeds, as the safety checker does, and whatever comes close to them."""
    banned = [torch.from_numpy(render(pipe, call, seed=seed)[0]).permute(2, 0, 1) * 2 - 1 for seed in seeds]

    def check(images, device, dtype):
        flags = [any((image - each).abs().mean() < 0.05 for each in banned) for image in images]
        images[torch.tensor(flags)] = placeholder
        return images, flags

    pipe.run_safety_checker = check


def test_a_blank_picture_counts_in_no_score_and_no_fit(sd):
    pipe, call = sd
    clean = holdover.Study(pipe, [{**call, "seed": n} for n in (0, 2, 4, 5)], fit=[0], progress=False).tune(steps=3)
    flagging(pipe, call, [1, 3])
    study = study_of(pipe, call, 6, fit=[0, 1])
    with pytest.warns(UserWarning, match="2 blank pictures"):
        trial = study.tune(steps=3)
    assert trial.scores() == clean.scores() and trial.config.steps.plans == clean.config.steps.plans
    assert "2 blank pictures" in repr(trial) and len(study.rows()) == 3
    assert len(study.preview(EAGER, call=1).samples) == 1


def test_a_blank_picture_in_a_batch(sd):
    pipe, call = sd
    flagging(pipe, call, [0, 1])
    study = study_of(pipe, {**call, "num_images_per_prompt": 3})
    with pytest.warns(UserWarning, match="2 blank pictures"):
        trial = study.tune(steps=3)
    assert [sample.within for sample in trial.samples] == [1, 2] and len(trial.scores("ssim")) == 2
    assert trial.psnr < 100 and study.prepare().trials


@pytest.mark.parametrize(("seeds", "cause"), [([0], "Every picture to fit on is blank"), ([1], "No picture is left")])
def test_nothing_but_blank_pictures(sd, seeds, cause):
    flagging(*sd, seeds)
    with pytest.warns(UserWarning, match="1 blank picture"), pytest.raises(ValueError, match=cause):
        study_of(*sd).tune(psnr=50)


def test_a_capped_score_does_not_carry_a_mean(sd):
    pipe, call = sd
    study = study_of(pipe, call, 4, fit=1)
    outputs = [render(pipe, call, seed=seed, num_inference_steps=8 if seed == 1 else 3) for seed in (1, 2, 3)]
    trial = study.add_outputs("Other", outputs, 1.0)
    capped, *rest = trial.scores()
    assert capped == 100 and trial.psnr == pytest.approx(np.mean(rest)) and "leave out 1 sample" in repr(trial)


NOISE = torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(9))
REPEATS = {
    "the same latents": ({"latents": NOISE[:1]}, {"latents": NOISE[:1], "seed": 7}),
    "a default spelled out": ({}, {"guidance_scale": 7.5}),
    "other spacing": ({}, {"prompt": " a red  cat"}),
    "part of a batch": ({"latents": NOISE, "prompt": ["the dog", "a red cat"]}, {"latents": NOISE[1:], "seed": 7}),
}


@pytest.mark.parametrize("case", REPEATS)
def test_a_sample_that_was_fitted_on_is_not_unseen(sd, case):
    pipe, call = sd
    first, repeat = ({**call, **changes} for changes in REPEATS[case])
    fresh = {**call, "seed": 3}
    with pytest.warns(UserWarning, match="1 repeat of a sample"):
        trial = holdover.Study(pipe, [first, repeat, fresh], fit=[0], progress=False).tune(steps=3)
    assert [sample.result.reference.call.seed for sample in trial.samples] == [3]
    with pytest.raises(ValueError, match="fitted on all"):
        holdover.Study(pipe, [fresh, repeat], fit=[0], progress=False).evaluate(trial.config)


def test_the_default_split_covers_the_guidance(sd):
    pipe, call = sd
    calls = [{**call, "seed": seed, "guidance_scale": scale} for seed, scale in enumerate([1.0, 3.0, 5.0, 7.0])]
    study = holdover.Study(pipe, calls, progress=False)
    trial = study.tune(steps=3)
    assert [each.seed for each in study.fit_calls] == [2] and [mask.count("R") for mask in trial.masks] == [8, 3, 3]
    assert trial.psnr == pytest.approx(np.mean(trial.scores()[1:]))
    assert trial.reached and "other guidance" in repr(trial)
    assert holdover.Study(pipe, calls, fit=2, progress=False).tune(steps=3).steps == 3
    with pytest.warns(UserWarning, match="No setting could be measured"):
        trial = holdover.Study(pipe, calls, fit=[0], progress=False).tune(psnr=50)
    assert trial.reached is False and trial.config.tuned is None and "other guidance" in repr(trial)


@pytest.mark.parametrize("flagged", [[1], [1, 2]])
def test_a_placeholder_picture_is_no_success(sd, flagged):
    pipe, call = sd
    flagging(pipe, call, flagged, torch.linspace(-1, 1, 16))
    study = study_of(pipe, call, 1 + len(flagged))
    if len(flagged) > 1:
        with pytest.warns(UserWarning, match="2 blank pictures"), pytest.raises(ValueError, match="No picture is left"):
            study.tune(psnr=30)
    else:
        with pytest.warns(UserWarning, match="No setting"):
            assert study.tune(psnr=60).reached is False
