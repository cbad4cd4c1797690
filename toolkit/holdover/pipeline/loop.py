"""Steering a pipeline's denoising loop from outside: which noise level a pass is at, and which passes run."""

import functools
import inspect
import re
import sys
import threading
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from holdover.pipeline import private
from holdover.pipeline.hooks import Hooks, plain_class
from holdover.pipeline.parts import guiders
from holdover.pipeline.private import Pipeline, Scheduler

_TABLES = {"timesteps": "timestep", "sigmas": "sigma", "sigmas_interpol": "sigma"}
_PASSES_OVER = re.compile(r"for \w+, t in enumerate\(timesteps\):\s+if self\.interrupt:\s+continue\n")
_AT_ONE_STEP = re.compile(r"\bi == (?!0\b|len\(timesteps\) - 1\b)")  # as where ChronoEdit drops frames


class Timetable:
    """A scheduler's tables for one trajectory. A loop runs over views of them, so it sees what is written there."""

    def __init__(self, scheduler: Scheduler, offset: int) -> None:
        tables = {name: getattr(scheduler, name, None) for name in _TABLES}
        self._tables = {name: table[offset:] for name, table in tables.items() if isinstance(table, Tensor)}
        self._saved: dict[str, Tensor] = {}

    def show(self, first: int, step: int, values: Mapping[str, float]) -> None:
        """Put the steps from `first` to `step` at these values, or else at those of `step`."""
        if first == step and not values:
            return
        self._saved = self._saved or {name: table.clone() for name, table in self._tables.items()}
        for name, table in self._tables.items():
            if not values:
                table[first:step] = table[step]
                continue
            value = values[_TABLES[name]]
            table[first : step + 1] = value if table.is_floating_point() else round(value)

    def restore(self) -> None:
        for name, saved in self._saved.items():
            self._tables[name].copy_(saved)
        self._saved = {}


@functools.cache
def _can_pass_over(kind: type) -> bool:
    """Whether the class's loop begins with `if self.interrupt: continue`, and reads that flag nowhere else."""
    try:
        source = inspect.getsource(sys.modules[kind.__call__.__module__])
    except OSError:
        return False
    if _AT_ONE_STEP.search(source):  # that pass must not be missed
        return False
    return 0 < len(_PASSES_OVER.findall(source)) == source.count("self.interrupt")


class Passes:
    """Stands in for the flag by which users interrupt diffusers' loops, and is true for the passes to leave out."""

    def __init__(self, pipe: Pipeline, hooks: Hooks) -> None:
        self._pipe = pipe
        self._thread = threading.get_ident()
        self._left = 0
        self._bar: Any = None
        self._make_bar = pipe.progress_bar
        if "progress_bar" not in vars(pipe):
            pipe.__dict__["progress_bar"] = self._keep_bar
            hooks.callback(pipe.__dict__.pop, "progress_bar")
        hooks.callback(self.resume)

    @staticmethod
    def can_steer(pipe: Pipeline) -> bool:
        """A guider may gather momentum in every pass, and a result must not depend on which of them ran."""
        return _can_pass_over(plain_class(pipe)) and private.has_interrupt_flag(pipe) and not guiders(pipe)

    def _keep_bar(self, *args: object, **kwargs: object) -> Any:
        self._bar = self._make_bar(*args, **kwargs)
        return self._bar

    def leave_out(self, count: int) -> None:
        if count and not private.interrupt_flag(self._pipe):
            self._left = count
            private.set_interrupt_flag(self._pipe, self)
            if getattr(self._bar, "total", None):
                self._bar.update(count)

    def resume(self) -> None:
        self._left = 0
        if private.interrupt_flag(self._pipe) is self:
            private.set_interrupt_flag(self._pipe, False)

    def __bool__(self) -> bool:
        if threading.get_ident() != self._thread or not self._left:
            return False
        self._left -= 1
        if not self._left:
            self.resume()
        return True
