"""The fewer-steps baseline that a fair comparison needs."""

import math

from holdover.pipeline.private import Scheduler
from holdover.study.ledger import Ledger
from holdover.study.records import Spacing
from holdover.study.respacing import best_spacing, can_respace
from holdover.study.scoring import Candidate


def best_baseline(ledger: Ledger, scheduler: Scheduler, steps: int) -> Candidate:
    """The pipeline's own scheduler or a re-spaced solver, whichever scores higher on the calls to fit on."""
    plain = Candidate(fewer_steps=steps)
    references = [*ledger.split.fit, *ledger.split.test]
    if not all(can_respace(scheduler, reference.record) for reference in references):
        return plain

    def psnr(candidate: Candidate) -> float:
        return ledger.score(candidate, ledger.split.calibration(), timed=False).psnr

    def at_nearest_power(spacing: Spacing) -> float:
        """The best spacing changes slowly with the steps, so neighbouring counts share one search."""
        return psnr(Candidate(fewer_steps=2 ** max(2, round(math.log2(steps))), spacing=spacing))

    try:
        spacing = best_spacing(at_nearest_power)
    except AttributeError:  # the pipeline asks its scheduler for something that only its own kind has
        return plain
    return max([plain, Candidate(fewer_steps=steps, spacing=spacing)], key=psnr)
