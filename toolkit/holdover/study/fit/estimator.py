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


def regress_scores(x: np.ndarray, y: np.ndarray) -> Estimator:
    """A ridge regression. Its leverages give what each score's estimate would be without that sample."""
    spread = np.where(x.std(0) > 1e-6, x.std(0), np.inf)
    standard = (x - x.mean(0)) / spread
    solver = np.linalg.solve(standard.T @ standard + _RIDGE * np.eye(x.shape[1]), standard.T)
    weights = solver @ y / spread
    offset = y.mean() - x.mean(0) @ weights
    leverage = 1 / len(y) + (standard * solver.T).sum(1)
    left_out = y - (y - x @ weights - offset) / (1 - leverage)
    correlation = float(stats.spearmanr(left_out, y).statistic)
    return Estimator(weights=weights.round(5).tolist(), offset=round(offset, 3), correlation=round(correlation, 2))


def fit_estimator(features: Sequence[Sequence[float]], scores: Sequence[float]) -> Estimator | None:
    """None unless it ranks the samples that it has not seen well enough."""
    if len(scores) < FEWEST or len(set(scores)) == 1:
        return None
    estimator = regress_scores(np.array(features), np.array(scores))
    return estimator if _is_sure(estimator.correlation, len(scores)) else None
