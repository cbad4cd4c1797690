"""What `Study.train` accepts, and which plan it returns."""

import dataclasses
import math
import numbers

from holdover.config import Config
from holdover.steps.plan import FittedPlan
from holdover.study.ledger import Ledger
from holdover.study.records import Training
from holdover.study.scoring import Candidate
from holdover.study.trial import Trial


def check_training(time_limit: object, prompts: object) -> None:
    if isinstance(time_limit, bool) or not isinstance(time_limit, numbers.Real) or not 0 < float(time_limit) < math.inf:
        raise ValueError(f"The time to train for must be a positive number of seconds, got {time_limit!r}.")
    is_list = isinstance(prompts, list | tuple) and all(isinstance(prompt, str) for prompt in prompts)
    if prompts is not None and not is_list:
        raise TypeError(f"prompts must be a list of strings, got {prompts!r:.80}.")


def better_of(
    ledger: Ledger, config: Config | None, untrained: FittedPlan, trained: FittedPlan, training: Training
) -> Trial:
    """Both are entered, and compared on the same samples."""

    base = config or Config()

    def measure(plan: FittedPlan, timed: bool) -> Trial:
        return ledger.measure(Candidate(base.replace(steps=plan, tuned=None)), timed, added=())

    before = measure(untrained, timed=False)
    best = measure(trained, timed=True) if trained.is_trained else before
    gain = best.psnr - before.psnr
    if gain > 0:
        remark = f"Training added {gain:.1f} dB to the untrained plan's {before.psnr:.1f}."
    else:
        best = measure(untrained, timed=True)
        remark = f"Training changed the score by {gain:.1f} dB, so this is the untrained plan. Give it more time."
    if config is None:
        best = best.without_idle_caches()
    return dataclasses.replace(best, training=training, remarks=(remark, *best.remarks))
