"""What the caches did."""

import functools
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from holdover import markup

_MAX_NOTES = 50


@dataclass(frozen=True)
class CacheReport:
    hits: int
    misses: int
    entries: int
    bytes: int
    budget: int
    evicted: int
    rejected: int
    """Results that were served but not kept, for want of room."""
    reasons: list[str]
    """Why the cache stepped aside, where it did."""
    extra: dict[str, Any]
    freed: int = 0
    """The bytes that it held when it was detached."""


@dataclass(frozen=True)
class CallRecord:
    """What became of one pipeline call. It holds no prompt, and prints as one line of JSON."""

    policy: str | None
    plans: list[str]
    """For each trajectory that a plan served: the start of the policy's checksum, and the plan's place in it."""
    masks: list[str]
    denoiser_calls: int
    denoiser_calls_skipped: int
    seconds: float
    fallback: str | None
    """Why steps were not skipped as planned, if they were not."""
    notes: list[str]
    error: str | None
    """The class of the exception that ended the call, if one did."""
    estimate: Callable[[], list[float] | None] | None = field(repr=False, compare=False)

    @property
    def steps_computed(self) -> int:
        return sum(mask.count("R") for mask in self.masks)

    @property
    def steps_skipped(self) -> int:
        """In whole or in part."""
        return sum(map(len, self.masks)) - self.steps_computed

    @functools.cached_property
    def estimated_psnr(self) -> list[float] | None:
        """For each sample. It is read from the device when first asked for."""
        return None if self.estimate is None else self.estimate()

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        stored = [each.name for each in fields(self) if each.repr]
        return {name: getattr(self, name) for name in [*stored, "steps_computed", "steps_skipped", "estimated_psnr"]}

    def __str__(self) -> str:
        return json.dumps(self.to_dict())

    def __deepcopy__(self, memo: object) -> "CallRecord":
        return self  # a copy would repeat the tensors behind the estimate


@dataclass
class Report:
    """Totals and notes since `attach`. `masks` and `cosines` describe each trajectory of the latest call."""

    calls: int = 0
    steps_computed: int = 0
    steps_skipped: int = 0
    denoiser_calls: int = 0
    denoiser_calls_skipped: int = 0
    masks: list[str] = field(default_factory=list)
    cosines: list[dict[int, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    caches: dict[str, CacheReport] = field(default_factory=dict)
    last_call: CallRecord | None = None

    def add(self, call: CallRecord, cosines: list[dict[int, float]]) -> None:
        self.last_call = call
        self.calls += 1
        self.steps_computed += call.steps_computed
        self.steps_skipped += call.steps_skipped
        self.denoiser_calls += call.denoiser_calls
        self.denoiser_calls_skipped += call.denoiser_calls_skipped
        self.masks = call.masks
        self.cosines = cosines
        self.notes = list(dict.fromkeys([*self.notes, *call.notes]))[-_MAX_NOTES:]

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        last_call = None if self.last_call is None else self.last_call.to_dict()
        return asdict(replace(self, last_call=None)) | {"last_call": last_call}

    def _dated_notes(self) -> list[str]:
        if self.last_call is None or not self.last_call.steps_skipped:
            return self.notes
        return [note if note in self.last_call.notes else f"In an earlier call: {note}" for note in self.notes]

    def _headline(self) -> str:
        return (
            f"{markup.count(self.calls, 'call')}: {self.steps_computed} steps computed, "
            f"{self.steps_skipped} skipped ({self.denoiser_calls} denoiser calls made, "
            f"{self.denoiser_calls_skipped} saved)"
        )

    def _rows(self) -> list[list[object]]:
        rows: list[list[object]] = []
        for name, cache in self.caches.items():
            held = [f"{markup.size(cache.freed or cache.bytes)} of {markup.size(cache.budget)}"]
            if cache.freed:
                held.append("freed on detaching")
            for figure, value in cache.extra.items():
                if figure.endswith("_bytes") and value:
                    held.append(f"{markup.size(value)} {figure.removesuffix('_bytes')}")
            rows.append([name, cache.hits, cache.misses, ", ".join(held), "; ".join(cache.reasons)])
        return rows

    def __repr__(self) -> str:
        caches = ["{}: {} hits, {} misses, {}. {}".format(*row).strip() for row in self._rows()]
        return "\n".join([self._headline(), *self.masks, *caches, *self._dated_notes()])

    def _repr_html_(self) -> str:
        caches = markup.table(self._rows(), ["Cache", "Hits", "Misses", "Held", "Why not"]) if self.caches else ""
        strips = "".join(markup.strip(mask) for mask in self.masks if self.steps_skipped)
        return f"<div><b>{self._headline()}</b>{strips}{caches}{markup.notes(self._dated_notes())}</div>"
