import copy

import pytest
import torch

import holdover
import zoo
from conftest import cached, count_calls, render, same


@pytest.mark.parametrize(
    ("name", "part"),
    [("sd", "text_encoder"), ("sana", "text_encoder"), ("wan_i2v", "image_encoder"), ("sd_img2img", "vae.encoder")],
)
def test_a_repeat_does_no_arithmetic_and_the_generator_advances_alike(name, part):
    pipe, call = zoo.build(name)
    plain = [render(pipe, call, seed=seed) for seed in range(2)]
    ran = count_calls(pipe.vae.encoder if part == "vae.encoder" else getattr(pipe, part))
    with holdover.attach(pipe):
        assert same(render(pipe, call), plain[0]) and ran
        ran.clear()
        assert same(render(pipe, call, seed=1), plain[1]) and not ran


CHANGES = {
    "another encoder": lambda pipe: setattr(pipe, "text_encoder", zoo.clip_text().eval()),
    "a write through data": lambda pipe: pipe.text_encoder.get_input_embeddings().weight.data[5].mul_(-1),
    "dtype": lambda pipe: [pipe.to(torch.float64)],
    "another image": lambda pipe: {"image": zoo.picture(seed=1)},
    "the VAE's weights": lambda pipe: pipe.vae.quant_conv.bias.data.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_a_miss(change):
    pipe, call = zoo.build("sd_img2img")
    with holdover.attach(pipe) as cache:
        before = render(pipe, call)
        changes = result if isinstance(result := CHANGES[change](pipe), dict) else {}
        after = render(pipe, call, **changes)
        assert same(after, render(copy.copy(pipe), call, **changes)) and not same(after, before)
    assert cache.report().caches["encoders"].misses > 3


def test_clip_skip_gets_its_own_layer():
    pipe, call = zoo.build("sdxl")
    with holdover.attach(pipe):
        last, skipped = render(pipe, call), render(pipe, call, clip_skip=1)
    assert same(skipped, render(pipe, call, clip_skip=1)) and not same(skipped, last)


def test_the_caller_may_edit_a_hit(sd):
    pipe, call = sd
    call = {**call, "guidance_scale": 1.0, "callback_on_step_end_tensor_inputs": ["prompt_embeds"]}
    call["callback_on_step_end"] = lambda pipe, step, t, tensors: {"prompt_embeds": tensors["prompt_embeds"].mul_(0.9)}
    plain = render(pipe, call)
    with holdover.attach(pipe) as cache:
        assert all(same(render(pipe, call), plain) for _ in range(3))
    assert cache.report().caches["encoders"].hits == 2


def test_an_oversize_value_is_served_and_counted(sd):
    output, report = cached(*sd, holdover.Config(encoders={"budget": 100}))
    encoders = report.caches["encoders"]
    assert (
        same(output, render(*sd)) and (encoders.rejected, encoders.bytes) == (2, 0) and "budget" in encoders.reasons[0]
    )


def test_a_hit_moves_no_offloaded_weights(sd, monkeypatch):
    from accelerate.hooks import CpuOffload

    pipe, call = sd
    pipe.enable_model_cpu_offload(device="cpu")
    loaded, onload = [], CpuOffload.pre_forward
    monkeypatch.setattr(
        CpuOffload, "pre_forward", lambda self, m, *a, **k: loaded.append(m) or onload(self, m, *a, **k)
    )
    with holdover.attach(pipe):
        first = render(pipe, call)
        assert pipe.text_encoder in loaded
        loaded.clear()
        assert same(render(pipe, call), first) and pipe.unet in loaded and pipe.text_encoder not in loaded
