"""Every plot, as a matplotlib `Figure`."""

from holdover.ui.cache_plots import block_chains, budget_curves, load_timeline, lookups
from holdover.ui.step_plots import comparison, cosine_trace, frontier, quality_by_frame, standings

__all__ = [
    "block_chains", "budget_curves", "comparison", "cosine_trace", "frontier", "load_timeline", "lookups",
    "quality_by_frame", "standings",
]  # fmt: skip
