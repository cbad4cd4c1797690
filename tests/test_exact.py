"""Cross-attention and projection caches: never stale, never corrupted, and honest about stepping aside."""

import contextlib
import copy
import random

import pytest
import torch
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from torch.utils.flop_counter import FlopCounterMode

import holdover
import zoo
from conftest import EAGER, EVERYTHING, as_watcher, cached, count_calls, render, same, uncached
from holdover.exact import cache as exact_cache
from holdover.exact import keys, offload

TEXT_ONLY = EVERYTHING.replace(projections=False, encoders=False)
ADAPTED = ["to_k", "to_v", "time_proj"]


def add_lora(pipe, name="default"):
    pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=ADAPTED, init_lora_weights=False), name)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["helios", "sana", "sd", "flux"])
def test_bit_identical(name, dtype, mode):
    with mode():
        pipe, call = zoo.build(name, dtype)
        plain = render(pipe, call, output_type="latent")
        with holdover.attach(pipe, EVERYTHING) as cache:
            assert all(same(render(pipe, call, output_type="latent"), plain) for _ in range(2))
    assert cache.report().caches["projections" if name == "flux" else "cross_attention"].hits


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", ["helios", "helios_pyramid", "wan", "wan_i2v", "sana", "pixart", "sd", "sdxl"])
def test_text_work_is_done_once_for_each_branch(name, fused):
    pipe, call = zoo.build(name)
    denoiser = getattr(pipe, "unet", None) or pipe.transformer
    if fused:
        denoiser.fuse_qkv_projections()
    plain = render(pipe, call)
    with holdover.attach(pipe, TEXT_ONLY) as cache:
        assert same(render(pipe, call), plain)
        trace = cache.trace("cross_attention")
    assert {access.step for access in trace if not access.hits} == {0}
    assert any(access.module.endswith(("to_v", "to_kv")) and access.hits for access in trace)


def test_repeated_text_flops_are_gone():
    pipe, call = zoo.build("helios")

    def flops(**changes):
        with FlopCounterMode(display=False) as counter:
            render(pipe, call, **changes)
        counts = counter.get_flop_counts()
        return sum(sum(counts[n].values()) for n in counts if n.endswith(("attn2.to_k", "attn2.to_v", "text_embedder")))

    once = flops(num_inference_steps=1, num_frames=5)
    assert flops() == 16 * once > 0
    with holdover.attach(pipe, TEXT_ONLY):
        assert (flops(), flops()) == (once, 0)


@pytest.mark.parametrize("name", ["wan", "sana", "sd"])
def test_after_the_first_step_a_hit_reads_and_copies_nothing(name, monkeypatch):
    pipe, call = zoo.build(name)
    used = []
    for module, function in [(keys, "content"), (exact_cache, "clone")]:
        original = getattr(module, function)
        monkeypatch.setattr(module, function, lambda *args, original=original: used.append(1) or original(*args))
    counts = []
    for steps in (1, 8):
        used.clear()
        cached(pipe, call, TEXT_ONLY, num_inference_steps=steps)
        counts.append(len(used))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("equal_weights", [False, True])
def test_library_code_that_edits_a_lent_result_spoils_nothing(wan, mode, equal_weights):
    pipe, call = wan
    attention = pipe.transformer.blocks[0].attn2
    attention.norm_k = torch.nn.SiLU(inplace=True)
    if equal_weights:
        attention.to_v.load_state_dict(attention.to_k.state_dict())
    with mode(), holdover.attach(pipe, TEXT_ONLY) as cache:
        assert all(same(render(pipe, call), uncached(pipe, call)) for _ in range(2))
    assert cache.report().caches["cross_attention"].hits


def test_it_steps_aside_where_the_check_would_cost_more_than_it_saves():
    pipe, calls = holdover.demo()
    call = {**calls[0], "num_frames": 4, "num_inference_steps": 36}

    def reasons(config, **changes):
        report = cached(pipe, call, config, **changes)[1].caches["cross_attention"]
        assert bool(report.hits) != bool(report.reasons)
        return " ".join(report.reasons)

    assert not reasons(holdover.Config())
    assert "would take longer" in reasons(holdover.Config(), num_inference_steps=4)
    assert "would take longer" in reasons(holdover.Config(), callback_on_step_end=lambda *_: {})
    assert "would take longer" in reasons(holdover.Config(steps=holdover.FixedMask.even(4, 36)))
    assert not reasons(holdover.Config(), num_inference_steps=4, max_sequence_length=512, prompt=["a", "red"])
    assert not reasons(TEXT_ONLY, num_inference_steps=4)


def test_another_attention_backend(wan):
    pipe, call = wan
    pipe.transformer.set_attention_backend("_native_math")
    try:
        output, report = cached(pipe, call, EVERYTHING)
        assert same(output, render(pipe, call)) and report.caches["cross_attention"].hits
    finally:
        pipe.transformer.set_attention_backend("native")


def hot_swap(pipe):
    weights = {f"transformer.{k}": torch.randn_like(v) for k, v in get_peft_model_state_dict(pipe.transformer).items()}
    pipe.load_lora_weights(weights, adapter_name="default", hotswap=True)


def scale_data(pipe):
    for name, weight in pipe.transformer.named_parameters():
        if "attn2.to_v" in name or "time_proj" in name:
            weight.data.mul_(1.5)


def swap_rows(pipe):
    weight = pipe.transformer.blocks[0].attn2.to_v.weight.data
    weight[[0, 1]] = weight[[1, 0]]


CHANGES = {
    "scale": lambda pipe: pipe.set_adapters("default", 0.3),
    "disable": lambda pipe: pipe.disable_lora(),
    "fuse": lambda pipe: pipe.fuse_lora(lora_scale=0.5),
    "fuse and unload": lambda pipe: (pipe.fuse_lora(lora_scale=0.5), pipe.unload_lora_weights()),
    "second adapter": lambda pipe: add_lora(pipe, "other"),
    "hot swap": hot_swap,
    "write through data": scale_data,
    "swap two rows": swap_rows,
    "epsilon": lambda pipe: setattr(pipe.transformer.blocks[0].attn2.norm_k, "eps", 1.0),
    "dtype": lambda pipe: pipe.transformer.to(torch.float64),
}


@pytest.mark.parametrize("offloading", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_weights_between_calls(wan, change, offloading):
    pipe, call = wan
    add_lora(pipe)
    with holdover.attach(
        pipe, EVERYTHING.replace(projections={"min_weight_bytes": 0, "offload_weights": offloading})
    ) as cache:
        before = render(pipe, call)
        CHANGES[change](pipe)
        after = render(pipe, call)
        assert same(after, uncached(pipe, call)) and not same(after, before)
    assert cache.report().caches["cross_attention"].hits and cache.report().caches["projections"].hits


def test_a_calls_lora_scale(wan):
    pipe, call = wan
    add_lora(pipe)
    with holdover.attach(pipe, EVERYTHING):
        full, half = render(pipe, call), render(pipe, call, attention_kwargs={"scale": 0.5})
    assert same(half, render(pipe, call, attention_kwargs={"scale": 0.5})) and not same(half, full)


def edit_prompt(pipe, tensors):
    tensors["prompt_embeds"].data.mul_(2)


def replace_prompt(pipe, tensors):
    tensors["prompt_embeds"] = tensors["prompt_embeds"] * 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", [edit_prompt, replace_prompt, lambda pipe, _: scale_data(pipe)])
def test_a_change_in_mid_run(change, mode):
    def callback(pipe, step, timestep, tensors):
        if step == 3:
            change(pipe, tensors)
        return tensors

    extra = {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    with mode():
        output, report = cached(*zoo.build("wan"), EVERYTHING, **extra)
        assert same(output, render(*zoo.build("wan"), **extra)) and not same(output, render(*zoo.build("wan")))
    assert report.caches["cross_attention"].hits


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_other_content_at_the_same_address_misses_and_an_equal_copy_hits(wan, mode):
    pipe, _ = wan
    with mode(), holdover.attach(pipe, EVERYTHING) as cache:
        embeds = zoo.embeds(**zoo.SIZE, num_frames=1, num_inference_steps=2)

        def output(target):
            return target(**embeds, generator=torch.Generator().manual_seed(0)).frames

        output(pipe)
        embeds["prompt_embeds"].data.normal_()
        assert same(output(pipe), output(copy.copy(pipe)))
        misses = cache.report().caches["cross_attention"].misses
        embeds["prompt_embeds"] = embeds["prompt_embeds"].clone()
        output(pipe)
        assert cache.report().caches["cross_attention"].misses == misses


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_code_that_edits_a_prompt_in_the_denoiser_spoils_nothing(wan, mode):
    pipe, call = wan
    pipe.transformer.blocks[1].register_forward_pre_hook(lambda _, args: args[1].data.mul_(2) is None or None)
    with mode():
        output, report = cached(pipe, call, EVERYTHING)
        assert same(output, render(pipe, call)) and "mid-step" in report.caches["cross_attention"].reasons[0]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_change_from_the_older_callback():
    def output(attached):
        pipe, call = zoo.build("sd")
        weight = pipe.unet.mid_block.attentions[0].transformer_blocks[0].attn2.to_v.weight
        extra = {"callback": lambda *_: weight.data.mul_(1.5), "callback_steps": 1}
        return cached(pipe, call, EVERYTHING, **extra)[0] if attached else render(pipe, call, **extra)

    assert same(output(True), output(False))


def test_autocast_misses(wan):
    pipe, call = wan
    with holdover.attach(pipe, EVERYTHING):
        render(pipe, call)
        with torch.autocast("cpu", torch.bfloat16):
            assert same(render(pipe, call, output_type="latent"), uncached(pipe, call, output_type="latent"))


def test_hooks_gradients_and_dropout_make_it_step_aside(wan):
    pipe, call = wan
    seen = []
    hook = pipe.transformer.condition_embedder.time_proj.register_forward_hook(
        lambda *a: seen.append(1) or a[2] * len(seen)
    )
    assert "hook" in cached(pipe, call, EVERYTHING)[1].caches["projections"].reasons[0] and len(seen) == 16
    hook.remove()

    pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_v"], lora_dropout=0.5, init_lora_weights=False))
    pipe.transformer.train()
    torch.manual_seed(0)
    output, report = cached(pipe, call, EVERYTHING)
    torch.manual_seed(0)
    assert same(output, render(pipe, call)) and "random" in report.caches["cross_attention"].reasons[0]

    pipe.__class__ = type("Training", (type(pipe),), {"__call__": type(pipe).__call__.__wrapped__})
    report = cached(pipe, call, EVERYTHING, output_type="pt", num_inference_steps=2)[1]
    assert all(each.hits == 0 and "gradients" in each.reasons[0] for each in report.caches.values())


def test_small_projections_are_left_alone_unless_named(wan):
    report = cached(*wan, holdover.Config())[1].caches["projections"]
    assert report.hits == report.misses == 0 and "too small" in report.reasons[0]
    named = holdover.Config(projections={"modules": ["condition_embedder.time*_proj"]})
    output, report = cached(*wan, named)
    assert same(output, render(*wan)) and report.caches["projections"].hits
    with pytest.raises(ValueError, match=r"'blokcs\.\*' matches no module"):
        holdover.attach(wan[0], holdover.Config(projections={"modules": ["blokcs.*"]}))


@pytest.mark.parametrize("name", ["helios", "wan", "flux", "qwen_image"])
def test_a_second_request_hits_every_projection(name):
    pipe, call = zoo.build(name)
    other = {} if name == "flux" else {"prompt": "the blue dog runs " * 2}  # Flux's depend on the pooled prompt
    with holdover.attach(pipe, EVERYTHING) as cache:
        render(pipe, call)
        assert same(render(pipe, call, seed=5, **other), uncached(pipe, call, seed=5, **other))
        assert cache.trace("projections") and all(access.hits for access in cache.trace("projections"))


def test_half_a_budget_gives_half_the_hits_and_follows_the_schedule():
    pipe, call = zoo.build("flux")
    call["true_cfg_scale"] = 1.0
    with holdover.attach(pipe, EVERYTHING) as cache:
        render(pipe, call)
        half = cache.report().caches["projections"].bytes // 2
    with holdover.attach(pipe, holdover.Config(projections={"min_weight_bytes": 0, "budget": half})) as cache:
        for guidance in (3.0, 5.0):
            for _ in range(2):
                render(pipe, call, guidance_scale=guidance)
            trace = cache.trace("projections")
            assert 0.4 < sum(access.hits for access in trace) / len(trace) < 0.75
        assert cache.report().caches["projections"].bytes <= half


@pytest.fixture
def table(wan, tmp_path):
    with holdover.attach(wan[0], EVERYTHING) as cache:
        render(*wan)
        cache.save_projections(tmp_path / "table.safetensors")
    return tmp_path / "table.safetensors"


@pytest.mark.parametrize("change", [None, "weights", "settings"])
def test_a_table_is_checked_when_it_is_used(table, change):
    pipe, call = zoo.build("wan")
    if change == "weights":
        scale_data(pipe)
    settings = torch.autocast("cpu", torch.bfloat16) if change == "settings" else contextlib.nullcontext()
    with holdover.attach(pipe, EVERYTHING) as cache, settings:
        cache.load_projections(table)
        assert same(render(pipe, call, output_type="latent"), uncached(pipe, call, output_type="latent"))
    report = cache.report().caches["projections"]
    assert (report.misses > 0 and f"other {change}" in report.reasons[0]) if change else report.misses == 0


@pytest.mark.parametrize(("damage", "cause"), [(lambda b: b[:-9], "cut off"), (lambda b: b[:-4] + b"oops", "damaged")])
def test_a_damaged_table_is_refused(wan, table, damage, cause):
    table.write_bytes(damage(table.read_bytes()))
    with holdover.attach(wan[0]) as cache, pytest.raises(ValueError, match=cause):
        cache.load_projections(table)


@pytest.mark.parametrize("seed", range(3))
def test_any_damage_to_a_table_gets_the_usual_message(wan, table, seed):
    rng, whole = random.Random(seed), table.read_bytes()
    with holdover.attach(wan[0]) as cache:
        for _ in range(100):
            data = bytearray(whole)
            data[rng.randrange(len(whole.rstrip()) // rng.choice([1, 4]))] ^= 1 << rng.randrange(8)
            table.write_bytes(data)
            with pytest.raises(ValueError, match=r"table.safetensors is (cut off|damaged|a version)"):
                cache.load_projections(table)


def test_weights_leave_with_a_complete_table_and_return_on_a_miss(monkeypatch):
    pipe, call = zoo.build("qwen_image")
    module, away = pipe.transformer.transformer_blocks[0].img_mod, {}
    # There is one device here, so a move is recorded: to the host is away, and to the denoiser's device is back.
    monkeypatch.setattr(offload.OffloadedWeights, "host", "host")
    monkeypatch.setattr(offload, "_move", lambda moved, device: away.update({moved: device == "host"}))
    ran = count_calls(module[1])
    module[0].register_forward_pre_hook(
        as_watcher(lambda *_: pytest.fail("ran while away") if away.get(module) else None)
    )
    config = holdover.Config(projections={"min_weight_bytes": 0, "offload_weights": True})
    with holdover.attach(pipe, config) as cache:
        first, computed = render(pipe, call), len(ran)
        assert away[module] and cache.report().caches["projections"].extra["offloaded_bytes"] > 50_000
        assert same(render(pipe, call), first) and len(ran) == computed
        render(pipe, call, num_inference_steps=5)
        assert len(ran) > computed and away[module]
        assert same(uncached(pipe, call), first) and not away[module]
        render(pipe, call)
    assert not any(away.values()) and not module._forward_pre_hooks

    with holdover.attach(pipe, config.replace(projections=config.projections.model_copy(update={"budget": 999}))):
        render(pipe, call)
        assert not away[module]


def test_exact_caches_do_not_change_what_a_policy_gives(wan):
    off = holdover.Config(steps=EAGER, cross_attention=False, projections=False, encoders=False)
    with torch.inference_mode():
        assert same(cached(*wan, EAGER)[0], cached(*wan, off)[0])
