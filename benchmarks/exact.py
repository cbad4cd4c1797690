"""The bit-identical caches: work removed, overhead, and the store's lookup time."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

import holdover
from common import race, run_parts, table
from holdover import architectures
from holdover.exact.keys import digest
from holdover.exact.store import CyclicStore
from holdover.pipeline.survey import Survey
from holdover.pipeline.targets import text_modules
from holdover.steps.request import model_basis


def repeated_work() -> None:
    pipe, calls = holdover.demo()
    names = text_modules(dict(pipe.transformer.named_modules()))

    def text_flops(**changes: Any) -> int:
        with FlopCounterMode(display=False) as counter:
            holdover.run(pipe, calls[0], **changes)
        return sum(
            sum(each.values()) for name, each in counter.get_flop_counts().items() if name.partition(".")[2] in names
        )

    needed = text_flops(num_inference_steps=1, num_frames=4)
    plain = text_flops()
    with holdover.attach(pipe, holdover.Config(projections={"min_weight_bytes": 0})) as cache:
        cached = text_flops()
        holdover.run(pipe, calls[1])
        trace = cache.trace("projections")
    print(f"\nText K/V FLOPs: {plain:,} uncached, {cached:,} cached, {needed:,} for one pass of each branch.")
    print(f"Repeated work gone: {(plain - cached) / (plain - needed):.1%}")
    print(f"Second request: {sum(access.hits for access in trace)} of {len(trace)} projections hit")


def _deep_sana() -> tuple[Any, dict[str, Any]]:
    """So narrow that Python is the limit, as it is for the real one on a fast GPU."""
    pipe, call = architectures.build("Sana 600M", "cpu", torch.float32, narrow=True)
    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "num_cross_attention_heads": 2}
    widths = {"cross_attention_head_dim": 16, "cross_attention_dim": 32, "caption_channels": 32}
    pipe.transformer = type(pipe.transformer)(**heads, **widths, num_layers=28).eval()
    for name in call:
        if name.endswith("embeds"):
            call[name] = call[name][:, :8, :32].contiguous()
        elif name.endswith("mask"):
            call[name] = call[name][:, :8]
    return pipe, call


def overhead() -> None:
    """Each cached call has a new prompt or fresh caches, so it pays for every weight check and first miss."""
    demo, calls = holdover.demo()
    cases = {
        "Demo, 50 steps": (demo, calls[0], 11),
        "Demo, 4 steps": (demo, {**calls[0], "num_inference_steps": 4}, 41),
        "CIFAR-10 UNet, 4 steps": (holdover.load("google/ddpm-cifar10-32")[0], {"num_inference_steps": 4}, 9),
    }
    for name in architectures.ARCHITECTURES:
        pipe, call = architectures.build(name, "cpu", torch.float32, narrow=True)
        cases[f"Narrow {name}, 8 steps"] = (pipe, {**call, "num_inference_steps": 8}, 5)
    pipe, call = _deep_sana()
    for steps in (4, 20, 50):
        cases[f"Sana of 28 tiny blocks, {steps} steps"] = (pipe, {**call, "num_inference_steps": steps}, 400 // steps)

    def row(name: str, pipe: Any, call: dict[str, Any], rounds: int) -> list[str]:
        warm = copy.copy(pipe)

        def first() -> None:
            with holdover.attach(pipe):
                holdover.run(pipe, call, seed=0)

        call = {**call, "seed": 0}
        with holdover.attach(warm):
            runs: dict[str, Any] = {"plain": functools.partial(holdover.run, pipe, call), "first": first}
            times = race({**runs, "repeat": functools.partial(holdover.run, warm, call)}, rounds)
        return [name, *(f"{times[run] / times['plain']:.3f}" for run in ("first", "repeat"))]

    table(["Time with Config() over time without", "First request", "Repeated"], (row(n, *c) for n, c in cases.items()))


def checks() -> None:
    """What it costs to be sure of the pipeline: under `attach` with a plan, and at the start of a study's method."""

    def row(model: str) -> list[str]:
        pipe, calls = holdover.load(model)
        study = holdover.Study(pipe, calls[:2], progress=False)
        config = study.tune(steps=8).config
        checked = copy.copy(pipe)
        holdover.attach(checked, config)
        runs: dict[str, Callable[[], object]] = {
            "uncached": functools.partial(holdover.run, pipe, calls[0]),
            "planned": functools.partial(holdover.run, checked, calls[0]),
            "plan's check": lambda: model_basis(Survey(pipe)),
            "study's check": study.prepare,
        }
        times = race(runs, 7)
        shares = [times["plan's check"] / times["planned"], times["study's check"] / times["uncached"]]
        return [model, *(f"{share:.1%}" for share in shares)]

    header = ["Model", "A plan's check, of an 8-step call", "A study's check, of an uncached call"]
    table(header, map(row, ["demo", "google/ddpm-cifar10-32"]))


def lookups() -> None:
    def workload(entries: int) -> Any:
        store = CyclicStore(entries * 100)
        keys = [digest(n) for n in range(entries * 2)]
        for key in keys:
            store.put(key, True, 100)
            assert store.bytes <= store.budget
        asked = list(itertools.islice(itertools.cycle(keys[:entries]), 100_000))
        return lambda: list(map(store.get, asked))

    # Qwen-Image makes about 6,000 entries in 50 steps.
    times = race({"usual": workload(6_000), "tenfold": workload(60_000)}, 7)
    print(f"\nLookup time at 60,000 entries over that at 6,000: {times['tenfold'] / times['usual']:.2f}")


def full_size() -> None:
    found = {name: architectures.shares(*architectures.build(name)) for name in architectures.ARCHITECTURES}
    table(
        ["Architecture", "Text K/V share of FLOPs", "Projection share of weights"],
        (
            [n, f"{s.text_flops:.1%}", f"{s.projection_weights:.1%} ({s.projection_bytes / 1e9:.2f} GB)"]
            for n, s in found.items()
        ),
    )


if __name__ == "__main__":
    run_parts(full_size, repeated_work, overhead, checks, lookups)
