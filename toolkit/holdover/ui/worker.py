"""One background thread on which the latest request wins."""

import atexit
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from html import escape
from typing import TYPE_CHECKING, NamedTuple

import ipywidgets as w
from pydantic import ValidationError

from holdover import markup
from holdover.pipeline.hooks import Boundary
from holdover.settings import explain
from holdover.study import progress
from holdover.ui.widgets import TunerClosed, WidgetGroup

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

Job = Callable[[], object]

CLOSE_TIMEOUT = 10.0  # seconds. The job may be waiting for a lock that the closing thread holds
_UPDATE_INTERVAL = 0.25  # seconds between moves of the bar


class Cancelled(BaseException):
    """Raised inside a job, from the denoiser's hook, to stop it."""


class _Stage(NamedTuple):
    label: str
    total: int
    began: float


def describe(error: Exception) -> str:
    text = explain(error) if isinstance(error, ValidationError) else error
    return f"{type(error).__name__}: {text}"


class Worker(progress.Monitor):
    """Jobs come in lanes. A new job replaces the one in its own lane, and a lower lane goes first.

    `view` shows progress, a Cancel button and errors. `on_stop` runs after a job fails or is cancelled.
    """

    def __init__(self, widgets: WidgetGroup, pipe: "DiffusionPipeline", on_stop: Job) -> None:
        self._pipe = pipe
        self._on_stop = on_stop
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._pending: dict[int, Job] = {}
        self._running_lane = 0
        self._busy = False
        self._cancelled = False
        self._closed = False
        self._error: Exception | None = None
        self._stage = _Stage("", total=1, began=0.0)
        self._last_update = 0.0

        self.bar = widgets.make(w.FloatProgress, max=1, layout={"width": "140px", "flex": "none"})
        self.status = widgets.make(w.HTML, layout={"flex": "1", "min_width": "0"})
        self.cancel_button = widgets.make(
            w.Button, description="Cancel", disabled=True, layout={"width": "90px", "flex": "none"}
        )
        self.messages = widgets.make(w.HTML)
        status_row = widgets.make(w.HBox, [self.bar, self.status, self.cancel_button])
        self.view = widgets.make(w.VBox, [status_row, self.messages])
        self.cancel_button.on_click(lambda _: self.cancel())

    def submit(self, job: Job, lane: int = 0) -> None:
        with self._changed:
            if self._closed:
                raise TunerClosed
            is_follow_up = progress.monitor.get() is self
            if is_follow_up:
                self.check()  # a job that was cancelled starts no other
            else:
                self._error = None
                self.messages.value = ""
            self._pending[lane] = job
            if not self._busy:
                self._start()

    def cancel(self) -> None:
        with self._changed:
            self._pending.clear()
            self._cancelled = True

    def wait(self, timeout: float | None = None) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: not self._busy, timeout):
                raise TimeoutError(f"The tuner is still working after {timeout:g} s.")
            error = self._error
            self._error = None
        if error is not None:
            raise error

    def close(self) -> None:
        """Take no more jobs, and give the running one time to stop, so that it lets go of the pipeline."""
        with self._changed:
            self._closed = True
            self._error = None  # its traceback holds the job's frames, and they hold the model
            self.cancel()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(CLOSE_TIMEOUT)

    def fail(self, error: Exception) -> None:
        with self._changed:
            if not self._closed:
                self._error = error
                self.messages.value = markup.notes([describe(error)], "error")

    @contextlib.contextmanager
    def showing_errors(self) -> Iterator[None]:
        """For widget callbacks, whose errors ipywidgets would swallow."""
        try:
            self.messages.value = ""
            yield
        except Exception as error:
            self.fail(error)

    # The thread

    def _start(self) -> None:
        self._busy = True
        self.cancel_button.disabled = False
        boundary = Boundary.hold(self._pipe, self)  # while the thread runs, a call from another cell waits its turn
        atexit.register(self._stop_at_exit)
        self._thread = threading.Thread(target=self._work, args=[boundary], name="holdover-tuner", daemon=True)
        self._thread.start()

    def _stop_at_exit(self) -> None:
        self.cancel()
        with contextlib.suppress(Exception):
            self.wait(60)

    def _work(self, boundary: Boundary) -> None:
        progress.monitor.set(self)
        outcome = "Ready."
        while True:
            with self._changed:
                if not self._pending:
                    self._become_idle(boundary, outcome)
                    return
                lane = min(self._pending)
                job = self._pending.pop(lane)
                self._running_lane = lane
                self._cancelled = False
            outcome = self._run(job, lane)

    def _become_idle(self, boundary: Boundary, outcome: str) -> None:
        self._busy = False
        if not self._closed:
            self.cancel_button.disabled = True
            self.bar.value = 0
            self._write(outcome)
        boundary.release(self)
        atexit.unregister(self._stop_at_exit)
        self._changed.notify_all()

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

    # What the study tells its monitor

    def check(self) -> None:
        with self._changed:
            must_give_way = any(lane <= self._running_lane for lane in self._pending)
            if self._cancelled or must_give_way:
                raise Cancelled

    def begin(self, label: str, total: int) -> None:
        self._stage = _Stage(label, max(1, total), time.monotonic())
        self.bar.value = 0
        self._write(label)

    def reach(self, done: float) -> None:
        label, total, began = self._stage
        now = time.monotonic()
        if done <= 0 or now - max(began, self._last_update) <= _UPDATE_INTERVAL:
            return
        self._last_update = now
        self.bar.value = min(1, done / total)
        seconds_left = max(1.0, (now - began) * (total / done - 1))
        self._write(f"{markup.duration(seconds_left)} left · {label}")

    def say(self, text: str) -> None:
        self.messages.value += markup.notes([text], "info")

    def warn(self, text: str, category: type[Warning] = UserWarning) -> None:
        self.messages.value += markup.notes([text])
