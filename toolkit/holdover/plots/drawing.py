"""Figures that draw without pyplot, from any thread, and suit light and dark pages."""

import io
import re
from html import escape
from typing import Any

from matplotlib.figure import Figure

INK = "#222223"  # becomes the page's text colour in a widget
BLUE, ORANGE, GREEN, PINK, GREY = "#2b83d6", "#e07b00", "#12a079", "#cc6fa7", "#8a8a8a"


class Plot(Figure):
    """A matplotlib figure that displays itself in a notebook."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", facecolor="white")
        return buffer.getvalue()


def new_plot(width: float = 6.4, height: float = 3.4) -> Any:
    return Plot((width, height), dpi=100, layout="constrained")


def style(axes: Any, xlabel: str = "", ylabel: str = "", title: str = "") -> None:
    """Labels are set as plain text, so a dollar sign in a prompt or a metric's name starts no formula."""
    text = {"color": INK, "parse_math": False}
    axes.set_xlabel(xlabel, fontsize=9, **text)
    axes.set_ylabel(ylabel, fontsize=9, **text)
    axes.set_title(title, fontsize=10, loc="left", **text)
    axes.tick_params(which="both", colors=INK, labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(INK)
    axes.grid(color=INK, alpha=0.12, linewidth=0.6)
    axes.set_axisbelow(True)


def legend(axes: Any, **options: Any) -> Any:
    made = axes.legend(*axes.get_legend_handles_labels(), frameon=False, fontsize=8, labelcolor=INK, **options)
    for text in made.get_texts():
        text.set_parse_math(False)
    return made


def inline(figure: Figure, description: str) -> str:
    """The figure as inline SVG that takes the page's text colour and its container's width."""
    buffer = io.StringIO()
    figure.savefig(
        buffer, format="svg", transparent=True, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
    )
    svg = buffer.getvalue()
    svg = re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], flags=re.DOTALL)  # it would style the whole page
    opening = f'<svg role="img" aria-label="{escape(description)}" style="width:100%;height:auto;display:block"'
    return opening + svg.removeprefix("<svg").replace(INK, "currentColor")
