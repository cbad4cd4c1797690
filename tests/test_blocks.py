"""Block policies, on real denoisers."""

import random

import accelerate
import diffusers
import numpy as np
import pytest
import torch

import holdover
import zoo
from conftest import EVERYTHING, cached, count_calls, render, same, study_of
from holdover import BlockPolicy, DeepCache, FirstBlockCache, TaylorSeer, TeaCache
from holdover.pipeline.blocks import Blocks

FLOAT = {"taylor_factors_dtype": torch.float32}


def deeper(name, **layers):
    pipe, call = zoo.build(name)
    torch.manual_seed(1)
    config = {name: value for name, value in pipe.transformer.config.items() if name[0] != "_"}
    pipe.transformer = type(pipe.transformer)(**config | layers).eval()
    return pipe, call


def with_diffusers(pipe, call, config):
    pipe.transformer.enable_cache(config)
    ran = count_calls(Blocks(pipe.transformer)[-1].attentions[0].module.to_q)
    try:
        return render(pipe, call), len(ran)
    finally:
        pipe.transformer.disable_cache()


@pytest.mark.parametrize(
    ("name", "policy", "config"),
    [
        *[
            (name, FirstBlockCache(threshold=0.3), diffusers.FirstBlockCacheConfig(threshold=0.3))
            for name in ("flux", "wan", "qwen_image", "hunyuan_video")
        ],
        ("wan", TaylorSeer(), diffusers.TaylorSeerCacheConfig(use_lite_mode=True, **FLOAT)),
        ("flux", TaylorSeer(forecast="attention"), diffusers.TaylorSeerCacheConfig(**FLOAT)),
        (
            "flux",
            TaylorSeer(interval=3, warmup=1, order=3),
            diffusers.TaylorSeerCacheConfig(3, 1, max_order=3, use_lite_mode=True, **FLOAT),
        ),
    ],
    ids=str,
)
def test_the_same_decisions_and_output_as_diffusers(name, policy, config):
    pipe, call = deeper(name, num_layers=3)
    call = {**call, "num_inference_steps": 14}
    ran = count_calls(Blocks(pipe.transformer)[-1].attentions[0].module.to_q)
    ours, report = cached(pipe, call, policy)
    our_count = len(ran)
    theirs, their_count = with_diffusers(pipe, call, config)
    assert report.steps_skipped >= 3 and our_count == their_count
    assert np.abs(ours - theirs).max() < min(1e-5, np.abs(ours - render(pipe, call)).max() / 10)


class EveryOther(BlockPolicy):
    first: int = 1
    last: int | None = None

    def spans(self, blocks):
        return [blocks[self.first : self.last]]

    def computes(self, run):
        return run.step % 2 == 0


del holdover.StepPolicy.kinds["EveryOther"]


def by_hand(blocks):
    """Hooks that reuse what these single-stream blocks added, in two branches, at odd steps."""
    state = {"call": -1}

    def before(module, args):
        state["call"] += 1
        state["input"] = args[0]

    def after(module, args, output):
        step, branch = divmod(state["call"] % 16, 2)
        if step % 2 == 0:
            state[branch] = output - state["input"]
        return output if step % 2 == 0 else state["input"] + state[branch]

    blocks[0].register_forward_pre_hook(before)
    blocks[-1].register_forward_hook(after)


@pytest.mark.parametrize("name", ["wan", "helios"])
@pytest.mark.parametrize("seed", range(3))
def test_any_span_is_reused_in_each_branch_and_chunk(name, seed):
    first, last = sorted(random.Random(seed).sample(range(5), 2))
    pipe, call = deeper(name, num_layers=4)
    ran = [count_calls(block.ffn) for block in pipe.transformer.blocks]
    output, report = cached(pipe, call, EveryOther(first=first, last=last))
    calls = 16 * len(report.masks)
    assert set(report.masks) == {"RSRSRSRS"}
    assert list(map(len, ran)) == [calls // 2 if first <= at < last else calls for at in range(4)]
    by_hand(pipe.transformer.blocks[first:last])
    assert same(output, render(pipe, call))


def test_two_streams_of_one_length_are_told_apart():
    pipe, call = deeper("flux", num_layers=2)
    call = call | {name: torch.randn(1, 16, 16) for name in ("prompt_embeds", "negative_prompt_embeds")}
    ours = cached(pipe, call, FirstBlockCache(threshold=0.3))
    theirs, _ = with_diffusers(pipe, call, diffusers.FirstBlockCacheConfig(threshold=0.3))
    assert ours[1].steps_skipped and np.abs(ours[0] - theirs).max() < 1e-5


@pytest.mark.parametrize("name", ["flux2", "sd3"])
def test_streams_that_are_joined_or_dropped_on_the_way(name):
    """With the same input at a skipped step, standing in for the blocks must give what they would."""
    pipe, call = deeper(name, num_layers=3)
    given = {}

    def repeat_input(module, args, kwargs):
        return args, given.setdefault("kwargs", kwargs)

    pipe.transformer.register_forward_pre_hook(repeat_input, with_kwargs=True)
    call = {key: value for key, value in call.items() if not key.startswith("skip_")}
    output, report = cached(pipe, call, EveryOther())
    assert report.steps_skipped == 4 and np.abs(output - render(pipe, call)).max() < 1e-5


@pytest.mark.parametrize("name", ["sd", "sd_controlnet", "ddim"])
@pytest.mark.parametrize("depth", [0, 1])
def test_deepcache_reuses_what_enters_the_outer_skip_connection(name, depth):
    pipe, call = zoo.build(name)
    unet = pipe.unet
    deep = count_calls(unet.mid_block.resnets[0].conv1)
    outer = count_calls(unet.down_blocks[0].resnets[0].conv1)
    output, report = cached(pipe, call, DeepCache(interval=3, depth=depth))
    assert report.masks == ["RSSRSSRS"] and (len(deep), len(outer)) == (3, 8 if depth else 3)
    seen = []

    def reuse(module, args, output):
        seen.append(output)
        return seen[(len(seen) - 1) // 3 * 3]

    (unet.up_blocks[0].upsamplers[0] if depth else unet.up_blocks[1].resnets[0]).register_forward_hook(reuse)
    assert same(output, render(pipe, call))


def test_freeu_does_not_edit_what_is_kept(sd):
    pipe, call = sd
    pipe.enable_freeu(0.9, 0.2, 1.5, 1.6)
    output = cached(pipe, call, DeepCache(interval=8, depth=1))[0]
    seen = []

    def reuse(module, args, output):
        seen.append(output.clone())
        return seen[0].clone()

    pipe.unet.up_blocks[0].upsamplers[0].register_forward_hook(reuse)
    assert same(output, render(pipe, call))


@pytest.mark.parametrize(
    "policy",
    [TeaCache(threshold=0), FirstBlockCache(threshold=0), TaylorSeer(interval=1), DeepCache(interval=1)],
    ids=str,
)
def test_the_limiting_case_is_the_uncached_run(sd, policy):
    output, report = cached(*sd, policy)
    assert same(output, render(*sd)) and "No step was skipped" in report.notes[-1]


def test_teacache_follows_its_paper(wan):
    pipe, call = wan
    study = study_of(pipe, call)
    block = pipe.transformer.blocks[0]
    policy = study.calibrate(TeaCache(threshold=0.4))
    modulated, first, last = [], [], []
    block.attn1.register_forward_pre_hook(lambda _, args: modulated.append(args[0]))
    block.register_forward_pre_hook(lambda _, args: first.append(args[0]))
    pipe.transformer.blocks[-1].register_forward_hook(lambda _, args, output: last.append(output))
    render(pipe, call)
    residuals = [after - before for before, after in zip(first, last, strict=True)]
    x, y = (list(map(holdover.relative_change, each[2:], each)) for each in (modulated, residuals))
    assert np.polyval(policy.polynomial, x) == pytest.approx(np.polyval(np.polyfit(x, y, 4), x), rel=1e-4)
    constant = TeaCache(threshold=0.25, polynomial=[0.1])
    assert cached(pipe, call, constant)[1].masks == ["RSSRSSRR"]


def test_a_study_calibrates_once_and_the_config_reproduces(tmp_path):
    pipe, call = zoo.build("helios")
    study = study_of(pipe, call)
    trial = study.evaluate(TeaCache(threshold=0.5))
    assert trial.label == "TeaCache(threshold=0.5)" and len(trial.policy.polynomial) == 5 and trial.work < 7
    trial.config.save(tmp_path / "tea.json")
    config = holdover.Config.load(tmp_path / "tea.json")
    output, report = cached(pipe, call, config, seed=1)
    assert config.version == 5 and report.masks == trial.masks and not report.notes
    assert np.array_equal(np.rint(output[0] * 255), trial.samples[0].output)
    ran = count_calls(pipe.transformer)
    with study.working():
        ran.clear()
        assert study.calibrate(TeaCache()).polynomial == trial.policy.polynomial and not ran


def test_a_step_policy_calibrates_on_the_fit_calls_alone(wan):
    class Levels(holdover.StepPolicy):
        sigmas: list[float] | None = None

        def measure(self, run):
            return run.step, run.sigma, run.cosine()

        def calibrate(self, rows):
            assert rows[:, 0].tolist() == [*range(1, 8)]
            return {"sigmas": rows[1::3, 1]}

        def computes(self, run):
            return run.sigma in self.sigmas

    assert study_of(*wan, 3).evaluate(Levels()).masks == ["RSRSSRSS"] * 2


def test_work_is_what_ran():
    pipe, call = deeper("wan", num_layers=4)
    study = study_of(pipe, call)
    two, four = (study.evaluate(EveryOther(first=first), timed=False).work for first in (2, 0))
    assert 8 - four == pytest.approx(2 * (8 - two)) and 4 < four < 4.5
    assert study.evaluate(EVERYTHING.replace(steps=EveryOther(first=0))).work == pytest.approx(four)
    assert study.evaluate(TaylorSeer(interval=4, warmup=1)).work == 3
    assert study.evaluate(holdover.Config()).work == 8
    assert study.tune(steps=3).work == 3 == study.fewer_steps(3, respace=False).work


def test_work_agrees_with_torchs_own_count(sd):
    from torch.utils.flop_counter import FlopCounterMode

    pipe, call = sd
    pipe.unet.set_default_attn_processor()
    flops = []
    for policy in (None, DeepCache(depth=1)):
        with FlopCounterMode(display=False) as counter:
            cached(pipe, call, holdover.Config(steps=policy, cross_attention=None), output_type="latent")
        flops.append(sum(counter.get_flop_counts()["UNet2DConditionModel"].values()))
    assert study_of(pipe, call).evaluate(DeepCache(depth=1)).work == pytest.approx(8 * flops[1] / flops[0], rel=0.02)


def test_branches_decide_apart_and_look_sees_the_first_step(wan):
    looked = []

    class OneBranch(BlockPolicy):
        def look(self, run):
            looked.append((run.step, run.branch, run.sigma, run.steps))

        def computes(self, run):
            return run.branch == 0

    assert cached(*wan, OneBranch())[1].masks == ["RPPPPPPP"]
    assert looked == [(step, branch, wan[0].scheduler.sigmas[step].item(), 8) for step in range(8) for branch in (0, 1)]


def test_compiled_blocks_are_skipped_and_a_compiled_model_says_why_not(wan):
    pipe, call = wan
    policy = TeaCache(threshold=0.25, polynomial=[0.1])
    expected = cached(pipe, call, policy)[0]
    pipe.transformer.compile_repeated_blocks(backend="eager")
    assert same(cached(pipe, call, policy)[0], expected)
    assert 4 < study_of(pipe, call).evaluate(policy, timed=False).work < 4.5
    pipe, call = zoo.build("wan")
    expected = cached(pipe, call, TaylorSeer())[0]
    pipe.transformer = torch.compile(pipe.transformer, backend="eager")
    with pytest.warns(UserWarning, match="computed in full because these blocks lie inside compiled code"):
        assert same(cached(pipe, call, policy)[0], render(pipe, call))
    assert same(cached(pipe, call, TaylorSeer())[0], expected)


@pytest.mark.parametrize("offload", ["sequential", "group"])
def test_offloaded_blocks(wan, offload):
    pipe, call = wan
    expected = cached(pipe, call, TeaCache(threshold=0.5))[0]
    if offload == "group":
        pipe.transformer.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1)
    else:
        accelerate.cpu_offload(pipe.transformer, torch.device("cpu"))
    output, report = cached(pipe, call, TeaCache(threshold=0.5))
    assert report.steps_skipped and same(output, expected)


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        (lambda blocks: blocks[1:], "must return a list of lists"),
        (lambda blocks: [blocks, blocks[3].attentions[:1]], "overlap"),
        (lambda blocks: [[blocks.whole], blocks[:1]], "overlap"),
        (lambda blocks: [blocks[::2]], "not neighbours"),
    ],
)
def test_bad_spans_are_named(sd, spans, message):
    class Bad(EveryOther):
        def spans(self, blocks):
            return spans(blocks)

    with pytest.raises((TypeError, ValueError), match=f"Bad.spans.*{message}"):
        cached(*sd, Bad())
    assert "_holdover" not in str(list(vars(sd[0].unet)))


def test_a_policy_with_nothing_to_skip_says_so(wan):
    with pytest.warns(UserWarning, match="nothing to skip among this denoiser's 2 blocks"):
        assert same(cached(*wan, DeepCache())[0], render(*wan))
    with pytest.raises(holdover.Mismatch, match="hand-written loop"):
        DeepCache().start(8)


def test_a_users_own_version_may_take_a_published_name(wan):
    class TeaCache(holdover.StepPolicy):
        def computes(self, run):
            return False

    study = study_of(*wan)
    trials = [study.evaluate(policy, timed=False) for policy in (TeaCache(), holdover.TeaCache())]
    assert [trial.kind for trial in trials] == ["TeaCache (yours)", "TeaCache"]
    assert [holdover.Config.from_json(trial.config.to_json()).steps for trial in trials] == [t.policy for t in trials]
    assert holdover.Config.from_json('{"version": 1, "steps": {"kind": "TeaCache"}}').steps == TeaCache()


@pytest.mark.parametrize("base", [holdover.StepPolicy, holdover.BlockPolicy])
def test_a_field_cannot_hide_a_method(base):
    with pytest.raises(TypeError, match=r"Late.start would hide the method start\(\)"):

        class Late(base):
            start: int = 3
