"""A study notices any change to its pipeline, and scores what `attach` runs."""

import logging
import math
import random
import time
import weakref

import diffusers as d
import numpy as np
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from diffusers.pipelines.stable_diffusion import pipeline_stable_diffusion

import holdover
import quantizers
import zoo
from conftest import EAGER, cached, count_calls, render, study_of
from holdover import Config, FixedMask

CHANGED = "changed, so references are computed afresh"
GAIN = 1.0
PERIOD = 2


def pixels(output):
    return np.rint(output.clip(0, 1) * 255).astype(np.uint8)


def assert_noticed(study):
    with pytest.warns(UserWarning, match=CHANGED):
        trial = study.evaluate(Config())
    assert trial.psnr == 100 and study.trials == [trial]
    assert np.array_equal(trial.samples[0].reference, pixels(render(study.pipe, study.test_calls[0])))


def scale_output(module, args, output):
    return output * GAIN


def at_one_step(module, args, output):
    return (output[0] * GAIN,) if int(args[1]) == 626 else None


def double(module, args, output):
    return output * 2


CHANGES = {
    "a hook in the denoiser": lambda pipe, patch: pipe.unet.conv_in.register_forward_hook(double),
    "a hook in the decoder": lambda pipe, patch: pipe.vae.decoder.register_forward_hook(double),
    "a wrapper": lambda pipe, patch: setattr(pipe.vae.decoder, "forward", lambda z: z[:, :3].repeat(1, 1, 2, 2)),
    "a patch on a class": lambda pipe, patch: patch.setattr(
        type(pipe.image_processor), "denormalize", staticmethod(torch.abs)
    ),
    "a patch on a helper": lambda pipe, patch: patch.setattr(
        pipeline_stable_diffusion,
        "randn_tensor",
        lambda shape, generator, **_: torch.randn(shape, generator=generator) / 2,
    ),
    "a patch that no look sees": lambda pipe, patch: patch.setattr(math, "log", math.log2),
    "the noise table": lambda pipe, patch: pipe.scheduler.alphas_cumprod[:300].mul_(0.9),
    "the tokenizer": lambda pipe, patch: setattr(pipe.tokenizer, "padding_side", "left"),
    "the image processor": lambda pipe, patch: patch.setattr(
        pipe.image_processor, "pt_to_numpy", lambda x: x.permute(0, 3, 2, 1).numpy()
    ),
    "a write through data": lambda pipe, patch: pipe.vae.decoder.conv_out.bias.data.add_(0.2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_prepare(sd, change, monkeypatch):
    study = study_of(*sd)
    study.evaluate(Config())
    CHANGES[change](sd[0], monkeypatch)
    assert_noticed(study)


@pytest.mark.parametrize("place", ["decoder", "one step"])
def test_a_change_of_what_a_hook_reads(sd, place, monkeypatch):
    pipe, call = sd
    if place == "decoder":
        pipe.vae.decoder.register_forward_hook(scale_output)
    else:
        pipe.unet.register_forward_hook(at_one_step)
    study = study_of(pipe, call).prepare()
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert_noticed(study)


@pytest.mark.parametrize(
    "change",
    [
        lambda pipe: setattr(pipe, "guider", pipe.guider.new(guidance_scale=9)),
        lambda pipe: setattr(pipe, "guider", pipe.guider.new(adaptive_projected_guidance_start_step=6)),
        lambda pipe: pipe.guider.disable(),
    ],
)
def test_a_change_of_guider(change):
    pipe, call = zoo.build("hunyuan_image")
    study = study_of(pipe, call).prepare()
    change(pipe)
    assert_noticed(study)


def test_other_perturbed_layers(sd):
    pag = d.StableDiffusionPAGPipeline.from_pipe(sd[0], pag_applied_layers="mid")
    study = study_of(pag, sd[1]).prepare()
    pag.set_pag_applied_layers("down")
    assert_noticed(study)


@pytest.mark.parametrize("quantizer", quantizers.ALL)
def test_two_quantized_checkpoints_share_a_folder(quantizer, tmp_path):
    def study_with(gain):
        pipe, call = zoo.build("sd")
        attention = pipe.vae.decoder.mid_block.attentions[0]  # which the first step does not reach
        attention.to_v.weight.data.mul_(gain)
        quantizer(attention)
        return study_of(pipe, call, folder=tmp_path)

    first = study_with(1).evaluate(EAGER)
    assert_noticed(study_with(-3))
    again = study_with(1)
    ran = count_calls(again.pipe.unet)
    assert [trial.scores() for trial in again.prepare().trials] == [first.scores()] and len(ran) <= 3


@pytest.mark.parametrize("name", ["sd", "helios_pyramid", "qwen_image", "sd_inpaint", "z_image", "hunyuan_image"])
def test_an_unchanged_pipeline_costs_one_step_to_check(name, tmp_path):
    pipe, call = zoo.build(name)
    study = study_of(pipe, call, folder=tmp_path).prepare()
    render(pipe, call, seed=5)
    for each in (study, study_of(zoo.build(name)[0], call, folder=tmp_path)):
        ran = count_calls(getattr(each.pipe, "unet", None) or each.pipe.transformer)
        each.prepare()
        assert 1 <= len(ran) <= 2  # the guidance branches


def test_a_harmless_change_keeps_the_trials(sd):
    pipe, call = sd
    study, seen = study_of(pipe, call, 4), []
    trial = study.evaluate(EAGER)
    pipe.unet.register_forward_pre_hook(lambda *_: seen.append(1))
    assert study.evaluate(EAGER) is trial and len(seen) == 3 + 8 + 3  # one in part and whole, and the others begun
    assert study.evaluate(EAGER) is trial and len(seen) == 3 + 8 + 3 + 3


def test_references_are_kept_under_group_offload_to_disk(wan, tmp_path):
    pipe, call = wan
    apply_group_offloading(
        pipe.transformer, torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=str(tmp_path)
    )
    study = study_of(pipe, call)
    trial = study.evaluate(EAGER)
    ran = count_calls(pipe.transformer)
    assert study.evaluate(EAGER) is trial and len(ran) == 2


def test_a_pipeline_that_does_not_repeat_itself_keeps_its_references(sd):
    pipe, call = sd
    pipe.unet.conv_in.register_forward_hook(lambda module, args, output: output + 1e-3 * torch.randn_like(output))
    study = study_of(pipe, call)
    trial = study.evaluate(EAGER)
    assert study.evaluate(EAGER) is trial and "global random generator" in " ".join(trial.notes)


def test_a_change_in_the_middle_of_the_work_is_not_filed(sd):
    pipe, call = sd
    study = study_of(pipe, call)
    with study.working(), pytest.raises(RuntimeError, match="changed while"):
        pipe.vae.decoder.register_forward_hook(double)
        study.evaluate(EAGER)
    assert not study.trials


def test_a_policy_sees_the_pipeline_that_runs(wan):
    pipe, call = wan

    class Peeking(holdover.StepPolicy):
        def computes(self, run):
            return bool(pipe.scheduler.sigmas[run.step] > 0.8) or pipe.scheduler.step_index == 6

    trial = study_of(pipe, call).evaluate(Peeking(), timed=False)
    output, report = cached(pipe, call, trial.config, seed=1)
    assert trial.masks == report.masks == ["RRRRSSRS"]
    assert np.array_equal(trial.samples[0].output, pixels(output[0]))


def is_due(step):
    return step % PERIOD == 0


def test_an_edited_helper_gives_a_new_result_and_outdates_the_old(ddim, monkeypatch):
    class Helped(holdover.StepPolicy):
        def computes(self, run):
            return is_due(run.step)

    study = study_of(*ddim)
    first = study.evaluate(Helped())
    assert study.evaluate(Helped(), timed=False) is first
    monkeypatch.setitem(globals(), "PERIOD", 4)
    assert study.evaluate(Helped()).steps == 2
    assert [(trial.steps, trial.outdated) for trial in study.trials] == [(4, True), (2, False)]
    with pytest.raises(ValueError, match="older code"):
        study.trials[0].config.to_json()


def with_freeu(first, last):
    def callback(pipe, step, timestep, tensors):
        if step == first:
            pipe.enable_freeu(0.5, 0.2, 1.6, 1.8)
        if step == last:
            pipe.disable_freeu()
        return {}

    return callback


def test_a_callback_that_changes_the_model_shares_no_work(sd):
    pipe, call = sd
    calls = [call, {**call, "callback_on_step_end": with_freeu(2, 7)}]
    study = holdover.Study(pipe, calls, progress=False)
    study.fit(8 - 1)
    assert [trial.psnr for trial in study.sweep([FixedMask(mask="R" * 8)])] == [100]


def test_a_callback_that_leaves_its_change_behind(sd):
    pipe, call = sd
    study = holdover.Study(
        pipe, [call, {**call, "seed": 1, "callback_on_step_end": with_freeu(2, None)}], progress=False
    )
    assert_noticed(study)


def random_callback(rng):
    step, gain = rng.randrange(7), rng.uniform(0.8, 1.2)

    def edit(name):
        return lambda pipe, at, t, tensors: {name: tensors[name] * gain} if at == step else {}

    def guide(pipe, at, t, tensors):
        pipe._guidance_scale *= gain
        return {}

    return rng.choice([None, None, with_freeu(step, 7), edit("latents"), edit("prompt_embeds"), guide])


class Echo(holdover.StepPolicy):
    level: float = 0.0

    def computes(self, run):
        return float(run.velocities[-1].flatten()[run.step]) > self.level

    def predict(self, run):
        return run.velocities[-1] * 0.99


def random_policy(rng, plan):
    mask = "R" + "".join(rng.choices("RS", k=7))
    skip = holdover.VelocitySkip(
        thresholds=[rng.random()], countdowns=[rng.randint(1, 3)], extrapolate=rng.random() < 0.5
    )
    return rng.choice([FixedMask(mask=mask), FixedMask(mask=mask), skip, Echo(level=rng.uniform(-0.3, 0.3)), plan])


@pytest.mark.filterwarnings("ignore:Holdover. (A callback changed|Outside)")
@pytest.mark.parametrize("seed", range(6))
def test_untimed_and_timed_scores_are_those_of_attach(sd, seed):
    pipe, call = sd
    rng = random.Random(seed)
    call["callback_on_step_end_tensor_inputs"] = ["latents", "prompt_embeds"]
    calls = [{**call, "seed": n, "callback_on_step_end": random_callback(rng) if n else None} for n in range(4)]
    study = holdover.Study(pipe, calls, fit=[0], progress=False, memory_limit=rng.choice([0, 2**30]))
    plan = study.fit(rng.randint(2, 6))
    for untimed in list(study.sweep(random_policy(rng, plan) for _ in range(5))):
        timed = study.evaluate(untimed.config)
        assert (untimed.scores(), untimed.masks) == (timed.scores(), timed.masks)
        for sample in untimed.samples:
            assert np.array_equal(sample.output, pixels(cached(pipe, sample.result.reference.call, timed.config)[0]))


def test_a_loop_that_cannot_be_followed_is_refused_after_one_reference():
    pipe, call = zoo.build("chrono_edit")
    ran = count_calls(pipe.vae.decoder.conv_in)
    render(pipe, call)
    a_call = len(ran)
    for policy in (holdover.FittedPlan, holdover.VelocitySkip):
        ran.clear()
        with pytest.raises(ValueError, match="No step of this pipeline can be skipped"):
            study_of(pipe, call, 10).tune(psnr=30, policy=policy)
        assert len(ran) == 2 * a_call  # and its warm-up


@pytest.mark.parametrize("name", ["pipe", "calls", "fit_calls", "test_calls", "metrics"])
def test_what_a_study_cannot_follow_cannot_be_assigned(sd, name):
    with pytest.raises(AttributeError, match=name):
        setattr(study_of(*sd), name, None)


@pytest.mark.parametrize("change", ["truncation", "a hook on one word"])
def test_a_change_that_spares_the_first_prompt(sd, change):
    pipe, call = sd
    prompts = ["a red cat", "the green dog runs a red cat sits the blue cat runs"]
    study = holdover.Study(pipe, [{**call, "prompt": prompt} for prompt in prompts], progress=False).prepare()
    if change == "truncation":
        pipe.tokenizer.truncation_side = "left"
    else:
        dog = zoo.WORDS.index("dog")
        embedding = pipe.text_encoder.get_input_embeddings()
        embedding.register_forward_hook(lambda _, args, output: output * torch.where(args[0] == dog, -3, 1)[..., None])
    assert_noticed(study)


class Counting(d.models.attention_processor.AttnProcessor2_0):
    def __init__(self):
        self.calls = 0

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
        self.calls += 1
        return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask)


class Watching(torch.nn.Module):
    def forward(self, module, args, output):
        return None


def holding(value):
    return lambda pipe: pipe.unet.register_forward_pre_hook(lambda *_: (value, None)[1])


def trace_a_layer(pipe):
    pipe.vae.post_quant_conv = torch.fx.symbolic_trace(pipe.vae.post_quant_conv)


INSTRUMENTS = {
    "a counter": lambda pipe: pipe.unet.set_attn_processor(Counting()),
    "a clock": lambda pipe: pipe.unet.register_forward_pre_hook(lambda unet, _: setattr(unet, "began", time.time())),
    "a module as a hook": lambda pipe: pipe.unet.register_forward_hook(Watching()),
    "a traced layer": trace_a_layer,
    "a dead proxy": holding(weakref.proxy(Watching())),
    "a logger": holding(logging.getLogger("mine")),
}


@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_instruments_that_change_nothing(instrument):
    pipe, call = zoo.build("sd_img2img")
    expected = study_of(pipe, call).tune(steps=3).scores()
    INSTRUMENTS[instrument](pipe)
    study = study_of(pipe, call)
    trial = study.tune(steps=3)
    ran = count_calls(pipe.unet)
    assert trial.scores() == expected
    assert study.tune(steps=3).seconds == trial.seconds
    assert len(ran) == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scheduler_that_edits_its_own_config(sd):
    pipe, call = sd
    pipe.scheduler = d.DPMSolverSinglestepScheduler()
    study = study_of(pipe, call)
    trial = study.evaluate(EAGER)
    render(pipe, call)
    assert pipe.scheduler.config.lower_order_final and study.evaluate(EAGER) is trial


def test_a_policy_that_changes_the_model_shares_no_work(sd):
    pipe, call = sd
    callback = with_freeu(3, 7)

    class Meddling(holdover.StepPolicy):
        def computes(self, run):
            return not callback(pipe, run.step, None, {})

    study = study_of(pipe, call)
    study.evaluate(FixedMask(mask="R" * 8), timed=False)
    assert study.evaluate(Meddling(), timed=False).psnr == study.evaluate(Meddling()).psnr < 60


def test_a_policy_that_cannot_reach_the_model_shares_work(sd):
    study = study_of(*sd)
    study.evaluate(Echo(), timed=False)
    ran = count_calls(sd[0].unet)
    assert study.evaluate(Echo(), timed=False).steps > 1 and len(ran) == 1  # the check
