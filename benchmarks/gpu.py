"""The GPU path: the CUDA tests, then timings of full-size architectures with random weights. Nothing is downloaded.

Random weights give timings only. With --small it runs narrow models, on the CPU if there is no GPU.
"""

import argparse
import contextlib
import functools
import gc
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import holdover
from common import machine, race, table
from holdover import architectures
from holdover.caches.exact import timed
from holdover.caches.hooks import Hooks, denoisers
from holdover.caches.plan import Plan
from holdover.caches.schedule import Schedule
from holdover.runtime import Engine, bind
from holdover.study.runner import UNCACHED
from prefix import encode_only, layerwise, prompts

STEPS, COMPUTED = 8, (0, 4)


def timing_plan(pipe: Any, call: dict[str, Any]) -> holdover.FittedPlan:
    """A plan with made-up weights, which costs what a fitted one does."""
    schedules: list[Schedule] = []

    def start(schedule: Schedule, later: bool) -> holdover.Trajectory:
        schedules.append(schedule)
        return holdover.FixedMask.even(1, STEPS).start(STEPS)

    with Hooks() as hooks:
        Engine(UNCACHED).run(pipe, hooks, pipe, bind(pipe, (), {k: v for k, v in call.items() if k != "seed"}), start)
    mix: Any = {"stepped": 1.0, "first": 0.01, "latent0": -0.01, "velocity0": 0.01}
    plan = Plan(
        steps=len(schedules[0].timesteps), computed=COMPUTED, mixes=(mix,) * len(COMPUTED), schedule=schedules[0]
    )
    return holdover.FittedPlan(plans=(plan,))


@contextlib.contextmanager
def counting_waits(device: torch.device) -> Iterator[list[Any]]:
    """Collects a warning for each time that the host waits for the GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always" if device.type == "cuda" else "ignore")
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            if device.type == "cuda":
                torch.cuda.set_sync_debug_mode("default")


def measure(name: str, model: str | None, device: torch.device, small: bool, compiled: bool) -> list[str]:
    cuda = device.type == "cuda"
    if model is None:
        pipe, call = architectures.build(name, device, torch.bfloat16 if cuda else torch.float32, narrow=small)
    else:
        pipe, (call, *_) = holdover.load(model, device=str(device), output_type="latent")
    call = {**call, "num_inference_steps": STEPS, "seed": 0}
    run = functools.partial(holdover.run, pipe, call)
    plan = UNCACHED.replace(steps=timing_plan(pipe, call))
    outputs: dict[str, Any] = {}
    peaks: dict[str, float] = {}

    def under(config: holdover.Config) -> None:
        with holdover.attach(pipe, config):
            run()

    def once(label: str) -> float:
        if cuda:
            torch.cuda.reset_peak_memory_stats()
        output, seconds = timed(run, device)
        outputs[label], peaks[label] = (
            torch.as_tensor(output[0]),
            torch.cuda.max_memory_allocated() / 1e9 if cuda else 0,
        )
        return seconds

    with counting_waits(device) as own:  # also the warm-up
        holdover.run(pipe, call, num_inference_steps=len(COMPUTED))
    plain = once("plain")
    with counting_waits(device) as waits:
        under(plan)
    share = len(COMPUTED) / STEPS
    eager = timed(functools.partial(under, plan), device)[1] / plain / share
    with holdover.attach(pipe, holdover.Config(projections={"offload_weights": True})):
        once("first")
        exact = once("exact") / plain
    same = all(torch.equal(outputs["plain"], outputs[label]) for label in ("first", "exact"))
    ratio = "-"
    if compiled:
        for denoiser in denoisers(pipe).values():
            compile_ = denoiser.compile_repeated_blocks if denoiser._repeated_blocks else denoiser.compile
            compile_(backend="inductor" if cuda else "eager")
        times = race({"plain": run, "plan": functools.partial(under, plan)}, 1, device)
        ratio = f"{times['plan'] / times['plain'] / share:.3f}"
    memory = f"{peaks['plain']:.1f}, {peaks['exact']:.1f}" if cuda else "-"
    return [
        name,
        f"{eager:.3f}",
        ratio,
        f"{len(waits)} ({len(own)})" if cuda else "-",
        str(same),
        f"{exact:.3f}",
        memory,
    ]


def loading(device: torch.device, small: bool) -> None:
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4} if small else {}
    with device:
        encoder = transformers.Gemma2Model(transformers.Gemma2Config(vocab_size=20_000, **sizes)).eval()
    pipe = encode_only(encoder.bfloat16() if device.type == "cuda" else encoder)
    row = layerwise(pipe, {}, prompts(208, 15, 283, device), rounds=3 if small else 11)
    table(
        ["Sana's text encoder, from the host", "Time over load-then-compute", "Load time hidden"],
        [["208 tokens", *row]],
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--model", help="time this checkpoint instead: a hub name or a folder")
    parser.add_argument("--minutes", type=float, default=8, help="later rows are cut short to end within this")
    args, began = parser.parse_args(), time.monotonic()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and not args.small:
        parser.error("there is no CUDA device. Use --small to try the benchmark on the CPU.")
    print(machine(device))
    tests = [sys.executable, "-m", "pytest", "-q", str(Path(__file__).parents[1] / "tests/test_cuda.py")]
    failed = device.type == "cuda" and subprocess.run(tests).returncode != 0
    loading(device, args.small)

    def rows() -> Iterator[list[str]]:
        nonlocal failed
        names = [args.model] if args.model else ["Qwen-Image", "Sana 600M", "Wan 1.3B", "Flux", "Helios 14B"]
        for done, name in enumerate(names):
            left = args.minutes * 60 - (time.monotonic() - began)
            if left < 45:
                yield [name, "out of time", *["-"] * 5]
                continue
            # Compiling is the first thing to go when time is short.
            compiled = left > 45 * (len(names) - done) + 45
            try:
                row = measure(name, args.model, device, args.small, compiled)
            except Exception:  # such as running out of memory, which should not cost the other rows
                traceback.print_exc()
                row = [name, "failed", *["-"] * 5]
            failed = failed or row[4] != "True"
            yield row
            gc.collect()
            torch.cuda.empty_cache()

    header = ["Plan's time over its steps' share", "Compiled", f"Host waits (uncached at {len(COMPUTED)} steps)"]
    table(["Model", *header, "Bit-identical", "Time with exact caches", "Peak GB without, with"], rows())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
