"""Showing a study's progress, in a terminal or a notebook's cell."""

import time
from typing import Any, NamedTuple, NoReturn

from tqdm import tqdm

from holdover import markup, notebook
from holdover.study.progress import Monitor

UPDATE_INTERVAL = 0.25  # seconds between moves of a bar


class _Stage(NamedTuple):
    label: str
    total: int
    began: float


class Gauge(Monitor):
    """Turns stages into a share and a line of text. Subclasses show them."""

    _stage = _Stage("", total=1, began=0.0)
    _last_update = 0.0

    def show(self, share: float | None, text: str) -> None:
        """`share` is None until it is known."""
        raise NotImplementedError

    def begin(self, label: str, total: int) -> None:
        self._stage = _Stage(label, max(1, total), time.monotonic())
        self.show(None, label)

    def reach(self, done: float) -> None:
        label, total, began = self._stage
        now = time.monotonic()
        if done <= 0 or now - max(began, self._last_update) <= UPDATE_INTERVAL:
            return
        self._last_update = now
        seconds_left = max(1.0, (now - began) * (total / done - 1))
        self.show(min(1, done / total), f"{markup.duration(seconds_left)} left · {label}")


class _TerminalBar(Gauge):
    _bar: "tqdm[NoReturn] | None" = None

    def show(self, share: float | None, text: str) -> None:
        if self._bar is None:
            self._bar = tqdm(total=1, leave=False, bar_format="{percentage:3.0f}%|{bar:20}| {desc}")
        self._bar.n = share or 0
        self._bar.set_description_str(text)

    def end(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def say(self, text: str) -> None:
        tqdm.write(text)


class _CellBar(Gauge):
    """Plain HTML. A widget that has been closed shows an error once the page is loaded again."""

    _output: Any = None

    def show(self, share: float | None, text: str) -> None:
        html = markup.progress(share, text)
        if self._output is None:
            self._output = notebook.show_html(html, display_id=True)
        else:
            self._output.update({"text/html": html}, raw=True)

    def end(self) -> None:
        if self._output is not None:
            self._output.update({"text/html": ""}, raw=True)

    def say(self, text: str) -> None:
        print(text)


def new_bar() -> Gauge:
    """One bar for a whole operation. It appears when it first has something to show."""
    return _TerminalBar() if notebook.shell() is None else _CellBar()
