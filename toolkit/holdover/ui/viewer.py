"""Uncached and cached output side by side."""

import base64
import io
import threading
from html import escape
from typing import NamedTuple

import ipywidgets as w
import numpy as np
from PIL import Image

from holdover.plots.samples import DIFFERENCE_RANGE, panels
from holdover.study.trial import Sample
from holdover.ui.widgets import WidgetGroup, set_visible

_LARGEST = 640  # pixels a side that are sent to the browser


class _Shown(NamedTuple):
    sample: Sample
    name: str
    reference: np.ndarray  # a sample copies its pixels on each read, which is too slow for playing
    output: np.ndarray


def thumbnail(picture: np.ndarray, side: int) -> Image.Image:
    image = Image.fromarray(picture)
    image.thumbnail((side, side))
    return image


def data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "png", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _figure(picture: np.ndarray, description: str, caption: str) -> str:
    image = thumbnail(picture, _LARGEST)
    crisp = "image-rendering:pixelated;" if image.width <= 192 else ""
    return (
        f'<figure style="flex:1;margin:0;min-width:0"><img alt="{escape(description)}" width="{image.width}" '
        f'height="{image.height}" style="width:100%;height:auto;display:block;{crisp}" decoding="sync" '
        f'src="{data_url(image)}">'
        f'<figcaption style="line-height:1.6;white-space:nowrap;overflow:hidden">{escape(caption)}</figcaption>'
        "</figure>"
    )


class Viewer:
    def __init__(self, widgets: WidgetGroup) -> None:
        self._lock = threading.RLock()  # the worker brings samples while the kernel's thread scrubs
        self._shown: _Shown | None = None
        self.pictures = widgets.make(w.HTML)
        self.frame = widgets.make(
            w.IntSlider,
            value=1,
            min=1,
            max=1,
            description="Frame",
            tooltip="The frame to show. A sample opens on its worst",
            style={"description_width": "44px"},
            layout={"flex": "1", "width": "auto"},
        )
        self.play = widgets.make(
            w.Play,
            tooltip="Play the video",
            value=1,
            min=1,
            max=1,
            interval=160,
            repeat=True,
            show_repeat=False,
            layout={"width": "auto"},
        )
        widgets.link_values(self.play, self.frame)
        self._transport = widgets.make(w.HBox, [self.play, self.frame], layout={"display": "none"})
        self.view = widgets.make(w.VBox, [self.pictures, self._transport])
        self.frame.observe(lambda _: self._draw(), "value")

    def show(self, sample: Sample, name: str = "Cached") -> None:
        with self._lock:
            is_another = self._shown is None or self._shown.sample.label != sample.label
            self._shown = _Shown(sample, name, sample.reference, sample.output)
            scores = sample.psnr_by_frame
            frames = len(scores)
            self.play.max = frames
            self.frame.max = frames
            if is_another:
                self.frame.value = scores.index(min(scores)) + 1
            set_visible(self._transport, frames > 1)
            self._draw()

    def _draw(self) -> None:
        with self._lock:
            if self._shown is None:
                return
            sample, name, reference, output = self._shown
            frame = min(self.frame.value, len(output)) - 1
            of_frame = " frame" if len(output) > 1 else ""
            captions = {
                "Uncached": "Uncached",
                "Cached": f"{name}{of_frame}: {sample.psnr_by_frame[frame]:.1f} dB",
                "Difference": f"Difference (0-{DIFFERENCE_RANGE})",
            }
            figures = ""
            for panel, picture in panels(reference[frame], output[frame]).items():
                figures += _figure(picture, f"{panel}: {sample.label}", captions[panel])
            self.pictures.value = f'<div style="display:flex;gap:6px">{figures}</div>'
