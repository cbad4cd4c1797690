"""Holdover against its peers, on the same trained weights, calls and metric.

Each method runs in a process of its own, since cache-dit patches the pipeline's class. Its settings are screened on
a few calibration calls. Those that nothing cheaper beats are then scored on unseen calls, as far as is needed to
bracket each quality level. Finished methods are kept in --out, so the command resumes.
"""

import argparse
import functools
import itertools
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import holdover
from common import machine
from holdover.files import replacing, write_text
from holdover.pipeline.counting import CallCounter
from holdover.pipeline.devices import timed
from holdover.pipeline.private import execution_device
from holdover.study.metrics import frame_errors, pixels, psnr
from holdover.study.standings import LEVELS, Point, best_points, mean_psnr
from methods import METHODS, Call, Method, Plan, Setting, denoiser_of
from tables import Result, Results, comparison_tables

CALIBRATION = 8
MOST = 0.42  # of the uncached work. Dearer settings, and so those that skip nothing, are not scored


def count_blocks(denoiser: torch.nn.Module) -> CallCounter:
    """Counts the feed-forward layers or residual blocks that really run, by a layer beneath every cache's hooks."""

    def of_class(*names: str) -> list[torch.nn.Module]:
        return [module for module in denoiser.modules() if type(module).__name__ in names]

    def first_layer(block: torch.nn.Module) -> torch.nn.Module:
        return next(part for part in block.modules() if isinstance(part, torch.nn.Linear | torch.nn.Conv2d))

    blocks = of_class("FeedForward", "GLUMBConv") or of_class("ResnetBlock2D")
    return CallCounter(map(first_layer, blocks))


def unseen_prompts(model: str, stock: list[Call]) -> list[str]:
    if model != "demo":
        return [call["prompt"] for call in stock[CALIBRATION:] if "prompt" in call]
    # The demo's prompts have five words, and it knows every combination of them.
    sentences = [call["prompt"].split() for call in stock]
    choices = [sorted({words[position] for words in sentences}) for position in range(5)]
    combinations = [" ".join(words) for words in itertools.product(*choices)]
    used = {call["prompt"] for call in stock[:CALIBRATION]}
    prompts = [prompt for prompt in combinations if prompt not in used]
    np.random.default_rng(0).shuffle(prompts)
    return prompts


def unseen_calls(model: str, stock: list[Call], count: int) -> list[Call]:
    """New seeds throughout, and prompts that calibration did not use."""
    calls = [{**stock[0], "seed": 100 + index} for index in range(count)]
    prompts = unseen_prompts(model, stock)
    for call, prompt in zip(calls, itertools.cycle(prompts)):
        call["prompt"] = prompt
    return calls


class Run(NamedTuple):
    frames: np.ndarray
    seconds: float
    blocks: int


class Bench:
    """One model, with its calls and their uncached outputs."""

    def __init__(self, model: str, count: int, folder: Path) -> None:
        self.pipe, stock = holdover.load(model)
        self.folder = folder
        self.calibration = stock[:CALIBRATION]
        self.unseen = unseen_calls(model, stock, count)
        self.blocks = count_blocks(denoiser_of(self.pipe))
        if hasattr(self.pipe, "unet"):
            self.pipe.unet.to(memory_format=torch.channels_last)  # faster, for every method alike
        self.run(stock[0], num_inference_steps=2)  # a warm-up
        uncached = self.run(stock[0])
        self.uncached_seconds = uncached.seconds
        self.uncached_blocks = uncached.blocks

    def run(self, call: Call, **changes: Any) -> Run:
        before = self.blocks.count
        work = functools.partial(holdover.run, self.pipe, call, output_type="np", **changes)
        output, seconds = timed(work, execution_device(self.pipe))
        frames = pixels(output[0])[0]
        return Run(frames, seconds, blocks=self.blocks.count - before)

    def reference(self, call: Call) -> np.ndarray:
        path = self.folder / f"reference-{call['seed']}.npy"
        if not path.exists():
            with replacing(path) as partial, partial.open("wb") as file:
                np.save(file, self.run(call).frames)
        return np.load(path)

    def speedup(self, runs: list[Run], call: Call) -> float:
        """The machine drifts, so the baseline is the faster of the uncached calls before and after `runs`."""
        before = self.uncached_seconds
        self.uncached_seconds = self.run(call).seconds
        baseline = min(before, self.uncached_seconds)
        return baseline / statistics.median(run.seconds for run in runs)

    def score(self, method: Method, setting: Setting, calls: list[Call], clock: bool) -> Point:
        references = [self.reference(call) for call in calls]
        with method.enabled(**setting) as changes:
            runs = [self.run(call, **changes) for call in calls]
        scores = []
        for reference, run in zip(references, runs, strict=True):
            error = float(np.mean(frame_errors(reference, run.frames)))
            scores.append(psnr(error))
        blocks = statistics.fmean(run.blocks for run in runs)
        steps = method.steps * blocks / self.uncached_blocks
        point = Point(setting=setting, steps=round(steps, 2), psnr=[round(score, 2) for score in scores])
        if clock:
            point["speedup"] = round(self.speedup(runs, calls[0]), 3)
        stage = "scored" if clock else "screened"
        print(f"{stage} {setting} {steps:.1f} steps {np.mean(scores):.1f} dB", flush=True)
        return point


def bracket(front: list[Point], level: float, quality: Callable[[int], float]) -> None:
    """Score neighbours along the screened frontier until one lies on each side of `level`, or it ends."""
    reaching = [index for index, point in enumerate(front) if mean_psnr(point) >= level]
    start = reaching[0] if reaching else len(front) - 1
    starts_above = quality(start) >= level
    cheaper = range(start - 1, -1, -1)
    dearer = range(start + 1, len(front))
    neighbours = cheaper if starts_above else dearer
    for index in neighbours:
        above = quality(index) >= level
        if above != starts_above:
            return


def fit_costs(plan: Plan) -> dict[str, float]:
    """The time of a fit in uncached calls, by its steps. A study keeps its fits, so this must come first."""
    references = plan.study.prepare().references
    uncached_seconds = statistics.median(reference.seconds for reference in references)
    costs = {}
    for setting in plan.settings():
        if "later" in setting:
            continue
        _, seconds = timed(functools.partial(plan.study.fit, **setting), None)
        costs[str(setting["steps"])] = round(seconds / uncached_seconds, 2)
    return costs


def measure(name: str, bench: Bench) -> Result:
    result = Result(points=[], machine=machine(execution_device(bench.pipe)))
    kind = METHODS[name]
    has_transformer = getattr(bench.pipe, "transformer", None) is not None
    if kind.transformers_only and not has_transformer:
        result["why"] = "it caches transformer blocks, and this is a UNet"
        return result
    method = kind(bench.pipe, bench.calibration)
    if isinstance(method, Plan):
        result["fit_in_uncached_calls"] = fit_costs(method)

    screening_calls = bench.calibration[: method.screening]
    screened = [bench.score(method, setting, screening_calls, clock=False) for setting in method.settings()]
    cheap = [point for point in screened if point["steps"] <= MOST * method.steps]
    front = best_points(cheap, "steps")
    if not front:
        result["why"] = "no setting skipped enough"
        return result

    scored: dict[int, Point] = {}

    def quality(index: int) -> float:
        if index not in scored:
            scored[index] = bench.score(method, front[index]["setting"], bench.unseen, clock=True)
        return mean_psnr(scored[index])

    for level in LEVELS:
        bracket(front, level, quality)
    if isinstance(method, Plan):  # for the comparison at equal cost
        quality(len(front) - 1)
    result["points"] = [scored[index] for index in sorted(scored)]
    result["screened"] = len(screened)
    return result


def measure_in_child(model: str, name: str, args: argparse.Namespace) -> bool:
    """Run this script for one method, and tell whether it succeeded."""
    print(f"{model}: {name}", flush=True)
    options = ["--calls", str(args.calls), "--out", str(args.out), "--methods", name, "--child"]
    child = subprocess.run([sys.executable, __file__, model, *options])
    return child.returncode == 0


def print_standings(results: Results) -> None:
    print(f"\n{comparison_tables(results)}\n")
    for model, methods in results.items():
        machines = sorted({result["machine"] for result in methods.values()})
        print(f"{model} ran on {'; '.join(machines)}.")
        for name, result in methods.items():
            if "why" in result:
                print(f"{name} does not apply: {result['why']}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["demo", "google/ddpm-cifar10-32"], help="hub names or folders")
    parser.add_argument("--calls", type=int, default=30, help="unseen calls to score on")
    parser.add_argument("--out", type=Path, default=Path("comparison"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), metavar="NAME")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    results: Results = {}
    for model in args.models:
        short_name = Path(model).name
        folder = args.out / f"{short_name}-{args.calls}"
        folder.mkdir(parents=True, exist_ok=True)
        for name in args.methods:
            path = folder / f"{name}.json"
            if args.child:
                result = measure(name, Bench(model, args.calls, folder))
                write_text(path, json.dumps(result))
                return
            if not path.exists():
                succeeded = measure_in_child(model, name, args)
                if not succeeded:
                    print(f"{name} failed on {model}, and is left out.")
                    continue
            methods = results.setdefault(short_name, {})
            methods[name] = json.loads(path.read_text())
    write_text(args.out / "comparison.json", json.dumps(results, separators=(",", ":")) + "\n")
    print_standings(results)


if __name__ == "__main__":
    with torch.no_grad():
        main()
