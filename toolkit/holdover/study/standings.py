"""Reading a side-by-side comparison: each method's cost at equal quality.

A point is a dict with the "steps" and "speedup" of one setting, and the "psnr" of each call.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

LEVELS = (30, 35, 40)
Point = Mapping[str, Any]


def best_points(points: Sequence[Point], cost: str = "steps") -> list[Any]:
    """The points that nothing cheaper beats, cheapest first. `cost` is "steps" or "speedup"."""
    front: list[Point] = []
    for point in sorted(points, key=lambda p: (p[cost] * (-1 if cost == "speedup" else 1), -np.mean(p["psnr"]))):
        if not front or np.mean(point["psnr"]) > np.mean(front[-1]["psnr"]):
            front.append(point)
    return front


def _figures(points: Sequence[Point], cost: str) -> dict[str, np.ndarray]:
    front = best_points(points, cost)
    scores = [point["psnr"] for point in front]
    tails = {"mean": np.mean(scores, 1), "p10": np.percentile(scores, 10, 1), "worst": np.min(scores, 1)}
    return {cost: np.log([point[cost] for point in front]), **tails}


def at_quality(points: Sequence[Point], level: float) -> dict[str, float] | None:
    """Steps, speed-up and tail scores at a mean PSNR, interpolated between settings, or None if out of reach.

    A method whose cheapest setting is already above the level is taken at that setting.
    """
    if not points or max(np.mean(point["psnr"]) for point in points) < level:
        return None
    by_steps, by_time = _figures(points, "steps"), _figures(points, "speedup")
    found = {name: float(np.interp(level, by_steps["mean"], values)) for name, values in by_steps.items()}
    speedup = np.interp(level, by_time["mean"], by_time["speedup"])
    return {**found, "steps": float(np.exp(found["steps"])), "speedup": float(np.exp(speedup))}


def at_cost(points: Sequence[Point], steps: float) -> dict[str, float]:
    """Mean and tail scores at a number of steps. Past the dearest setting, they are that setting's."""
    figures = _figures(points, "steps")
    return {name: float(np.interp(np.log(steps), figures["steps"], figures[name])) for name in ("mean", "p10", "worst")}
