"""How a plan improved as it was trained."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from holdover.plots.drawing import BLUE, GREY, figure_of, legend, new_axes, style
from holdover.study.trial import Trial


def learning_curve(trial: Trial, axes: Axes | None = None) -> Figure:
    """The PSNR of the calls to fit on, which training does not see, against the time spent."""
    if trial.training is None:
        raise ValueError(f"“{trial.label}” has no learning curve. Pass the trial that study.train returns.")
    curve = trial.training.curve
    axes = axes or new_axes()
    minutes = [point.seconds / 60 for point in curve]
    axes.plot(minutes, [point.psnr for point in curve], color=BLUE, marker="o", markersize=4, label="Trained")
    axes.axhline(curve[0].psnr, color=GREY, linestyle="--", linewidth=1, label="Untrained")
    axes.set_xlim(left=0)
    style(axes, "Minutes, with those for making samples", "Mean PSNR (dB)", "Quality on the calls to fit on")
    legend(axes, loc="upper left")
    return figure_of(axes)
