"""Applying a step policy to one pipeline call."""

import functools
import inspect
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from holdover.pipeline.hooks import (
    Forward,
    Hooks,
    call_site,
    callbacks,
    can_idle,
    denoisers,
    idle,
    prompt_arguments,
    step_models,
)
from holdover.pipeline.ranks import anyone
from holdover.pipeline.values import clone, leaves, tensors
from holdover.steps.plan import FittedPlan, PlannedTrajectory
from holdover.steps.policy import FixedMask, Trajectory
from holdover.steps.schedule import Schedule, position

# Begins a trajectory, given its schedule and whether the call has been on that schedule before.
Start = Callable[[Schedule, bool], Trajectory | None]
_SOLVER_OPTIONS = ("eta", "use_clipped_model_output", "s_churn", "s_noise")


@dataclass
class _Branch:
    """What one guidance branch was given and what it returned."""

    layout: list[Any]
    prompts: list[tuple[weakref.ref[Any], int]]  # each as a storage and an offset in it
    output: Any = None

    def continues(self, earlier: "_Branch") -> bool:
        """A loop over branches calls from one line, and only the prompts show when it adds or drops one.

        A prompt that has been freed since was a temporary, and tells nothing.
        """
        return self.layout == earlier.layout and all(
            then[0]() is None or then == now for then, now in zip(earlier.prompts, self.prompts, strict=True)
        )


def _conditional(output: Any, velocity: Tensor) -> Tensor | None:
    """One guidance branch: the first call's output or, where the branches are batched, its last rows.

    Which branch it is matters little, since the guided velocity differs from each in the same direction.
    """
    found = tensors(output)[:1]
    if not found or velocity.ndim < 2 or (found[0].ndim, found[0].shape[2:]) != (velocity.ndim, velocity.shape[2:]):
        return None
    branch = found[0][-len(velocity) :, : velocity.shape[1]]
    return branch.to(velocity.device) if branch.shape == velocity.shape else None


class Stepper:
    """Follows the denoisers and the scheduler through a call. Without `start` it only counts."""

    def __init__(
        self, pipe: Any, hooks: Hooks, start: Start | None, call: inspect.BoundArguments, groups: list[Any]
    ) -> None:
        self.masks: list[list[str]] = []
        self.cosines: list[dict[int, float]] = []
        self.calls: Counter[str] = Counter()
        self.notes: list[str] = []
        self.steps = 0
        self.observe: Callable[[Tensor], None] = lambda latent: None
        self._scheduler, self._start, self._groups = pipe.scheduler, start, groups
        self._options = {
            name: call.arguments.get(name) for name in call.signature.parameters.keys() & {"denoising_end"}
        }
        self._signature = inspect.signature(pipe.scheduler.step)
        # A callback should see the latents move, and may hand the rest of the run back to the scheduler.
        self._may_idle = can_idle(pipe.scheduler) and not callbacks(call)
        self._lead: Any = None  # what this step's first denoiser call returned, if it was computed
        self._stepped: Any = None  # what the scheduler last returned
        self._schedules: list[Schedule] = []
        self._timesteps: Any = None
        self._offset: int | None = None
        self._run: Trajectory | None = None
        self._new = True
        self._previous: dict[Any, list[_Branch]] = {}
        self._current: dict[Any, list[_Branch]] = {}
        counted = list(denoisers(pipe).values())
        for module in dict.fromkeys(step_models(pipe).values()):
            hooks.intercept(module, functools.partial(self._denoise, module, module in counted))
        hooks.intercept(pipe.scheduler, self._step, "step")
        hooks.on_copy(pipe.scheduler, lambda: self._give_up("the pipeline steps a copy of its scheduler"))

    def _give_up(self, reason: str) -> None:
        if self._start is not None:
            self.notes.append(f"Steps were computed in full because {reason}.")
        self._start = self._run = None

    def end_trajectory(self) -> None:
        run = self._run
        if isinstance(run, PlannedTrajectory) and not run.abandoned:
            if run.step < run.steps:
                self.notes.append(f"The run stopped after {run.step} of the plan's {run.steps} steps.")
            if extra := [step for step in run.forced if step not in run.plan.computed and step < run.step]:
                self.notes.append(f"The denoiser's inputs changed at step {extra[0]}, which the plan did not foresee.")
        self._run, self._new, self._previous, self._current = None, True, {}, {}
        self._lead = None

    def _follow_scheduler(self) -> None:
        timesteps = getattr(self._scheduler, "timesteps", None)
        if timesteps is not self._timesteps:
            self.end_trajectory()
            self._timesteps = timesteps

    def _denoise(self, module: nn.Module, counted: bool, forward: Forward, args: Any, kwargs: Any) -> Any:
        self._follow_scheduler()
        if self._start is None or (self._run is None and not self._new):
            self.calls["computed"] += counted
            return forward(*args, **kwargs)
        given = leaves(*args, *kwargs.values())
        inputs = [leaf for leaf in given if isinstance(leaf, Tensor)]
        layout = [(x.shape, x.dtype) for x in inputs] + [x for x in given if x is None or isinstance(x, bool | str)]
        prompts = tensors(*prompt_arguments(module, args, kwargs))
        branch = _Branch(layout, [(weakref.ref(x.untyped_storage()), int(x.storage_offset())) for x in prompts])
        site = (id(module), call_site())
        called = self._current.setdefault(site, [])
        candidates = self._previous.get(site, [])[len(called) :]
        earlier = candidates[0] if candidates and branch.continues(candidates[0]) else None
        called.append(branch)
        if (run := self._run) is not None:
            # A plan or mask decides alike on every rank, so it needs no vote.
            groups = [] if isinstance(run.policy, FittedPlan | FixedMask) else self._groups
            if not anyone(earlier is None or run.computes(), groups, inputs[0].device) and earlier is not None:
                self.calls["skipped"] += counted
                branch.output = earlier.output
                return clone(earlier.output)
            if earlier is None or not run.computes():
                run.force()
        self.calls["computed"] += counted
        output = forward(*args, **kwargs)
        branch.output = clone(output)  # the pipeline may edit it, and CUDA graphs overwrite it
        if counted and self._lead is None:
            self._lead = branch.output
        return output

    def _begin_trajectory(self, arguments: dict[str, Any]) -> None:
        self._new = False
        self.masks.append([])
        self.cosines.append({})
        if self._start is None:
            return
        defaults = {name: p.default for name, p in self._signature.parameters.items() if name in _SOLVER_OPTIONS}
        options = {name: arguments.get(name, default) for name, default in defaults.items()} | self._options
        schedule = Schedule.read(self._scheduler, arguments["timestep"], options)
        self._offset = position(arguments["timestep"], self._timesteps)
        self._run = self._start(schedule, schedule in self._schedules)
        self._schedules.append(schedule)
        if self._run is not None:
            self.cosines[-1] = self._run.cosines

    def _check_order(self, run: Trajectory, timestep: Any) -> None:
        here = position(timestep, self._timesteps)
        if here is not None and self._offset is not None and here != self._offset + run.step:
            reason = "the pipeline does not call scheduler.step once for each timestep"
            if not run.computes() or len(run.computed) < run.step:
                raise RuntimeError(f"Steps cannot be skipped because {reason}. Use Config(steps=None).")
            self._give_up(reason)

    def _step(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        self._follow_scheduler()
        call = self._signature.bind(*args, **kwargs)
        velocity_name, latent = next(iter(call.arguments)), call.arguments["sample"]
        velocity = call.arguments[velocity_name]
        if not isinstance(velocity, Tensor) or not isinstance(latent, Tensor):
            self._give_up("the scheduler steps something other than one tensor")
        if self._new:
            self._begin_trajectory(call.arguments)
        if self._run is not None:
            if not self._current:
                self._run.force()  # the velocity came from somewhere that we do not see
            self._check_order(self._run, call.arguments["timestep"])
        run = self._run
        self._previous, self._current, lead, self._lead = self._current, {}, self._lead, None
        self.steps += 1
        self.masks[-1].append("R" if run is None or run.computes() else "S")
        if run is None:
            output = forward(*args, **kwargs)
            self.observe(output[0])
            return output
        call.arguments[velocity_name] = run.advance(velocity)
        conditional = _conditional(lead, velocity) if isinstance(run, PlannedTrajectory) else None
        if self._may_idle and not run.needs_solver and 1 < run.step <= run.steps:
            stepped = run.next_latent(latent, latent, None, conditional)
            self.observe(stepped)
            return idle(self._scheduler, self._stepped, stepped)
        output = self._stepped = forward(*call.args, **call.kwargs)
        parts = output if isinstance(output, tuple) else output.to_tuple()
        clean = parts[1] if run.needs_solver and len(parts) == 2 and isinstance(parts[1], Tensor) else None
        stepped = run.next_latent(latent, parts[0], clean, conditional)
        self.observe(stepped)
        if isinstance(output, tuple):
            return (stepped, *output[1:])
        output.prev_sample = stepped
        return output

    def around_callback(self, callback: Forward, args: Any, kwargs: Any) -> Any:
        """A plan's next jump would undo a callback's edit of the latents, so the plan gives way to it."""
        run = self._run
        latents = args[-1].get("latents") if args and isinstance(args[-1], dict) else args[-1] if args else None
        if not isinstance(run, PlannedTrajectory) or run.abandoned or not isinstance(latents, Tensor):
            return callback(*args, **kwargs)
        before = latents.clone()
        result = callback(*args, **kwargs)
        if not torch.equal(before, result.get("latents", latents) if isinstance(result, dict) else latents):
            run.abandoned = True
            self.notes.append("A callback changed the latents, so the steps after it were computed in full.")
        return result
