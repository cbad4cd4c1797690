"""Prefix blocks, and the tiers that hold them."""

import errno
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
import transformers

import holdover
import zoo
from conftest import cached, render
from holdover.exact import disk


class Encoding(diffusers.DiffusionPipeline):
    """Only encodes, so that the encoder's own output can be compared."""

    def __init__(self, text_encoder, unet, scheduler):
        super().__init__()
        self.register_modules(text_encoder=text_encoder, unet=unet, scheduler=scheduler)

    @torch.no_grad()
    def __call__(self, **inputs):
        return self.text_encoder(**inputs)


ENCODERS = {
    "gemma": zoo.gemma,
    "llama": lambda: transformers.LlamaModel(transformers.LlamaConfig(**zoo.TEXT)),
    "qwen": zoo.qwen_vl,
}


def encoding(build=zoo.gemma):
    torch.manual_seed(0)
    return Encoding(build().eval(), zoo.unet(), diffusers.DDIMScheduler())


def prompts(*endings, length=32, shared=0):
    rows = [[3 + (i + shared) % 20 for i in range(22)] + ending for ending in endings]
    ids = torch.tensor([row + [0] * (length - len(row)) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "output_hidden_states": True}


def prefix(**settings):
    return holdover.Config(encoders=False, prefix={"block_size": 4, **settings})


def check(pipe, inputs):
    with torch.no_grad():
        expected = pipe.text_encoder(**inputs)
    output = pipe(**inputs)
    assert list(output) == list(expected)
    torch.testing.assert_close(output[0], expected[0], atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(output.hidden_states, expected.hidden_states, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ENCODERS)
def test_only_the_rest_is_computed(name):
    pipe = encoding(ENCODERS[name])
    with holdover.attach(pipe, prefix()) as cache:
        check(pipe, prompts([5, 6, 7]))
        check(pipe, prompts([9, 9], [8, 7, 6, 5, 4, 3, 9]))
        assert [access.hits for access in cache.trace("prefix")] == [5, 5]
        check(pipe, prompts([5, 6], length=24))
        assert cache.trace("prefix")[0].hits == 5  # the last block is cached, but something must be computed
        check(pipe, {**prompts([4]), "output_hidden_states": False})
        check(pipe, {**prompts([5]), "output_hidden_states": False})
        assert cache.trace("prefix")[0].hits == 5
        next(pipe.text_encoder.get_input_embeddings().parameters()).data.mul_(2)
        check(pipe, prompts([5, 6, 7]))
        assert cache.trace("prefix")[0].hits == 0


def test_media_are_in_the_key_and_can_be_resumed_after():
    pipe = encoding(zoo.qwen_vl)

    def with_image(seed, ending):
        inputs = prompts(ending)
        inputs["input_ids"][0, 8:13] = torch.tensor([28, 30, 30, 30, 30])
        pixels = torch.randn(16, 24, generator=torch.Generator().manual_seed(seed))
        kinds = (inputs["input_ids"] == 30).int()
        return {
            **inputs,
            "pixel_values": pixels,
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
            "mm_token_type_ids": kinds,
        }

    with holdover.attach(pipe, prefix()) as cache:
        for seed, ending, blocks in [(0, [5], 0), (0, [6, 7], 5), (1, [5], 2)]:
            check(pipe, with_image(seed, ending))
            assert cache.trace("prefix")[0].hits == blocks


@pytest.mark.parametrize(
    ("build", "flip", "why"),
    [
        (zoo.gemma, True, "padded on the left"),
        (zoo.umt5, False, "not a causal"),
        (lambda: zoo.gemma(use_bidirectional_attention=True), False, "later tokens"),
    ],
)
def test_it_computes_and_says_why_where_it_cannot_be_right(build, flip, why):
    pipe = encoding(build)
    inputs = {k: v.flip(1) if flip and torch.is_tensor(v) else v for k, v in prompts([5]).items()}
    with holdover.attach(pipe, prefix()) as cache:
        check(pipe, inputs)
        check(pipe, inputs)
    assert cache.report().caches["prefix"].hits == 0 and why in cache.report().caches["prefix"].reasons[0]


@pytest.mark.parametrize("name", ["sana", "qwen_image", "hunyuan_video"])
def test_through_real_pipelines(name):
    pipe, call = zoo.build(name)
    expected = render(pipe, call, prompt="the dog runs " * 3)
    with holdover.attach(pipe, holdover.Config(prefix=True)) as cache:
        render(pipe, call)
        assert np.allclose(render(pipe, call, prompt="the dog runs " * 3), expected, atol=1e-3)
    assert cache.report().caches["prefix"].hits >= 2
    assert "prefix" not in cached(pipe, call, holdover.Config())[1].caches


def on_disk(folder, **settings):
    return prefix(budget=0, host_budget=0, disk=str(folder), **settings)


def test_blocks_move_between_tiers_within_their_budgets(tmp_path):
    pipe = encoding()
    budgets = {"budget": 5000, "host_budget": 9000, "disk_budget": 40_000}
    with holdover.attach(pipe, prefix(**budgets, disk=str(tmp_path))) as cache:
        for shared in [0, 0, 1, 0, 2, 3, 1, 4, 5, 6, 0, 5]:
            check(pipe, prompts([5], shared=shared))
            report = cache.report().caches["prefix"]
            assert report.bytes <= 5000 and report.extra["host_bytes"] <= 9000 and report.extra["disk_bytes"] <= 40_000
    assert report.extra["hits_by_tier"].keys() == {"device", "host", "disk"} and not report.reasons
    assert len(report.extra["load_times"]) == 3


@pytest.fixture
def filled(tmp_path):
    pipe = encoding()
    with holdover.attach(pipe, on_disk(tmp_path)):
        pipe(**prompts([5]))
    return pipe


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:-4] + b"oops", lambda b: b""])
def test_a_damaged_block_is_recomputed_reported_and_replaced(filled, tmp_path, damage):
    victim = next(tmp_path.glob("*.safetensors"))
    victim.write_bytes(damage(victim.read_bytes()))
    with holdover.attach(filled, on_disk(tmp_path)) as cache:
        check(filled, prompts([6]))
        assert cache.trace("prefix")[0].hits == 0 and "recomputed" in cache.report().caches["prefix"].reasons[0]
        check(filled, prompts([7]))
        assert cache.trace("prefix")[0].hits == 5


def test_a_load_that_hangs_is_recomputed(filled, tmp_path, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(disk.DiskEntry, "__getitem__", lambda *_: release.wait(60))
    with holdover.attach(filled, on_disk(tmp_path, timeout=0.05)) as cache:
        check(filled, prompts([6]))
    release.set()
    assert "did not load within" in cache.report().caches["prefix"].reasons[0]


def test_a_full_disk_costs_only_the_blocks(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    pipe = encoding()
    monkeypatch.setattr(os, "fsync", full)
    with holdover.attach(pipe, prefix(disk=str(tmp_path))) as cache:
        check(pipe, prompts([5]))
        check(pipe, prompts([6]))
    report = cache.report().caches["prefix"]
    assert report.hits == 5 and "No space" in report.reasons[0] and not list(tmp_path.glob("*.safetensors*"))


KERNEL = """
import os, signal, sys, holdover
from test_prefix import check, encoding, on_disk, prompts
pipe = encoding()
with holdover.attach(pipe, on_disk(sys.argv[1], disk_budget=60_000)):
    for turn in range(60):
        check(pipe, prompts([5], shared=turn % 13))
    if sys.argv[2] == "dies":
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        pipe(**prompts([5], shared=17))
"""


def test_two_kernels_share_a_folder_and_one_dies_in_mid_write(tmp_path):
    (tmp_path / "notes.txt").write_text("not ours")
    command = [sys.executable, "-c", KERNEL, tmp_path]
    kernels = [subprocess.Popen([*command, fate], cwd=Path(__file__).parent) for fate in ("lives", "dies")]
    assert [kernel.wait(300) for kernel in kernels] == [0, -signal.SIGKILL]
    pipe = encoding()
    with holdover.attach(pipe, on_disk(tmp_path, disk_budget=60_000)) as cache:
        check(pipe, prompts([6], shared=59 % 13))
        check(pipe, prompts([6], shared=17))
    report = cache.report().caches["prefix"]
    assert report.hits == 5 and not report.reasons and report.extra["disk_bytes"] <= 60_000
    assert not list(tmp_path.glob(".*.partial")) and (tmp_path / "notes.txt").exists()
