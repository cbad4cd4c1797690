"""The GPU path: the CUDA tests, then timings of full-size architectures with random weights. Nothing is downloaded.

Random weights give timings only. With --small it runs narrow models, on the CPU if there is no GPU.
"""

import argparse
import functools
import gc
import statistics
import subprocess
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import holdover
from common import machine, table
from holdover import architectures
from holdover.engine import UNCACHED, Engine
from holdover.pipeline.devices import timed
from holdover.pipeline.hooks import Hooks
from holdover.pipeline.parts import bind, denoisers
from holdover.pipeline.private import Pipeline
from holdover.pipeline.survey import Survey
from holdover.pipeline.targets import projection_modules, weight_bytes
from holdover.steps.basis import Basis
from holdover.steps.recipe import Plan
from holdover.steps.request import Request, model_basis
from holdover.steps.schedule import Schedule
from prefix import encode_only, layerwise, prompts
from training import added_time, one_lesson

PERIOD = 4  # a plan computes every fourth step
# Steps, and other changes to the call.
CASES: dict[str, dict[str, Any]] = {
    "Qwen-Image": {"num_inference_steps": 16},
    "Sana 600M": {"num_inference_steps": 20},
    "Sana 600M, 8 images": {"num_inference_steps": 20, "num_images_per_prompt": 8},
    "Wan 1.3B": {"num_inference_steps": 20},
    "Flux": {"num_inference_steps": 20},
    "Helios 14B": {"num_inference_steps": 8},
}
HEADER = [
    "Model",
    "Plan over its steps' share",
    "Compiled",
    "Plan over as many uncached steps",
    "Plan's check of the model over the plan's time",
    "Host waits: the plan's, the pipeline's",
    "Bit-identical",
    "Time with Config()",
    "With offload_weights",
    "Peak GB: uncached, Config(), offload_weights",
]


def timing_plan(pipe: Pipeline, call: dict[str, Any]) -> holdover.FittedPlan:
    """A plan with made-up weights, which costs what a fitted one does, its checks included."""
    seen: list[tuple[Schedule, Basis]] = []

    def start(request: Request) -> holdover.Trajectory:
        seen.append((request.schedule, request.basis))
        steps = len(request.schedule.timesteps)
        return holdover.FixedMask.even(1, steps).start(steps)

    arguments = {name: value for name, value in call.items() if name != "seed"}
    with Hooks() as hooks:
        Engine(UNCACHED).call(pipe, hooks, pipe, bind(pipe, (), arguments), start)
    schedule, basis = seen[0]
    is_spatial = len(basis.shapes[0]) >= 3
    views = ("", ".blur", ".mean") if is_spatial else ("",)
    terms = [f"{name}{view}" for name in ("first", "latent0", "velocity0") for view in views]
    mix = {name: 0.01 + at / 1000 for at, name in enumerate(terms)} | {"latent0": 0.9}
    steps = len(schedule.timesteps)
    computed = tuple(range(0, steps, PERIOD))
    plan = Plan(steps=steps, computed=computed, mixes=(mix,) * len(computed), schedule=schedule)
    return holdover.FittedPlan(plans=(plan,), basis=basis)


def host_waits(run: Callable[[], Any]) -> str:
    """How often Holdover's code made the host wait for the GPU, and how often any other code did."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    places = [Path(each.filename) for each in caught if "called a synchronizing" in str(each.message)]
    ours = sum(place.is_relative_to(Path(holdover.__file__).parent) for place in places)
    return f"{ours}, {len(places) - ours}"


def worth_offloading(pipe: Pipeline) -> bool:
    models = denoisers(pipe).values()
    projections = [part for model in models for part in projection_modules(dict(model.named_modules())).values()]
    return sum(map(weight_bytes, projections)) > 0.1 * sum(map(weight_bytes, models))


def compile_denoisers(pipe: Pipeline, backend: str) -> None:
    models: list[Any] = list(denoisers(pipe).values())
    for model in models:
        try:
            model.compile_repeated_blocks(backend=backend)
        except ValueError:  # it names none
            model.compile(backend=backend)


def measure(pipe: Pipeline, call: dict[str, Any], device: torch.device, compiled: bool) -> list[str]:
    cuda = device.type == "cuda"
    plan = timing_plan(pipe, call)  # also the warm-up
    count = plan.counts[0]
    share = plan.counts[0] / plan.plans[0].steps
    run = functools.partial(holdover.run, pipe, call)
    outputs: list[torch.Tensor] = []
    peaks: list[str] = []

    def seconds(work: Callable[[], Any] = run) -> float:
        """The median of as many runs as fill two seconds on a GPU."""
        times: list[float] = []
        while not times or (cuda and sum(times) < 2):
            times.append(timed(work, device)[1])
        return statistics.median(times)

    def keep() -> None:
        outputs.append(torch.as_tensor(run()[0]).cpu())

    def seconds_and_peak() -> float:
        if not cuda:
            return seconds(keep)
        torch.cuda.reset_peak_memory_stats()
        taken = seconds(keep)
        peaks.append(f"{torch.cuda.max_memory_allocated() / 1e9:.1f}")
        return taken

    plain = seconds_and_peak()
    fewer = seconds(functools.partial(run, num_inference_steps=count))
    with holdover.attach(pipe, UNCACHED.replace(steps=plan)):
        waits = host_waits(run) if cuda else "-"
        planned = seconds()
    check = statistics.median(timed(lambda: model_basis(Survey(pipe)), device)[1] for _ in range(9))
    exact = []
    # Offloading is timed only where the projections are a real share of the weights.
    for offload in (False, True) if worth_offloading(pipe) else (False,):
        with holdover.attach(pipe, holdover.Config(projections={"offload_weights": offload})):
            keep()  # fills the caches
            exact.append(f"{seconds_and_peak() / plain:.3f}")
    ratio = "-"
    if compiled:
        compile_denoisers(pipe, "inductor" if cuda else "eager")
        run(num_inference_steps=2)
        full = seconds()
        with holdover.attach(pipe, UNCACHED.replace(steps=plan)):
            run()  # hooking a model that is compiled whole compiles it once more
            ratio = f"{seconds() / full / share:.3f}"
    same = all(torch.equal(outputs[0], output) for output in outputs)
    times = [f"{planned / plain / share:.3f}", ratio, f"{planned / fewer:.3f}", f"{check / planned:.3f}"]
    return [*times, waits, str(same), *[*exact, "-"][:2], ", ".join(peaks) or "-"]


def build(name: str, args: argparse.Namespace, device: torch.device) -> tuple[Pipeline, dict[str, Any]]:
    if args.model:
        pipe, (call, *_) = holdover.load(args.model, device=str(device), output_type="latent")
    else:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        pipe, call = architectures.build(name.partition(",")[0], device, dtype, narrow=args.small)
    steps = {"num_inference_steps": 8} if args.small or args.model else {}
    return pipe, {**call, **CASES.get(name, {}), **steps, "seed": 0}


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


def training(name: str, args: argparse.Namespace, device: torch.device) -> list[str]:
    """One lesson of a 4-step plan."""
    pipe, call = build(name, args, device)
    call["num_inference_steps"] = 4 * PERIOD
    plan = timing_plan(pipe, call)
    peak = "-"
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    trained, seconds = timed(lambda: one_lesson(pipe, call, plan), device)
    if device.type == "cuda":
        peak = f"{torch.cuda.max_memory_allocated() / 1e9:.1f}"
    return [name, peak, f"{seconds:.1f}", f"{added_time(pipe, call, trained, rounds=3):.3f}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--model", help="time this checkpoint instead: a hub name or a folder")
    parser.add_argument("--minutes", type=float, default=8, help="later rows are cut short to end within this")
    args = parser.parse_args()
    began = time.monotonic()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cpu" and not args.small:
        parser.error("there is no CUDA device. Use --small to try the benchmark on the CPU.")
    print(machine(device))
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=line", str(Path(__file__).parents[1] / "tests/test_cuda.py")]
    failed = device.type == "cuda" and subprocess.run(tests).returncode != 0
    loading(device, args.small)

    def training_rows() -> Iterator[list[str]]:
        for name in [args.model] if args.model else ["Wan 1.3B", "Flux"]:
            yield guarded(name, functools.partial(training, name, args, device))

    def guarded(name: str, work: Callable[[], list[str]]) -> list[str]:
        nonlocal failed
        try:
            return work()
        except Exception:  # such as running out of memory, which should not cost the other rows
            traceback.print_exc()
            failed = True
            return [name, "failed"]
        finally:
            gc.collect()
            torch.cuda.empty_cache()

    def timings(name: str, compiled: bool) -> list[str]:
        return [name, *measure(*build(name, args, device), device, compiled)]

    def rows() -> Iterator[list[str]]:
        nonlocal failed
        names = [args.model] if args.model else [name for name in CASES if not (args.small and "," in name)]
        for done, name in enumerate(names):
            left = args.minutes * 60 - (time.monotonic() - began)
            if left < 60:
                yield [name, "out of time"]
                continue
            # Compiling is the first thing to go when time is short.
            compiled = left > 40 * (len(names) - done) + 60 and "," not in name
            row = guarded(name, functools.partial(timings, name, compiled))
            failed = failed or "True" not in row
            yield row

    table(["Training", "Peak GB", "Seconds a lesson", "Trained plan's time over untrained"], training_rows())
    table(HEADER, rows())
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
