"""Drawing every part of a widget from one `State`, and dimming whatever does not show it yet."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import ipywidgets as w

from holdover.ui.state import State
from holdover.ui.widgets import Quiet, WidgetGroup

STALE = "holdover-stale"


class View(Protocol):
    def draw(self, state: State) -> None:
        """It must be quick, and read no picture: it runs on any thread, with the screen locked."""


def set_stale(widget: w.DOMWidget, is_stale: bool) -> None:
    if is_stale:
        widget.add_class(STALE)
    else:
        widget.remove_class(STALE)


def is_stale(state: State) -> bool:
    return state.is_stale


@dataclasses.dataclass(eq=False)
class Panel:
    """A part that is slow to make. `render` gets only what `select` takes from the state, so that alone can date it."""

    widget: w.DOMWidget
    select: Callable[[State], tuple[Any, ...]]
    render: Callable[..., None]
    is_stale: Callable[[State], bool] = is_stale
    shows: tuple[Any, ...] | None = None
    failed_on: tuple[Any, ...] | None = None

    def is_due(self, state: State) -> bool:
        return self.select(state) not in (self.shows, self.failed_on)

    def paint(self, state: State) -> None:
        inputs = self.select(state)
        self.shows = None
        try:
            self.render(*inputs)
        except Exception:
            self.failed_on = inputs  # or it would be tried for ever
            raise
        self.shows = inputs

    def mark(self, state: State) -> None:
        set_stale(self.widget, self.is_stale(state) or self.shows != self.select(state))


class Screen:
    """`repaint` has `paint` called, at once or on another thread. `report` hears how a person's move ended."""

    def __init__(self, state: State, repaint: Callable[[], None], report: Callable[[Exception | None], None]) -> None:
        self.state = state
        self.widgets = WidgetGroup()
        self.lock = self.widgets.lock
        self.views: list[View] = []
        self.panels: list[Panel] = []
        self.quiet = Quiet()
        self._repaint = repaint
        self._report = report

    def update(self, **changes: Any) -> None:
        """Change the state, and draw all that is quick."""
        with self.lock, self.quiet:
            self.widgets.check_open()
            self.state = dataclasses.replace(self.state, **changes)
            for view in self.views:
                view.draw(self.state)
            for panel in self.panels:
                panel.mark(self.state)

    def change(self, **changes: Any) -> None:
        """The same, and have the rest follow."""
        with self.lock:
            self.update(**changes)
            if any(panel.is_due(self.state) for panel in self.panels):
                self._repaint()

    def paint(self) -> None:
        for panel in self.panels:
            state = self.state
            if panel.is_due(state):
                panel.paint(state)
                with self.lock:
                    panel.mark(self.state)

    @contextlib.contextmanager
    def _event(self) -> Iterator[None]:
        """ipywidgets would swallow the error. The controls go back to the state."""
        with self.lock:
            self.widgets.check_open()
            self._report(None)
            try:
                yield
            except Exception as error:
                self._report(error)
                self.update()

    def on_move(self, widget: w.Widget, handler: Callable[[Any], object], trait: str = "value") -> None:
        """Hear of a person's changes, and not of those that drawing makes."""

        def moved(change: Any) -> None:
            if not self.quiet.on:
                with self._event():
                    with self.quiet:
                        setattr(widget, trait, change.new)  # a drawing may have undone it before the lock was free
                    handler(change.new)

        widget.observe(moved, trait)

    def on_click(self, button: w.Button, handler: Callable[[], object]) -> None:
        def clicked(_: w.Button) -> None:
            with self._event():
                handler()

        button.on_click(clicked)

    def close(self) -> None:
        """Let go of all that can lead to a pipeline."""
        with self.lock:
            self.widgets.close()
            self.views = []
            self.panels = []
            self.state = State(self.state.caches)
            del self._repaint, self._report
