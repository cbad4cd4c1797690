"""Progress, cancellation and time limits."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, NoReturn

from tqdm.auto import tqdm


class OutOfTime(TimeoutError):
    """The time limit passed. Finished work is kept, so calling again goes on from there."""


class TargetMissed(UserWarning):
    """A search ended without meeting its target, or was cut short."""


class Monitor:
    """Hears of a study's work on one thread. Raising from `check` stops the work within a step."""

    def begin(self, label: str, total: int) -> None: ...
    def reach(self, done: float) -> None: ...
    def end(self) -> None: ...
    def say(self, text: str) -> None: ...
    def check(self) -> None: ...

    def warn(self, text: str, category: type[Warning] = UserWarning) -> None:
        warnings.warn(f"Holdover: {text}", category, stacklevel=3)


class Bar(Monitor):
    """One progress bar for a whole operation, made when it first has something to show."""

    def __init__(self) -> None:
        self._bar: tqdm[NoReturn] | None = None

    def begin(self, label: str, total: int) -> None:
        if self._bar is None:
            self._bar = tqdm(leave=False, bar_format="{desc} {percentage:3.0f}%|{bar}| {remaining} left")
        self._bar.set_description_str(label, refresh=False)
        self._bar.reset(total)

    def reach(self, done: float) -> None:
        if self._bar is not None:
            self._bar.update(min(done, self._bar.total or 0) - self._bar.n)

    def end(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def say(self, text: str) -> None:
        tqdm.write(text)


class TimeLimit(NamedTuple):
    seconds: float
    spent: float = 0.0  # before this stretch of work


monitor: ContextVar[Monitor | None] = ContextVar("monitor", default=None)
_deadline: ContextVar[tuple[float, TimeLimit] | None] = ContextVar("deadline", default=None)


def now() -> float:
    return time.monotonic()


def current() -> Monitor:
    return monitor.get() or Monitor()


def check() -> None:
    current().check()
    deadline = _deadline.get()
    if deadline is None:
        return
    end, limit = deadline
    if now() > end:
        raise OutOfTime(f"The time limit of {limit.seconds:g} s passed. Finished work is kept: call again to go on.")


def time_limit(seconds: float | None) -> TimeLimit | None:
    if seconds is not None and not seconds > 0:
        raise ValueError(f"time_limit must be a positive number of seconds, got {seconds!r}.")
    return None if seconds is None else TimeLimit(seconds)


@contextmanager
def watching(fallback: Monitor, limit: TimeLimit | None = None) -> Iterator[None]:
    """Use `fallback` and `limit`, unless an operation further out has set its own."""
    own_deadline = None if limit is None else (now() + limit.seconds - limit.spent, limit)
    watcher = monitor.set(monitor.get() or fallback)
    deadline = _deadline.set(_deadline.get() or own_deadline)
    try:
        yield
    finally:
        fallback.end()
        monitor.reset(watcher)
        _deadline.reset(deadline)
