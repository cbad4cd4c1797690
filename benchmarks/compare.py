"""Holdover against its peers, in one study for each model.

A method's settings are screened on a few calibration calls. Those that nothing cheaper beats are then scored on unseen
calls, as far as is needed to bracket each quality level. Finished work is kept in --out, so the command resumes, and a
method whose files are deleted there is measured again.
"""

import argparse
import functools
import importlib.util
import json
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

import holdover
import subjects
from common import machine
from holdover.exact.keys import digest
from holdover.files import write_text
from holdover.pipeline.devices import timed
from holdover.pipeline.private import execution_device
from holdover.study.contests import Result, Results
from holdover.study.progress import OutOfTime
from holdover.study.standings import LEVELS, Point, best_points, mean_psnr
from methods import METHODS, Method, Plan, Setting, TrainedPlan
from tables import comparison_tables

MOST = 0.42  # of the uncached work. Dearer settings, and so those that skip nothing, are not scored
SIZES = [(6000, 8, 100), (2000, 8, 30), (500, 4, 10), (150, 3, 4)]  # by the uncached calls that there is time for


def uncached_seconds(study: holdover.Study) -> float:
    call = functools.partial(holdover.run, study.pipe, study.test_calls[0], output_type="np")
    return timed(call, execution_device(study.pipe))[1]


def measure_point(method: Method, setting: Setting, is_final: bool) -> Point:
    study = method.study
    if not is_final:
        trial = study.screen(method.screened(**setting), method.screening)
        return Point(setting=setting, steps=round(trial.work, 2), psnr=trial.scores())
    tried = method.tried(**setting)
    before = uncached_seconds(study)  # the machine drifts, and the references may be hours old
    trial = study.evaluate(tried)
    seconds = statistics.median(result.record.seconds for result in trial.results)
    speedup = min(before, uncached_seconds(study)) / seconds
    scores = [round(score, 2) for score in trial.scores()]
    study.drop(trial)  # so that it is timed afresh if it is ever measured again
    return Point(setting=setting, steps=round(trial.work, 2), psnr=scores, speedup=round(speedup, 3))


def score(method: Method, setting: Setting, is_final: bool) -> Point:
    """Each point is kept as soon as it is scored."""
    depends_on = (len(method.study.test_calls), method.minutes if isinstance(method, TrainedPlan) else None)
    path = method.folder / f"{method.name}-{digest(setting, is_final and depends_on).hex()[:16]}.json"
    if not path.exists():
        write_text(path, json.dumps(measure_point(method, setting, is_final)))
    point = json.loads(path.read_text())
    stage = "scored" if is_final else "screened"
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
    references = plan.study.references
    a_call = statistics.median(reference.seconds for reference in references)
    costs = {}
    for setting in plan.settings():
        if "later" in setting or plan.study.has_plan(**setting):
            continue
        _, seconds = timed(functools.partial(plan.study.fit, **setting), None)
        costs[str(setting["steps"])] = round(seconds / a_call, 2)
    return costs


def measure(method: Method) -> Result:
    result = Result(points=[], machine=machine(execution_device(method.pipe)))
    if method.transformers_only and hasattr(method.pipe, "unet"):
        result["why"] = "it caches transformer blocks, and this is a UNet"
        return result
    if isinstance(method, TrainedPlan):
        result["minutes"] = method.minutes
    elif isinstance(method, Plan):
        result["fit_in_uncached_calls"] = fit_costs(method)

    screened = [score(method, setting, is_final=False) for setting in method.settings()]
    cheap = [point for point in screened if point["steps"] <= MOST * method.steps]
    front = best_points(cheap, "steps")
    if not front:
        result["why"] = "no setting skipped enough"
        return result

    scored: dict[int, Point] = {}

    def quality(index: int) -> float:
        if index not in scored:
            scored[index] = score(method, front[index]["setting"], is_final=True)
        return mean_psnr(scored[index])

    for level in LEVELS:
        bracket(front, level, method.lead, quality)
    if type(method) is Plan:  # for the comparison at equal cost
        quality(len(front) - 1)
    result["points"] = [scored[index] for index in sorted(scored)]
    result["screened"] = len(screened)
    return result


def fitted_to(subject: subjects.Subject, seconds: float, path: Path) -> subjects.Subject:
    """With as many calls as leave time for the main methods. The count is kept at `path`, for a run that resumes."""
    if not path.exists():
        call = functools.partial(holdover.run, subject.pipe, subject.calibration[0], output_type="np")
        budget = seconds / timed(call, execution_device(subject.pipe))[1]
        write_text(path, json.dumps(next((sizes for least, *sizes in SIZES if budget >= least), (2, 2))))
    calibration, unseen = json.loads(path.read_text())
    print(f"Fitting on {calibration} calls and scoring on {unseen}.")
    return subject._replace(calibration=subject.calibration[:calibration], unseen=subject.unseen[:unseen])


def measure_model(model: str, args: argparse.Namespace) -> dict[str, Result]:
    folder = args.out / Path(model).name
    folder.mkdir(parents=True, exist_ok=True)
    subject = subjects.load(model, args.calls)
    end = time.monotonic() + 60 * args.within
    if math.isfinite(end):
        subject = fitted_to(subject, 60 * args.within, folder / "calls.json")
    if hasattr(subject.pipe, "unet"):
        subject.pipe.unet.to(memory_format=torch.channels_last)  # faster, for every method alike
    calls = [*subject.calibration, *subject.unseen]
    fit = range(len(subject.calibration))
    study = holdover.Study(subject.pipe, calls, fit=fit, folder=folder / "plans.study", progress=False)
    paths = {name: folder / f"{name}.json" for name in args.methods}
    for name, path in paths.items():
        if not path.exists():
            print(f"{model}: {name}", flush=True)
            try:
                with study.working(max(1, end - time.monotonic())):
                    method = METHODS[name](name, study, subject, folder, min(args.minutes, args.within / 20))
                    write_text(path, json.dumps(measure(method)))
            except OutOfTime:
                print(f"Time ran out at {name}. Run the command again to go on.")
                break
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}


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
    parser.add_argument("--minutes", type=float, default=10, help="of training, for each trained plan")
    parser.add_argument("--within", type=float, default=math.inf, metavar="MINUTES", help="for each model")
    parser.add_argument("--out", type=Path, default=Path("comparison"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS), metavar="NAME")
    args = parser.parse_args()
    if any(name.startswith("cache-dit") for name in args.methods) and not importlib.util.find_spec("cache_dit"):
        parser.error('cache-dit is missing. Run pip install ".[peers]", or leave it out of --methods.')
    results = {Path(model).name: measure_model(model, args) for model in args.models}
    write_text(args.out / "comparison.json", json.dumps(results, separators=(",", ":")) + "\n")
    print_standings(results)


if __name__ == "__main__":
    main()
