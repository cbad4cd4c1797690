"""Which trials meet a target, and which of those is the best."""

import enum
from collections.abc import Sequence

from holdover.study.setting_search import spent
from holdover.study.targets import Quality
from holdover.study.trial import Trial

_NEARLY_ALL = 0.99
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


def best_for(trials: Sequence[Trial], target: Target, at_least: Verdict = Verdict.MET) -> Trial | None:
    """As `tune` chooses: the least work for a quality, or the best quality within some steps. It must save work."""
    saving = [trial for trial in trials if trial.work < _NEARLY_ALL * trial.uncached_work and not trial.outdated]
    meeting = [trial for trial in saving if verdict(trial, target) >= at_least]
    if isinstance(target, int):
        return max(meeting, key=lambda trial: trial.psnr, default=None)
    return min(meeting, key=lambda trial: (trial.work, -trial.psnr), default=None)


def describe_target(target: Target) -> str:
    return f"at most {target} steps" if isinstance(target, int) else str(target)
