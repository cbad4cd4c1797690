"""DreamZero's velocity-cosine rule."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from holdover.pipeline.private import pytree
from holdover.steps.policy import StepPolicy, Trajectory, Velocity


class VelocitySkip(StepPolicy):
    """DreamZero's rule: when the last two computed velocities point the same way, skip the next few steps.

    The first threshold that their cosine strictly exceeds skips as many steps as its countdown, and the step after
    those is computed. A threshold of 1 skips nothing.
    """

    thresholds: tuple[Annotated[float, Field(ge=-1, le=1)], ...] = Field((0.95, 0.93), min_length=1)
    countdowns: tuple[Annotated[int, Field(ge=1, strict=True)], ...] = (4, 2)
    extrapolate: bool = False
    """Continue the line through the last two computed velocities, instead of reusing the last."""
    compute_last: int = Field(0, ge=0)
    """Always compute this many steps at the end."""
    batch: Literal["min", "mean"] = "min"
    """Whether the least similar sample of a batch decides, or the mean as in DreamZero."""

    @model_validator(mode="after")
    def _check_tiers(self) -> Self:
        if len(self.thresholds) != len(self.countdowns):
            raise ValueError(f"{len(self.thresholds)} thresholds need as many countdowns, got {len(self.countdowns)}")
        if any(a <= b for a, b in pairwise(self.thresholds)):
            raise ValueError(f"thresholds must fall from first to last, got {self.thresholds}")
        return self

    @property
    def beyond_vllm_omni(self) -> list[str]:
        """The options in use that vLLM-Omni's rule does not have."""
        return [option for option in ("extrapolate", "compute_last") if getattr(self, option)]

    def computes(self, run: Trajectory) -> bool:
        if len(run.velocities) < 2 or run.step >= run.steps - self.compute_last:
            return True
        if countdown := run.state.get("countdown", 0):
            run.state["countdown"] = countdown - 1
            return countdown == 1
        cosine = min(run.cosine(self.batch), 1.0)  # rounding can pass 1
        for threshold, countdown in zip(self.thresholds, self.countdowns, strict=True):
            if cosine > threshold:
                run.state["countdown"] = countdown
                return False
        return True

    def why_nothing_is_skipped(self, cosines: list[float]) -> str | None:
        lowest = self.thresholds[-1]
        if cosines and max(cosines) <= lowest:
            return f"the highest cosine, {max(cosines):.6f}, did not exceed the lowest threshold, {lowest}"
        return None

    def predict(self, run: Trajectory) -> Velocity:
        if not self.extrapolate:
            return None
        before, last = run.computed[-2:]
        reach = (run.step - last) / (last - before)
        return pytree.tree_map(lambda a, b: b + reach * (b - a), run.velocities[-2], run.velocities[-1])
