"""Which trials meet a target, and which of those is the best."""

import enum
import math
from collections.abc import Sequence

from holdover.study.setting_search import spent
from holdover.study.targets import Quality
from holdover.study.trial import Trial

Target = Quality | int  # a quality to reach, or the steps to stay within


class Verdict(enum.IntEnum):
    MISSED = 0
    LIKELY = 1  # its scores meet the target, but too narrowly or on too few samples to speak for new requests
    MET = 2


def verdict(trial: Trial, target: Target) -> Verdict:
    if not trial.has_evidence:
        return Verdict.MISSED
    if isinstance(target, int):
        steps = trial.work if trial.policy is None else spent(trial)
        return Verdict.MET if steps <= target else Verdict.MISSED
    evidence = target.evidence(trial)
    if target.is_sure(evidence):
        return Verdict.MET
    return Verdict.LIKELY if target.is_likely(evidence) else Verdict.MISSED


def best_for(trials: Sequence[Trial], target: Target) -> Trial | None:
    """As `tune` chooses: the least work for a quality, surely if possible, or the best quality within some steps."""
    verdicts = {trial: verdict(trial, target) for trial in trials if not trial.outdated}
    meeting = [trial for trial, found in verdicts.items() if found and math.isfinite(trial.work)]
    if isinstance(target, int):
        return max(meeting, key=lambda trial: trial.psnr, default=None)
    return max(meeting, key=lambda trial: (verdicts[trial], -trial.work, trial.psnr), default=None)


def describe_target(target: Target) -> str:
    return f"at most {target} steps" if isinstance(target, int) else str(target)
