"""A fixed choice of steps."""

from typing import ClassVar, Self

from pydantic import Field

from holdover.notes import Mismatch
from holdover.steps.policy import StepPolicy, Trajectory
from holdover.steps.request import Request


class FixedMask(StepPolicy):
    """Compute the steps marked R and skip those marked S, as in `FixedMask(mask="RRRSSSRSSSRSSRRR")`."""

    history: ClassVar[int] = 1
    mask: str = Field(pattern="^R[RS]*$")

    @classmethod
    def even(cls, computed: int, steps: int) -> Self:
        """`computed` evenly spaced steps out of `steps`."""
        chosen = {i * steps // computed for i in range(computed)}
        return cls(mask="".join("R" if step in chosen else "S" for step in range(steps)))

    def start(self, steps: int, request: Request | None = None) -> Trajectory:
        if steps != len(self.mask):
            raise Mismatch(f"the mask has {len(self.mask)} steps and this run has {steps}")
        run = super().start(steps, request)
        run.is_fixed = True
        return run

    def most_computed(self, steps: int) -> int:
        return self.mask.count("R")

    def computes(self, run: Trajectory) -> bool:
        return self.mask[run.step] == "R"
