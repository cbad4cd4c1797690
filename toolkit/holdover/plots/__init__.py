"""Every plot, as a matplotlib `Figure`."""

from holdover.plots.caches import block_chains, budget_curves, load_timeline, lookups
from holdover.plots.steps import comparison, cosine_trace, frontier, quality_by_frame, standings

__all__ = [
    "block_chains", "budget_curves", "comparison", "cosine_trace", "frontier", "load_timeline", "lookups",
    "quality_by_frame", "standings",
]  # fmt: skip
