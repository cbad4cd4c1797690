"""Estimating a call's PSNR from its own velocities. The less the past explains of each, the more a skip has missed."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from holdover.settings import Settings

POINTS = 8  # of a trajectory, at which a study takes the features
_KEPT = 8192  # values of each sample's latent and velocity
_PAST = 3  # velocities
_ROUNDING = 1e-4  # of a term. What sets it apart from the others by less is noise


def _spread_out(batch: Tensor) -> Tensor:
    """Some of each sample's values, at a stride that falls in with no axis."""
    rows = batch.detach().flatten(1)
    size = rows.shape[1]
    stride = next(each for each in itertools.count(math.ceil(size / _KEPT)) if math.gcd(each, size) == 1)
    return rows[:, ::stride].to(torch.float32, copy=True)


class Trail:
    """What a trajectory's computed steps were given and returned. It stays on the device until it is read."""

    def __init__(self) -> None:
        self._rows: list[Tensor] = []

    def add(self, latent: Tensor, velocity: Tensor) -> None:
        self._rows += [_spread_out(latent), _spread_out(velocity[:, : latent.shape[1]])]

    def surprises(self) -> np.ndarray:
        """By sample and step: the velocity's mean square that the first and latest latents and the past leave over."""
        if len({row.shape for row in self._rows}) != 1:
            return np.empty((0, 0))
        rows = torch.stack(self._rows, 1).cpu().double().nan_to_num(0, 0, 0).numpy()
        products = rows @ rows.mT / rows.shape[-1]
        found = []
        for latent in range(0, len(self._rows), 2):
            velocity = latent + 1
            terms = np.array([*{0, latent}, *range(velocity - 2, 0, -2)[:_PAST]])
            among = products[:, terms[:, None], terms]
            shared = products[:, terms, velocity, None]
            inverse = np.linalg.pinv(among, rcond=_ROUNDING**2, hermitian=True)
            found.append(products[:, velocity, velocity] - (shared.mT @ inverse @ shared)[:, 0, 0])
        return np.stack(found, 1).clip(min=1e-12)


def _resampled(rows: np.ndarray, count: int) -> np.ndarray:
    wanted = np.linspace(0, rows.shape[1] - 1, count)
    return np.array([np.interp(wanted, np.arange(len(row)), row) for row in rows])


def features_of(trails: Sequence[Trail], count: int) -> list[list[float]]:
    """For each sample, the logarithm of its surprises at `count` points of a trajectory, over all of the call's."""
    each = [trail.surprises() for trail in trails]
    if len({len(surprises) for surprises in each}) != 1 or not each[0].size:
        return []
    resampled = [np.exp(_resampled(np.log(surprises), count)) for surprises in each]
    return np.log(np.mean(resampled, axis=0)).round(5).tolist()


class Estimator(Settings):
    """A linear map from those features to PSNR."""

    weights: tuple[float, ...] = Field(min_length=1)
    offset: float
    correlation: float
    """Of ranks, between true scores and estimates made without the sample itself."""

    def __call__(self, trails: Sequence[Trail]) -> list[float] | None:
        features = features_of(trails, len(self.weights))
        return (np.array(features) @ self.weights + self.offset).round(1).tolist() if features else None
