"""What the caches did."""

from dataclasses import asdict, dataclass, field
from typing import Any

from holdover import markup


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


@dataclass
class Report:
    """Totals since `attach`. `masks` and `cosines` describe each trajectory of the latest call."""

    calls: int = 0
    steps_computed: int = 0
    steps_skipped: int = 0
    denoiser_calls: int = 0
    denoiser_calls_skipped: int = 0
    masks: list[str] = field(default_factory=list)
    cosines: list[dict[int, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    caches: dict[str, CacheReport] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        return asdict(self)

    def _headline(self) -> str:
        return (
            f"{markup.count(self.calls, 'call')}: {self.steps_computed} steps computed, "
            f"{self.steps_skipped} skipped ({self.denoiser_calls} denoiser calls made, "
            f"{self.denoiser_calls_skipped} saved)"
        )

    def _rows(self) -> list[list[object]]:
        rows: list[list[object]] = []
        for name, cache in self.caches.items():
            held = [f"{markup.size(cache.bytes)} of {markup.size(cache.budget)}"]
            for figure, value in cache.extra.items():
                if figure.endswith("_bytes") and value:
                    held.append(f"{markup.size(value)} {figure.removesuffix('_bytes')}")
            rows.append([name, cache.hits, cache.misses, ", ".join(held), "; ".join(cache.reasons)])
        return rows

    def __repr__(self) -> str:
        caches = ["{}: {} hits, {} misses, {}. {}".format(*row).strip() for row in self._rows()]
        return "\n".join([self._headline(), *self.masks, *caches, *self.notes])

    def _repr_html_(self) -> str:
        caches = markup.table(self._rows(), ["Cache", "Hits", "Misses", "Held", "Why not"]) if self.caches else ""
        strips = "".join(markup.strip(mask) for mask in self.masks if self.steps_skipped)
        return f"<div><b>{self._headline()}</b>{strips}{caches}{markup.notes(self.notes)}</div>"
