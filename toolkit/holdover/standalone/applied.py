"""A policy at work on a pipeline, with no exact cache."""

from typing import Any

from holdover.pipeline.hooks import Args, Boundary, Forward, Handle, Hooks, Kwargs
from holdover.pipeline.overview import Overview
from holdover.pipeline.parts import bind, check_pipeline
from holdover.pipeline.private import Pipeline
from holdover.steps.guard import Guard
from holdover.steps.policy import StepPolicy
from holdover.steps.request import CallFacts
from holdover.steps.stepper import Stepper
from holdover.steps.tuned import Tuned


class Applied(Handle):
    """Use it as a context manager, or call `detach()`. `masks` and `notes` describe the latest call."""

    def __init__(self, pipe: Pipeline, policy: StepPolicy, tuned: Tuned | None, strict: bool) -> None:
        check_pipeline(pipe)
        self.masks: list[str] = []
        self.notes: list[str] = []
        self._policy = policy
        self._tuned = tuned
        self._strict = strict
        self._warned: set[str] = set()
        super().__init__(pipe)

    def __call__(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        check_pipeline(self._pipe)
        call = bind(self._pipe, args, kwargs)
        guard = Guard(self._policy, self._tuned, self._strict, self._warned)
        with Hooks() as hooks:
            stepper = Stepper(CallFacts(Overview(self._pipe), call), hooks, guard.start, ask_opening=guard.opening)
            hooks.around_callbacks(call, stepper.around_callback)
            try:
                return stepper.follow(forward)
            finally:
                guard.note(*stepper.notes)
                self.masks = stepper.masks
                self.notes = [note.text for note in guard.notes]


def remove(pipe: Pipeline) -> None:
    """Undo `apply`, and leave the pipeline as it was."""
    handle: Any = getattr(Boundary.find(pipe), "handler", None)
    if handle is not None:
        handle.detach()
