"""A trial's samples with the worst first, and the chosen one beside its reference."""

import uuid
from collections.abc import Callable

import ipywidgets as w

from holdover import markup
from holdover.plots.samples import rgb
from holdover.study.trial import Sample, Trial
from holdover.ui.screen import Panel, Screen, set_stale
from holdover.ui.state import SampleKey, Shown, State, key_of
from holdover.ui.viewer import Viewer, data_url, thumbnail
from holdover.ui.widgets import set_options

_THUMBNAILS = 12
_SIDE = 56  # pixels
_STYLE = """.{name} > div {{ display: flex; overflow-x: auto; }}
.{name} .widget-toggle-button {{ flex: none; width: {side}px; height: {height}px; padding: {side}px 0 0;
  line-height: 18px; font-size: 11px; box-shadow: none;
  background-size: {side}px auto; background-repeat: no-repeat; background-position: top; }}
.{name} .mod-active {{ outline: 2px solid var(--jp-brand-color1); outline-offset: -2px; font-weight: bold; }}
.{name} i {{ display: none; }}"""


def _worst_first(trial: Trial | None) -> list[Sample]:
    return [] if trial is None else sorted(trial.samples, key=lambda sample: sample.psnr)


def _worst_frame(sample: Sample) -> str:
    scores = sample.psnr_by_frame
    frame = sample.result.pixels()[sample.within][scores.index(min(scores))]
    return data_url(thumbnail(rgb(frame), 2 * _SIDE))


class Gallery:
    def __init__(self, screen: Screen, look_at: Callable[[SampleKey], None]) -> None:
        self._look_at = look_at
        self._name = f"holdover-gallery-{uuid.uuid4().hex}"
        self._samples: list[Sample] = []
        widgets = screen.widgets

        self.sample = widgets.make(
            w.Dropdown,
            description="Sample",
            tooltip="The picture to show. These are calls that no fit saw, with the worst first",
            style={"description_width": "52px"},
            layout={"flex": "1", "width": "auto", "min_width": "0"},
        )
        self.worst = widgets.make(
            w.Button, description="Worst", tooltip="Show the sample with the lowest PSNR", layout={"width": "72px"}
        )
        self.viewer = Viewer(widgets)
        self.thumbnails = widgets.make(w.ToggleButtons, tooltip="The worst samples", layout={"width": "auto"})
        self.thumbnails.add_class(self._name)
        self._stylesheet = widgets.make(w.HTML, layout={"display": "none"})
        self._choice = widgets.make(w.HBox, [self.sample, self.worst])
        self.view = widgets.make(
            w.VBox,
            [self.viewer.view, self._choice, self.thumbnails, self._stylesheet],
            layout={"flex": "3 1 340px", "min_width": "0"},
        )

        screen.on_move(self.sample, self._pick, "index")
        screen.on_move(self.thumbnails, self._pick, "index")
        screen.on_click(self.worst, lambda: self._pick(0))
        screen.panels += [
            Panel(self.viewer.pictures, self._shown, self._show, lambda state: state.is_stale and not state.drafted),
            Panel(self.thumbnails, lambda state: (state.trial,), self._show_thumbnails),
        ]

    def _pick(self, index: int | None) -> None:
        if index is not None and self._samples:
            self._look_at(key_of(self._samples[index]))

    def _shown(self, state: State) -> tuple[Shown | None]:
        return (state.drafted or state.scored,)

    def _show(self, shown: Shown | None) -> None:
        if shown is not None:
            self.viewer.show(shown.sample, shown.name)

    def _show_thumbnails(self, trial: Trial | None) -> None:
        rules = [_STYLE.format(name=self._name, side=_SIDE, height=_SIDE + 20)]
        for place, sample in enumerate(_worst_first(trial)[:_THUMBNAILS], 1):
            rules.append(
                f".{self._name} button:nth-child({place}) {{ background-image: url({_worst_frame(sample)}); }}"
            )
        self._stylesheet.value = f"<style>{' '.join(rules)}</style>"

    def draw(self, state: State) -> None:
        self._samples = _worst_first(state.trial)
        keys = list(map(key_of, self._samples))
        index = None if state.scored is None else keys.index(key_of(state.scored.sample))
        labels = [f"{sample.psnr:.1f} dB · {markup.shorten(sample.label, 70)}" for sample in self._samples]
        set_options(self.sample, labels, index)
        few = self._samples[:_THUMBNAILS]
        self.thumbnails.tooltips = [sample.label for sample in few]
        is_among_them = index is not None and index < len(few)
        set_options(self.thumbnails, [f"{sample.psnr:.1f} dB" for sample in few], index if is_among_them else None)
        self.worst.disabled = not self._samples
        set_stale(self.sample, state.is_stale)
