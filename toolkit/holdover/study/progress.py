"""Progress, cancellation and time limits."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm.auto import tqdm


class OutOfTime(TimeoutError):
    """The time limit passed. Finished work is kept, so calling again goes on from there."""


class Monitor:
    """Hears of a study's work on one thread. Raising from `check` stops the work within a step."""

    def begin(self, label: str, total: int) -> None: ...
    def reach(self, done: float) -> None: ...
    def end(self) -> None: ...
    def say(self, text: str) -> None: ...
    def check(self) -> None: ...

    def warn(self, text: str) -> None:
        warnings.warn(f"Holdover: {text}", stacklevel=3)


class Bar(Monitor):
    """One progress bar for a whole operation, made when it first has something to show."""

    def __init__(self) -> None:
        self._bar: Any = None

    def begin(self, label: str, total: int) -> None:
        if self._bar is None:
            self._bar = tqdm(leave=False, bar_format="{desc} {percentage:3.0f}%|{bar}| {remaining} left")
        self._bar.set_description_str(label, refresh=False)
        self._bar.reset(total)

    def reach(self, done: float) -> None:
        if self._bar is not None:
            self._bar.update(min(done, self._bar.total) - self._bar.n)

    def end(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def say(self, text: str) -> None:
        tqdm.write(text)


monitor: ContextVar[Monitor | None] = ContextVar("monitor", default=None)
_deadline: ContextVar[tuple[float, float] | None] = ContextVar("deadline", default=None)


def current() -> Monitor:
    return monitor.get() or Monitor()


def check() -> None:
    current().check()
    if (deadline := _deadline.get()) is not None and time.monotonic() > deadline[0]:
        raise OutOfTime(f"The time limit of {deadline[1]:g} s passed. Finished work is kept: call again to go on.")


@contextmanager
def watching(fallback: Monitor, time_limit: float | None = None) -> Iterator[None]:
    """Use `fallback` and `time_limit`, unless an operation further out has set its own."""
    if time_limit is not None and not time_limit > 0:
        raise ValueError(f"time_limit must be a positive number of seconds, got {time_limit!r}.")
    limit = None if time_limit is None else (time.monotonic() + time_limit, time_limit)
    watcher, deadline = monitor.set(monitor.get() or fallback), _deadline.set(_deadline.get() or limit)
    try:
        yield
    finally:
        fallback.end()
        monitor.reset(watcher)
        _deadline.reset(deadline)
