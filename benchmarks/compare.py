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
from typing import Any

import numpy as np
import torch

import holdover
from common import machine, table
from holdover.exact.cache import timed
from holdover.files import replacing, write_text
from holdover.study.metrics import frame_errors, pixels, psnr
from holdover.study.standings import LEVELS, at_cost, at_quality, best_points
from methods import METHODS, Method

CALIBRATION = 8
MOST = 0.42  # of the uncached work. Dearer settings, and so those that skip nothing, are not scored


def count_blocks(denoiser: Any) -> list[int]:
    """Counts the feed-forward layers or residual blocks that really run, beneath every cache's hooks."""
    count = [0]
    parts = [m for m in denoiser.modules() if type(m).__name__ in ("FeedForward", "GLUMBConv")]

    def counting(plain: Any) -> type:
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            count[0] += 1
            return plain.forward(self, *args, **kwargs)

        return type(plain.__name__, (plain,), {"forward": forward, "__module__": plain.__module__})

    for part in parts or [m.conv1 for m in denoiser.modules() if type(m).__name__ == "ResnetBlock2D"]:
        part.__class__ = counting(type(part))
    return count


class Bench:
    def __init__(self, model: str, count: int, folder: Path) -> None:
        self.pipe, stock = holdover.load(model)
        self.folder = folder
        self.calibration = stock[:CALIBRATION]
        self.unseen = unseen_calls(model, stock, count)
        self.blocks = count_blocks(getattr(self.pipe, "transformer", None) or self.pipe.unet)
        if hasattr(self.pipe, "unet"):
            self.pipe.unet.to(memory_format=torch.channels_last)  # faster, for every method alike
        self.run(stock[0], num_inference_steps=2)
        _, self.uncached, self.full_blocks = self.run(stock[0])

    def run(self, call: dict[str, Any], **changes: Any) -> tuple[np.ndarray, float, int]:
        before = self.blocks[0]
        work = functools.partial(holdover.run, self.pipe, call, output_type="np", **changes)
        output, seconds = timed(work, self.pipe._execution_device)
        return pixels(output[0])[0], seconds, self.blocks[0] - before

    def reference(self, call: dict[str, Any]) -> np.ndarray:
        path = self.folder / f"reference-{call['seed']}.npy"
        if not path.exists():
            with replacing(path) as partial, partial.open("wb") as file:
                np.save(file, self.run(call)[0])
        return np.load(path)

    def score(
        self, method: Method, setting: dict[str, Any], calls: list[dict[str, Any]], clock: bool
    ) -> dict[str, Any]:
        references = list(map(self.reference, calls))
        with method.enabled(**setting) as changes:
            runs = [self.run(call, **changes) for call in calls]
        scores = [psnr(float(np.mean(frame_errors(ref, run[0])))) for ref, run in zip(references, runs, strict=True)]
        steps = method.steps * statistics.fmean(run[2] for run in runs) / self.full_blocks
        result = {"setting": setting, "steps": round(steps, 2), "psnr": [round(score, 2) for score in scores]}
        if clock:
            before, self.uncached = self.uncached, self.run(calls[0])[1]
            result["speedup"] = round(min(before, self.uncached) / statistics.median(run[1] for run in runs), 3)
        print("scored" if clock else "screened", setting, f"{steps:.1f} steps {np.mean(scores):.1f} dB", flush=True)
        return result


def unseen_calls(model: str, stock: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """New seeds throughout, and prompts that calibration did not use."""
    prompts = [call["prompt"] for call in stock[CALIBRATION:] if "prompt" in call]
    if model == "demo":
        words = [sorted({call["prompt"].split()[at] for call in stock}) for at in range(5)]
        used = {call["prompt"] for call in stock[:CALIBRATION]}
        prompts = [prompt for prompt in map(" ".join, itertools.product(*words)) if prompt not in used]
        np.random.default_rng(0).shuffle(prompts)
    return [
        {**stock[0], "seed": 100 + i, **({"prompt": prompts[i % len(prompts)]} if prompts else {})}
        for i in range(count)
    ]


def bracket(front: list[dict[str, Any]], level: float, quality: Callable[[int], float]) -> None:
    """Score neighbours along the screened frontier until one lies on each side of `level`, or it ends."""
    at = next((i for i, point in enumerate(front) if np.mean(point["psnr"]) >= level), len(front) - 1)
    direction = -1 if quality(at) >= level else 1
    while 0 <= at + direction < len(front) and (quality(at) >= level) == (direction < 0):
        at += direction
        quality(at)


def measure(name: str, bench: Bench) -> dict[str, Any]:
    kind = METHODS[name]
    if kind.transformers_only and getattr(bench.pipe, "transformer", None) is None:
        return {"points": [], "why": "it caches transformer blocks, and this is a UNet"}
    method = kind(bench.pipe, bench.calibration)
    calibration = {}
    if name == "Holdover":
        study = method.study  # type: ignore[attr-defined]
        call = statistics.median(reference.seconds for reference in study.prepare().references)
        calibration = {
            s["steps"]: timed(functools.partial(study.fit, **s), None)[1] / call
            for s in method.settings()
            if "later" not in s
        }
    screened = [bench.score(method, s, bench.calibration[: method.screening], clock=False) for s in method.settings()]
    front = best_points([point for point in screened if point["steps"] <= MOST * method.steps], "steps")
    if not front:
        return {"points": [], "why": "no setting skipped enough"}
    points: dict[int, Any] = {}

    def quality(at: int) -> float:
        if at not in points:
            points[at] = bench.score(method, front[at]["setting"], bench.unseen, clock=True)
        return float(np.mean(points[at]["psnr"]))

    for level in LEVELS:
        bracket(front, level, quality)
    if name == "Holdover":  # for the comparison at equal cost
        quality(len(front) - 1)
    fits = (
        {"fit_in_uncached_calls": {steps: round(cost, 2) for steps, cost in calibration.items()}} if calibration else {}
    )
    return {"points": [points[at] for at in sorted(points)], "screened": len(screened), **fits}


def print_standings(results: dict[str, Any]) -> None:
    for model, methods in results.items():
        print(f"\n{model} on {next(iter(methods.values()))['machine']}")
        reached = {name: [at_quality(each["points"], level) for level in LEVELS] for name, each in methods.items()}
        form = "{steps:.1f}, {speedup:.1f}x, {p10:.1f}, {worst:.1f}"
        table(
            ["Steps, speed-up, 10th percentile, worst", *(f"{level} dB" for level in LEVELS)],
            (
                [name, *(form.format(**f) if f else "-" for f in row)]
                for name, row in reached.items()
                if methods[name]["points"]
            ),
        )
        rows = []
        for at, (level, ours) in enumerate(zip(LEVELS, reached.pop("Holdover", []), strict=False)):
            peers = {name: found for name, row in reached.items() if (found := row[at])}
            if ours and peers:
                lean, fast = min(peers, key=lambda n: peers[n]["steps"]), max(peers, key=lambda n: peers[n]["speedup"])
                equal, peer = at_cost(methods["Holdover"]["points"], peers[lean]["steps"]), peers[lean]
                ratios = [
                    f"{peer['steps'] / ours['steps']:.2f}x ({lean})",
                    f"{ours['speedup'] / peers[fast]['speedup']:.2f}x ({fast})",
                ]
                rows.append(
                    [level, *ratios, *(f"{equal[tail]:.1f} against {peer[tail]:.1f}" for tail in ("p10", "worst"))]
                )
        table(
            ["dB", "Fewer evaluations", "Faster", "10th percentile at the peer's cost", "Worst at the peer's cost"],
            rows,
        )
        for name, each in methods.items():
            if "why" in each:
                print(f"{name} does not apply: {each['why']}.")
            if "fit_in_uncached_calls" in each:
                print(f"A fit's time in uncached calls, by its steps: {each['fit_in_uncached_calls']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["demo", "google/ddpm-cifar10-32"], help="hub names or folders")
    parser.add_argument("--calls", type=int, default=30, help="unseen calls to score on")
    parser.add_argument("--out", type=Path, default=Path("comparison"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), metavar="NAME")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    results: dict[str, Any] = {}
    for model in args.models:
        folder = args.out / f"{Path(model).name}-{args.calls}"
        folder.mkdir(parents=True, exist_ok=True)
        for name in args.methods:
            path = folder / f"{name}.json"
            if args.child:
                bench = Bench(model, args.calls, folder)
                write_text(path, json.dumps({**measure(name, bench), "machine": machine(bench.pipe._execution_device)}))
                return
            if not path.exists():
                print(f"{model}: {name}", flush=True)
                options = ["--calls", str(args.calls), "--out", str(args.out), "--methods", name, "--child"]
                if subprocess.run([sys.executable, __file__, model, *options]).returncode:
                    print(f"{name} failed on {model}, and is left out.")
                    continue
            results.setdefault(Path(model).name, {})[name] = json.loads(path.read_text())
    write_text(args.out / "comparison.json", json.dumps(results, separators=(",", ":")) + "\n")
    print_standings(results)


if __name__ == "__main__":
    with torch.no_grad():
        main()
