"""What only a GPU can show."""

import warnings

import pytest
import torch

import holdover
import zoo
from conftest import EAGER, EVERYTHING, cached, count_calls, render, same, study_of, trained_trial
from holdover.exact import checksums as reading
from holdover.steps.estimate import Trail
from test_load import saved
from test_prefix import check, encoding, prefix, prompts

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
    pytest.mark.filterwarnings("default", "error:Holdover"),  # the libraries' own vary with the GPU
]


def on_gpu(name, dtype=torch.float32):
    pipe, call = zoo.build(name, dtype)
    return pipe.to("cuda"), {key: value.cuda() if torch.is_tensor(value) else value for key, value in call.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["helios", "sana", "flux", "qwen_image", "modular_wan"])
def test_exact_caches_are_bit_identical(name, dtype):
    pipe, call = on_gpu(name, dtype)
    call["output_type"] = "pt" if name == "modular_wan" else "latent"  # its blocks always decode
    plain = render(pipe, call)
    with holdover.attach(pipe, EVERYTHING) as cache:
        assert all(same(render(pipe, call), plain) for _ in range(2))
    assert cache.report().caches["projections"].hits


@pytest.mark.parametrize("name", ["helios", "flux", "sd"])
def test_block_policies_are_calibrated_counted_and_mapped(name):
    pipe, call = on_gpu(name, torch.bfloat16)
    study = study_of(pipe, call)
    for policy in (holdover.TeaCache(threshold=1), holdover.TaylorSeer(forecast="layers")):
        trial = study.evaluate(policy)
        assert trial.work < 8 and cached(pipe, call, trial.config, seed=1)[1].masks == trial.masks
    assert (study.change_map().output[:, 1:8] > 0).all()


def test_a_checksum_is_the_same_on_both_devices():
    weight = torch.randn(300, 301).bfloat16()
    assert reading.checksums([weight], portable=True) == reading.checksums([weight.cuda()], portable=True)


def test_a_study_reproduces_under_model_offload():
    pipe, call = zoo.build("wan")
    pipe.enable_model_cpu_offload()
    trial = study_of(pipe, call).tune(steps=3)
    assert same((cached(pipe, call, trial.config, seed=1)[0][0] * 255).round(), trial.samples[0].output)


@pytest.mark.parametrize("name", ["wan", "flux"])
def test_a_plan_is_trained_with_recomputed_blocks_and_runs_offloaded(name, monkeypatch):
    monkeypatch.setattr("holdover.study.train.practice.CHECKPOINT_ABOVE", 0)
    pipe, call = on_gpu(name, torch.bfloat16)
    config = trained_trial(study_of(pipe, call)).config
    expected = cached(pipe, call, config, output_type="latent")[0]
    pipe.enable_sequential_cpu_offload()
    output, report = cached(pipe, call, config, output_type="latent")
    assert same(output, expected) and not report.notes


def test_a_plans_waits_do_not_grow_with_its_steps():
    pipe, call = on_gpu("flux")
    counts = []
    for steps in (8, 16):
        call["num_inference_steps"] = steps
        config = holdover.Config(steps=study_of(pipe, call).fit(3))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                cached(pipe, call, config, output_type="latent")
            finally:
                torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("synchroniz" in str(warning.message) for warning in caught))
    assert counts[1] <= counts[0]


@pytest.mark.parametrize("name", ["sd", "sdxl", "flux", "wan", "sd_inpaint"])
def test_a_plan_on_another_schedule_gives_the_same_with_and_without_its_idle_passes(name):
    pipe, call = on_gpu(name)
    config = holdover.Config(steps=study_of(pipe, call).fit(3), on_mismatch="error")
    output, report = cached(pipe, call, config, num_inference_steps=21)
    watched = cached(pipe, call, config, num_inference_steps=21, callback_on_step_end=lambda *_: {})[0]
    assert report.steps_computed == 3 and same(output, watched)


def test_a_trail_is_kept_without_waiting():
    trail, latent = Trail(), torch.randn(2, 4, 128, 128, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        trail.add(latent, latent.sin())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trail.surprises().shape == (2, 1)


def test_cuda_graphs_do_not_overwrite_a_reused_output():
    pipe, call = on_gpu("sd")
    expected = cached(pipe, call, EAGER)[0]
    pipe.unet.compile(backend="cudagraphs")
    for _ in range(2):
        assert abs(cached(pipe, call, EAGER)[0] - expected).max() < 1e-2


def test_projection_weights_leave_the_gpu_and_come_back():
    pipe, call = on_gpu("qwen_image")
    plain, weight = render(pipe, call), pipe.transformer.transformer_blocks[0].img_mod[1].weight
    with holdover.attach(pipe, holdover.Config(projections={"min_weight_bytes": 0, "offload_weights": True})) as cache:
        render(pipe, call)
        assert weight.is_cpu and same(render(pipe, call), plain)
        assert all(access.hits for access in cache.trace("projections"))
        shorter = render(pipe, call, num_inference_steps=5)
    assert weight.is_cuda and same(shorter, render(pipe, call, num_inference_steps=5))


def test_offloaded_weights_are_read_again_only_after_a_write(monkeypatch):
    pipe, call = on_gpu("qwen_image")
    weight, summary, read = pipe.transformer.transformer_blocks[0].img_mod[1].weight, reading._summary, []
    monkeypatch.setattr(reading, "_summary", lambda each: read.append(each.device.type) or summary(each))
    with holdover.attach(pipe, holdover.Config(projections={"min_weight_bytes": 0, "offload_weights": True})):
        before = render(pipe, call)
        assert same(render(pipe, call), before) and weight.is_cpu and "cpu" not in read
        weight.data.mul_(2)
        after = render(pipe, call)
    assert not same(after, before) and same(after, render(pipe, call))


@pytest.mark.parametrize("name", ["helios", "sana", "flux", "qwen_image", "wan", "sd", "modular_flux"])
def test_a_plan_is_fitted_and_reproduced_in_bfloat16(name):
    pipe, call = on_gpu(name, torch.bfloat16)
    trial = study_of(pipe, call).tune(steps=3)
    output, report = cached(pipe, call, trial.config, seed=1)
    assert report.steps_skipped and same((output * 255).round().ravel(), trial.samples[0].output.ravel())


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_blocks_load_on_a_side_stream(tier, tmp_path):
    pipe = encoding().to("cuda")
    settings = {"host_budget": 0, "disk": str(tmp_path)} if tier == "disk" else {}
    with holdover.attach(pipe, prefix(budget=0, **settings)) as cache:
        for ending in ([5], [6, 7]):
            check(pipe, {k: v.cuda() if torch.is_tensor(v) else v for k, v in prompts(ending).items()})
    assert cache.report().caches["prefix"].extra["hits_by_tier"] == {tier: 5}


def test_a_plan_knows_its_model_on_either_device_and_under_offload():
    pipe, call = zoo.build("qwen_image")
    config = study_of(pipe, call).tune(steps=3).config
    offloading = config.replace(on_mismatch="error", projections={"min_weight_bytes": 0, "offload_weights": True})
    with holdover.attach(pipe.to("cuda"), offloading) as cache:
        render(pipe, call)
        render(pipe, call)
    pipe.enable_model_cpu_offload()
    report = cached(pipe, call, offloading)[1]
    assert cache.report().steps_skipped == 10 and report.steps_skipped == 5
    assert report.caches["encoders"].entries and not report.caches["encoders"].reasons


@pytest.mark.parametrize("offload", [False, True])
def test_a_study_checks_one_step_and_notices_a_hook(offload):
    pipe, call = on_gpu("sd")
    if offload:
        pipe.enable_model_cpu_offload()
    study = study_of(pipe, call).prepare()
    ran = count_calls(pipe.unet)
    assert study.prepare() and len(ran) == 1
    pipe.vae.decoder.register_forward_hook(lambda module, args, output: output * 2)
    with pytest.warns(UserWarning, match="changed"):
        assert study.evaluate(holdover.Config()).psnr == 100


def test_the_demo_can_be_offloaded():
    pipe, calls = holdover.load("demo", offload=True, num_inference_steps=4)
    assert pipe.transformer.device.type == "cpu" and pipe._execution_device.type == "cuda"
    assert same(cached(pipe, calls[0], EVERYTHING)[0], render(pipe, calls[0]))


@pytest.mark.parametrize(
    "options", [{}, {"device_map": "cuda"}, {"device_map": "balanced"}, {"offload": True}], ids=str
)
def test_a_loaded_checkpoint_has_its_dtypes_and_is_tuned(options, tmp_path):
    small = saved("wan", tmp_path)
    pipe, calls = holdover.load(tmp_path, quiet=True, **options, **small)
    assert (pipe.transformer.dtype, pipe.vae.dtype) == (torch.bfloat16, torch.float32)
    assert pipe._execution_device.type == "cuda"
    study = holdover.Study(pipe, calls[:2], progress=False)
    trial = study.tune(steps=3)
    output, report = cached(pipe, study.test_calls[0], trial.config)
    assert report.steps_skipped and same((output[0] * 255).round(), trial.samples[0].output)


def test_the_tuners_thread_gives_what_its_exports_give(export):
    pipe, call = on_gpu("wan", torch.bfloat16)
    tuner = holdover.Tuner(study_of(pipe, call)).wait(120)
    output, report = cached(pipe, call, tuner.config, seed=1)
    assert report.steps_skipped and same((output[0] * 255).round(), tuner.trial.samples[0].output)
    exported = export(tuner.config)
    tuner.close()
    with exported.apply(pipe):
        assert same(render(pipe, call, seed=1), output)
