"""One background thread on which the latest request wins."""

import atexit
import contextlib
import threading
import time
from collections.abc import Callable
from html import escape
from typing import TYPE_CHECKING

import ipywidgets as w

from holdover import markup
from holdover.pipeline.hooks import Boundary
from holdover.study import progress
from holdover.study.gauges import UPDATE_INTERVAL, Gauge
from holdover.ui.errors import describe
from holdover.ui.widgets import TunerClosed, WidgetGroup, set_visible

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline

Job = Callable[[], object]

DRAWING = 0  # the first lane. Its jobs are short, and are never cancelled
CLOSE_TIMEOUT = 10.0  # seconds. The job may be waiting for a lock that the closing thread holds
_READY = "Ready."


class Cancelled(BaseException):
    """Raised inside a job, from the denoiser's hook, to stop it."""


class Worker(Gauge):
    """Jobs come in lanes. A new job replaces the one in its own lane, and a lower lane goes first.

    `view` shows progress, a Cancel button and errors. `between_jobs` runs with the widgets locked, also before the
    first and after the last.
    """

    is_in_background = True

    def __init__(self, widgets: WidgetGroup, pipe: "DiffusionPipeline", between_jobs: Job, between_stages: Job) -> None:
        self._pipe = pipe
        self._between_jobs = between_jobs
        self._between_stages = between_stages
        self._changed = threading.Condition(widgets.lock)
        self._thread: threading.Thread | None = None
        self._pending: dict[int, Job] = {}
        self._running_lane = DRAWING
        self._busy = False
        self._cancelled = False
        self._is_in_the_way = False
        self._is_drawing_in_a_run = False  # no other run can start then, as one must if a picture was lost
        self._closed = False
        self._error: Exception | None = None
        self.works_for_code = False  # whether the latest request came from a cell
        self._shows_refusal = False
        self._outcome = _READY
        self._progress: tuple[float | None, str] = (None, "")

        self.status = widgets.make(w.HTML, layout={"flex": "1", "min_width": "0"})
        self.cancel_button = widgets.make(
            w.Button,
            description="Cancel",
            tooltip="Stop the work within a step. What was finished is kept",
            disabled=True,
            layout={"width": "90px", "flex": "none"},
        )
        self.messages = widgets.make(w.HTML, layout={"display": "none"})
        self._outlook = widgets.make(w.HTML, layout={"display": "none"})
        status_row = widgets.make(w.HBox, [self.status, self.cancel_button])
        self.view = widgets.make(w.VBox, [status_row, self._outlook, self.messages])
        self.cancel_button.on_click(lambda _: self.cancel())

    def submit(self, job: Job, lane: int = DRAWING) -> None:
        with self._changed:
            if self._closed:
                raise TunerClosed
            is_follow_up = progress.monitor.get() is self
            if lane != DRAWING and is_follow_up and self._cancelled:
                raise Cancelled
            if lane != DRAWING and not is_follow_up:
                self.clear_messages()
            self._pending[lane] = job
            if not self._busy:
                self._start()

    @property
    def lanes(self) -> set[int]:
        """Those in which a job is waiting."""
        return self._pending.keys() - {DRAWING}

    def cancel(self) -> None:
        with self._changed:
            if self.lanes:
                self._outcome = "Cancelled."
            for lane in self.lanes:
                del self._pending[lane]
            self._cancelled = True

    def wait(self, timeout: float | None = None, bar: Gauge | None = None) -> None:
        """`bar` repeats the progress, for a cell that does not show the tuner."""
        began = time.monotonic()
        with self._changed:
            while not self._changed.wait_for(lambda: not self._busy, min(UPDATE_INTERVAL, timeout or UPDATE_INTERVAL)):
                if timeout is not None and time.monotonic() - began >= timeout:
                    raise TimeoutError(f"The tuner is still working after {timeout:g} s.")
                if bar is not None:
                    bar.show(*self._progress)
            error = self._error
            self._error = None
        if error is not None:
            raise error

    def forget_error(self) -> None:
        """A person has seen what came of their own move, and no later `wait` is about that."""
        if not self.works_for_code:
            self._error = None

    def close(self) -> None:
        """Take no more jobs, and give the running one time to stop, so that it lets go of the pipeline."""
        with self._changed:
            self._closed = True
            self._error = None  # its traceback holds the job's frames, and they hold the model
            self._pending.clear()
            self._cancelled = True
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(CLOSE_TIMEOUT)

    def clear_messages(self) -> None:
        self.works_for_code = False
        self._shows_refusal = False
        self._error = None
        self._outcome = _READY
        self.messages.value = ""
        set_visible(self.messages, False)

    def show_refusal(self, error: Exception | None) -> None:
        """Of a person's latest move. The next move takes it away."""
        if error is not None or self._shows_refusal:
            self.clear_messages()
        if error is not None:
            self._add_message(describe(error), "error")
            self._shows_refusal = True

    def _add_message(self, text: str, kind: str) -> None:
        message = markup.notes([text], kind)
        if message not in self.messages.value:  # a job that gave way says it again
            self.messages.value += message
        set_visible(self.messages, True)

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
        with progress.watching(self):
            self._run_jobs(boundary)

    def _run_jobs(self, boundary: Boundary) -> None:
        while True:
            with self._changed:
                self._run(self._between_jobs, DRAWING)
                if not self._pending:
                    self._become_idle(boundary)
                    return
                lane = min(self._pending)
                job = self._pending.pop(lane)
                self._running_lane = lane
                self._cancelled = False
                self._is_in_the_way = False
            self.show(None, "Drawing" if lane == DRAWING else "Checking the pipeline")
            self._run(job, lane)

    def _become_idle(self, boundary: Boundary) -> None:
        self._busy = False
        if not self._closed:
            self.cancel_button.disabled = True
            set_visible(self._outlook, False)
            self.status.value = f'<span role="status">{escape(self._outcome)}</span>'
        boundary.release(self)
        atexit.unregister(self._stop_at_exit)
        self._changed.notify_all()

    def _run(self, job: Job, lane: int) -> None:
        try:
            if not self._closed:
                job()
        except Cancelled:
            with self._changed:
                if not self._cancelled:
                    self._pending.setdefault(lane, job)  # it only gave way
                elif not self.lanes:
                    self._outcome = "Cancelled."
        except Exception as error:
            self._fail(error, lane)

    def _fail(self, error: Exception, lane: int) -> None:
        with self._changed:
            if not self._closed and lane not in self.lanes:  # or else a newer request has taken its place
                self._add_message(describe(error), "error")
                self._error = error
                self._outcome = "Failed."

    # What the study tells its monitor

    def check(self) -> None:
        with self._changed:
            is_overtaken = any(lane <= self._running_lane for lane in self.lanes)
            must_give_way = self._is_in_the_way or is_overtaken or self._is_drawing_in_a_run
            if self._running_lane != DRAWING and (self._cancelled or must_give_way):
                raise Cancelled

    @property
    def has_chores(self) -> bool:  # type: ignore[override]
        return DRAWING in self._pending and self._running_lane != DRAWING

    def do_chores(self) -> None:
        """Draw in the middle of a run, so that a click does not start a long job again."""
        with self._changed:
            if not self.has_chores:
                return
            job = self._pending.pop(DRAWING)
            self._is_drawing_in_a_run = True
        try:
            job()
        except Exception as error:
            self._fail(error, DRAWING)
        finally:
            self._is_drawing_in_a_run = False

    def give_way(self) -> None:
        self._is_in_the_way = True

    def begin(self, label: str, total: int) -> None:
        super().begin(label, total)
        self._between_stages()

    def show(self, share: float | None, text: str) -> None:
        self._progress = (share, text)
        self.status.value = markup.progress(share, text)

    def say(self, text: str) -> None:
        self._outlook.value = markup.notes([text], "info")
        set_visible(self._outlook, True)

    def warn(self, text: str, category: type[Warning] = UserWarning) -> None:
        self._add_message(text, "warn")
