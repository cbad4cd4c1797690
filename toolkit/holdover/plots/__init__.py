"""Every plot, as a matplotlib `Figure`."""

from holdover.plots.caches import block_chains, budget_curves, load_timeline, lookups
from holdover.plots.cosines import cosine_trace
from holdover.plots.frontiers import frontier, standings
from holdover.plots.learning import learning_curve
from holdover.plots.samples import comparison, quality_by_frame

__all__ = [
    "block_chains", "budget_curves", "comparison", "cosine_trace", "frontier", "learning_curve", "load_timeline",
    "lookups", "quality_by_frame", "standings",
]  # fmt: skip
