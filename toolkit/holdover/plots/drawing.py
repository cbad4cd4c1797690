"""Figures that draw without pyplot, from any thread, and suit light and dark pages."""

import io
import re
from html import escape
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from holdover.plots.fonts import legible

INK = "#222223"  # becomes the page's text colour in a widget
BLUE = "#2b83d6"
PALE_BLUE = "#bcd9f3"
ORANGE = "#e07b00"
GREEN = "#12a079"
PINK = "#cc6fa7"
GREY = "#8a8a8a"
LEGEND_STYLE: dict[str, Any] = {"frameon": False, "fontsize": 8, "labelcolor": INK}


class Plot(Figure):
    """A matplotlib figure that displays itself in a notebook."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", facecolor="white")
        return buffer.getvalue()


def new_plot(width: float = 6.4, height: float = 3.4) -> Plot:
    return Plot((width, height), dpi=100, layout="constrained")


def new_axes(width: float = 6.4, height: float = 3.4) -> Axes:
    return new_plot(width, height).subplots()


def figure_of(axes: Axes) -> Figure:
    """The whole figure, also for axes in a subfigure."""
    return axes.figure.figure


def style(axes: Axes, xlabel: str = "", ylabel: str = "", title: str = "") -> None:
    legible(axes.set_xlabel(xlabel, fontsize=9, color=INK))
    legible(axes.set_ylabel(ylabel, fontsize=9, color=INK))
    legible(axes.set_title(title, fontsize=10, loc="left", color=INK))
    axes.tick_params(which="both", colors=INK, labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(INK)
    axes.grid(color=INK, alpha=0.12, linewidth=0.6)
    axes.set_axisbelow(True)


def whole_number_ticks(axes: Axes) -> None:
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))


def legend(axes: Axes, **options: Any) -> Legend:
    handles, labels = axes.get_legend_handles_labels()
    made = axes.legend(handles, labels, **LEGEND_STYLE, **options)
    for text in made.get_texts():
        legible(text)
    return made


def inline(figure: Figure, description: str) -> str:
    """The figure as inline SVG that takes the page's text colour and its container's width."""
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    figure.savefig(buffer, format="svg", transparent=True, metadata=no_metadata)
    svg = buffer.getvalue().partition("<svg")[2]
    svg = re.sub(r"<style.*?</style>", "", svg, flags=re.DOTALL)  # it would style the whole page
    opening = f'<svg role="img" aria-label="{escape(description)}" style="width:100%;height:auto;display:block"'
    return opening + svg.replace(INK, "currentColor")
