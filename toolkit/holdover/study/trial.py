"""One candidate's quality and speed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from holdover import markup
from holdover.config import Config, Tuned
from holdover.files import PathLike
from holdover.study import advice, export
from holdover.study.metrics import PSNR_CAP, Metric, psnr
from holdover.study.scoring import Candidate, Result

FEWER_STEPS = "Fewer steps"
_CHEAP = 2**24  # values in a trial's outputs, up to which every metric is shown without being asked for


class Sample(NamedTuple):
    """One image or video of a trial."""

    result: Result
    within: int  # its place in the call's batch

    @property
    def label(self) -> str:
        call = self.result.reference.call
        return f"{call} #{self.within + 1}" if len(self.result.record.errors) > 1 else str(call)

    @property
    def psnr(self) -> float:
        return psnr(fmean(self.result.record.errors[self.within]))

    @property
    def psnr_by_frame(self) -> list[float]:
        return list(map(psnr, self.result.record.errors[self.within]))

    @property
    def reference(self) -> np.ndarray:
        """8-bit pixels, shaped (frames, height, width, channels). An image has one frame."""
        return self.result.reference.output()[self.within].copy()

    @property
    def output(self) -> np.ndarray:
        return self.result.pixels()[self.within].copy()


@dataclass(frozen=True, eq=False, repr=False)
class Trial:
    """Scores on samples that no fit saw. Unless `timed`, its times are estimates from the count of denoiser calls."""

    label: str
    kind: str
    candidate: Candidate | None  # none where it cannot be run again
    results: list[Result]
    timed: bool
    metrics: dict[str, Metric]
    origin: Tuned
    reached: bool | None = None
    """Whether the target of `tune` was met."""
    remarks: tuple[str, ...] = ()
    outdated: bool = False
    """Whether it came from older code of the user's policy, which may now give another result."""

    @property
    def samples(self) -> list[Sample]:
        return [Sample(result, row) for result in self.results for row in result.rows]

    def scores(self, metric: str = "psnr") -> list[float]:
        """One score for each sample. Metrics other than PSNR are computed when first asked for."""
        if metric == "psnr":
            return [sample.psnr for sample in self.samples]
        if metric not in self.metrics:
            raise ValueError(f"There is no metric {metric!r}. This study has psnr, {', '.join(self.metrics)}.")
        return [result.score(metric, self.metrics[metric])[row] for result, row in self.samples]

    def mean(self, metric: str = "psnr") -> float:
        """Samples at the cap of PSNR would lift it by an arbitrary amount, so they count only if all are there."""
        scores = self.scores(metric)
        below_cap = [score for score, sample in zip(scores, self.samples, strict=True) if sample.psnr < PSNR_CAP]
        return fmean(below_cap or scores)

    def higher_is_better(self, metric: str) -> bool:
        return metric == "psnr" or self.metrics[metric].higher_is_better

    def worst(self, metric: str = "psnr") -> float:
        scores = self.scores(metric)
        return min(scores) if self.higher_is_better(metric) else max(scores)

    @property
    def psnr(self) -> float:
        return self.mean()

    @property
    def ssim(self) -> float:
        return self.mean("ssim")

    def _mean(self, figure: str) -> float:
        values = [getattr(result.record, figure) for result in self.results]
        return math.nan if None in values else fmean(values)

    def uncached(self, figure: str) -> float:
        """The references' mean of "seconds", "denoiser_seconds" or "denoiser_calls"."""
        return fmean(getattr(result.reference.record, figure) for result in self.results)

    def saving(self, figure: str) -> float:
        """The same, over this trial's."""
        return self.uncached(figure) / (self._mean(figure) or math.nan)

    @property
    def seconds(self) -> float:
        """Wall time for a call, end to end."""
        return self._mean("seconds")

    @property
    def speedup(self) -> float:
        return self.saving("seconds")

    @property
    def denoiser_speedup(self) -> float:
        return self.saving("denoiser_seconds")

    @property
    def denoiser_calls(self) -> float:
        """For a pipeline call, over all branches and chunks."""
        return self._mean("denoiser_calls")

    @property
    def masks(self) -> list[str]:
        return [mask for result in self.results for mask in result.masks]

    @property
    def steps(self) -> float:
        """Steps computed in a trajectory."""
        return fmean([mask.count("R") for mask in self.masks] or [math.nan])

    @property
    def has_evidence(self) -> bool:
        """Whether the scores say anything of the policy. Not if it never ran, or no picture depended on it."""
        if all(result.record.declined for result in self.results):
            return False
        return self.worst() < PSNR_CAP or not any("S" in mask for mask in self.masks)

    @property
    def shown_metrics(self) -> list[str]:
        """Those that are known or cheap."""
        is_cheap = sum(result.reference.record.size for result in self.results) <= _CHEAP
        return ["psnr", *(name for name in self.metrics if is_cheap or self.results[0].has_score(name))]

    @property
    def config(self) -> Config:
        """What to save or attach. It records what it was tuned on and what was measured."""
        return export.config_of(self)

    @property
    def notes(self) -> list[str]:
        return advice.notes_on(self)

    def rows(self) -> list[dict[str, object]]:
        """One row for each sample, with every metric."""
        return export.rows_of(self)

    def save_outputs(self, folder: PathLike, fps: float = 8, overwrite: bool = False) -> list[Path]:
        """Write each sample and its reference losslessly: PNG for images, animated WebP for video."""
        return export.save_outputs(self, folder, fps, overwrite)

    def summary(self) -> Iterator[tuple[str, str]]:
        for name in self.shown_metrics:
            form = "{:.1f} dB" if name == "psnr" else "{:.4g}"
            title = name.upper() if name in ("psnr", "ssim") else name
            yield title, f"{form.format(self.mean(name))} mean, {form.format(self.worst(name))} worst"
        inner = f", {self.denoiser_speedup:.2f}x in the denoiser" if math.isfinite(self.denoiser_speedup) else ""
        yield "Speed-up", f"{self.speedup:.2f}x end to end{inner} ({'timed' if self.timed else 'estimate'})"
        if math.isfinite(self.denoiser_calls):
            yield "Denoiser", f"{self.denoiser_calls:.4g} of {self.uncached('denoiser_calls'):.4g} calls"
        yield "Scored on", markup.count(len(self.samples), "unseen sample")

    def __repr__(self) -> str:
        return "\n".join([self.label, *(f"  {name}: {value}" for name, value in self.summary()), *self.notes])

    def _repr_html_(self) -> str:
        return f"<div><b>{escape(self.label)}</b>{markup.table(self.summary())}{markup.notes(self.notes)}</div>"
