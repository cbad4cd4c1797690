"""An exact cache serves a module only if its key covers all of the module's state."""

import copy
import functools
import os
import random
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig
from torch import nn
from torch.nn.utils import parametrize

import holdover
import quantizers
import zoo
from conftest import EVERYTHING, cached, render, same, uncached
from holdover.pipeline.code import is_library

GAIN = 1.0


@pytest.mark.parametrize("quantizer", quantizers.ALL)
def test_quantized_blocks_are_computed_and_the_rest_is_cached(quantizer):
    pipe, call = zoo.build("wan")
    quantizer(pipe.transformer.blocks)
    plain = render(pipe, call)
    with holdover.attach(pipe, EVERYTHING) as cache:
        assert same(render(pipe, call), plain)
        assert same(render(pipe, call), plain)
        served = {access.module.rpartition(".")[2] for access in cache.trace("cross_attention") if access.hits}
    assert "text_embedder" in served and not served & {"to_k", "to_v"}
    assert "cannot be checked" in cache.report().caches["cross_attention"].reasons[0]


@pytest.mark.parametrize("quantizer", quantizers.ALL)
def test_a_quantized_encoder_that_is_swapped_for_another(quantizer):
    pipe, call = zoo.build("wan")
    quantizer(pipe.text_encoder.encoder.block[0].layer[0])
    other = copy.deepcopy(zoo.build("wan")[0].text_encoder)
    other.encoder.block[0].layer[0].SelfAttention.v.weight.data.mul_(-2)
    quantizer(other.encoder.block[0].layer[0])
    with holdover.attach(pipe) as cache:
        before = render(pipe, call)
        pipe.text_encoder = other
        after = render(pipe, call)
        assert same(after, uncached(pipe, call)) and not same(after, before)
    assert "cannot be checked" in cache.report().caches["encoders"].reasons[0]


def attention(pipe):
    return pipe.text_encoder.layers[0].self_attn


LIBRARY_STATE = {
    "scaling": lambda pipe, patch: setattr(attention(pipe), "scaling", attention(pipe).scaling * 500),
    "an option set to zero": lambda pipe, patch: setattr(attention(pipe), "scaling", 0.0),
    "a buffer": lambda pipe, patch: pipe.text_encoder.rotary_emb.inv_freq.data.mul_(3),
    "a function": lambda pipe, patch: setattr(pipe.text_encoder.layers[0].mlp, "act_fn", nn.Tanh()),
    "a partial's argument": lambda pipe, patch: pipe.text_encoder.layers[0].mlp.act_fn.act.keywords.clear(),
    "a list in the config": lambda pipe, patch: pipe.text_encoder.config.layer_types.reverse(),
    "a private option": lambda pipe, patch: setattr(attention(pipe), "_window", 3),
    "one library function for another": lambda pipe, patch: patch.setattr(torch, "rsqrt", torch.sqrt),
    "a constant of the class": lambda pipe, patch: patch.setattr(type(attention(pipe)), "gain", 2, raising=False),
}


@pytest.mark.parametrize("change", LIBRARY_STATE)
def test_any_change_of_a_library_modules_state_is_a_miss(change, monkeypatch):
    pipe, call = zoo.build("sana")
    with holdover.attach(pipe) as cache:
        render(pipe, call)
        LIBRARY_STATE[change](pipe, monkeypatch)
        assert same(render(pipe, call), uncached(pipe, call))
        assert [access.hits for access in cache.trace("encoders")] == [0, 0]
        render(pipe, call)
        assert [access.hits for access in cache.trace("encoders")] == [1, 1]


def test_a_tensor_that_is_neither_parameter_nor_buffer(wan):
    pipe, call = wan
    linear = pipe.transformer.blocks[0].attn2.to_v
    weight = linear.weight.detach().clone()
    del linear.weight
    linear.weight = weight
    with holdover.attach(pipe, EVERYTHING) as cache:
        before = render(pipe, call)
        weight.data.mul_(2)
        after = render(pipe, call)
        assert same(after, uncached(pipe, call)) and not same(after, before)
    assert not cache.report().caches["cross_attention"].reasons


class Scaled(nn.Module):
    """Each way of keeping a factor gives a function that changes it."""

    shared = 1.0

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self._private = 1.0
        self.array = np.ones(1)
        self.holder = types.SimpleNamespace(gain=1.0)

    def forward(self, x):
        return self.inner(x) * (self._private * self.shared * float(self.array[0]) * self.holder.gain * GAIN)


class Doubled(nn.Module):
    gain = 1.0

    def forward(self, weight):
        return weight * self.gain


def in_own_class(change):
    def install(parent, name, patch):
        setattr(parent, name, Scaled(getattr(parent, name)))
        return functools.partial(change, getattr(parent, name), patch)

    return install


def in_closure(parent, name, patch):
    module, gain = getattr(parent, name), [1.0]
    module.forward = functools.wraps(module.forward)(lambda x: nn.Linear.forward(module, x) * gain[0])
    return lambda: gain.insert(0, 2.0)


def in_parametrization(parent, name, patch):
    doubled = Doubled()
    parametrize.register_parametrization(getattr(parent, name), "weight", doubled)
    return lambda: setattr(doubled, "gain", 2.0)


def in_patch(owner, attribute):
    def install(parent, name, patch):
        original, gain = getattr(owner, attribute), [1.0]
        patch.setattr(owner, attribute, functools.wraps(original)(lambda *args: original(*args) * gain[0]))
        return lambda: gain.insert(0, 1.5)

    return install


HIDING_PLACES = {
    "a private attribute": in_own_class(lambda module, patch: setattr(module, "_private", 2.0)),
    "an array": in_own_class(lambda module, patch: module.array.fill(2)),
    "an object": in_own_class(lambda module, patch: setattr(module.holder, "gain", 2.0)),
    "the class": in_own_class(lambda module, patch: patch.setattr(Scaled, "shared", 2.0)),
    "a global": in_own_class(lambda module, patch: patch.setitem(globals(), "GAIN", 2.0)),
    "a closure": in_closure,
    "a parametrization": in_parametrization,
    "a patch on the class": in_patch(nn.Linear, "forward"),
    "a patch on torch": in_patch(nn.functional, "linear"),
}


@pytest.mark.parametrize("cache_name", ["cross_attention", "projections", "encoders"])
@pytest.mark.parametrize("place", HIDING_PLACES)
def test_state_that_the_users_code_keeps(sd, wan, place, cache_name, monkeypatch):
    pipe, call = sd if cache_name == "encoders" else wan
    if cache_name == "encoders":
        target = (pipe.text_encoder.encoder.layers[0].mlp, "fc2")
    elif cache_name == "projections":
        target = (pipe.transformer.condition_embedder, "time_proj")
    else:
        target = (pipe.transformer.blocks[0].attn2, "to_v")
    change = HIDING_PLACES[place](*target, monkeypatch)
    with holdover.attach(pipe, EVERYTHING) as cache:
        before = render(pipe, call)
        change()
        after = render(pipe, call)
        assert same(after, uncached(pipe, call)) and not same(after, before)
    report = cache.report().caches[cache_name]
    assert report.hits == 0 and report.reasons


def test_a_value_that_cannot_be_read_is_named(wan):
    wan[0].transformer.blocks[0].attn2.to_v.source = torch.Generator()
    report = cached(*wan, EVERYTHING)[1].caches["cross_attention"]
    assert report.hits and report.reasons == ["Linear.source holds a Generator, whose content cannot be checked"]


def test_a_module_that_changes_its_own_state_is_never_skipped():
    def outputs(config):
        pipe, call = zoo.build("wan")
        embedder = pipe.transformer.condition_embedder.text_embedder
        embedder.act_1 = nn.BatchNorm1d(8)  # it is in training mode, and keeps running statistics
        with holdover.attach(pipe, config) as cache:
            render(pipe, call)
            embedder.eval()
            return render(pipe, call), cache.report()

    output, report = outputs(EVERYTHING)
    assert same(output, outputs(holdover.Config(cross_attention=False))[0])
    assert "changes its own state" in report.caches["cross_attention"].reasons[0]


@pytest.mark.parametrize("where", ["the denoiser", "a block", "the scheduler", "the pipeline's class"])
def test_a_write_in_mid_call_from_the_users_code(where):
    def output(config):
        pipe, call = zoo.build("wan")

        def write(*_):
            pipe.transformer.blocks[1].attn2.to_v.weight.data.mul_(1.1)

        def step(model_output, timestep, sample, return_dict=True, solve=pipe.scheduler.step):
            write()
            return solve(model_output, timestep, sample, return_dict=return_dict)

        if where == "the scheduler":
            pipe.scheduler.step = step
        elif where == "the pipeline's class":
            guided = property(lambda self: write() or True)
            pipe.__class__ = type("Mine", (type(pipe),), {"do_classifier_free_guidance": guided})
        else:
            (pipe.transformer if where == "the denoiser" else pipe.transformer.blocks[0]).register_forward_pre_hook(
                write
            )
        return cached(pipe, call, config)

    picture, report = output(EVERYTHING)
    assert same(picture, output(holdover.Config(cross_attention=False))[0])
    attention = report.caches["cross_attention"]
    assert "mid-step" in attention.reasons[0] if where == "a block" else attention.hits
    assert report.steps_computed == 8


def test_a_deep_copy_under_offloaded_weights(wan):
    pipe, call = wan
    plain = render(pipe, call)
    with holdover.attach(pipe, holdover.Config(projections={"min_weight_bytes": 0, "offload_weights": True})) as cache:
        render(pipe, call)
        twin = copy.deepcopy(pipe)
        assert same(render(twin, call), plain) and cache.report().caches["projections"].extra["offloaded_bytes"]
        later = copy.deepcopy(pipe)
    assert same(render(later, call), plain)


def modules_of(pipe):
    return [*pipe.transformer.modules(), *pipe.text_encoder.modules()]


def change_a_weight(pipe, rng):
    weights = [weight for name, weight in pipe.transformer.named_parameters() if "attn2" in name or "embed" in name]
    weight = rng.choice([*weights, *pipe.text_encoder.parameters()])
    weight.data.view(-1)[rng.randrange(weight.numel())] += 0.5


def change_an_option(pipe, rng):
    names = ("eps", "variance_epsilon", "scaling", "attention_scaling")
    options = [(m, name) for m in modules_of(pipe) for name in names if isinstance(vars(m).get(name), float)]
    setattr(*rng.choice(options), rng.choice([0.0, 0.01, 0.5]) or 1e-3)


def replace_a_parameter(pipe, rng):
    linear = rng.choice([module for module in modules_of(pipe) if isinstance(module, nn.Linear)])
    linear.weight = nn.Parameter(linear.weight.detach() * 0.9)


def switch_a_lora(pipe, rng):
    if not getattr(pipe.transformer, "peft_config", None):
        with torch.random.fork_rng():
            torch.manual_seed(rng.randrange(99))
            pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_v", "linear"], init_lora_weights=False))
    else:
        rng.choice([pipe.disable_lora, pipe.enable_lora, lambda: pipe.set_adapters("default", rng.random())])()


def switch_a_hook(pipe, rng):
    module = rng.choice([module for module in modules_of(pipe) if isinstance(module, nn.Linear)])
    if any(each._forward_hooks for each in pipe.transformer.modules()):
        for each in pipe.transformer.modules():
            each._forward_hooks.clear()
    else:
        module.register_forward_hook(lambda module, args, output: output * 1.25)


EDITS = [change_a_weight, change_a_weight, change_an_option, replace_a_parameter, switch_a_lora, switch_a_hook]


@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_actions_gives_the_uncached_output(seed):
    """A twin takes every edit and call, and is never attached."""
    rng = random.Random(seed)
    (pipe, call), (twin, _) = zoo.build("sana"), zoo.build("sana")
    call |= {"num_inference_steps": 3, "output_type": "latent"}
    caches = [holdover.attach(pipe, EVERYTHING)]

    def edit(target, number):
        own = random.Random(number)
        own.choice(EDITS)(target, own)

    def editing_at(step, number):
        return lambda target, at, timestep, tensors: (edit(target, number) if at == step else None) or {}

    for _ in range(40):
        action = rng.choice(["call"] * 5 + ["edit"] * 3 + ["attach", "attach", "detach", "copy"])
        number = rng.randrange(10**6)
        if action == "attach":
            budget = rng.choice([2000, 2**20])
            projections = {"min_weight_bytes": 0, "offload_weights": rng.random() < 0.5}
            config = holdover.Config(cross_attention={"budget": budget, "always": True}, projections=projections)
            caches.append(holdover.attach(pipe, config))
        elif action == "detach":
            rng.choice(caches).detach()
        elif action == "copy":
            pipe = rng.choice([copy.copy, copy.deepcopy])(pipe)
            caches.append(holdover.attach(pipe, EVERYTHING))
        elif action == "edit":
            edit(pipe, number)
            edit(twin, number)
        else:
            changes = {"prompt": rng.choice(["a cat", "the dog"]), "seed": number % 2}
            if number % 4 == 0:
                changes["callback_on_step_end"] = editing_at(1, number)
            assert same(render(pipe, call, **changes), render(twin, call, **changes))
    for name in ("cross_attention", "encoders"):
        assert sum(cache.report().caches[name].hits for cache in caches)


def test_an_attention_function_that_is_registered_later(sd, monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    pipe, call = sd
    original = ALL_ATTENTION_FUNCTIONS["sdpa"]
    pipe.text_encoder.set_attn_implementation("sdpa")
    with holdover.attach(pipe) as cache:
        before = render(pipe, call)
        tripled = {"sdpa": lambda module, q, k, v, *args, **kwargs: original(module, q, k, 3 * v, *args, **kwargs)}
        monkeypatch.setattr(ALL_ATTENTION_FUNCTIONS, "_local_mapping", tripled)
        after = render(pipe, call)
        assert same(after, uncached(pipe, call)) and not same(after, before)
    assert "not library code" in cache.report().caches["encoders"].reasons[0]


def test_a_patch_on_a_class_that_a_module_only_uses(monkeypatch):
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

    pipe, call = zoo.build("sd_img2img")
    original = DiagonalGaussianDistribution.__init__
    with holdover.attach(pipe) as cache:
        before = render(pipe, call)
        monkeypatch.setattr(DiagonalGaussianDistribution, "__init__", lambda self, x: original(self, x, True))
        after = render(pipe, call)
        assert same(after, uncached(pipe, call)) and not same(after, before)
    assert cache.report().caches["encoders"].reasons[0].startswith("vae: ")


@pytest.mark.parametrize("name", ["kernels.mine", "colorsys"])
def test_a_file_of_the_users_with_a_librarys_name(wan, name, tmp_path, monkeypatch):
    module = types.ModuleType(name)
    module.__file__ = str(tmp_path / "mine.py")
    monkeypatch.setitem(sys.modules, name, module)
    exec("import torch\nclass Linear(torch.nn.Linear): ...", vars(module))
    wan[0].transformer.blocks[0].attn2.to_v.__class__ = module.Linear
    assert "outside the libraries" in cached(*wan, EVERYTHING)[1].caches["cross_attention"].reasons[0]


@pytest.mark.parametrize(("name", "file"), [("einops", "einops.py"), ("einops.inner", "einops/inner/__init__.py")])
def test_a_library_that_is_installed_into_a_folder_of_its_own(name, file, tmp_path, monkeypatch):
    (tmp_path / "einops-1.0.dist-info").mkdir()
    monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__file__=str(tmp_path / file)))
    assert is_library(name)


def test_keys_are_the_same_in_another_process():
    code = (
        "import holdover, zoo, conftest\n"
        "for name in ('qwen_image', 'sd_img2img', 'wan'):\n"
        "    pipe, call = zoo.build(name)\n"
        "    with holdover.attach(pipe, conftest.EVERYTHING) as cache:\n"
        "        conftest.render(pipe, call, num_inference_steps=2)\n"
        "        print([each.keys for part in ('encoders', 'projections') for each in cache.trace(part)])"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", code], cwd=Path(__file__).parent, env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second and first.count(b"b") > 20
