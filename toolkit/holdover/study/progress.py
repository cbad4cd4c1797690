"""Progress, cancellation and time limits."""

import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_POLL = 0.1  # seconds


class OutOfTime(TimeoutError):
    """The time limit passed. Finished work is kept, so calling again goes on from there."""


class TargetMissed(UserWarning):
    """A search ended without meeting its target, or was cut short."""


class Monitor:
    """Hears of a study's work on one thread. Raising from `check` stops the work within a step."""

    is_in_background = False
    has_chores = False

    def begin(self, label: str, total: int) -> None: ...
    def reach(self, done: float) -> None: ...
    def end(self) -> None: ...
    def say(self, text: str) -> None: ...
    def check(self) -> None: ...

    def do_chores(self) -> None:
        """Short work of the monitor's own, between two steps. It is left out of the run's time."""

    def give_way(self) -> None:
        """Another thread is waiting for the study."""

    def warn(self, text: str, category: type[Warning] = UserWarning) -> None:
        warnings.warn(f"Holdover: {text}", category, stacklevel=3)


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


class Turns:
    """A study's lock. Work in the background gives way to a cell, and whoever must wait says so."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holder = Monitor()

    def _wait(self) -> None:
        current().begin("Waiting for other work on this study", 1)
        while True:
            if not current().is_in_background:
                self._holder.give_way()
            if self._lock.acquire(timeout=_POLL):
                return
            check()
            current().do_chores()

    @contextmanager
    def taken(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            self._wait()
        outer = self._holder
        self._holder = current()
        try:
            yield
        finally:
            self._holder = outer
            self._lock.release()
