"""Making widgets so that they can all be closed, and changing them without seeming to be the person."""

import functools
import threading
from collections.abc import Callable, Mapping
from html import escape
from typing import Any

import ipywidgets as w

Css = Mapping[str, str]


class TunerClosed(RuntimeError):
    def __init__(self, message: str = "This tuner is closed. Open another with holdover.Tuner(study).") -> None:
        super().__init__(message)


def _with_lock(lock: threading.RLock, receive: Callable[[dict[str, Any]], None], state: dict[str, Any]) -> None:
    """Take in a change from the browser in one piece. A drawing in the middle of it would leave the two at odds."""
    with lock:
        receive(state)


class WidgetGroup:
    """Widgets that close together. Every widget of the tuner is made by a group.

    ipywidgets keeps a widget, and all that its callbacks reach, until it is closed. Closing one closes neither its
    children nor its layout and style. A walk over the display would miss what is hidden, and close what a user added.
    """

    def __init__(self, parent: "WidgetGroup | None" = None) -> None:
        self._parent = parent
        self.lock: threading.RLock = threading.RLock() if parent is None else parent.lock
        self._members: list[w.Widget | WidgetGroup] = []
        self._closed = False

    def make[W: w.DOMWidget](
        self, kind: type[W], *args: Any, layout: Css | None = None, style: Css | None = None, **options: Any
    ) -> W:
        with self.lock:
            options.setdefault("tooltip", "")  # or else the browser shows "null"
            if issubclass(kind, w.ValueWidget) and options.get("description"):
                # JupyterLab drops the tooltip of a list, box or switch that has a label.
                label = f'<span title="{escape(options["tooltip"])}">{escape(options["description"])}</span>'
                options |= {"description": label, "description_allow_html": True}
            # These two are made here, so that they are closed even if the widget refuses its options.
            options["layout"] = self.layout(**layout or {})
            if hasattr(kind, "style"):
                options["style"] = self._keep(kind.style.klass(**style or {}))
            widget = self._keep(kind(*args, **options))
            widget.set_state = functools.partial(_with_lock, self.lock, widget.set_state)
            return widget

    def layout(self, **css: str) -> w.Layout:
        return self._keep(w.Layout(**css))

    def link_values(self, first: w.ValueWidget, second: w.ValueWidget) -> None:
        """Keep two values equal in the browser, without a round trip to the kernel."""
        self._keep(w.jslink((first, "value"), (second, "value")))

    def subgroup(self) -> "WidgetGroup":
        """A group that closes with this one, or sooner if it is replaced."""
        return self._keep(WidgetGroup(self))

    def check_open(self) -> None:
        if self._closed:
            raise TunerClosed

    def close(self) -> None:
        with self.lock:
            self._closed = True
            while self._members:
                self._members.pop().close()  # newest first, so that nothing open refers to something closed
            if self._parent is not None and self in self._parent._members:
                self._parent._members.remove(self)

    def _keep[Member: "w.Widget | WidgetGroup"](self, member: Member) -> Member:
        with self.lock:
            if self._closed:  # a job outlived the tuner
                member.close()
                raise TunerClosed
            self._members.append(member)
        return member


def set_options(selection: w.Dropdown | w.ToggleButtons, labels: list[str], index: int | None) -> None:
    with selection.hold_sync():
        if list(selection.options) != labels:
            selection.options = labels
        selection.index = index


def set_visible(widget: w.DOMWidget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


class Quiet(threading.local):
    """Marks changes that code makes to widgets. It is per thread, so a person's move meanwhile still counts."""

    on = 0  # how many blocks deep

    def __enter__(self) -> None:
        self.on += 1

    def __exit__(self, *error: object) -> None:
        self.on -= 1
