"""One setting's quality and speed."""

from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from holdover import markup
from holdover.config import Config, Tuned
from holdover.files import PathLike, replacing
from holdover.study.metrics import Metric, psnr
from holdover.study.scoring import Result, Setting

FEWER_STEPS = "Fewer steps"
_CHEAP = 2**24  # values in a trial's outputs, up to which every metric is shown without being asked for


class Sample(NamedTuple):
    """One image or video of a trial."""

    result: Result
    within: int  # its place in the call's batch

    @property
    def label(self) -> str:
        return f"{self.result.reference.call}{f' #{self.within + 1}' if len(self.result.errors) > 1 else ''}"

    @property
    def psnr(self) -> float:
        return psnr(fmean(self.result.errors[self.within]))

    @property
    def psnr_by_frame(self) -> list[float]:
        return list(map(psnr, self.result.errors[self.within]))

    @property
    def reference(self) -> np.ndarray:
        """8-bit pixels, shaped (frames, height, width, channels). An image has one frame."""
        return self.result.reference.output()[self.within].copy()

    @property
    def output(self) -> np.ndarray:
        return self.result.pixels()[self.within].copy()


@dataclass(frozen=True, eq=False, repr=False)
class Trial:
    """Scores on calls that no fit saw. Unless `timed`, its times are estimates from the count of denoiser calls."""

    label: str
    kind: str
    setting: Setting | None
    results: list[Result]
    timed: bool
    metrics: dict[str, Metric]
    origin: Tuned
    reached: bool | None = None
    """Whether the target of `tune` was met."""
    remarks: tuple[str, ...] = ()

    @property
    def samples(self) -> list[Sample]:
        return [Sample(result, index) for result in self.results for index in range(len(result.errors))]

    def scores(self, metric: str = "psnr") -> list[float]:
        """One score for each sample. Metrics other than PSNR are computed when first asked for."""
        if metric == "psnr":
            return [sample.psnr for sample in self.samples]
        if metric not in self.metrics:
            raise ValueError(f"There is no metric {metric!r}. This study has psnr, {', '.join(self.metrics)}.")
        return [score for result in self.results for score in result.score(metric, self.metrics[metric])]

    def mean(self, metric: str = "psnr") -> float:
        return fmean(self.scores(metric))

    def worst(self, metric: str = "psnr") -> float:
        scores = self.scores(metric)
        return min(scores) if metric == "psnr" or self.metrics[metric].higher_is_better else max(scores)

    @property
    def psnr(self) -> float:
        return self.mean()

    @property
    def ssim(self) -> float:
        return self.mean("ssim")

    def _mean(self, name: str) -> float:
        values = [getattr(result, name) for result in self.results]
        return float("nan") if None in values else fmean(values)

    def _ratio(self, name: str) -> float:
        return fmean(getattr(result.reference, name) for result in self.results) / (self._mean(name) or float("nan"))

    @property
    def seconds(self) -> float:
        """Wall time for a call, end to end."""
        return self._mean("seconds")

    @property
    def speedup(self) -> float:
        return self._ratio("seconds")

    @property
    def denoiser_speedup(self) -> float:
        return self._ratio("denoiser_seconds")

    @property
    def denoiser_calls(self) -> float:
        """For a pipeline call, over all branches and chunks."""
        return self._mean("denoiser_calls")

    @property
    def steps(self) -> float:
        """Steps computed in a trajectory."""
        return fmean([mask.count("R") for result in self.results for mask in result.masks] or [float("nan")])

    def _shown_metrics(self) -> list[str]:
        cheap = sum(result.reference.size for result in self.results) <= _CHEAP
        return ["psnr", *(name for name in self.metrics if cheap or name in self.results[0].scores)]

    @property
    def config(self) -> Config:
        """What to save or attach. It records what it was tuned on and what was measured."""
        if self.setting is None or self.kind == FEWER_STEPS:
            raise ValueError(f"“{self.label}” is a baseline, and has no config.")
        measured = {"samples": len(self.samples), "steps": self.steps, "denoiser_calls": self.denoiser_calls}
        measured["speedup" if self.timed else "estimated_speedup"] = self.speedup
        for name in self._shown_metrics():
            measured |= {f"{name}_mean": self.mean(name), f"{name}_worst": self.worst(name)}
        rounded = {name: float(f"{value:.5g}") for name, value in measured.items() if np.isfinite(value)}
        return self.setting.config.replace(tuned=self.origin.model_copy(update={"measured": rounded}))

    @property
    def notes(self) -> list[str]:
        notes = [*self.remarks, *(note for result in self.results for note in (*result.notes, *result.reference.notes))]
        masks = [mask for result in self.results for mask in result.masks]
        if masks and self.setting is not None and self.setting.config.steps is not None:
            if not any("S" in mask for mask in masks):
                notes.append("Nothing was skipped, so this setting gives no speed-up.")
            if max(map(len, masks)) <= 8:
                notes.append(f"With {max(map(len, masks))} steps there are too few to skip without a visible change.")
            if any(t["stochastic"] for result in self.results for t in result.reference.trajectories):
                notes.append(
                    "This sampler adds fresh noise at each step, which suits skipping badly. Try a deterministic one."
                )
        pace = self.denoiser_speedup / self._ratio("denoiser_calls")
        if self.timed and abs(pace - 1) > 0.15:
            notes.append(
                f"Each denoiser call ran at {pace:.0%} of its speed in the references. Unless the exact caches "
                "explain that, the machine's load has changed and the speed-up is off by as much."
            )
        if self.worst() < min(self.psnr - 10, 25):
            notes.append(
                f"The worst sample, at {self.worst():.1f} dB, is far below the mean. Look at it before you export."
            )
        return list(dict.fromkeys(notes))

    def rows(self) -> list[dict[str, Any]]:
        """One row for each sample, with every metric."""
        scores = {name: self.scores(name) for name in ["psnr", *self.metrics]}
        return [
            {
                "trial": self.label,
                "kind": self.kind,
                "prompt": sample.result.reference.call.kwargs.get("prompt"),
                "seed": sample.result.reference.call.seed,
                "sample": sample.within,
                **{name: each[at] for name, each in scores.items()},
                "denoiser_calls": sample.result.denoiser_calls,
                "seconds": sample.result.seconds,
                "reference_seconds": sample.result.reference.seconds,
                "timed": self.timed,
            }
            for at, sample in enumerate(self.samples)
        ]

    def save_outputs(self, folder: PathLike, fps: float = 8, overwrite: bool = False) -> list[Path]:
        """Write each sample and its reference losslessly: PNG for images, animated WebP for video."""
        target = Path(folder).expanduser()
        files = [
            (target / f"{at:03d}-{name}.{'png' if len(sample.psnr_by_frame) == 1 else 'webp'}", sample, name)
            for at, sample in enumerate(self.samples)
            for name in ("output", "reference")
        ]
        if not overwrite and (taken := next((path for path, *_ in files if path.exists()), None)):
            raise FileExistsError(f"{taken} exists. Choose another folder, or pass overwrite=True.")
        target.mkdir(parents=True, exist_ok=True)
        for path, sample, name in files:
            first, *rest = (Image.fromarray(f[..., 0] if f.shape[-1] == 1 else f) for f in getattr(sample, name))
            video = {"save_all": True, "append_images": rest, "duration": round(1000 / fps), "lossless": True}
            with replacing(path) as partial:
                first.save(partial, path.suffix[1:], **(video if rest else {}))
        return [path for path, *_ in files]

    def summary(self) -> Iterator[tuple[str, str]]:
        for name in self._shown_metrics():
            unit, form = (" dB", ".1f") if name == "psnr" else ("", ".4g")
            figures = f"{self.mean(name):{form}}{unit} mean, {self.worst(name):{form}}{unit} worst"
            yield name.upper() if name in ("psnr", "ssim") else name, figures
        inner = f", {self.denoiser_speedup:.2f}x in the denoiser" if np.isfinite(self.denoiser_speedup) else ""
        yield "Speed-up", f"{self.speedup:.2f}x end to end{inner} ({'timed' if self.timed else 'estimate'})"
        if np.isfinite(self.denoiser_calls):
            uncached = fmean(result.reference.denoiser_calls for result in self.results)
            yield "Denoiser", f"{self.denoiser_calls:.4g} of {uncached:.4g} calls"
        yield "Scored on", f"{len(self.samples)} unseen sample{'' if len(self.samples) == 1 else 's'}"

    def __repr__(self) -> str:
        return "\n".join([self.label, *(f"  {name}: {value}" for name, value in self.summary()), *self.notes])

    def _repr_html_(self) -> str:
        return f"<div><b>{escape(self.label)}</b>{markup.table(self.summary())}{markup.notes(self.notes)}</div>"
