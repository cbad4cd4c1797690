"""A denoiser that predicts video and audio together."""

import numpy as np
import pytest
import torch

import holdover
import zoo
from conftest import EAGER, cached, study_of
from holdover.study.sound import spectrograms


@pytest.mark.parametrize("own_scheduler", [True, False])
def test_both_streams_reuse_their_own_last_prediction(own_scheduler):
    pipe, call = zoo.build("ltx2", own_scheduler=own_scheduler)
    call = {**call, "output_type": "latent"}
    with holdover.attach(pipe, holdover.Config(steps=holdover.FixedMask(mask="RSRSRSRS"))) as cache:
        ours = holdover.run(pipe, call)
    report = cache.report()
    assert report.masks == ["RSRSRSRS"] and report.denoiser_calls == report.denoiser_calls_skipped and not report.notes
    a_step = report.denoiser_calls // 4
    seen = []

    def reuse(module, args, output):
        seen.append(output)
        return seen[-1 - a_step] if (len(seen) - 1) // a_step % 2 else output

    pipe.transformer.register_forward_hook(reuse)
    theirs = holdover.run(pipe, call)
    assert torch.equal(ours.frames, theirs.frames) and torch.equal(ours.audio, theirs.audio)


def test_each_stream_is_scored_and_the_worse_decides(tmp_path):
    pipe, call = zoo.build("ltx2")
    study = study_of(pipe, call, folder=tmp_path)
    for policy in (EAGER, holdover.TeaCache(threshold=3)):
        trial = study.evaluate(policy, timed=False)
        streams = trial.samples[0].psnr_by_stream
        assert trial.work < 6 and streams.keys() == {"video", "audio"} and trial.psnr == min(streams.values())
    assert "in the sound" in repr(trial) and trial.rows()[0]["audio_psnr"] == streams["audio"]
    output = holdover.run(pipe, call, seed=1)
    assert study.add_outputs("Same", [output], 1.0).psnr == 100
    output["audio"] = torch.rand_like(output.audio) - 0.5
    noisy = study.add_outputs("Other sound", [output], 1.0)
    assert noisy.samples[0].psnr_by_stream["video"] == 100 and noisy.psnr < 30
    assert study_of(pipe, call, folder=tmp_path).prepare().trials[-1].psnr == noisy.psnr
    assert study.fewer_steps(4, timed=False).work == 4


def test_plans_say_what_to_use_instead(wan):
    pipe, call = zoo.build("ltx2")
    study = study_of(pipe, call)
    with pytest.raises(ValueError, match=r"several streams.*policy=holdover\.TaylorSeer"):
        study.tune(steps=3)
    with pytest.warns(UserWarning, match="several streams"):
        assert not cached(pipe, call, study_of(*wan).fit(3))[1].steps_skipped
    tuner = holdover.Tuner(study).wait(120)
    assert tuner.config.steps == holdover.TaylorSeer()
    tuner.close()


def test_a_spectrogram_ignores_phase_and_not_pitch():
    time = torch.arange(16000) / 16000
    tones = torch.stack(
        [torch.sin(2 * torch.pi * pitch * time + phase) for pitch, phase in [(440, 0), (440, 2), (660, 0)]]
    )
    same, shifted, higher = spectrograms(tones[:, None], 3).astype(float)
    assert same.max() >= 254 and np.square(same - shifted).mean() < np.square(same - higher).mean() / 10


def test_the_audio_schedulers_settings_change_a_pipeline_and_its_last_run_does_not():
    pipe, call = zoo.build("ltx2")
    study = study_of(pipe, call)
    trial = study.evaluate(EAGER, timed=False)
    holdover.run(pipe, call, num_inference_steps=5)
    assert study.stands_by(trial)
    pipe.audio_scheduler.set_shift(7)
    assert not study.stands_by(trial)
