"""Reading a side-by-side comparison: each method's cost at equal quality."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np

from holdover.study.front import pareto_front

LEVELS = (30, 35, 40)  # of mean PSNR, in dB
_DRAWS = 1000


class Point(TypedDict):
    """The scores of one setting of one method."""

    setting: NotRequired[dict[str, Any]]  # the method's own arguments
    steps: float  # denoiser work, in full steps
    psnr: list[float]  # of each call
    speedup: NotRequired[float]  # absent if the setting was not timed


def mean_psnr(point: Point) -> float:
    return float(np.mean(point["psnr"]))


def best_points[P: Point](points: Sequence[P], cost: str = "steps") -> list[P]:
    """The points that nothing cheaper beats, cheapest first. `cost` is "steps" or "speedup"."""
    if cost == "steps":
        return pareto_front(points, cost=lambda point: point["steps"], quality=mean_psnr)
    if cost == "speedup":
        return pareto_front(points, cost=lambda point: -point["speedup"], quality=mean_psnr)
    raise ValueError(f'cost must be "steps" or "speedup", not {cost!r}.')


def _scores(front: Sequence[Point]) -> dict[str, np.ndarray]:
    """Each point's mean, 10th-percentile and worst PSNR."""
    psnr = [point["psnr"] for point in front]
    return {
        "mean": np.mean(psnr, axis=1),
        "p10": np.percentile(psnr, 10, axis=1),
        "worst": np.min(psnr, axis=1),
    }


def _cost_at(level: float, front: Sequence[Point], costs: Sequence[float]) -> float:
    """Interpolate the front's `costs` at a mean PSNR, on a log scale."""
    means = [mean_psnr(point) for point in front]
    log_cost = np.interp(level, means, np.log(costs))
    return float(np.exp(log_cost))


def at_quality(points: Sequence[Point], level: float) -> dict[str, float] | None:
    """Steps, speed-up and tail scores at a mean PSNR, interpolated between settings, or None if out of reach.

    A method whose cheapest setting is already above the level is taken at that setting.
    """
    if not points or max(map(mean_psnr, points)) < level:
        return None
    by_work = best_points(points, "steps")
    by_time = best_points(points, "speedup")
    steps = _cost_at(level, by_work, [point["steps"] for point in by_work])
    speedup = _cost_at(level, by_time, [point["speedup"] for point in by_time])
    scores = _scores(by_work)
    scores_at_level = {name: float(np.interp(level, scores["mean"], values)) for name, values in scores.items()}
    return {"steps": steps, **scores_at_level, "speedup": speedup}


def at_cost(points: Sequence[Point], steps: float) -> dict[str, float]:
    """Mean and tail scores at a number of steps. Past the dearest setting, they are that setting's."""
    front = best_points(points, "steps")
    log_steps = np.log([point["steps"] for point in front])
    return {name: float(np.interp(np.log(steps), log_steps, values)) for name, values in _scores(front).items()}


def work_ratio_interval(theirs: Sequence[Point], ours: Sequence[Point], level: float) -> tuple[float, float]:
    """A 90% interval for their work over ours at a mean PSNR, by drawing again from the calls that both scored."""
    calls = min(len(point["psnr"]) for point in (*theirs, *ours))
    draws = np.random.default_rng(0).integers(calls, size=(_DRAWS, calls))

    def log_work(points: Sequence[Point]) -> np.ndarray:
        front = best_points(points, "steps")
        means = np.array([np.array(point["psnr"])[draws].mean(1) for point in front]).T
        log_steps = np.log([point["steps"] for point in front])
        return np.array([np.interp(level, np.maximum.accumulate(each), log_steps) for each in means])

    low, high = np.exp(np.percentile(log_work(theirs) - log_work(ours), [5, 95]))
    return float(low), float(high)
