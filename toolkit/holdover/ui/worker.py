"""One background thread on which the latest request wins."""

import atexit
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from html import escape
from typing import Any

import ipywidgets as w
from pydantic import ValidationError

from holdover import markup
from holdover.config import explain
from holdover.pipeline.hooks import Boundary
from holdover.study import progress

Job = Callable[[], object]


class Cancelled(BaseException):
    """Raised inside a job, from the denoiser's hook, to stop it."""


class Worker(progress.Monitor):
    """Jobs come in lanes. A new job replaces the one in its own lane, and a lower lane goes first.

    `view` shows progress, a Cancel button and errors. `on_stop` runs after a job fails or is cancelled.
    """

    def __init__(self, pipe: Any, on_stop: Job) -> None:
        self._pipe, self._on_stop = pipe, on_stop
        self._changed = threading.Condition()
        self._pending: dict[int, Job] = {}
        self._lane: int | None = None  # of the running job
        self._busy = self._cancelled = False
        self._error: Exception | None = None
        self._stage, self._shown = ("", 1, 0.0), 0.0
        self.bar = w.FloatProgress(max=1, layout={"width": "140px", "flex": "none"})
        self.status = w.HTML(layout={"flex": "1", "min_width": "0"})
        self.cancel_button = w.Button(description="Cancel", disabled=True, layout={"width": "90px", "flex": "none"})
        self.cancel_button.on_click(lambda _: self.cancel())
        self.messages = w.HTML()
        self.view = w.VBox([w.HBox([self.bar, self.status, self.cancel_button]), self.messages])

    def submit(self, job: Job, lane: int = 0) -> None:
        with self._changed:
            if progress.monitor.get() is self:
                self.check()  # a job that was cancelled starts no follow-up
            else:
                self._error, self.messages.value = None, ""
            self._pending[lane] = job
            if not self._busy:
                self._busy, self.cancel_button.disabled = True, False
                # While the thread runs, a call from another cell waits its turn.
                boundary = Boundary.hold(self._pipe, self)
                atexit.register(self._finish)
                threading.Thread(target=self._work, args=[boundary], name="holdover-tuner", daemon=True).start()

    def _finish(self) -> None:
        self.cancel()
        with contextlib.suppress(Exception):
            self.wait(60)

    def cancel(self) -> None:
        with self._changed:
            self._pending.clear()
            self._cancelled = True

    def wait(self, timeout: float | None = None) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: not self._busy, timeout):
                raise TimeoutError(f"The tuner is still working after {timeout:g} s.")
            error, self._error = self._error, None
        if error is not None:
            raise error

    def fail(self, error: Exception) -> None:
        self._error = error
        text = explain(error) if isinstance(error, ValidationError) else error
        self.messages.value = markup.notes([f"{type(error).__name__}: {text}"], "error")

    @contextlib.contextmanager
    def showing_errors(self) -> Iterator[None]:
        """For widget callbacks, whose errors ipywidgets would swallow."""
        try:
            self.messages.value = ""
            yield
        except Exception as error:
            self.fail(error)

    def _work(self, boundary: Boundary) -> None:
        progress.monitor.set(self)
        outcome = "Ready."
        while True:
            with self._changed:
                if not self._pending:
                    self._busy, self.cancel_button.disabled, self.bar.value = False, True, 0
                    self._write(outcome)
                    boundary.release(self)
                    atexit.unregister(self._finish)
                    self._changed.notify_all()
                    return
                self._lane, self._cancelled = min(self._pending), False
                job = self._pending.pop(self._lane)
            outcome = self._run(job, self._lane)

    def _run(self, job: Job, lane: int) -> str:
        try:
            self._write("Working…")
            job()
            return "Ready."
        except Cancelled:
            with self._changed:
                if not self._cancelled:
                    self._pending.setdefault(lane, job)  # it only gave way to a lower lane
                    return "Ready."
            outcome = "Cancelled."
        except Exception as error:
            self.fail(error)
            outcome = "Failed."
        with contextlib.suppress(Exception):  # the error on display is the one that matters
            self._on_stop()
        return f"{outcome} The last finished result stays on display."

    def _write(self, text: str) -> None:
        style = "white-space:nowrap;overflow:hidden;text-overflow:ellipsis;padding:0 8px"
        self.status.value = f'<div role="status" style="{style}">{escape(text)}</div>'

    def check(self) -> None:
        with self._changed:
            if self._cancelled or any(lane <= (self._lane or 0) for lane in self._pending):
                raise Cancelled

    def begin(self, label: str, total: int) -> None:
        self._stage, self.bar.value = (label, max(1, total), time.monotonic()), 0
        self._write(label)

    def reach(self, done: float) -> None:
        (label, total, began), now = self._stage, time.monotonic()
        if done > 0 and now - max(began, self._shown) > 0.25:
            self._shown, self.bar.value = now, min(1, done / total)
            self._write(f"{markup.duration(max(1.0, (now - began) * (total / done - 1)))} left · {label}")

    def say(self, text: str) -> None:
        self.messages.value += markup.notes([text], "info")

    def warn(self, text: str) -> None:
        self.messages.value += markup.notes([text])
