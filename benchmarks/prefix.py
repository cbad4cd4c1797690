"""Encoder outputs, prefix blocks and layer-wise loading, on the trained SmolLM2-135M-Instruct."""

import copy
import itertools
import statistics
import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import diffusers
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import holdover
from common import machine, race, table
from holdover.models.architectures import sana_around
from holdover.prefix import cache as prefix

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class EncodeOnly(diffusers.SanaPipeline):
    """A call is the text encoder's alone, with all that the caches add to a call."""

    @torch.no_grad()
    def __call__(self, **inputs: Any) -> Any:
        return self.text_encoder(**inputs, use_cache=False)[0]


class LoadFirst(holdover.LayerLoad):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.wait_all()


def encode_only(encoder: Any) -> Any:
    return EncodeOnly(**sana_around(encoder, None)[0].components)


def prompts(shared: int, own: int, padding: int = 0, device: Any = "cpu") -> Callable[[], dict[str, Any]]:
    """Makes inputs that have the same `shared` tokens, and then new ones every time."""
    seeds = itertools.count(1)

    def tokens(seed: int, count: int) -> torch.Tensor:
        return torch.randint(100, 20_000, (1, count), generator=torch.Generator().manual_seed(seed))

    def make() -> dict[str, Any]:
        ids = torch.cat([tokens(0, shared), tokens(next(seeds), own), torch.zeros(1, padding, dtype=torch.long)], 1)
        return {"input_ids": ids.to(device), "attention_mask": (ids > 0).long().to(device)}

    return make


def against_uncached(pipe: Any, config: holdover.Config, make: Callable[[], dict[str, Any]]) -> list[str]:
    plain = copy.copy(pipe)
    with holdover.attach(pipe, config):
        times = race({"plain": lambda: plain(**make()), "cached": lambda: pipe(**make())}, 11)
        inputs = make()
        with FlopCounterMode(display=False) as counter:
            output = pipe(**inputs)
    expected = plain(**inputs)
    error = (output - expected).norm() / expected.norm()
    return [f"{times['plain'] / times['cached']:.2f}x", f"{error:.1e}", f"{counter.get_total_flops() / 1e9:.1f}"]


def layerwise(pipe: Any, settings: dict[str, Any], make: Callable[[], dict[str, Any]], rounds: int = 11) -> list[str]:
    """Time with layer-wise loading over load-then-compute, and the share of the load that nobody waited for."""
    hidden = []
    with holdover.attach(pipe, holdover.Config(encoders=False, prefix={"budget": 0, **settings})) as cache:
        inputs = make()
        pipe(**inputs)

        def overlapped() -> None:
            pipe(**inputs)
            hidden.append(cache.report().caches["prefix"].extra["load_hidden"])

        def load_first() -> None:
            with mock.patch.object(prefix, "LayerLoad", LoadFirst):
                pipe(**inputs)
                cache.report()

        times = race({"overlapped": overlapped, "first": load_first}, rounds, pipe.device)
    return [f"{times['overlapped'] / times['first']:.2f}", f"{statistics.median(hidden):.0%}"]


if __name__ == "__main__":
    print(machine())
    pipe = encode_only(transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32))
    short = prompts(0, 32)()
    repeated = prompts(208, 32)()
    cases = {
        "Repeated prompt of 240 tokens": (holdover.Config(), lambda: repeated),
        "Repeated prompt of 32 tokens": (holdover.Config(), lambda: short),
        "New prompt of 240 tokens, Config()": (holdover.Config(), prompts(208, 32)),
        "208 shared tokens, then 32": (holdover.Config(prefix=True), prompts(208, 32)),
        "The same, padded as Sana does to 506": (holdover.Config(prefix=True), prompts(208, 32, 266)),
    }
    table(
        ["Weight check included", "Speed-up", "Relative error", "GFLOPs"],
        ([n, *against_uncached(pipe, *c)] for n, c in cases.items()),
    )
    with tempfile.TemporaryDirectory() as folder:
        tiers: dict[str, Any] = {"Host": {}, "Disk": {"host_budget": 0, "disk": folder}}
        rows = ([name, *layerwise(pipe, settings, prompts(1024, 15))] for name, settings in tiers.items())
        table(["1,024 tokens from", "Time over load-then-compute", "Load time hidden"], rows)
