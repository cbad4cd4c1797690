"""One candidate's quality and speed."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from holdover import markup
from holdover.config import Config, Tuned
from holdover.files import PathLike
from holdover.steps.estimate import Estimator
from holdover.steps.policy import StepPolicy
from holdover.study import advice, export
from holdover.study.calls import Call
from holdover.study.evidence import CONFIDENCE, Evidence, Interval
from holdover.study.fit.estimator import fit_estimator
from holdover.study.metrics import PSNR_CAP, Metric, psnr
from holdover.study.records import Setting, Training
from holdover.study.revision import Revision
from holdover.study.samples import prompt_of
from holdover.study.scoring import Candidate, Result

_CHEAP = 2**24  # values in a trial's outputs, up to which every metric is shown without being asked for
_LOWEST = {"psnr": 0.0, "ssim": -1.0}
_HIGHEST = {"psnr": PSNR_CAP, "ssim": 1.0}


class Sample(NamedTuple):
    """One image or video of a trial."""

    result: Result
    within: int  # its place in the call's batch

    @property
    def label(self) -> str:
        call = self.result.reference.call
        return f"{call} #{self.within + 1}" if len(self.result.record.errors) > 1 else str(call)

    @property
    def prompt(self) -> str | None:
        return self.result.prompt(self.within)

    @property
    def psnr_by_stream(self) -> dict[str, float]:
        record = self.result.record
        sound = {"audio": psnr(record.sound_errors[self.within])} if record.sound_errors else {}
        return {"video": psnr(fmean(record.errors[self.within])), **sound}

    @property
    def psnr(self) -> float:
        """With sound, that of the worse stream, so that a target holds for both."""
        return min(self.psnr_by_stream.values())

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
    """Scores on samples that no fit saw. Unless `timed`, its times are estimates from the count of denoiser calls.

    Its costs are those of the study's test calls, so that they compare with other trials'. Added seeds count in scores.
    """

    label: str
    kind: str
    candidate: Candidate | None  # none where it cannot be run again
    results: list[Result]
    timed: bool
    metrics: dict[str, Metric]
    origin: Tuned
    reached: bool | None = None
    """Whether `tune` met its target and, for a quality, is sure enough that new requests will."""
    remarks: tuple[str, ...] = ()
    revision: Revision | None = field(default_factory=Revision)
    """Of the code of the user's policy when it ran. None if that is known to be older code."""
    added_calls: tuple[Call, ...] = ()
    """The test calls with the new seeds that a search added."""
    floor: float | None = None
    """The floor that `tune` was given."""
    training: Training | None = None
    """What `train` did, with its learning curve."""
    left_out: tuple[str, ...] = ()
    """The exact caches that its config turns off, since they did nothing."""
    is_unseen: bool = True
    """False for one that `screen` scored on the calls to fit on."""
    settings: dict[str, Setting] = field(default_factory=dict)
    """Those of its method, for a table."""
    _set_scores: dict[str, float] = field(default_factory=dict, init=False)

    @property
    def policy(self) -> StepPolicy | None:
        return None if self.candidate is None else self.candidate.config.steps

    @property
    def outdated(self) -> bool:
        """Whether it came from older code of the user's policy, which may now give another result."""
        if self.revision is None:
            return True
        return self.policy is not None and not self.revision.is_present(type(self.policy))

    def without_idle_caches(self) -> "Trial":
        first, *others = (result.record.idle for result in self.test_results)
        return replace(self, left_out=tuple(name for name in first if all(name in idle for idle in others)))

    @property
    def test_results(self) -> list[Result]:
        return [result for result in self.results if not result.reference.call.added]

    @property
    def samples(self) -> list[Sample]:
        return [Sample(result, row) for result in self.results for row in result.rows]

    def is_of_whole_set(self, metric: str) -> bool:
        if metric != "psnr" and metric not in self.metrics:
            raise ValueError(f"There is no metric {metric!r}. This study has psnr, {', '.join(self.metrics)}.")
        return metric != "psnr" and self.metrics[metric].whole_set

    def _set_score(self, metric: str) -> float:
        """Such a score depends on the number of samples, so added seeds are left out."""
        if metric not in self._set_scores:
            samples = [Sample(result, row) for result in self.test_results for row in result.rows]
            references = [functools.partial(getattr, sample, "reference") for sample in samples]
            outputs = [functools.partial(getattr, sample, "output") for sample in samples]
            prompts = [sample.prompt for sample in samples]
            self._set_scores[metric] = self.metrics[metric].of_set(references, outputs, prompts)
        return self._set_scores[metric]

    def scores(self, metric: str = "psnr") -> list[float]:
        """One score for each sample. Metrics other than PSNR are computed when first asked for."""
        if metric == "psnr":
            return [sample.psnr for sample in self.samples]
        if self.is_of_whole_set(metric):
            raise ValueError(f"{metric!r} scores the whole set, and no single sample. Use mean({metric!r}).")
        return [result.score(metric, self.metrics[metric])[row] for result, row in self.samples]

    @functools.cached_property
    def prompts(self) -> list[bytes]:
        """Equal for samples of the same prompt, label or input image."""
        return [prompt_of(result.reference.call, row, len(result.record.errors)) for result, row in self.samples]

    def _evidence(self, metric: str, counts: Callable[[Sample], bool]) -> Evidence:
        """From the samples that count, or from all if none does."""
        samples = self.samples
        chosen = [at for at, sample in enumerate(samples) if counts(sample)] or list(range(len(samples)))
        prompts = [self.prompts[at] for at in chosen]
        return Evidence(np.array(self.scores(metric))[chosen], prompts)

    def mean_evidence(self, metric: str = "psnr") -> Evidence:
        """Samples at the cap of PSNR would lift a mean by an arbitrary amount, so they count only if all are there."""
        return self._evidence(metric, lambda sample: sample.psnr < PSNR_CAP)

    def share_evidence(self) -> Evidence:
        """A call that the policy declined would reach any floor, and hide a miss among those that it serves."""
        return self._evidence("psnr", lambda sample: not sample.result.record.declined)

    def mean(self, metric: str = "psnr") -> float:
        return self._set_score(metric) if self.is_of_whole_set(metric) else self.mean_evidence(metric).mean()

    def interval(self, metric: str = "psnr", confidence: float = CONFIDENCE) -> Interval:
        """Where the mean of new requests lies. One sample cannot tell, and gives an unbounded interval."""
        if self.is_of_whole_set(metric):
            return Interval(-math.inf, math.inf)
        low, high = self.mean_evidence(metric).mean_interval(confidence)
        if math.isfinite(low):
            low = max(low, _LOWEST.get(metric, -math.inf))
        return Interval(low, min(high, _HIGHEST.get(metric, math.inf)))

    def share(self, floor: float) -> float:
        """The share of samples with a PSNR of at least `floor` dB."""
        return self.share_evidence().share(floor)

    def share_interval(self, floor: float, confidence: float = CONFIDENCE) -> Interval:
        """Where that share of new requests lies."""
        return self.share_evidence().share_interval(floor, confidence)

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
        values = [getattr(result.record, figure) for result in self.test_results]
        return math.nan if None in values else fmean(values)

    def uncached(self, figure: str) -> float:
        """The references' mean of "seconds", "denoiser_seconds" or "denoiser_calls"."""
        return fmean(getattr(result.reference.record, figure) for result in self.test_results)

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
        return [mask for result in self.test_results for mask in result.masks]

    @property
    def steps(self) -> float:
        """Steps computed in a trajectory."""
        return fmean([mask.count("R") for mask in self.masks] or [math.nan])

    @property
    def work(self) -> float:
        """The denoiser's arithmetic that really ran, in full steps a trajectory, leaving the exact caches aside."""
        return round(fmean(each.full_calls / each.reference.calls_a_step for each in self.test_results), 9)

    @property
    def uncached_work(self) -> float:
        return fmean(result.reference.steps for result in self.test_results)

    @property
    def has_skipped(self) -> bool:
        return any(result.has_skipped for result in self.results)

    @property
    def has_evidence(self) -> bool:
        """Whether the scores say anything of the policy. Not if it never ran, or no picture depended on it."""
        if all(result.record.declined for result in self.results):
            return False
        return self.worst() < PSNR_CAP or not self.has_skipped

    def _is_known(self, metric: str) -> bool:
        return metric in self._set_scores or all(result.has_score(metric) for result in self.results)

    @property
    def shown_metrics(self) -> list[str]:
        """Those that are known or cheap."""
        is_cheap = sum(result.reference.record.size for result in self.results) <= _CHEAP
        known = [name for name in self.metrics if is_cheap or self._is_known(name)]
        return ["psnr", *known]

    @functools.cached_property
    def estimator(self) -> Estimator | None:
        """Of a call's PSNR from its own velocities, if these samples give one that can be trusted."""
        known = [sample for sample in self.samples if sample.result.record.features and sample.psnr < PSNR_CAP]
        features = [result.record.features[row] for result, row in known]
        return fit_estimator(features, [sample.psnr for sample in known])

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

    def _describe_scores(self, metric: str) -> str:
        form, unit = (".1f", " dB") if metric == "psnr" else (".4g", "")
        if self.is_of_whole_set(metric):
            return f"{self.mean(metric):{form}} for the whole set"
        low, high = self.interval(metric)
        interval = f" ({low:{form}} to {high:{form}})" if math.isfinite(low) else ""
        return f"{self.mean(metric):{form}}{unit} mean{interval}, {self.worst(metric):{form}}{unit} worst"

    def _describe_intervals(self) -> str:
        if not math.isfinite(self.interval().low):
            return "None, as one sample cannot tell how others vary"
        prompts = self.mean_evidence().prompt_count
        scope = f"new prompts like these {prompts}" if prompts > 1 else "new seeds only"
        return f"{CONFIDENCE:.0%} confidence, for {scope}"

    def summary(self) -> Iterator[tuple[str, str]]:
        for name in self.shown_metrics:
            yield name.upper() if name in ("psnr", "ssim") else name, self._describe_scores(name)
        if all(result.record.sound_errors for result in self.results):
            means = {name: fmean(each.psnr_by_stream[name] for each in self.samples) for name in ("video", "audio")}
            yield "Streams", f"{means['video']:.1f} dB in the video, {means['audio']:.1f} dB in the sound"
        if self.floor is not None:
            low, high = self.share_interval(self.floor)
            yield "Floor", f"{self.share(self.floor):.0%} reach {self.floor:g} dB ({low:.0%} to {high:.0%})"
        inner = f", {self.denoiser_speedup:.2f}x in the denoiser" if math.isfinite(self.denoiser_speedup) else ""
        yield "Speed-up", f"{self.speedup:.2f}x end to end{inner} ({'timed' if self.timed else 'estimate'})"
        if math.isfinite(self.work):
            calls = f", in {self.denoiser_calls:.4g} denoiser calls" if math.isfinite(self.denoiser_calls) else ""
            yield "Work", f"{self.work:.3g} of {self.uncached_work:.3g} steps{calls}"
        seeds = f", with {markup.count(len(self.added_calls), 'added seed')}" if self.added_calls else ""
        yield "Scored on", markup.count(len(self.samples), "unseen sample" if self.is_unseen else "fit sample") + seeds
        yield "Intervals", self._describe_intervals()
        if self.left_out:
            yield "Left out", f"The exact caches that did nothing here: {', '.join(self.left_out)}"
        if self.training is not None:
            samples = markup.count(self.training.samples, "new sample")
            yield "Training", f"{markup.duration(self.training.seconds)}, on {samples}"
        if self.estimator is not None:
            yield "Estimates", f"Each call's PSNR, with a rank correlation of {self.estimator.correlation:.2f}"

    def __repr__(self) -> str:
        return "\n".join([self.label, *(f"  {name}: {value}" for name, value in self.summary()), *self.notes])

    def _repr_html_(self) -> str:
        return f"<div><b>{escape(self.label)}</b>{markup.table(self.summary())}{markup.notes(self.notes)}</div>"
