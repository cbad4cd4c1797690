"""Step policies: which denoising steps are computed, and what stands in for the others."""

import uuid
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, model_serializer, model_validator
from torch import Tensor
from torch.utils import _pytree as pytree

from holdover.pipeline.values import clone, tensors


class Settings(BaseModel):
    """Frozen, and strict about what a person might mistype."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def cosines(a: Tensor, b: Tensor) -> Tensor:
    """The float32 cosine of each sample in a batch."""
    return torch.cosine_similarity(a.reshape(len(a), -1).float(), b.reshape(len(b), -1).float(), dim=1)


class Trajectory:
    """One pass from noise to an image, chunk or stage, as a policy sees it."""

    def __init__(self, policy: "StepPolicy", steps: int) -> None:
        self.policy = policy
        self.steps = steps
        self.step = 0
        self.computed: list[int] = []
        self.forced: list[int] = []  # steps that no earlier output could have served
        self.velocities: deque[Any] = deque(maxlen=policy.history)  # of the latest computed steps, oldest first
        self.cosines: dict[int, float] = {}
        self.state: dict[str, Any] = {}  # the policy's own
        self.needs_solver = True  # whether `next_latent` reads what the solver made of a step
        self._decision: bool | None = None

    @property
    def mask(self) -> str:
        """The steps so far: R was run, S was skipped."""
        computed = set(self.computed)
        return "".join("R" if step in computed else "S" for step in range(self.step))

    def cosine(self, batch: Literal["min", "mean"] = "min") -> float:
        """How alike the last two computed velocities are. Of several streams, the first is compared."""
        each = cosines(tensors(self.velocities[-1])[0], tensors(self.velocities[-2])[0])
        self.cosines[self.step] = float(each.min() if batch == "min" else each.mean())
        return self.cosines[self.step]

    def computes(self) -> bool:
        """Whether the current step is computed. The policy is asked once a step."""
        if self._decision is None:
            self._decision = not 0 < self.step < self.steps or bool(self.policy.computes(self))
        return self._decision

    def force(self) -> None:
        """Compute the current step whatever the policy says."""
        self.computes()  # the policy still sees every step
        self._decision = True
        if self.step not in self.forced:
            self.forced.append(self.step)

    def advance(self, velocity: Any) -> Any:
        """Finish the current step, given its computed or reused velocity. Returns the velocity to step with."""
        if self.computes():
            self.computed.append(self.step)
            self.velocities.append(clone(velocity))
        elif (predicted := self.policy.predict(self)) is not None:
            velocity = predicted
        self.step += 1
        self._decision = None
        return velocity

    def velocity(self, compute: Callable[[], Any]) -> Any:
        """One step of a hand-written loop: `compute()`, or its stand-in. It may return several streams."""
        return self.advance(compute() if self.computes() else clone(self.velocities[-1]))

    def next_latent(
        self, latent: Tensor, stepped: Tensor, clean: Tensor | None = None, conditional: Tensor | None = None
    ) -> Tensor:
        """The latent to go on with, after a solver took `latent` to `stepped`. Only a plan changes it.

        `clean` is the solver's clipped estimate of the result, and `conditional` the velocity before guidance.
        """
        return stepped


class StepPolicy(Settings):
    """Subclass this, declare settings as fields, and override `computes`. Configs name a policy by its class."""

    history: ClassVar[int] = 2  # computed velocities that a trajectory keeps
    kinds: ClassVar[dict[str, type["StepPolicy"]]] = {}
    definition: ClassVar[str]  # tells apart two definitions under one name, as when a cell is run again

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        known = StepPolicy.kinds.get(cls.__name__)
        if known is not None and known.__module__.startswith("holdover.") and known.__module__ != cls.__module__:
            raise TypeError(f"{cls.__name__} is a built-in policy. Give yours another name.")
        StepPolicy.kinds[cls.__name__], cls.definition = cls, uuid.uuid4().hex

    @model_serializer(mode="wrap")
    def _with_kind(self, fields: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        return {"kind": type(self).__name__, **fields(self)}

    def computes(self, run: Trajectory) -> bool:
        """Whether to compute step `run.step`. Step 0 is always computed, without asking."""
        raise NotImplementedError(f"{type(self).__name__} must define computes(self, run).")

    def predict(self, run: Trajectory) -> Any:
        """The velocity of a skipped step, or None to reuse the last one."""
        return None

    def start(self, steps: int) -> Trajectory:
        """Begin a trajectory of `steps` steps. Raises `Mismatch` if the policy was made for another."""
        return Trajectory(self, steps)

    def __str__(self) -> str:
        changed = self.model_dump(exclude_defaults=True)
        return f"{changed.pop('kind')}({', '.join(f'{name}={value!r}' for name, value in changed.items())})"


class Mismatch(ValueError):
    """The policy was made for another schedule."""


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

    def predict(self, run: Trajectory) -> Any:
        if not self.extrapolate:
            return None
        before, last = run.computed[-2:]
        reach = (run.step - last) / (last - before)
        return pytree.tree_map(lambda a, b: b + reach * (b - a), run.velocities[-2], run.velocities[-1])


class FixedMask(StepPolicy):
    """Compute the steps marked R and skip those marked S, as in `FixedMask(mask="RRRSSSRSSSRSSRRR")`."""

    history: ClassVar[int] = 1
    mask: str = Field(pattern="^R[RS]*$")

    @classmethod
    def even(cls, computed: int, steps: int) -> Self:
        """`computed` evenly spaced steps out of `steps`."""
        chosen = {i * steps // computed for i in range(computed)}
        return cls(mask="".join("R" if step in chosen else "S" for step in range(steps)))

    def start(self, steps: int) -> Trajectory:
        if steps != len(self.mask):
            raise Mismatch(f"the mask has {len(self.mask)} steps and this run has {steps}")
        return super().start(steps)

    def computes(self, run: Trajectory) -> bool:
        return self.mask[run.step] == "R"
