"""Uncached and cached output side by side."""

import base64
import io
import threading
from html import escape
from typing import Any

import ipywidgets as w
import numpy as np
from PIL import Image

from holdover.plots.samples import DIFFERENCE_RANGE, panels
from holdover.study.trial import Sample

_LARGEST = 640  # pixels a side that are sent to the browser


def _figure(name: str, picture: np.ndarray, caption: str, label: str) -> str:
    image, buffer = Image.fromarray(picture), io.BytesIO()
    image.thumbnail((_LARGEST, _LARGEST))
    image.save(buffer, "png", compress_level=1)
    crisp = "image-rendering:pixelated;" if image.width <= 192 else ""
    return (
        f'<figure style="flex:1;margin:0;min-width:0"><img alt="{name}: {escape(label)}" width="{image.width}" '
        f'height="{image.height}" style="width:100%;height:auto;display:block;{crisp}" decoding="sync" '
        f'src="data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}">'
        f'<figcaption style="line-height:1.6;white-space:nowrap;overflow:hidden">{caption}</figcaption></figure>'
    )


class Viewer:
    def __init__(self) -> None:
        self.pictures = w.HTML()
        self.frame = w.IntSlider(
            1,
            min=1,
            max=1,
            description="Frame",
            style={"description_width": "44px"},
            layout={"flex": "1", "width": "auto"},
        )
        self.play = w.Play(1, min=1, max=1, interval=160, repeat=True, show_repeat=False, layout={"width": "auto"})
        self._link = w.jslink((self.play, "value"), (self.frame, "value"))
        self._transport = w.HBox([self.play, self.frame], layout={"display": "none"})
        self.view = w.VBox([self.pictures, self._transport])
        self.frame.observe(self._draw, "value")
        self._lock = threading.RLock()  # the worker brings samples while the kernel's thread scrubs
        self._shown: tuple[Sample, np.ndarray, np.ndarray, str] | None = None

    def show(self, sample: Sample, name: str = "Cached") -> None:
        with self._lock:
            self._shown = (sample, sample.reference, sample.output, name)
            self.play.max = self.frame.max = len(sample.psnr_by_frame)
            self._transport.layout.display = None if self.frame.max > 1 else "none"
            self._draw()

    def _draw(self, _: Any = None) -> None:
        with self._lock:
            if self._shown is None:
                return
            sample, reference, output, name = self._shown
            at = min(self.frame.value, len(output)) - 1
            captions = [
                "Uncached",
                f"{escape(name)}: {sample.psnr_by_frame[at]:.1f} dB",
                f"Difference, 0 to {DIFFERENCE_RANGE}",
            ]
            pictures = panels(reference[at], output[at]).items()
            figures = (
                _figure(*picture, caption, sample.label) for picture, caption in zip(pictures, captions, strict=True)
            )
            self.pictures.value = f'<div style="display:flex;gap:6px">{"".join(figures)}</div>'
