"""What skipping did to the pictures."""

from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from holdover import markup
from holdover.plots.drawing import BLUE, INK, figure_of, new_axes, new_plot, style, whole_number_ticks
from holdover.plots.fonts import legible
from holdover.study.trial import Sample, Trial

DIFFERENCE_RANGE = 64  # of 255. Fixed, so that two trials' maps can be compared


def quality_by_frame(sample: Sample, axes: Axes | None = None) -> Figure:
    axes = axes or new_axes(height=2.2)
    scores = sample.psnr_by_frame
    axes.plot(range(1, len(scores) + 1), scores, color=BLUE, marker="o", markersize=3)
    whole_number_ticks(axes)
    style(axes, "Frame", "PSNR (dB)", "Quality of each frame")
    return figure_of(axes)


def rgb(frame: np.ndarray) -> np.ndarray:
    if frame.shape[-1] >= 3:
        return frame[..., :3]
    return frame[..., :1].repeat(3, -1)


def draw_picture(axes: Axes, picture: np.ndarray) -> None:
    axes.imshow(picture, interpolation="nearest" if picture.shape[1] <= 128 else "auto")
    axes.set(xticks=[], yticks=[], frame_on=False)


def panels(reference: np.ndarray, output: np.ndarray) -> dict[str, np.ndarray]:
    """One frame as three RGB pictures."""
    error = np.abs(reference.astype(np.int16) - output).max(-1)
    heat = colormaps["magma"](error / DIFFERENCE_RANGE, bytes=True)
    return {"Uncached": rgb(reference), "Cached": rgb(output), "Difference": rgb(heat)}


class _Column(NamedTuple):
    reference: np.ndarray
    output: np.ndarray
    caption: str


def _spread(count: int, most: int) -> list[int]:
    """At most `most` indices below `count`, evenly spaced."""
    indices = np.linspace(0, count - 1, most).round().astype(int)
    return np.unique(indices).tolist()


def _frame_columns(video: Sample, most: int) -> list[_Column]:
    reference = video.reference
    output = video.output
    scores = video.psnr_by_frame
    columns = []
    for frame in _spread(len(scores), most):
        caption = f"frame {frame + 1}\n{scores[frame]:.1f} dB"
        columns.append(_Column(reference[frame], output[frame], caption))
    return columns


def _image_columns(images: list[Sample], most: int) -> list[_Column]:
    shown = [images[index] for index in _spread(len(images), most)]
    return [_Column(image.reference[0], image.output[0], f"{image.psnr:.1f} dB") for image in shown]


def comparison(samples: Trial | Sample, columns: int = 8, figure: Figure | SubFigure | None = None) -> Figure:
    """Uncached, cached and their difference: a video's frames, or a trial's images. A trial shows its worst first."""
    candidates = samples.samples if isinstance(samples, Trial) else [samples]
    worst_first = sorted(candidates, key=lambda sample: sample.psnr)
    worst = worst_first[0]
    several = len(worst_first) > 1
    if len(worst.psnr_by_frame) > 1:
        shown = _frame_columns(worst, columns)
        label = markup.shorten(worst.label, 90)
        title = f"Worst sample: {label}" if several else label
    else:
        shown = _image_columns(worst_first, columns)
        title = "From worst to best" if several else markup.shorten(worst.label, 60)

    height, width = shown[0].reference.shape[:2]
    if figure is None:
        side = min(2.4, 8.4 / len(shown))
        figure = new_plot(max(4.0, side * len(shown) + 0.4), 3 * side * height / width + 0.7)
    grid = figure.subplots(3, len(shown), squeeze=False)
    for column, (reference, output, caption) in enumerate(shown):
        for row, (name, picture) in enumerate(panels(reference, output).items()):
            axes = grid[row, column]
            draw_picture(axes, picture)
            axes.set_ylabel(name if column == 0 else "", fontsize=9, color=INK)
            axes.set_title(caption if row == 0 else "", fontsize=8, color=INK)
    legible(figure.suptitle(title, fontsize=10, color=INK))
    return figure.figure
