"""Holdover against its peers, on the same trained weights, calls and metric.

Each method runs in a process of its own, since cache-dit patches the pipeline's class. Its settings are screened on
a few calibration calls. Those that nothing cheaper beats are then scored on unseen calls, as far as is needed to
bracket each quality level. Finished work is kept in --out, so the command resumes, and a method whose file is
deleted there is measured again.
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import subjects
from common import machine
from holdover.exact.keys import digest
from holdover.files import replacing, write_text
from holdover.pipeline.counting import CallCounter
from holdover.pipeline.devices import timed
from holdover.pipeline.private import execution_device
from holdover.study.metrics import frame_errors, pixels, psnr
from holdover.study.standings import LEVELS, Point, best_points, mean_psnr
from methods import METHODS, Method, Plan, Setting, TrainedPlan, denoiser_of
from subjects import Call
from tables import Result, Results, comparison_tables

TIMED = 5  # single calls, where the scores come from batches
MOST = 0.42  # of the uncached work. Dearer settings, and so those that skip nothing, are not scored


def count_blocks(denoiser: torch.nn.Module) -> CallCounter:
    """Counts the feed-forward layers or residual blocks that really run, by a layer beneath every cache's hooks."""

    def of_class(*names: str) -> list[torch.nn.Module]:
        return [module for module in denoiser.modules() if type(module).__name__ in names]

    def first_layer(block: torch.nn.Module) -> torch.nn.Module:
        return next(part for part in block.modules() if isinstance(part, torch.nn.Linear | torch.nn.Conv2d))

    blocks = of_class("FeedForward", "GLUMBConv") or of_class("ResnetBlock2D")
    single_streams = [block.get_submodule("proj_mlp") for block in of_class("FluxSingleTransformerBlock")]
    return CallCounter([*map(first_layer, blocks), *single_streams])


class Run(NamedTuple):
    frames: np.ndarray  # of each sample
    seconds: float
    blocks: int


class Bench:
    """One model, with its calls and their uncached outputs."""

    def __init__(self, model: str, args: argparse.Namespace, folder: Path) -> None:
        self.subject = subjects.load(model, args.calls)
        self.pipe = self.subject.pipe
        self.folder = folder
        self.batch = args.batch
        self.blocks = count_blocks(denoiser_of(self.pipe))
        if hasattr(self.pipe, "unet"):
            self.pipe.unet.to(memory_format=torch.channels_last)  # faster, for every method alike
        first = self.subject.calibration[:1]
        self.run(first, num_inference_steps=2)  # a warm-up
        uncached = self.run(first)
        self.uncached_seconds = uncached.seconds
        self.uncached_blocks = uncached.blocks

    def run(self, calls: list[Call], **changes: Any) -> Run:
        """As one batch, in which each call has the noise that it has alone."""
        device = execution_device(self.pipe)
        arguments = {name: value for name, value in calls[0].items() if name != "seed"}
        arguments["generator"] = [torch.Generator(device).manual_seed(call["seed"]) for call in calls]
        if "prompt" not in arguments:
            arguments["batch_size"] = len(calls)
        elif len(calls) > 1:
            arguments["prompt"] = [call["prompt"] for call in calls]
        before = self.blocks.count
        output, seconds = timed(functools.partial(self.pipe, **arguments | changes, output_type="np"), device)
        return Run(pixels(output[0])[0], seconds, blocks=self.blocks.count - before)

    def runs(self, calls: list[Call], batch: int, **changes: Any) -> list[Run]:
        return [self.run(calls[at : at + batch], **changes) for at in range(0, len(calls), batch)]

    def references(self, calls: list[Call]) -> list[np.ndarray]:
        paths = {call["seed"]: self.folder / f"reference-{call['seed']}.npy" for call in calls}
        while missing := [call for call in calls if not paths[call["seed"]].exists()][: self.batch]:
            for call, frames in zip(missing, self.run(missing).frames, strict=True):
                with replacing(paths[call["seed"]]) as partial, partial.open("wb") as file:
                    np.save(file, frames)
        return list(map(np.load, paths.values()))

    def speedup(self, runs: list[Run], call: Call) -> float:
        """The machine drifts, so the baseline is the faster of the uncached calls before and after `runs`."""
        before = self.uncached_seconds
        self.uncached_seconds = self.run([call]).seconds
        baseline = min(before, self.uncached_seconds)
        return baseline / statistics.median(run.seconds for run in runs)

    def _score(self, method: Method, setting: Setting, calls: list[Call], clock: bool) -> Point:
        references = self.references(calls)
        batch = self.batch if method.is_fixed else 1
        with (method.enabled if clock else method.screened)(**setting) as changes:
            runs = self.runs(calls, batch, **changes)
            singles = self.runs(calls[:TIMED], 1, **changes) if clock and batch > 1 else runs
        outputs = np.concatenate([run.frames for run in runs])
        scores = [psnr(statistics.fmean(errors)) for errors in frame_errors(np.stack(references), outputs)]
        blocks = statistics.fmean(run.blocks for run in runs)
        steps = method.steps * blocks / self.uncached_blocks
        point = Point(setting=setting, steps=round(steps, 2), psnr=[round(score, 2) for score in scores])
        if clock:
            point["speedup"] = round(self.speedup(singles, calls[0]), 3)
        return point

    def score(self, method: Method, setting: Setting, calls: list[Call], clock: bool) -> Point:
        """Each point is kept as soon as it is scored."""
        minutes = method.minutes if isinstance(method, TrainedPlan) and clock else None
        path = self.folder / f"point-{digest(type(method).__name__, setting, len(calls), clock, minutes).hex()}.json"
        if not path.exists():
            write_text(path, json.dumps(self._score(method, setting, calls, clock)))
        point = json.loads(path.read_text())
        stage = "scored" if clock else "screened"
        print(f"{stage} {setting} {point['steps']:.1f} steps {mean_psnr(point):.1f} dB", flush=True)
        return point


def bracket(front: list[Point], level: float, lead: float, quality: Callable[[int], float]) -> None:
    """Score neighbours along the screened frontier until one lies on each side of `level`, or it ends."""
    reaching = [index for index, point in enumerate(front) if mean_psnr(point) + lead >= level]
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
    references = plan.plans.prepare().references
    uncached_seconds = statistics.median(reference.seconds for reference in references)
    costs = {}
    for setting in plan.settings():
        if "later" in setting or plan.plans.has_plan(**setting):
            continue
        _, seconds = timed(functools.partial(plan.plans.fit, **setting), None)
        costs[str(setting["steps"])] = round(seconds / uncached_seconds, 2)
    return costs


def measure(name: str, bench: Bench, minutes: float) -> Result:
    result = Result(points=[], machine=machine(execution_device(bench.pipe)))
    kind = METHODS[name]
    has_transformer = getattr(bench.pipe, "transformer", None) is not None
    if kind.transformers_only and not has_transformer:
        result["why"] = "it caches transformer blocks, and this is a UNet"
        return result
    method = kind(bench.subject, bench.folder, minutes)
    if isinstance(method, TrainedPlan):
        result["minutes"] = minutes
    elif isinstance(method, Plan):
        result["fit_in_uncached_calls"] = fit_costs(method)

    screening_calls = bench.subject.calibration[: method.screening]
    screened = [bench.score(method, setting, screening_calls, clock=False) for setting in method.settings()]
    cheap = [point for point in screened if point["steps"] <= MOST * method.steps]
    front = best_points(cheap, "steps")
    if not front:
        result["why"] = "no setting skipped enough"
        return result

    scored: dict[int, Point] = {}

    def quality(index: int) -> float:
        if index not in scored:
            scored[index] = bench.score(method, front[index]["setting"], bench.subject.unseen, clock=True)
        return mean_psnr(scored[index])

    for level in LEVELS:
        bracket(front, level, method.lead, quality)
    if type(method) is Plan:  # for the comparison at equal cost
        quality(len(front) - 1)
    result["points"] = [scored[index] for index in sorted(scored)]
    result["screened"] = len(screened)
    return result


def measure_in_child(model: str, name: str, args: argparse.Namespace) -> bool:
    """Run this script for one method, and tell whether it succeeded."""
    print(f"{model}: {name}", flush=True)
    options = [f"--{option}={getattr(args, option)}" for option in ("calls", "batch", "minutes", "out")]
    child = subprocess.run([sys.executable, __file__, model, *options, "--methods", name, "--child"])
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
    parser.add_argument("models", nargs="*", default=subjects.MODELS, help="hub names or folders")
    parser.add_argument("--calls", type=int, default=100, help="unseen calls to score on")
    parser.add_argument("--batch", type=int, default=1, help="calls to score at once, where that changes no result")
    parser.add_argument("--minutes", type=float, default=10, help="of training, for each trained plan")
    parser.add_argument("--out", type=Path, default=Path("comparison"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), metavar="NAME")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    results: Results = {}
    for model in args.models:
        short_name = Path(model).name
        folder = args.out / short_name
        folder.mkdir(parents=True, exist_ok=True)
        for name in args.methods:
            path = folder / f"{name}.json"
            if args.child:
                result = measure(name, Bench(model, args, folder), args.minutes)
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
