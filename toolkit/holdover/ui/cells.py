"""Widgets that are a cell's output: they say so when their kernel has gone, and hear of other cells."""

import base64
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import ipywidgets as w
from IPython.display import display

from holdover import notebook
from holdover.plots.drawing import Plot
from holdover.study.study import Study
from holdover.ui.screen import STALE, Screen

_ENDED = "These controls are not running. Run the cell to open them."
_STYLE = f"""<style>
.holdover-tuner {{ color: var(--jp-ui-font-color1); }}
.holdover-tuner .widget-box {{ overflow: visible; }}
.holdover-tuner .widget-html-content {{ min-width: 0; }}
.holdover-tuner .widget-readout {{ min-width: 44px; }}
.holdover-tuner td:first-child {{ white-space: nowrap; }}
.holdover-tuner progress {{ accent-color: var(--jp-brand-color1); }}
.holdover-tuner label span[title] {{ cursor: help; }}
.holdover-tuner .jupyter-widgets-disconnected::before {{ display: none; }}
.holdover-tuner.jupyter-widgets-disconnected > * {{ opacity: 0.35; pointer-events: none; }}
.holdover-tuner.jupyter-widgets-disconnected::before {{
  content: "{_ENDED}"; font: inherit; color: inherit; border-left: 3px solid var(--jp-warn-color1); padding: 2px 8px;
}}
.{STALE} {{ opacity: 0.35; transition: opacity 0.1s 0.15s; }}
</style>"""


class CellRun(NamedTuple):
    cell: str | None  # None outside a notebook
    number: int

    @classmethod
    def present(cls) -> "CellRun":
        shell = notebook.shell()
        if shell is None:
            return cls(None, 0)
        return cls(shell.parent_header.get("metadata", {}).get("cellId"), shell.execution_count)


class CellOutput(w.VBox):
    """Running its cell again closes it, once that has made another."""

    _open: list["CellOutput"] = []
    _is_open = False  # ipywidgets also closes one whose `__init__` raised

    def __init__(self, screen: Screen, children: list[w.DOMWidget]) -> None:
        self._screen = screen
        stylesheet = screen.widgets.make(w.HTML, _STYLE, layout={"display": "none"})
        super().__init__([stylesheet, *children], layout=screen.widgets.layout(max_width="1200px"), tooltip="")
        self.add_class("holdover-tuner")
        self._made_in = CellRun.present()
        self._listening = contextlib.ExitStack()
        for other in list(self._open):
            is_same_cell = other._made_in.cell is not None and other._made_in.cell == self._made_in.cell
            if is_same_cell and other._made_in != self._made_in:
                other.close()
        self._open.append(self)
        self._is_open = True

    def _listen(self, event: str, handler: Callable[[Any], None]) -> None:
        shell = notebook.shell()
        if shell is not None:
            shell.events.register(event, handler)
            self._listening.callback(shell.events.unregister, event, handler)

    def is_of(self, study: Study) -> bool:
        return False

    def _stop(self) -> None:
        """End any work, before the widgets close."""

    def _still(self) -> Plot:
        """One picture, for a notebook that is read without a kernel."""
        raise NotImplementedError

    def close(self) -> None:
        """Stop the work, close every widget that this made, and let go of all that it was given."""
        if not self._is_open:
            return
        self._is_open = False
        self._open.remove(self)
        self._listening.close()
        try:
            self._stop()
        finally:  # the wait may be interrupted
            super().close()
            self._screen.close()
            self.children = ()

    def _repr_mimebundle_(self, **kwargs: Any) -> dict[str, object]:
        if not self._is_open:
            return {"text/plain": repr(self)}
        png = base64.b64encode(self._still()._repr_png_()).decode()
        return super()._repr_mimebundle_(**kwargs) | {"text/plain": repr(self), "image/png": png}

    def _ipython_display_(self) -> None:
        display(self._repr_mimebundle_(), raw=True)
        if self._is_open:
            notebook.hide_dead_widgets(instead=_ENDED)
