"""Fitting the estimate of a call's PSNR to a trial's scores."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from holdover.steps.estimate import Estimator

FEWEST = 24  # samples
_CORRELATION = 0.6
_SURE = 0.9  # that new calls reach it
_RIDGE = 3.0  # in samples


def _is_sure(correlation: float, count: int) -> bool:
    """By Fisher's transform, with Fieller's variance for ranks."""
    margin = special.ndtri(_SURE) * math.sqrt(1.06 / (count - 3))
    return correlation >= math.tanh(math.atanh(_CORRELATION) + margin)


def fit_estimator(features: Sequence[Sequence[float]], scores: Sequence[float]) -> Estimator | None:
    """A ridge regression, or None unless it ranks the samples that it has not seen well enough."""
    count = len(scores)
    x = np.array(features)
    y = np.array(scores)
    if count < FEWEST or not y.std() or not x.std(0).any():
        return None
    spread = np.where(x.std(0) > 1e-6, x.std(0), np.inf)
    standard = (x - x.mean(0)) / spread
    solver = np.linalg.solve(standard.T @ standard + _RIDGE * np.eye(x.shape[1]), standard.T)
    weights = solver @ y / spread
    offset = y.mean() - x.mean(0) @ weights
    leverage = 1 / count + (standard * solver.T).sum(1)
    left_out = y - (y - x @ weights - offset) / (1 - leverage)
    correlation = float(stats.spearmanr(left_out, y).statistic)
    if not _is_sure(correlation, count):
        return None
    return Estimator(weights=weights.round(5).tolist(), offset=round(offset, 3), correlation=round(correlation, 2))
