"""The one state from which the tuner's controls, pictures, figures, budgets and export are all drawn."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from holdover.config import Config
from holdover.engine import CACHES
from holdover.steps.policy import StepPolicy
from holdover.study.naming import FEWER_STEPS
from holdover.study.revision import present_class
from holdover.study.targets import Mean
from holdover.study.trial import Sample, Trial
from holdover.study.verdicts import Target
from holdover.study.workload import Workload
from holdover.ui.recipes import Foreign, Recipe, recipe_of

SampleKey = tuple[str, int]  # a call's key, and a place in its batch


class Ranges(NamedTuple):
    """What the references say of the settings that are worth offering."""

    steps: int
    chunked: bool
    log_gaps: tuple[float, float]
    can_plan: bool
    can_shorten: bool


class Draft(NamedTuple):
    """One call under a setting that is still being scored."""

    trial: Trial
    name: str


class Shown(NamedTuple):
    trial: Trial
    index: int  # type: ignore[assignment]  # among its samples
    name: str

    @property
    def sample(self) -> Sample:
        return self.trial.samples[self.index]


class Listing(NamedTuple):
    trials: tuple[Trial, ...]
    chosen: int | None


class Conditions(NamedTuple):
    """All that decides which lookups the calls make. The budgets do not."""

    config: Config
    behaviour: object  # the same policy acts otherwise once its code is edited


class Recording(NamedTuple):
    conditions: Conditions | None  # None if the user made it, for whatever traffic they chose
    workloads: Mapping[str, Workload]


class Exported(NamedTuple):
    config: Config
    stamp: tuple[int, int] | None  # the file's size and time, by which a later write shows


def key_of(sample: Sample) -> SampleKey:
    return sample.result.reference.call.key, sample.within


def caches_of(config: Config) -> Config:
    return config.replace(steps=None, tuned=None)


def with_cache(config: Config, name: str, **changes: object) -> Config:
    return config.replace(**{name: dict(getattr(config, name)) | changes})


def _find(trial: Trial, key: SampleKey | None) -> int | None:
    return next((index for index, sample in enumerate(trial.samples) if key_of(sample) == key), None)


def _place_among(trials: Sequence[Trial], shown: Trial) -> int | None:
    """`tune` returns a copy of the study's trial, or the part of it that its search looked at."""
    outputs = [result.record.output for result in shown.test_results]
    for index, trial in enumerate(trials):
        is_same_setting = trial.candidate == shown.candidate or (trial.outdated and trial.settings == shown.settings)
        is_same_run = [result.record.output for result in trial.test_results] == outputs
        if is_same_setting and is_same_run and trial.label.startswith(shown.label):
            return index
    return None


def worst_of(trial: Trial) -> int:
    return trial.scores().index(trial.worst())


@dataclass(frozen=True, eq=False)
class State:
    caches: Config
    """The exact caches and their budgets."""
    ranges: Ranges | None = None
    trial: Trial | None = None
    """The finished result."""
    wanted: Recipe | Foreign | None = None
    """What the controls ask for, for as long as work on it goes on. Otherwise they show the trial."""
    draft: Draft | None = None
    trials: tuple[Trial, ...] = ()
    sample: SampleKey | None = None
    target: Target = Mean(35)  # noqa: RUF009
    metric: str = "psnr"
    cost: Literal["speedup", "work"] = "speedup"
    tab: str = "Steps"
    recording: Recording | None = None
    path: Path = Path("tuned.json")
    exported: Mapping[Path, Exported] = field(default_factory=dict)
    """What the files that were written or loaded here hold."""
    is_pipeline_changed: bool = False
    is_working: bool = False
    is_sweeping: bool = False

    @functools.cached_property
    def setting(self) -> Recipe | Foreign | None:
        if self.wanted is not None:
            return self.wanted
        return None if self.trial is None else recipe_of(self.trial)

    @property
    def policy(self) -> StepPolicy | None:
        return None if self.trial is None else self.trial.policy

    @property
    def has_config(self) -> bool:
        """Whether the trial is Holdover's, and not a baseline or another tool's."""
        candidate = None if self.trial is None else self.trial.candidate
        return candidate is not None and candidate.peer is None and candidate.fewer_steps is None

    @functools.cached_property
    def is_of_older_code(self) -> bool:
        is_redefined = self.policy is not None and present_class(type(self.policy)) is not type(self.policy)
        return is_redefined or (self.trial is not None and self.trial.outdated)

    def _caches_measured(self) -> list[Config]:
        """Those that the trial ran with, and the same without the ones that did nothing."""
        if not self.has_config:
            return [self.caches]
        assert self.trial is not None and self.trial.candidate is not None
        ran = caches_of(self.trial.candidate.config)
        return [ran, ran.replace(**dict.fromkeys(self.trial.left_out))]

    @property
    def has_other_caches(self) -> bool:
        """Whether the trial's time was measured with other exact caches or budgets."""
        return self.caches not in self._caches_measured()

    @functools.cached_property
    def why_unfit(self) -> str | None:
        """Why the trial's scores do not hold for the config on the controls."""
        if self.trial is None:
            return "Nothing has been scored yet."
        if self.is_of_older_code:
            return f"These figures come from older code of {self.trial.kind}."
        if (self.caches.prefix is None) != (self._caches_measured()[0].prefix is None):
            return "The prefix cache changes rounding, and it was switched since these figures were measured."
        return None

    @property
    def why_stale(self) -> str | None:
        if self.why_unfit is None and self.is_pipeline_changed:
            return "The pipeline looks different from when these figures were measured."
        return self.why_unfit

    @property
    def is_stale(self) -> bool:
        return self.wanted is not None or self.why_stale is not None

    @functools.cached_property
    def config(self) -> Config:
        """What is on display. Raises if there is no such thing to export."""
        if self.wanted is not None or self.trial is None:
            raise ValueError("No finished trial is on display yet. Wait for this one, or cancel it.")
        if self.why_unfit is not None:
            raise ValueError(f"{self.why_unfit} Run the setting again to get its config.")
        measured = self.trial.config
        config = self.caches.replace(steps=measured.steps, tuned=measured.tuned)
        if config.tuned is None or not self.has_other_caches:
            return config
        renamed = {"speedup": "estimated_speedup"}
        figures = {renamed.get(name, name): value for name, value in config.tuned.measured.items()}
        return config.replace(tuned=config.tuned.model_copy(update={"measured": figures}))

    @functools.cached_property
    def listing(self) -> Listing:
        """The study's trials, with the one on display in its place."""
        trials = self.trials
        if self.trial is None:
            return Listing(trials, None)
        place = _place_among(trials, self.trial)
        if place is None:
            return Listing((*trials, self.trial), len(trials))
        shown = trials[place] if trials[place].outdated else self.trial
        return Listing((*trials[:place], shown, *trials[place + 1 :]), place)

    @functools.cached_property
    def scored(self) -> Shown | None:
        """The chosen sample in the finished trial."""
        if self.trial is None:
            return None
        index = _find(self.trial, self.sample)
        name = "Baseline" if self.trial.kind == FEWER_STEPS else "Cached"
        return Shown(self.trial, worst_of(self.trial) if index is None else index, name)

    @functools.cached_property
    def drafted(self) -> Shown | None:
        """The chosen sample in the draft, if it is there."""
        if self.draft is None:
            return None
        index = 0 if self.trial is None else _find(self.draft.trial, self.sample)
        return None if index is None else Shown(self.draft.trial, index, self.draft.name)

    @functools.cached_property
    def lookup_conditions(self) -> Conditions:
        config = self.caches.replace(steps=self.policy)
        for name in CACHES:
            if getattr(config, name) is not None:
                config = with_cache(config, name, budget=0)
        if self.trial is None or self.policy is None:
            return Conditions(config, None)
        return Conditions(config, [(result.masks, result.record.output) for result in self.trial.test_results])

    @property
    def is_recording_current(self) -> bool:
        if self.recording is None:
            return False
        if self.recording.conditions is None:
            return True
        return not self.is_stale and self.recording.conditions == self.lookup_conditions
