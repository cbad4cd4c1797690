"""A trained plan at work: it gives what the study scored, leaves the model alone, and knows when to run untrained."""

import base64
import copy
import json

import numpy as np
import peft
import pytest
import torch

import holdover
import zoo
from conftest import EVERYTHING, cached, render, same, study_of, trained_trial
from holdover.steps.offsets import Trained
from holdover.study.look import model_key
from test_attach import OFFLOADS
from test_contract import state


def untrained(config):
    plans = tuple(plan.model_copy(update={"trained": None}) for plan in config.steps.plans)
    return holdover.Config(steps=config.steps.model_copy(update={"plans": plans, "checksum": ""}))


@pytest.fixture(scope="module")
def configs():
    return {name: trained_trial(study_of(*zoo.build(name))).config for name in ("wan", "sd", "flux")}


@pytest.mark.parametrize("name", [name for name in zoo.BUILDERS if name != "cogvideox"])  # whose sampler adds noise
def test_every_pipeline_trains_and_reproduces_its_score(name, tmp_path):
    pipe, call = zoo.build(name)
    render(pipe, call)
    before = (model_key(pipe), state(pipe))
    trial = trained_trial(study_of(pipe, call))
    trial.config.save(tmp_path / "trained.json")
    config = holdover.Config.load(tmp_path / "trained.json")
    assert config == trial.config and config.version == 4
    output, report = cached(pipe, call, EVERYTHING.replace(steps=config.steps), seed=1)
    assert np.array_equal(np.rint(output * 255).ravel(), trial.samples[0].output.ravel()) and not report.notes
    assert not same(output, cached(pipe, call, untrained(config), seed=1)[0])
    for plan in config.steps.plans:
        is_exact = plan.computed[1] == 1  # a jump of one step may leave nothing to learn
        assert plan.trained.opens == (call.get("strength", 1) == 1) or is_exact
        assert plan.trained.offsets(torch.device("cpu"))[-1].any()
    assert (model_key(pipe), state(pipe)) == before
    assert not any(
        weight.grad is not None for part in pipe.components.values() for weight in getattr(part, "parameters", tuple)()
    )


@pytest.mark.parametrize("kind", OFFLOADS)
def test_it_runs_under_any_offload(wan, configs, kind):
    pipe, call = wan
    expected = cached(pipe, call, configs["wan"])[0]
    OFFLOADS[kind](pipe)
    plain = render(pipe, call)
    flags = [weight.requires_grad for weight in pipe.transformer.parameters()]
    assert same(cached(pipe, call, configs["wan"])[0], expected) and same(render(pipe, call), plain)
    assert flags == [weight.requires_grad for weight in pipe.transformer.parameters()]


@pytest.mark.parametrize("how", ["wrapper", "in place", "blocks"])
def test_a_model_that_was_compiled_without_the_offsets_sees_them(wan, configs, how):
    pipe, call = wan
    expected, graphs = cached(pipe, call, configs["wan"])[0], []
    options = {"backend": lambda graph, inputs: graphs.append(graph) or graph.forward, "fullgraph": True}
    torch.compiler.reset()
    if how == "wrapper":
        pipe.transformer = torch.compile(pipe.transformer, **options)
    else:
        (pipe.transformer.compile if how == "in place" else pipe.transformer.compile_repeated_blocks)(**options)
    plain = render(pipe, call)
    assert same(cached(pipe, call, configs["wan"])[0], expected)
    assert same(cached(pipe, call, configs["wan"])[0], expected) and len(graphs) == 2
    assert same(cached(pipe, call, holdover.Config())[0], plain)


def idle_adapter(pipe):
    pipe.transformer.add_adapter(peft.LoraConfig(r=2, target_modules=["proj_out"], init_lora_weights=False))
    pipe.transformer.disable_adapters()


@pytest.mark.parametrize("change", [idle_adapter, lambda pipe: pipe.transformer.fuse_qkv_projections()])
def test_the_same_weights_in_another_form_keep_their_offsets(wan, configs, change):
    pipe, call = wan
    expected = cached(pipe, call, configs["wan"])[0]
    change(pipe)
    output, report = cached(pipe, call, configs["wan"])
    assert np.allclose(output, expected, atol=1e-4) and not report.notes


@pytest.mark.parametrize("name", ["sd", "flux"])
def test_other_step_counts_give_the_trained_picture(configs, name):
    pipe, call = zoo.build(name)
    output, report = cached(pipe, call, configs[name], num_inference_steps=12)
    assert np.allclose(output, cached(pipe, call, configs[name])[0], atol=2e-3) and not report.notes


def test_on_other_weights_it_is_the_untrained_plan_and_says_so(wan, configs):
    pipe, call = wan
    pipe.transformer.proj_out.weight.data *= 1.1
    with pytest.warns(UserWarning) as warned:
        output, report = cached(pipe, call, configs["wan"])
        assert same(output, cached(pipe, call, untrained(configs["wan"]))[0])
    assert "ran untrained" in report.last_call.fallback and "not the weights" in str(warned[1].message)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("sd", {"eta": 1.0}),
        ("sd", {"guidance_scale": 1.0}),
        ("sd", {"num_inference_steps": 2}),
        ("flux", {"negative_prompt_embeds": None, "negative_pooled_prompt_embeds": None}),
    ],
)
def test_a_call_that_is_declined_has_no_offsets_in_its_first_step(configs, name, arguments):
    pipe, call = zoo.build(name)
    with pytest.warns(UserWarning, match="computed in full"):
        output = cached(pipe, call, configs[name], **arguments)[0]
    assert same(output, render(pipe, call, **arguments))


def test_an_error_in_the_denoiser_leaves_no_offset_behind(wan, configs):
    pipe, call = wan
    plain = render(pipe, call)
    hook = pipe.transformer.blocks[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cached(pipe, call, configs["wan"])
    hook.remove()
    assert same(render(pipe, call), plain)


def test_no_exact_cache_keeps_what_an_offset_went_into(sd, configs):
    pipe, call = sd
    named = {"modules": ("time_embedding",)}
    with holdover.attach(pipe, configs["sd"].replace(projections=named)) as cache:
        assert same(render(pipe, call), cached(copy.copy(pipe), call, configs["sd"])[0])
        with cache.using(None):
            assert same(render(pipe, call), render(copy.copy(pipe), call))
    assert "adjusts unet.time_embedding" in cache.report().caches["projections"].reasons[0]


def test_an_untimed_trial_shares_no_step_with_the_untrained_plan(wan, configs):
    study = study_of(*wan)
    plans = [untrained(configs["wan"]).steps, configs["wan"].steps]
    untimed = [trial.psnr for trial in study.sweep(plans)]
    assert untimed == [study_of(*wan).evaluate(plan).psnr for plan in plans] and untimed[0] != untimed[1]


def test_the_exported_file_has_the_offsets(sd, configs, export):
    pipe, call = sd
    with export(configs["sd"]).apply(pipe) as applied:
        output = render(pipe, call)
    assert same(output, cached(pipe, call, configs["sd"])[0]) and not applied.notes


@pytest.mark.parametrize(
    ("field", "damage", "words"),
    [
        ("values", lambda text: text[:-8], "cut off"),
        ("values", lambda text: "é" + text, "ASCII"),
        ("values", lambda text: text[4:8] + text[:4] + text[8:], "changed after it was fitted"),
        ("scales", lambda text: base64.b64encode(b"\xff" * len(base64.b64decode(text))).decode(), "damaged"),
    ],
)
def test_damaged_offsets_are_refused(configs, field, damage, words):
    data = json.loads(configs["wan"].to_json())
    trained = data["steps"]["plans"][0]["trained"]
    trained[field] = damage(trained[field])
    with pytest.raises(ValueError, match=words):
        holdover.Config.from_json(json.dumps(data))


@pytest.mark.parametrize("seed", range(5))
def test_packing_keeps_each_parameter_to_its_own_precision(seed):
    torch.manual_seed(seed)
    sizes = {f"unet.{at}.bias": int(size) for at, size in enumerate(torch.randint(1, 40, (6,)))}
    pieces = [torch.randn(3, size) * 10.0 ** (at - 4) * bool(at) for at, size in enumerate(sizes.values())]
    unpacked = Trained.of([{"latent0": 1.0}] * 3, sizes, torch.cat(pieces, 1)).offsets(torch.device("cpu"))
    for piece, kept in zip(pieces, unpacked.split(list(sizes.values()), 1), strict=True):
        assert ((piece - kept).abs() <= piece.abs().amax(1, keepdim=True) / 250).all()
