"""Steps and branches: every skipped call gets its own branch's output, or is computed."""

import copy

import diffusers as d
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import holdover
import zoo
from conftest import EAGER, cached, render, same, study_of
from holdover import Config, FixedMask
from holdover.study.metrics import psnr


class Branches(d.DiffusionPipeline):
    """Calls a real UNet once for each branch that `active(step)` names, and logs which prompt each answer was for."""

    def __init__(self, unet, scheduler):
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)

    @torch.no_grad()
    def __call__(self, active, outside=False, views=1, second_stream=False, copies=False):
        prompts = torch.randn(4, 1, 6, 16, generator=torch.Generator().manual_seed(0)).unbind()
        latents, log = torch.ones(1, 4, 8, 8), []
        self.scheduler.set_timesteps(8)

        def prompt(branch):
            return prompts[branch].clone() if copies else prompts[branch]

        if second_stream:
            copy.deepcopy(self.scheduler).step(latents, self.scheduler.timesteps[0], latents)
        if outside:
            self.unet(latents, self.scheduler.timesteps[0], prompts[3])
        for step, t in enumerate(self.scheduler.timesteps):
            for _ in range(views):
                outputs = {branch: self.unet(latents, t, prompt(branch)).sample for branch in active(step)}
                log.append({branch: output.clone() for branch, output in outputs.items()})
                velocity = sum(output.mul_(0.5) for output in outputs.values())
                latents = self.scheduler.step(velocity, t, latents).prev_sample
        return log, self.unet(latents, t, prompts[3]).sample, latents, prompts[3]


@pytest.fixture
def branches(sd):
    return Branches(sd[0].unet, sd[0].scheduler)


@pytest.mark.parametrize(("outside", "copies"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize(
    "active",
    [
        lambda step: [0, 1, 2],
        lambda step: [0, 1] if step < 3 else [1],
        lambda step: [1] if step in (1, 2) else [0, 1],
        lambda step: [0, 1, 2] if step % 3 == 0 else [0, 2],
    ],
)
def test_no_branch_gets_anothers_output(branches, active, outside, copies):
    with holdover.attach(branches, Config(steps=FixedMask(mask="RSSSRSSS"))) as cache:
        log, after, latents, prompt = branches(active, outside, copies=copies)
    assert cache.report().denoiser_calls_skipped
    for step, outputs in enumerate(log):
        for branch, output in outputs.items():
            for earlier in log[:step]:
                assert not any(torch.equal(output, other) for b, other in earlier.items() if b != branch)
    if "S" in cache.report().masks[0][1]:
        assert all(torch.equal(log[1][branch], log[0][branch]) for branch in log[1])
    with torch.no_grad():
        assert torch.equal(after, branches.unet(latents, branches.scheduler.timesteps[-1], prompt).sample)


@pytest.mark.parametrize(("options", "why"), [({"views": 2}, "once for each"), ({"second_stream": True}, "a copy")])
def test_loops_that_cannot_be_followed_are_computed_in_full(branches, options, why):
    plain = branches(lambda step: [0], **options)[2]
    with holdover.attach(branches, Config(steps=EAGER)), pytest.warns(UserWarning, match=why):
        assert torch.equal(branches(lambda step: [0], **options)[2], plain)


def test_a_second_scheduler_that_steps_is_seen(sd):
    pipe, call = sd
    pipe.audio_scheduler, step = d.DDIMScheduler(), pipe.scheduler.step
    pipe.audio_scheduler.set_timesteps(8)
    pipe.unet.register_forward_hook(lambda _, args, output: pipe.audio_scheduler.step(output[0], 1, args[0]) and None)
    with pytest.warns(UserWarning, match="also steps its audio_scheduler"):
        assert same(cached(pipe, call, EAGER)[0], render(pipe, call)) and pipe.scheduler.step == step


def test_a_loop_found_out_too_late_is_an_error(branches):
    with (
        holdover.attach(branches, Config(steps=FixedMask.even(1, 8))),
        pytest.raises(RuntimeError, match="once for each"),
    ):
        branches(lambda step: [0], views=2)


def test_a_callbacks_own_denoiser_call_is_computed(sd):
    pipe, call = sd
    seen = []

    def peek(pipe, step, timestep, tensors):
        seen.append(pipe.unet(tensors["latents"], timestep, torch.ones(1, 8, 16)).sample.sum().item())
        return {}

    output, report = cached(pipe, call, EAGER, callback_on_step_end=peek)
    assert len(set(seen)) == 8 and report.masks == ["RRSSRSSR"] and same(output, cached(pipe, call, EAGER)[0])


def test_guidance_that_stops_halfway(sd):
    cutoff = d.callbacks.SDCFGCutoffCallback(cutoff_step_ratio=None, cutoff_step_index=1)
    output, report = cached(*sd, FixedMask(mask="RSSSRSSS"), callback_on_step_end=cutoff)
    assert report.masks == ["RSRSRSSS"] and np.isfinite(output).all()
    assert type(cutoff) is d.callbacks.SDCFGCutoffCallback


def test_img2img_counts_from_the_real_start():
    assert cached(*zoo.build("sd_img2img"), FixedMask(mask="RSRSRSRR"))[1].masks == ["RSRSRSRR"]


def test_inpainting_keeps_its_region():
    pipe, call = zoo.build("sd_inpaint")
    plain = render(pipe, call, output_type="latent")
    for policy in (EAGER, study_of(pipe, call).fit(3)):
        output = cached(pipe, call, policy, output_type="latent")[0]
        assert same(output[..., :4], plain[..., :4]) and not same(output[..., 4:], plain[..., 4:])


def test_the_second_transformer_starts_with_a_computed_step():
    assert cached(*zoo.build("wan22"), FixedMask(mask="RSSS"), num_inference_steps=4)[1].masks == ["RSRS"]


@pytest.mark.parametrize(
    "scheduler",
    [
        d.HeunDiscreteScheduler,
        d.PNDMScheduler,
        d.EulerAncestralDiscreteScheduler,
        d.DDPMScheduler,
        d.LCMScheduler,
        lambda: d.PNDMScheduler(skip_prk_steps=True),
        lambda: d.DPMSolverMultistepScheduler(use_karras_sigmas=True),
    ],
)
def test_other_samplers_give_finite_output_and_an_honest_figure(sd, scheduler):
    pipe, call = sd
    pipe.scheduler = scheduler()
    trial = study_of(pipe, call).tune(steps=5)
    output, report = cached(pipe, call, trial.config, seed=1)
    error = np.mean((np.rint(output * 255.0) - np.rint(render(pipe, call, seed=1) * 255.0)) ** 2)
    assert report.steps_computed == 5 and trial.psnr == pytest.approx(psnr(error), abs=0.01)
    noisy = isinstance(pipe.scheduler, d.EulerAncestralDiscreteScheduler | d.DDPMScheduler | d.LCMScheduler)
    assert any("fresh noise" in note for note in trial.notes) == noisy


def test_a_plan_is_bound_to_where_sdxl_hands_over_to_its_refiner():
    pipe, call = zoo.build("sdxl")
    with pytest.warns(UserWarning, match="denoising_end=0.7"):
        assert cached(pipe, call, study_of(pipe, call).fit(3), denoising_end=0.7)[1].steps_skipped == 0
    call["denoising_end"] = 0.7
    report = cached(pipe, call, study_of(pipe, call).fit(3))[1]
    assert report.steps_computed == 3 and report.steps_skipped and not report.notes


def test_a_plan_for_each_resolution_and_the_nearest_for_the_others():
    pipe, call = zoo.build("flux")
    config = holdover.Study(pipe, [call, {**call, "height": 64, "width": 64}], progress=False).tune(steps=3).config
    assert len(config.steps.plans) == 2
    for height, width, nearest in [(16, 16, 0), (64, 64, 1), (16, 20, 0), (24, 24, 0), (56, 56, 1), (64, 48, 1)]:
        record = cached(pipe, call, config, height=height, width=width)[1].last_call
        assert record.steps_skipped == 5 and record.plans[0].endswith(f"#{nearest}")


def test_a_call_outside_the_tuned_conditions_is_flagged(sd):
    pipe, call = sd
    calls = [{**call, "guidance_scale": scale} for scale in (3.0, 5.0)]
    config = holdover.Study(pipe, calls, progress=False).tune(steps=3).config
    assert not cached(pipe, call, config, guidance_scale=4.0)[1].notes
    with pytest.warns(UserWarning, match="guidance_scale 7.5, tuned on 3.0, 5.0"):
        assert "guidance_scale 7.5" in cached(pipe, call, config)[1].notes[0]


def test_a_plan_gives_way_to_a_callback_that_edits_the_latents(sd):
    plan = study_of(*sd).fit(3)
    assert cached(*sd, plan, callback_on_step_end=lambda pipe, step, t, tensors: tensors)[1].steps_skipped == 5
    with pytest.warns(UserWarning, match="callback changed the latents"):
        report = cached(*sd, plan, callback_on_step_end=lambda p, s, t, tensors: {"latents": tensors["latents"] + 1})[1]
    assert report.steps_skipped == 0


def test_a_plan_reads_nothing_back_and_holds_few_latents(ddim):
    plan = study_of(*ddim).fit(5)
    operations = []

    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.append(str(function))
            return function(*args, **(kwargs or {}))

    run, latent = plan.start(8), torch.randn(1, 3, 8, 8)
    with Log():
        for _ in range(8):
            velocity = run.velocity(latent.sin)
            latent = run.next_latent(latent, latent - velocity, latent)
    assert run.mask.count("R") == 5 and len(run._past) == 3 and len(run.velocities) == 1
    assert operations and not any("local_scalar" in name or "equal" in name for name in operations)


def watch(pipe, step, timestep, tensors):
    return {}


@pytest.mark.parametrize(
    "scheduler",
    [
        d.EulerDiscreteScheduler,
        d.EDMEulerScheduler,
        d.UniPCMultistepScheduler,
        d.DPMSolverSinglestepScheduler,
        d.DEISMultistepScheduler,
        d.PNDMScheduler,
        d.KDPM2DiscreteScheduler,
        lambda: d.DDIMScheduler(clip_sample=False),
    ],
)
def test_an_idle_scheduler_changes_nothing(sd, scheduler):
    pipe, call = sd
    pipe.scheduler = scheduler()
    plan = study_of(pipe, call).fit(4)
    assert not plan.plans[0].needs_solver
    assert same(cached(pipe, call, plan)[0], cached(pipe, call, plan, callback_on_step_end=watch)[0])


def test_a_scheduler_idles_unless_a_callback_needs_it(wan, monkeypatch):
    study, solved = study_of(*wan), []
    short, long, solve = study.fit(3), study.fit(6), d.UniPCMultistepScheduler.convert_model_output
    monkeypatch.setattr(
        d.UniPCMultistepScheduler, "convert_model_output", lambda *a, **k: solved.append(1) or solve(*a, **k)
    )
    for plan, changes, steps in [(short, {}, 1), (short, {"callback_on_step_end": watch}, 8), (long, {}, 1)]:
        solved.clear()
        cached(*wan, plan, **changes)
        assert len(solved) == steps


@pytest.mark.parametrize("scheduler", [d.EulerAncestralDiscreteScheduler, lambda: d.DDIMScheduler(thresholding=True)])
def test_a_plan_keeps_a_solver_that_adds_noise_or_thresholds(sd, scheduler):
    sd[0].scheduler = scheduler()
    assert all("stepped" in mix for mix in study_of(*sd).fit(3).plans[0].mixes)


def test_a_plan_leaves_the_generator_where_faint_noise_would(sd):
    pipe, call = sd
    pipe.scheduler = d.DDIMScheduler(clip_sample=False)
    call["eta"], states = 1e-4, []
    for config in (Config(), Config(steps=study_of(pipe, call).fit(3))):
        with holdover.attach(pipe, config):
            pipe(
                **{k: v for k, v in call.items() if k != "seed"},
                generator=(generator := torch.Generator().manual_seed(0)),
            )
        states.append(generator.get_state())
    assert torch.equal(*states)


@pytest.mark.parametrize(("steps", "draft"), [(2, False), (8, True)])
def test_a_pipeline_that_decodes_the_clean_estimate_keeps_its_solver(sd, steps, draft):
    parts = {"scheduler": d.LCMScheduler(), "unet": zoo.unet(time_cond_proj_dim=8).eval()}
    pipe = d.LatentConsistencyModelPipeline(**sd[0].components | parts, requires_safety_checker=False)
    call = {**sd[1], "num_inference_steps": steps}
    study = study_of(pipe, call)
    plan = study.fit(steps // 2, draft=draft)
    assert study.references[0].trajectories[0].stochastic
    assert same(cached(pipe, call, plan)[0], cached(pipe, call, plan, callback_on_step_end=watch)[0])


def test_distilled_helios():
    pipe, call = zoo.build("helios_pyramid")
    pipe.scheduler = d.HeliosDMDScheduler(stages=2, stage_range=[0, 0.5, 1], gamma=0.33)
    pipe.register_to_config(is_distilled=True)
    call["guidance_scale"] = 1.0
    assert same(cached(pipe, call, Config())[0], render(pipe, call))
    trial = study_of(pipe, call).tune(steps=3)
    output, report = cached(pipe, call, trial.config, seed=1)
    assert report.steps_skipped and same((output[0] * 255).round(), trial.samples[0].output)


@pytest.mark.parametrize("name", ["sd", "wan", "pixart"])
def test_guidance_is_a_term_only_where_there_is_some(name):
    pipe, call = zoo.build(name)
    for path, weight in (getattr(pipe, "unet", None) or pipe.transformer).named_parameters():
        if "attn2.to_v" in path:
            weight.data.mul_(10)  # random weights hardly heed the prompt
    guided, plain = (study_of(pipe, {**call, "guidance_scale": scale}).fit(3) for scale in (5.0, 1.0))
    assert "guidance2" in guided.plans[0].mixes[-1] and "guidance" not in str(plain.plans[0].mixes)
    with pytest.warns(UserWarning, match="other guidance"):
        assert cached(pipe, call, guided, guidance_scale=1.0)[1].steps_computed == 8


def test_a_hand_written_loop_gives_what_the_pipeline_does(wan):
    pipe, call = wan
    plan, noise = study_of(pipe, call).fit(3), torch.randn(render(pipe, call, output_type="latent").shape)
    expected = cached(pipe, call, plan, latents=noise, output_type="latent")[0]

    @torch.no_grad()
    def loop(with_conditional):
        prompts = pipe.encode_prompt(call["prompt"], max_sequence_length=call["max_sequence_length"])
        pipe.scheduler.set_timesteps(8)
        run, x = plan.start(8), noise
        for t in pipe.scheduler.timesteps:
            if run.computes():
                conditional, other = (pipe.transformer(x, t[None], prompt).sample for prompt in prompts)
            velocity = run.velocity(lambda: other + pipe.guidance_scale * (conditional - other))  # noqa: B023
            stepped = pipe.scheduler.step(velocity, t, x).prev_sample
            x = run.next_latent(x, stepped, conditional=conditional if with_conditional else None)
        return x.numpy()

    assert same(loop(True), expected)
    with pytest.raises(holdover.Mismatch, match="needs its `conditional` argument"):
        loop(False)


def test_a_threshold_that_never_fires_is_explained(ddim):
    report = cached(*ddim, holdover.VelocitySkip(thresholds=(0.9999999,), countdowns=(1,)))[1]
    assert "did not exceed the lowest threshold" in report.notes[0]
    assert "no text cross-attention" in report.caches["cross_attention"].reasons[0]


def test_batch_order_does_not_matter(sd):
    pipe, call = sd
    noise = torch.randn(2, 4, 8, 8)
    policy = holdover.VelocitySkip(thresholds=(0.5,), countdowns=(2,))
    ab, report = cached(pipe, call, policy, prompt=["a cat", "the dog runs"], latents=noise)
    ba = cached(pipe, call, policy, prompt=["the dog runs", "a cat"], latents=noise.flip(0))[0]
    assert report.steps_skipped and np.allclose(ab, ba[::-1], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "values"), [("controlnet_conditioning_scale", (0.0, 1.0)), ("guidance_scale", (1.0, 7.0))]
)
def test_scales_still_matter(name, values):
    pipe, call = zoo.build("sd_controlnet")
    with holdover.attach(pipe, Config(steps=EAGER)) as cache:
        low, high = (render(pipe, call, **{name: value}) for value in values)
    assert cache.report().steps_skipped == 8 and np.abs(low - high).max() > 0.01
