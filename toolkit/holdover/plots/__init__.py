"""Every plot, as a matplotlib `Figure`."""

from holdover.plots.caches import block_chains, budget_curves, load_timeline, lookups
from holdover.plots.changes import change_map, skip_costs
from holdover.plots.cosines import cosine_trace
from holdover.plots.frontiers import frontier
from holdover.plots.learning import learning_curve
from holdover.plots.methods import grid
from holdover.plots.peers import lead, standings
from holdover.plots.samples import comparison, quality_by_frame

__all__ = [
    "block_chains", "budget_curves", "change_map", "comparison", "cosine_trace", "frontier", "grid", "lead",
    "learning_curve", "load_timeline", "lookups", "quality_by_frame", "skip_costs", "standings",
]  # fmt: skip
