"""State between calls, and what people do to a pipeline in a long notebook."""

import copy
import gc
import inspect
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import accelerate
import diffusers
import pytest
import torch
from diffusers.hooks import apply_group_offloading

import holdover
import zoo
from conftest import EAGER, EVERYTHING, cached, render, same

SKIPPING = EVERYTHING.replace(steps=EAGER)


def test_a_then_b_then_a(sd):
    pipe, call = sd
    fresh = cached(*zoo.build("sd"), SKIPPING)[0]
    with holdover.attach(pipe, SKIPPING) as cache:
        first = render(pipe, call)
        render(pipe, call, prompt=["a dog", "a cat"], height=32, width=24, num_inference_steps=5)
        assert same(first, fresh) and same(render(pipe, call), fresh)
    assert cache.report().steps_skipped == 4 + 2 + 4


def test_seeds_skip_after_a_one_step_warm_up(sd):
    pipe, call = sd
    with holdover.attach(pipe, SKIPPING) as cache:
        render(pipe, call, num_inference_steps=1)
        for seed in range(3):
            render(pipe, call, seed=seed)
            assert cache.report().masks == ["RRSSRSSR"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_run_after_an_interruption_is_fresh(wan, error):
    pipe, call = wan
    fresh, plain = cached(*zoo.build("wan"), SKIPPING)[0], type(pipe.transformer)

    def interrupt(pipe, step, timestep, tensors):
        if step == 3:
            raise error
        return {}

    with holdover.attach(pipe, SKIPPING) as cache:
        with pytest.raises(error):
            render(pipe, call, callback_on_step_end=interrupt)
        assert type(pipe.transformer) is plain
        assert same(render(pipe, call), fresh) and cache.report().steps_skipped


def test_a_second_attach_replaces_the_first(sd):
    pipe, call = sd
    plain, kind = render(pipe, call), type(pipe)
    first = holdover.attach(pipe, SKIPPING)
    render(pipe, call)
    second = holdover.attach(pipe, holdover.Config())
    first.detach()
    assert same(render(pipe, call), plain)
    assert (first.report().calls, second.report().calls) == (1, 1)
    assert first.report().caches["cross_attention"].bytes == 0
    second.detach()
    second.detach()
    assert type(pipe) is kind and same(render(pipe, call), plain)


def test_assigning_a_config_takes_effect_and_keeps_the_caches(sd):
    pipe, call = sd
    with holdover.attach(pipe, EVERYTHING) as cache:
        render(pipe, call)
        cache.config = SKIPPING
        output = render(pipe, call)
        assert all(access.hits for access in cache.trace("encoders"))
        cache.config = SKIPPING.replace(encoders=False)
        assert "encoders" not in cache.report().caches
        with pytest.raises(TypeError, match="Expected a Config"):
            cache.config = EAGER
        for name in ("pipe", "steps"):
            with pytest.raises(AttributeError, match=name):
                setattr(cache, name, None)
    assert same(output, cached(pipe, call, SKIPPING)[0])
    with pytest.raises(RuntimeError, match="detached"):
        cache.config = EVERYTHING


def test_an_attached_pipeline_looks_copies_and_saves_as_itself(sd, tmp_path):
    pipe, call = sd
    plain, signature = render(pipe, call), inspect.signature(pipe.__call__)
    with holdover.attach(pipe, SKIPPING):
        assert inspect.signature(pipe.__call__) == signature
        pipe.save_pretrained(tmp_path)
        others = [
            copy.deepcopy(pipe),
            type(pipe).from_pipe(pipe),
            diffusers.DiffusionPipeline.from_pretrained(tmp_path),
        ]
        assert all(same(render(other, call), plain) for other in others)
        assert not same(render(pipe, call), plain)


def test_a_forgotten_attachment_does_not_keep_the_pipeline_alive():
    pipe, call = zoo.build("sd")
    holdover.attach(pipe, SKIPPING)
    render(pipe, call)
    unet = weakref.ref(pipe.unet)
    del pipe
    gc.collect()
    assert unet() is None


def test_other_caches_are_refused(wan):
    pipe, call = wan
    with holdover.attach(pipe):
        pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
        with pytest.raises(holdover.UnsupportedPipeline, match=r"pipe\.transformer\.disable_cache\(\)"):
            render(pipe, call)
    with pytest.raises(holdover.UnsupportedPipeline, match="disable_cache"):
        holdover.attach(pipe)
    pipe.transformer.disable_cache()
    assert cached(pipe, call, SKIPPING)[1].caches["cross_attention"].hits
    pipe.transformer._is_cached = True  # how cache-dit marks a model
    with pytest.raises(holdover.UnsupportedPipeline, match=r"cache_dit\.disable_cache\(pipe\)"):
        holdover.Study(pipe, call)


def test_what_cannot_be_served_is_refused_at_attach(sd):
    pipe, _ = sd
    with pytest.raises(holdover.UnsupportedPipeline, match="Expected a diffusers pipeline"):
        holdover.attach(pipe.unet)
    with pytest.raises(TypeError, match=r"Config\(steps="):
        holdover.attach(pipe, EAGER)
    pipe.scheduler = diffusers.ScoreSdeVeScheduler()
    with pytest.raises(holdover.UnsupportedPipeline, match="scheduler"):
        holdover.attach(pipe)


def test_a_swapped_scheduler_and_denoiser_are_followed(sd):
    pipe, call = sd
    with holdover.attach(pipe, SKIPPING):
        render(pipe, call)
        pipe.scheduler, pipe.unet = diffusers.EulerDiscreteScheduler(), zoo.unet().eval()
        output = render(pipe, call)
    assert same(output, cached(pipe, call, SKIPPING)[0])


def test_two_threads_take_turns(wan):
    pipe, call = wan
    expected = [cached(pipe, call, SKIPPING, seed=seed)[0] for seed in range(6)]
    with holdover.attach(pipe, SKIPPING) as cache, ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda seed: render(pipe, call, seed=seed), range(6)))
    assert all(map(same, outputs, expected)) and cache.report().steps_skipped == 24


OFFLOADS = {
    "model": lambda pipe: pipe.enable_model_cpu_offload(device="cpu"),
    "sequential": lambda pipe: accelerate.cpu_offload(pipe.transformer, torch.device("cpu")),
    "group": lambda pipe: apply_group_offloading(pipe.transformer, torch.device("cpu"), num_blocks_per_group=1),
    "leaf": lambda pipe: apply_group_offloading(pipe.transformer, torch.device("cpu"), offload_type="leaf_level"),
}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("kind", OFFLOADS)
def test_offload_before_or_after_attaching(wan, kind, first):
    pipe, call = wan
    expected = cached(pipe, call, SKIPPING)[0]
    if first:
        OFFLOADS[kind](pipe)
    with holdover.attach(pipe, SKIPPING) as cache:
        if not first:
            OFFLOADS[kind](pipe)
        assert all(same(render(pipe, call), expected) for _ in range(3))
    report = cache.report()
    assert report.steps_skipped == 12
    for name in ("cross_attention", "projections"):
        assert report.caches[name].hits if kind == "model" else "offload" in report.caches[name].reasons[0]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("how", ["wrapper", "in place", "blocks"])
def test_compile_before_or_after_attaching(wan, how, first):
    pipe, call = wan
    expected, graphs = cached(pipe, call, SKIPPING)[0], []
    options = {"backend": lambda graph, inputs: graphs.append(graph) or graph.forward, "fullgraph": True}

    def compile_():
        torch.compiler.reset()
        if how == "wrapper":
            pipe.transformer = torch.compile(pipe.transformer, **options)
        else:
            (pipe.transformer.compile if how == "in place" else pipe.transformer.compile_repeated_blocks)(**options)

    if first:
        compile_()
    with holdover.attach(pipe, SKIPPING) as cache:
        if not first:
            compile_()
        assert same(render(pipe, call), expected)
        compiled = len(graphs)
        assert same(render(pipe, call), expected)
    report = cache.report()
    assert 1 <= compiled == len(graphs) <= 2 and report.steps_skipped == 8
    assert "compiled" in report.caches["cross_attention"].reasons[0]


def test_layerwise_casting_and_slicing(sd):
    pipe, call = sd
    with holdover.attach(pipe, EVERYTHING) as cache:
        pipe.enable_attention_slicing()
        pipe.enable_freeu(0.9, 0.2, 1.2, 1.4)
        sliced = render(pipe, call)
        assert cache.report().caches["cross_attention"].hits
        assert same(sliced, render(copy.copy(pipe), call))
        pipe.unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        cast = render(pipe, call)
    assert same(cast, render(pipe, call)) and "casting" in cache.report().caches["cross_attention"].reasons[0]


def test_the_report_displays_and_logs(sd):
    report = cached(*sd, SKIPPING)[1]
    report.notes.append("<script>")
    assert json.loads(json.dumps(report.to_dict()))["steps_skipped"] == 4
    assert "4 steps computed, 4 skipped" in repr(report) and "&lt;script&gt;" in report._repr_html_()


def test_memory_is_flat_over_many_calls(sd):
    pipe, call = sd
    budgets = {name: {"budget": 20_000} for name in ("cross_attention", "encoders")}

    def objects_after(calls):
        for number in calls:
            prompt = " ".join(zoo.WORDS[3 + int(digit)] for digit in str(number))
            render(pipe, call, prompt=prompt, num_inference_steps=3, output_type="latent")
        gc.collect()
        return len(gc.get_objects())

    with holdover.attach(pipe, holdover.Config(steps=EAGER, **budgets)) as cache:
        settled = objects_after(range(60))
        assert objects_after(range(60, 260)) - settled < 100
        assert all(each.bytes <= each.budget for each in cache.report().caches.values())


def test_a_detached_report_says_what_was_held(sd):
    with holdover.attach(sd[0], EVERYTHING) as cache:
        render(*sd)
        held = cache.report().caches["cross_attention"].bytes
    after = cache.report().caches["cross_attention"]
    assert (after.bytes, after.freed) == (0, held) and held and "freed on detaching" in repr(cache.report())
